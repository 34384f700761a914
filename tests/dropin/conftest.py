import pytest
import transfer_queue as tq


@pytest.fixture
def start():
    """Starts an embedded service with these controller settings, and returns its client. `.conf` is the config."""

    def start(conf=None, **controller):
        start.conf = tq.init({"controller": {"polling_mode": True, **controller}, **(conf or {})})
        return tq.get_client()

    tq.close()
    yield start
    tq.close()


@pytest.fixture(scope="module")
def shared_client():
    tq.init({"controller": {"polling_mode": True}})
    yield tq.get_client()
    tq.close()

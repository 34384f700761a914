import itertools
import os
import signal

import pytest

import headrace
from headrace.cluster import quiet
from tests.support import Processes

os.environ.update(quiet.BEFORE_IMPORT)  # here, because collecting the tests imports Ray

# A shell's `&` ignores Ctrl-C, and the tests' children would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

_names = itertools.count()


@pytest.fixture(scope="session", autouse=True)
def _no_ambient_service():
    for name in [name for name in os.environ if name.startswith("HEADRACE_")]:
        del os.environ[name]


@pytest.fixture(scope="session")
def shared_service():
    """For tests that keep to partitions of their own."""
    with headrace.serve() as service:
        yield service


@pytest.fixture
def client(shared_service):
    with headrace.connect(shared_service.address) as client:
        yield client


@pytest.fixture
def name():
    """A partition name that no other test uses."""
    return f"partition{next(_names)}"


@pytest.fixture
def serve():
    """`headrace.serve`, closed when the test ends."""
    services = []

    def start(**settings):
        services.append(headrace.serve(**settings))
        return services[-1]

    yield start
    for service in reversed(services):
        service.close()


@pytest.fixture
def processes():
    """Runs Python source in child processes, which are killed when the test ends."""
    with Processes() as started:
        yield started

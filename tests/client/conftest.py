from concurrent.futures import ThreadPoolExecutor

import pytest

import headrace


@pytest.fixture
def part(client, name):
    """A partition with no settings."""
    return client.partition(name)


@pytest.fixture
def another_client(shared_service):
    """Makes more clients: to the service, each is another worker."""
    clients = []

    def connect(**options):
        clients.append(headrace.connect(shared_service.address, **options))
        return clients[-1]

    yield connect
    for client in clients:
        client.close()


@pytest.fixture
def background():
    """Runs a call in a thread and returns its future. A call left waiting ends when its client closes."""
    pool = ThreadPoolExecutor(16)
    yield pool.submit
    pool.shutdown(wait=False)

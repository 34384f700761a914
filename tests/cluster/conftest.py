from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial

import pytest

from tests.cluster.fleets import Fleet


@pytest.fixture
def make_fleet(serve):
    with ExitStack() as exits:
        yield partial(Fleet, serve, exits)


@pytest.fixture
def background():
    """Runs a call in a thread, and returns its future."""
    pool = ThreadPoolExecutor()
    yield pool.submit
    pool.shutdown(wait=False)

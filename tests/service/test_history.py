"""Rows that have gone stay readable with `history=True`, within `history_bytes`."""

import numpy as np
import pytest

import headrace
from tests.support import eventually

ROW_BYTES = 1 << 17


@pytest.fixture(params=["spill_dir", "state_dir"])
def client(serve, tmp_path, request):
    with headrace.connect(serve(**{request.param: tmp_path}, history_bytes=10 * ROW_BYTES).address) as client:
        yield client


def value(n):
    return np.random.default_rng(n).random(ROW_BYTES // 8)


def test_freed_dropped_deleted_and_cleared_rows_are_seen_only_when_asked_for(client):
    partition = client.partition("train", tasks=["update"])
    keys = ["freed", "dropped", "deleted", "cleared"]
    partition.put({"n": [0, 1, 2, 3]}, keys=keys, tags=[{"odd": n % 2} for n in range(4)])
    partition.take("update", ["n"], 1).commit({"loss": [0.5]})
    partition.take("update", ["n"], 1).drop("too long")
    partition.delete(["deleted"])
    assert (partition.count(), partition.count(history=True)) == (1, 4)
    with pytest.raises(headrace.NotFound):
        partition.get(["freed"])
    partition.clear()
    assert list(partition.list({"odd": 1}, history=True)) == ["dropped", "cleared"]
    assert partition.get(keys, ["n"], numpy=True, history=True) == {"n": [0, 1, 2, 3]}
    assert partition.get(["freed"], numpy=True, history=True) == {"n": [0], "loss": [0.5]}
    with pytest.raises(headrace.Timeout):
        partition.take("update", ["n"], 1, timeout=0)


def test_a_key_that_is_used_again_names_its_newest_row(client):
    partition = client.partition("train")
    [old] = partition.put({"n": [0]}, keys=["k"])
    partition.delete(["k"])
    partition.put({"n": [1]}, keys=["k"])
    assert partition.get(["k", old], numpy=True, history=True) == {"n": [1, 0]}


def test_the_oldest_rows_are_forgotten_but_not_those_of_a_mark(client):
    def pass_through(numbers):
        for n in numbers:
            partition.delete(partition.put({"x": [value(n)]}, keys=[str(n)]))

    def kept():
        return [int(key) for key in partition.list(history=True)]

    partition = client.partition("train")
    pass_through(range(25))
    assert kept() == list(range(15, 25))
    with pytest.raises(headrace.NotFound):
        partition.get(["3"], history=True)
    client.mark("m")
    pass_through(range(25, 40))
    assert kept() == list(range(25, 40))
    client.unmark("m")
    eventually(lambda: kept() == list(range(30, 40)))
    np.testing.assert_array_equal(partition.get(["30"], numpy=True, history=True)["x"][0], value(30))


def test_a_history_needs_a_disk():
    with pytest.raises(headrace.InvalidArgument, match="spill_dir"):
        headrace.serve(history_bytes=1 << 20)

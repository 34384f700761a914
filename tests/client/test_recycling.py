"""Large results reuse memory, and never memory that the caller can still see."""

import gc
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from headrace.client.recycling import Recycler
from headrace.settings import MIB

ROWS, LENGTH = 4, MIB


def address(array):
    return array.__array_interface__["data"][0]


def filled(value):
    return torch.full((ROWS, LENGTH), value, dtype=torch.int32)


def test_a_read_reuses_the_memory_of_a_result_that_has_gone(client):
    part = client.partition("p")
    first, second = part.put({"x": filled(1)}), part.put({"x": filled(2)})
    before = part.get(first)["x"].data_ptr()
    gc.collect()
    blocker = np.ones(ROWS * LENGTH * 5, np.uint8)  # it would get that address, had the kernel got the memory back
    result = part.get(second)["x"]
    assert result.data_ptr() == before != address(blocker)
    assert torch.equal(result, filled(2))


KEPT = {
    "a row": (filled, lambda column: column[1]),
    "a storage": (filled, lambda column: column.untyped_storage()),
    "an array of a tensor": (filled, lambda column: column.numpy()[2:]),
    "a memoryview": (filled, lambda column: memoryview(column.numpy())),
    "a DLPack copy": (filled, np.from_dlpack),
    "a row of a jagged tensor": (lambda value: list(filled(value)), lambda column: column.unbind()[1]),
    "a tensor in a dict": (lambda value: [{"t": row} for row in filled(value)], lambda column: column[1]["t"]),
}


@pytest.mark.parametrize("kind", KEPT)
def test_any_view_keeps_its_memory(client, kind):
    (make, keep), part = KEPT[kind], client.partition("p")
    first, second = part.put({"x": make(1)}), part.put({"x": make(2)})
    kept = keep(part.get(first)["x"])
    gc.collect()
    later = [part.get(second) for _ in range(3)]
    values = torch.empty(0, dtype=torch.int32).set_(kept) if kind == "a storage" else kept
    assert np.unique(np.asarray(values)).tolist() == [1]
    assert len(later[-1]) == ROWS


def test_spare_memory_is_bounded_and_the_longest_unused_goes_first():
    recycler = Recycler(max_spare_bytes=3 * MIB)
    buffers = [recycler.allocate(MIB) for _ in range(5)]
    latest = {address(each) for each in buffers[-2:]}
    while buffers:
        del buffers[0]
        assert recycler.spare_bytes <= 3 * MIB
    buffers = [recycler.allocate(MIB) for _ in range(2)]
    assert ({address(each) for each in buffers}, recycler.spare_bytes) == (latest, 0)


def test_a_block_over_the_bound_is_not_kept_and_pushes_no_other_out():
    recycler = Recycler(max_spare_bytes=3 * MIB)
    recycler.allocate(MIB)
    spare = recycler.spare_bytes
    recycler.allocate(4 * MIB)
    assert recycler.spare_bytes == spare > 0


@pytest.mark.parametrize(("size", "reused"), [(9 * MIB, True), (6 * MIB, True), (4 * MIB, False), (11 * MIB, False)])
def test_a_block_serves_results_of_about_its_size(size, reused):
    recycler = Recycler()
    recycler.allocate(8 * MIB)
    buffer = recycler.allocate(size)
    assert (len(buffer), recycler.spare_bytes == 0) == (size, reused)


def test_threads_never_share_a_block():
    recycler = Recycler()

    def work(value):
        for _ in range(50):
            buffer = recycler.allocate(MIB)
            buffer[:] = value
            os.sched_yield()
            assert buffer.min() == buffer.max() == value

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))


def test_a_forked_child_changes_only_its_own_copy():
    buffer = Recycler().allocate(MIB)
    buffer[:] = 1
    if not (child := os.fork()):
        buffer[:] = 2
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
    assert buffer.max() == 1

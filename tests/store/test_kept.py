"""A store that is told which bytes only marks or the history keep."""

import asyncio
import random

import pytest

from headrace.protocol.status import StoreStatus
from headrace.protocol.storage import KEPT_WHOLE, Discard
from headrace.service import shelving
from headrace.service.node import StoreNode
from headrace.settings import KIB, MIB
from headrace.store.blobs import Store
from headrace.store.disk import Disk
from tests.store.test_backends import read

SIZE = 256 * KIB


def value(seed):
    return random.Random(seed).randbytes(SIZE)


@pytest.fixture
def run(tmp_path):
    """Calls a coroutine function with a store that has room for four blobs."""
    disk = Disk(tmp_path)

    def run(scenario, **kind):
        status = StoreStatus(id=1, address="here", capacity_bytes=MIB, ceiling_bytes=2 * MIB, **kind)
        asyncio.run(
            asyncio.wait_for(scenario(StoreNode(Store(MIB, 2 * MIB, disk if kind else None), status, False)), 30)
        )

    yield run
    disk.close()


async def put(node, blob, seed=None):
    data = value(blob if seed is None else seed)
    for view in node.store.views(node.create(object(), blob, SIZE)[0]):
        view[:], data = data[: len(view)], data[len(view) :]
    await node.claim({blob: [0, SIZE]})
    await node.sharer.finish()


def in_memory(node):
    return {blob.id for blob in node.store.blobs.values() if blob.resident}


async def until(condition):
    while not condition():
        await asyncio.sleep(0.005)


@pytest.mark.parametrize("kind", ["spills", "durable"])
def test_a_wholly_kept_blob_leaves_memory_unasked(run, kind):
    async def scenario(node):
        for blob in (1, 2, 3):
            await put(node, blob)
        node.discard(Discard(kept={1: KEPT_WHOLE, 2: KEPT_WHOLE, 3: 1000}))
        node.discard(Discard(kept={2: 0}))
        await until(lambda: in_memory(node) == {2, 3})
        assert read(node.store.backend, 1, (0, SIZE)) == [value(1)]
        assert node.has_room(2 * SIZE, overdraw=False) and node.status().kept_room_bytes == SIZE + 1000
        node.discard(Discard(blobs=[1], ranges={3: [400, SIZE]}))
        assert (node.status().kept_room_bytes, node.status().spilled_bytes) == (400, 0)

    run(scenario, **{kind: True})


def test_a_partly_kept_blob_spills_before_older_live_ones(run):
    async def scenario(node):
        for blob in (1, 2, 3):
            await put(node, blob)
        node.discard(Discard(kept={3: 1000}))
        await node.make_room(2 * SIZE)
        assert in_memory(node) == {1, 2}

    run(scenario, spills=True)


@pytest.mark.parametrize("durable", [False, True])
def test_kept_bytes_count_against_the_budget_only_without_a_disk(run, durable):
    async def scenario(node):
        for blob in (1, 2, 3, 4):
            await put(node, blob)
        node.discard(Discard(kept={2: SIZE // 2, 3: SIZE // 2}))
        assert (node.has_room(SIZE, overdraw=False), node.has_room(SIZE + 1, overdraw=False)) == (durable, False)
        assert in_memory(node) == ({1, 4} if durable else {1, 2, 3, 4})
        node.discard(Discard(kept={2: 0, 3: 0}))
        assert not node.has_room(SIZE, overdraw=False)

    run(scenario, **({"durable": True} if durable else {}))


def test_a_kept_blob_stays_while_a_live_one_shares_its_bytes(run, monkeypatch):
    monkeypatch.setattr(shelving, "SURVEY_SECONDS", 0.05)

    async def scenario(node):
        for blob, seed in ((1, 1), (2, 1), (3, 3)):
            await put(node, blob, seed)
        node.discard(Discard(kept={1: KEPT_WHOLE, 3: KEPT_WHOLE}))
        await until(lambda: 3 not in in_memory(node))
        assert in_memory(node) == {1, 2}
        node.discard(Discard(kept={2: KEPT_WHOLE}))
        await until(lambda: not in_memory(node))
        assert node.status().kept_room_bytes == 2 * SIZE

    run(scenario, spills=True)

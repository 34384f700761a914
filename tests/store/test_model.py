"""The store against a model that keeps each blob as plain bytes, under seeded traffic."""

import os
import random
from itertools import pairwise

import pytest

from headrace.errors import InvalidArgument
from headrace.protocol.framing import pairs
from headrace.settings import KIB, MIB
from headrace.store.arena import Arena
from headrace.store.blobs import Missing, Store
from headrace.store.disk import Disk
from headrace.store.extents import Extents
from headrace.store.mapping import HUGE_PAGE

CAPACITY, CEILING = 4 * MIB, 8 * MIB


class Model:
    def __init__(self, seed, folder):
        self.random, self.store = random.Random(seed), Store(CAPACITY, CEILING, Disk(folder))
        self.data, self.live, self.reads, self.serial = {}, {}, [], 0

    def create(self):
        size = self.random.randint(1, self.random.choice([100, 8 * KIB, 200 * KIB, 3 * MIB]))
        if self.store.arena.used + size > CEILING:
            return self.free()
        self.serial += 1
        data = self.data[self.serial] = self.random.randbytes(size)
        self.live[self.serial] = [(0, size)]
        extents, fresh = self.store.create(self.serial, size)
        for start, length in pairs(fresh):
            self.store.arena.mapping.prepare(start, length)
        for view in self.store.views(extents):
            view[:], data = data[: len(view)], data[len(view) :]
        assert not data
        return self.store.claim(self.store.blobs[self.serial])

    def _stretch(self):
        blob = self.random.choice([blob for blob, ranges in self.live.items() if ranges] or [None])
        if blob is None:
            return None
        low, high = self.random.choice(self.live[blob])
        begin = self.random.randrange(low, high)
        return blob, (low, high), begin, self.random.randint(begin + 1, high)

    def trim(self):
        if stretch := self._stretch():
            blob, (low, high), begin, end = stretch
            self.store.trim(blob, [begin, end - begin])
            self.live[blob].remove((low, high))
            self.live[blob] += [(a, b) for a, b in ((low, begin), (end, high)) if a < b]
            with pytest.raises(Missing):
                self.store.resolve([[blob, self.random.randrange(begin, end), 1]])

    def free(self):
        if self.data:
            blob = self.random.choice(list(self.data))
            self.store.free(blob)
            del self.data[blob], self.live[blob]

    def spill(self):
        for blob in list(self.store.spillable.values())[:1]:
            self.store.backend.write(blob.id, blob.size, self.store.contents(blob))
            blob.saved = True
            self.store.evict(blob)

    def begin_read(self):
        if stretch := self._stretch():
            blob, _, begin, end = stretch
            [extents], blobs = self.store.resolve([[blob, begin, end - begin]])
            if self.store.blobs[blob].resident:
                self.store.pin(blobs)
                self.reads.append((blobs, self.store.views(extents), self.data[blob][begin:end]))
            else:
                self.store.backend.read(blob, [(begin, buffer := memoryview(bytearray(end - begin)))])
                assert bytes(buffer) == self.data[blob][begin:end]

    def end_read(self):
        """Whatever has happened to the blob since, a reader sees the bytes that it pinned."""
        if self.reads:
            blobs, views, expected = self.reads.pop(self.random.randrange(len(self.reads)))
            assert b"".join(views) == expected
            self.store.unpin(blobs)

    def shrink(self):
        self.store.arena.shrink_to(self.random.randrange(CAPACITY))

    def check(self):
        """Every byte of the arena is free or belongs to one blob, and only resident ones have pages."""
        store, arena = self.store, self.store.arena
        ranges = [*arena._warm._size_at.items(), *arena._cold._size_at.items()]
        for blob in {*store.blobs.values(), *(blob for blobs, _, _ in self.reads for blob in blobs)}:
            ranges += blob.unwanted + [(place, size) for _, size, place in blob.pieces if blob.resident]
        ranges = sorted([*ranges, (arena.size, 0)])
        assert ranges[0][0] == 0
        assert all(start + size == following for (start, size), (following, _) in pairwise(ranges))
        assert store.spilled == sum(blob.live for blob in store.blobs.values() if not blob.resident)
        assert os.fstat(arena.fd).st_blocks * 512 <= arena.resident


@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 20))])
def test_store_agrees_with_the_model(seed, tmp_path):
    model = Model(seed, tmp_path)
    steps = [model.create, model.trim, model.free, model.spill, model.begin_read, model.end_read, model.shrink]
    for step in model.random.choices(steps, [8, 8, 5, 1, 5, 6, 1], k=800):
        step()
        model.check()
    while model.data or model.reads:
        model.free()
        model.end_read()
    model.store.arena.shrink_to(0)
    model.store.backend.close()
    assert (model.store.arena.used, model.store.spilled, os.listdir(tmp_path)) == (0, 0, [])
    assert model.store.arena.resident <= HUGE_PAGE


def test_freed_pages_are_reused():
    arena = Arena(CAPACITY, CEILING)
    extents, fresh = arena.allocate(MIB)
    assert fresh == extents
    arena.release(*extents)
    assert arena.allocate(MIB) == (extents, [])


def test_neighbouring_extents_merge():
    extents = Extents()
    for start in (0, 200, 100):
        extents.add(start, 100)
    assert (extents.take(301, 1), extents.take(300, 1), extents.total) == (None, 0, 0)


def test_a_blob_is_made_once():
    store = Store(CAPACITY, CEILING)
    store.create(1, 10)
    with pytest.raises(InvalidArgument, match="exists already"):
        store.create(1, 10)


def test_no_client_can_shrink_the_arena_under_a_mapping():
    """That is the one way to SIGBUS."""
    with pytest.raises(PermissionError):
        os.ftruncate(Arena(CAPACITY, CEILING).fd, 0)

"""Sharing against a model that keeps each value as plain bytes, under seeded traffic."""

import random
from itertools import accumulate

import pytest

from headrace.protocol import repeats
from headrace.protocol.framing import pairs, triples
from headrace.settings import KIB, MIB
from headrace.store import matching
from headrace.store.blobs import Store
from headrace.store.disk import Disk
from headrace.store.holds import Holds
from headrace.store.sharing import Sharing


class Model:
    def __init__(self, seed, folder):
        self.random, self.folder = random.Random(seed), folder
        self.cells, self.sizes, self.values, self.work = {}, {}, [], []  # `cells` is by blob, then by offset
        self.most_saved, self.store = 0, None
        self._start()

    def _start(self):
        if self.store is not None:
            self.store.backend.close()
        self.store = Store(64 * MIB, 64 * MIB, Disk(self.folder))
        self.sharing = Sharing(self.store)

    def _value(self):
        old = self.random.choice(self.values[-8:] or [b"x"])
        at, new = self.random.randrange(len(old)), self.random.randbytes(self.random.randint(1, 20 * KIB))
        changed = old[:at] + bytes([old[at] ^ 1]) + old[at + 1 :]
        self.values.append(
            self.random.choice([new, (b"abc" * len(new))[: len(new)], old, old + new, old[:at] + new, changed])
        )
        return self.values[-1]

    def put(self):
        values, blob = [self._value() for _ in range(self.random.randint(1, 4))], len(self.sizes) + 1
        data = b"".join(values)
        self.sizes[blob], self.cells[blob] = len(data), dict(zip(accumulate(map(len, values), initial=0), values))
        for view in self.store.views(self.store.create(blob, len(data))[0]):
            view[:], data = data[: len(view)], data[len(view) :]
        self.store.claim(self.store.blobs[blob])
        buffers = [number for at, value in self.cells[blob].items() for number in (at, len(value))]
        self.work.append(self.sharing.share(self.store.blobs[blob], buffers))

    def share(self):
        """Any other step may come between two slices."""
        for _ in range(self.random.randrange(12)):
            if self.work and next(work := self.random.choice(self.work), self) is self:
                self.work.remove(work)

    def delete(self):
        if self.cells:
            blob = self.random.choice(list(self.cells))
            at = self.random.choice(list(self.cells[blob]))
            size = len(self.cells[blob].pop(at))
            if self.cells[blob]:
                self.sharing.trim(blob, [at, size])
            else:
                del self.cells[blob]
                self.sharing.free(blob)

    def _save(self, blob):
        if not blob.saved:
            self.store.backend.write(blob.id, blob.size, self.store.contents(blob), self.sharing.notes(blob.id))
            blob.saved = True

    def spill(self):
        for blob in list(self.store.spillable.values())[:1]:
            self._save(blob)
            self.store.evict(blob)

    def restart(self):
        """The ledger then repeats what has gone."""
        for blob in self.store.blobs.values():
            self._save(blob)
        self.work.clear()
        self._start()
        for blob in list(self.store.blobs):
            if blob not in self.cells:
                self.sharing.free(blob)
                continue
            end = 0
            for at, value in [*self.cells[blob].items(), (self.sizes[blob], b"")]:
                self.sharing.trim(blob, [end, at - end])
                end = at + len(value)

    def _read(self, spans):
        data = b""
        for blob, offset, size in triples(spans):
            self.store.resolve([(blob, offset, size)])
            if self.store.blobs[blob].resident:
                data += self.store.copy(self.store.blobs[blob], offset, size)
            else:
                self.store.backend.read(blob, [(offset, buffer := memoryview(bytearray(size)))])
                data += buffer
        return data

    def check(self):
        cells = [(blob, at, value) for blob, own in self.cells.items() for at, value in own.items()]
        spans, expected = [], b""
        for blob, at, value in self.random.choices(cells, k=4) if cells else ():
            start = self.random.choice([0, self.random.randrange(len(value))])
            end = self.random.choice([len(value), self.random.randint(start, len(value))])
            spans, expected = [*spans, blob, at + start, end - start], expected + value[start:end]
        assert self._over_the_wire(self.sharing.translate(spans), len(expected)) == expected
        held = [piece[1] for blob in self.store.blobs.values() for piece in self._within(blob)]
        assert sum(held) == sum(len(value) for _, _, value in cells) - self.sharing.saved
        for blob, own in self.cells.items():
            assert sum(self.sharing.outline(self.store.blobs[blob]).live[1::2]) == sum(map(len, own.values()))
        self.most_saved = max(self.most_saved, self.sharing.saved)

    def _over_the_wire(self, spans, size):
        rest, left_out = repeats.leave_out([spans], self.sharing.lenders)
        result, middle, payload = memoryview(bytearray(size)), self.random.randint(0, size), self._read(rest)
        received, targets, sources = repeats.split([result[:middle], result[middle:]], left_out)
        for views, data in ((received, lambda: payload), (targets, lambda: b"".join(sources))):
            data = data()
            assert len(data) == sum(map(len, views))
            for view in views:
                view[:], data = data[: len(view)], data[len(view) :]
        return bytes(result)

    @staticmethod
    def _within(blob):
        return [(at, min(size, blob.size - at)) for at, size, _ in blob.pieces if at < blob.size]


@pytest.mark.parametrize("seed", range(8))
def test_every_value_reads_back_and_nothing_leaks(seed, tmp_path, monkeypatch):
    monkeypatch.setattr(matching, "COMPARE_BYTES", 8 * KIB)
    model = Model(seed, tmp_path)
    steps = {model.put: 10, model.share: 20, model.delete: 20, model.spill: 2, model.restart: 0.3}
    for step in model.random.choices(list(steps), list(steps.values()), k=600):
        step()
        model.check()
    while model.cells:
        model.delete()
    assert model.most_saved > 20 * KIB
    assert (model.store.blobs, model.store.arena.used, model.store.spilled, model.sharing.saved) == ({}, 0, 0, 0)
    model.store.backend.close()
    assert not list(tmp_path.iterdir()) and not model.sharing.lenders and not model.sharing._matcher._runs


@pytest.mark.parametrize("buffers", [[0, 4096, 2048, 4096], [-1, 4096], [4096, 8192], [0, -5], [4096]])
def test_unsound_buffers_change_no_bytes(buffers):
    store = Store(MIB, MIB)
    sharing = Sharing(store)
    for blob in (1, 2):
        [view] = store.views(store.create(blob, 8192)[0])
        view[:] = bytes(range(256)) * 32
        list(sharing.share(store.blobs[blob], buffers))
    sharing.free(1)
    [extents], _ = store.resolve([sharing.translate([2, 0, 8192])])
    assert b"".join(store.views(extents)) == bytes(range(256)) * 32


def test_values_of_a_scattered_blob_are_found_around_those_that_have_gone():
    store, size = Store(4 * MIB, 4 * MIB), 8 * KIB + 64
    sharing, data = Sharing(store), random.Random(0).randbytes(100 * size)
    store.create(9, 2 * MIB)
    store.trim(9, [number for at in range(0, 2 * MIB, 128 * KIB) for number in (at, 8 * size + 512)])
    for blob in (1, 2):  # the holes end within the first block of a value
        rest = data
        for view in store.views(store.create(blob, len(data))[0]):
            view[:], rest = rest[: len(view)], rest[len(view) :]
        sharing.trim(blob, [10 * blob * size, size])
        list(sharing.share(store.blobs[blob], [number for at in range(0, len(data), size) for number in (at, size)]))
    assert len(store.blobs[1].pieces) > 10 and sharing.saved == 98 * size
    [extents], _ = store.resolve([sharing.translate([2, 21 * size, 79 * size])])
    assert b"".join(store.views(extents)) == data[21 * size :]


@pytest.mark.parametrize("seed", range(4))
def test_a_byte_is_freed_once_when_it_is_released_and_nobody_holds_it(seed):
    rng, holds, held, released, freed = random.Random(seed), Holds(), [], set(), []
    for _ in range(300):
        span = range(start := rng.randrange(400), start + rng.randint(1, 12))
        free = []
        if rng.random() < 0.4 and held:
            span = held.pop(rng.randrange(len(held)))
            free = holds.unhold(span.start, len(span))
        elif set(freed).isdisjoint(span) and rng.random() < 0.8:
            held.append(span)
            holds.hold(span.start, len(span))
        elif set(freed).isdisjoint(span):
            released.update(span)
            free = holds.release(span.start, len(span))
        freed += [byte for at, size in pairs(free) for byte in range(at, at + size)]
        assert sorted(freed) == sorted(released.difference(*held))
        assert (holds.kept, bool(holds)) == (len(released) - len(freed), bool(held))

"""Gives each row its own copy of a large repeated value, such as a group's image, without copying it.

The value is read once, into a file in this process's memory, and each row maps it copy-on-write. The store has no part
in this, so a result may live for as long as the caller likes. It works only inside objects, because the rows of a
tensor field must lie end to end.
"""

from __future__ import annotations

import os
import sys
import weakref
from bisect import bisect_right
from collections import deque
from collections.abc import Collection
from contextlib import suppress
from itertools import accumulate

import numpy as np

from headrace.client import memory
from headrace.client.memory import Buffer
from headrace.columns.joined import Joined
from headrace.errors import Error
from headrace.protocol.framing import triples
from headrace.settings import MIB
from headrace.store.extents import round_up
from headrace.store.mapping import HUGE_PAGE, Mapping, memory_file

FROM_BYTES = 1 * MIB  # a smaller value is copied sooner than mapped
FILE_BYTES = 512 * MIB  # sparse; the distinct bytes of one field must fit
MAX_SPARE_FILES = 2
MAX_FILES, MAX_CLONES = 64, 4096  # in live results: a process may have only so many descriptors and mappings

_Repeat = tuple[int, int, int]  # place, earlier place and size


class _File:
    def __init__(self) -> None:
        self.fd = memory_file(FILE_BYTES)
        weakref.finalize(self, os.close, self.fd).atexit = False
        self.mapping, self._prepared = Mapping(self.fd, 0, FILE_BYTES), 0

    def prepare(self, size: int) -> None:
        if (end := round_up(size, HUGE_PAGE)) > self._prepared:
            self.mapping.prepare(self._prepared, end - self._prepared)
            self._prepared = end


class _Field:
    """Its file has the field's bytes without the repeats. It lives for as long as any of its mappings does."""

    def __init__(self, size: int, repeats: list[_Repeat]) -> None:
        try:
            self._file = _spare.pop()
        except IndexError:
            self._file = _File()
        self.repeats, self._distinct = repeats, size - sum(count for _, _, count in repeats)
        self._file.prepare(self._distinct)
        self.reuse = weakref.finalize(self, _spare.append, self._file)
        _live.add(self)
        places, left_out = [place for place, _, _ in repeats], list(accumulate((r[2] for r in repeats), initial=0))
        self._runs: list[tuple[int, int, bool]] = []  # in the field's order: offset in the file, size, is a clone
        end = 0
        for (place, earlier, count), before in zip([*repeats, (size, 0, 0)], left_out):
            original = earlier - left_out[bisect_right(places, earlier)]
            self._runs += [run for run in ((end - before, place - end, False), (original, count, True)) if run[1]]
            end = place + count

    def views(self) -> list[memoryview]:
        """The whole field. Where it repeats, these are views of the original."""
        return [self._file.mapping.view[offset : offset + size] for offset, size, _ in self._runs]

    def result(self) -> Joined:
        first = self._map(0, self._distinct)
        return Joined([self._map(at, size) if clone else first[at : at + size] for at, size, clone in self._runs])

    def _map(self, offset: int, size: int) -> Buffer:
        mapping = Mapping(self._file.fd, offset, size, private=True)
        mapping.memory.field = self  # type: ignore[attr-defined]
        return np.frombuffer(mapping.view, np.uint8)


class Landing:
    """The memory for one read. Fill `views`, apart from the repeats in `cloned`, and then take the `results`."""

    def __init__(self, sizes: list[int], objects: Collection[int], repeats: list[int]) -> None:
        self.cloned: list[int] = []
        self._fields: dict[int, _Field] = {}
        for number in sorted(objects) if repeats else ():
            start, size = sum(sizes[:number]), sizes[number]
            own = [
                (place - start, earlier - start, count)
                for place, earlier, count in triples(repeats)
                if count >= FROM_BYTES and start <= earlier and place + count <= start + size
            ]
            if own and size - sum(count for _, _, count in own) <= FILE_BYTES and _may_map(len(own)):
                with suppress(Error, OSError):  # such as no descriptor; a copy will do
                    self._fields[number] = _Field(size, own)
                    self.cloned += [each for at, earlier, count in own for each in (start + at, start + earlier, count)]
        self._buffers = memory.allocate([0 if at in self._fields else size for at, size in enumerate(sizes)])

    def views(self) -> list[memoryview]:
        return [
            view
            for at, buffer in enumerate(self._buffers)
            for view in (self._fields[at].views() if at in self._fields else [buffer.data])
        ]

    def results(self) -> list[Buffer | Joined]:
        return [self._fields[at].result() if at in self._fields else each for at, each in enumerate(self._buffers)]


def _may_map(clones: int) -> bool:
    if sys.platform != "linux":
        return False
    live = list(_live)
    return len(live) < MAX_FILES and clones + sum(len(field.repeats) for field in live) <= MAX_CLONES


def _share_with_child() -> None:
    """Both processes have these files now, so neither may write to them again."""
    for field in list(_live):
        field.reuse.detach()


_spare: deque[_File] = deque(maxlen=MAX_SPARE_FILES)
_live: weakref.WeakSet[_Field] = weakref.WeakSet()
os.register_at_fork(before=_share_with_child, after_in_child=_spare.clear)

"""The blobs of one store: where each of their live bytes lies, and who is reading them."""

from __future__ import annotations

from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain

from headrace.errors import InvalidArgument
from headrace.protocol.framing import pairs, triples
from headrace.protocol.storage import KEPT_WHOLE
from headrace.store.arena import ALIGNMENT, Arena
from headrace.store.backend import Backend, Pieces
from headrace.store.extents import round_up


@dataclass(eq=False, slots=True)
class Blob:
    id: int
    size: int
    pieces: list[tuple[int, int, int]]  # (offset, size, place in the arena) of what is live, in order
    live: int
    resident: bool = True
    claimed: bool = False
    saved: bool = False  # in the backend
    freed: bool = False
    trimmed: bool = False  # since the backend last heard
    pins: int = 0
    unwanted: list[tuple[int, int]] = field(default_factory=list)  # places to release once nobody reads
    kept: int = 0  # how many of its bytes only marks or the history keep, or KEPT_WHOLE

    @property
    def is_wholly_kept(self) -> bool:
        return self.kept == KEPT_WHOLE

    @property
    def kept_room(self) -> int:
        return self.live if self.is_wholly_kept else min(self.kept, self.live)


class Missing(Exception):
    """The bytes asked for are not, or no longer, here."""


class Store:
    def __init__(self, capacity: int, ceiling: int, backend: Backend | None = None) -> None:
        self.capacity, self.ceiling, self.backend = capacity, ceiling, backend
        self.arena = Arena(capacity, ceiling)
        self.blobs: dict[int, Blob] = {}
        self.spillable: OrderedDict[int, Blob] = OrderedDict()  # complete and resident, coldest first
        self.spilled = 0
        self.wholly_kept: OrderedDict[int, Blob] = OrderedDict()  # of the spillable
        self.partly_kept: OrderedDict[int, Blob] = OrderedDict()
        self.kept_room = 0  # in memory or not
        for blob, size in (backend.inventory() if backend else {}).items():
            self.blobs[blob] = Blob(blob, size, [(0, size, 0)], size, resident=False, claimed=True, saved=True)
            self.spilled += size

    def create(self, blob_id: int, size: int) -> tuple[list[int], list[int]]:
        """Returns the (place, size) pairs to fill, and those that have no pages yet."""
        if blob_id in self.blobs:
            raise InvalidArgument(f"blob {blob_id} exists already")
        padded = round_up(size, ALIGNMENT)
        extents, fresh = self.arena.allocate(padded)
        pieces, offset = [], 0
        for place, length in pairs(extents):
            pieces.append((offset, length, place))
            offset += length
        blob = self.blobs[blob_id] = Blob(blob_id, size, pieces, padded)
        return self.extents(blob, 0, size), fresh

    def claim(self, blob: Blob) -> None:
        blob.claimed = True
        self.allow_spill(blob)

    def allow_spill(self, blob: Blob) -> None:
        if blob.resident and not blob.freed:
            self.spillable[blob.id] = blob

    def touch(self, blob_id: int) -> None:
        """Makes it the last to spill."""
        if blob_id in self.spillable:
            self.spillable.move_to_end(blob_id)

    def keep(self, blob_id: int, nbytes: int) -> None:
        if (blob := self.blobs.get(blob_id)) is None:
            return
        self.kept_room -= blob.kept_room
        self._unlist_kept(blob)
        blob.kept = nbytes
        self.kept_room += blob.kept_room
        if nbytes and blob_id in self.spillable:
            (self.wholly_kept if blob.is_wholly_kept else self.partly_kept)[blob_id] = blob

    def _unlist_kept(self, blob: Blob) -> None:
        if blob.kept:
            (self.wholly_kept if blob.is_wholly_kept else self.partly_kept).pop(blob.id, None)

    def kept_first(self) -> Iterator[Blob]:
        """The spillable blobs that marks or the history have a part in, in the order in which they should go."""
        return chain(self.wholly_kept.values(), self.partly_kept.values())

    def coldest_first(self) -> Iterator[Blob]:
        return chain(self.kept_first(), (blob for blob in self.spillable.values() if not blob.kept))

    def extents(self, blob: Blob, offset: int, size: int, found: list[int] | None = None) -> list[int]:
        """Adds the (place, size) pairs of a range to `found`."""
        found, pieces = [] if found is None else found, blob.pieces
        index = bisect_left(pieces, (offset + 1,)) - 1
        while size:
            if not 0 <= index < len(pieces):
                raise Missing
            start, count, place = pieces[index]
            if not 0 <= (skipped := offset - start) < count:
                raise Missing
            place += skipped
            if (count := count - skipped) > size:
                count = size
            if found and found[-2] + found[-1] == place:
                found[-1] += count
            else:
                found += (place, count)
            if count == size:
                break
            offset, size, index = offset + count, size - count, index + 1
        return found

    def resolve(self, spans: Sequence[Sequence[int]]) -> tuple[list[list[int]], set[Blob]]:
        """Each destination's extents, which mean something only if all the blobs returned are resident."""
        destinations, blobs = [], set()
        for each in spans:
            found: list[int] = []
            for blob_id, offset, size in triples(each):
                blob = self.blobs.get(blob_id)
                if blob is None:
                    raise Missing
                blobs.add(blob)
                self.extents(blob, offset, size, found)
            destinations.append(found)
        return destinations, blobs

    def views(self, extents: Sequence[int]) -> list[memoryview]:
        view = self.arena.view
        return [view[place : place + size] for place, size in pairs(extents)]

    def copy(self, blob: Blob, offset: int, size: int) -> bytes:
        data = b""
        while len(data) < size:
            place, count = _in_memory(blob, offset + len(data))
            data += self.arena.view[place : place + min(count, size - len(data))]
        return data

    def starts(self, blob: Blob, spans: Iterable[tuple[int, int]], count: int) -> list[tuple[int, int, bytes]]:
        """Each (offset, size) span, with its first `count` bytes, if it has those in memory. They must be in order."""
        found, view, shift, end = [], self.arena.view, 0, 0
        for offset, size in spans:
            if size < count:
                continue
            if offset + count <= end:  # in the same piece as the one before
                found.append((offset, size, view[offset + shift : offset + shift + count].tobytes()))
                continue
            with suppress(Missing):
                place, length = _in_memory(blob, offset)
                shift, end = place - offset, offset + length
                found.append((offset, size, self.copy(blob, offset, count)))
        return found

    def equal(self, blob: Blob, offset: int, other: Blob, other_offset: int, size: int) -> bool:
        while size:
            (place, count), (other_place, other_count) = _in_memory(blob, offset), _in_memory(other, other_offset)
            if not self.arena.equal(place, other_place, count := min(size, count, other_count)):
                return False
            offset, other_offset, size = offset + count, other_offset + count, size - count
        return True

    def contents(self, blob: Blob) -> Pieces:
        """For the backend to write, while the blob is pinned."""
        view = self.arena.view
        return [
            (at, view[place : place + min(size, blob.size - at)]) for at, size, place in blob.pieces if at < blob.size
        ]

    def pin(self, blobs: Iterable[Blob]) -> None:
        for blob in blobs:
            blob.pins += 1

    def unpin(self, blobs: Iterable[Blob]) -> None:
        for blob in blobs:
            blob.pins -= 1
            if not blob.pins and (blob.unwanted or blob.freed or blob.trimmed):
                self._collect(blob)

    def trim(self, blob_id: int, ranges: Sequence[int]) -> None:
        blob = self.blobs.get(blob_id)
        if blob is None:
            return
        self.kept_room -= blob.kept_room
        for offset, size in pairs(ranges):
            for place, length in _cut(blob.pieces, offset, offset + size):
                self._let_go(blob, place, length)
        self.kept_room += blob.kept_room
        blob.trimmed = True
        if not blob.pins:
            self._collect(blob)

    def free(self, blob_id: int) -> None:
        blob = self.blobs.pop(blob_id, None)
        if blob is None:
            return
        self.spillable.pop(blob_id, None)
        if blob.kept:
            self.kept_room -= blob.kept_room
            self._unlist_kept(blob)
        for _, size, place in blob.pieces:
            self._let_go(blob, place, size)
        blob.pieces, blob.freed = [], True
        if not blob.pins:
            self._collect(blob)

    def evict(self, blob: Blob) -> None:
        """Drops from memory a blob that the backend has."""
        if self.spillable.pop(blob.id, None) is not None:
            self._unlist_kept(blob)
            blob.unwanted += [(place, size) for _, size, place in blob.pieces]
            blob.resident = False
            self.spilled += blob.live
            if not blob.pins:
                self._collect(blob)

    def _let_go(self, blob: Blob, place: int, size: int) -> None:
        blob.live -= size
        if blob.resident:
            blob.unwanted.append((place, size))
        else:
            self.spilled -= size

    def _collect(self, blob: Blob) -> None:
        for place, size in blob.unwanted:
            self.arena.release(place, size)
        blob.unwanted.clear()
        if blob.saved and self.backend is not None:
            if blob.freed:
                blob.saved = False
                self.backend.delete(blob.id)
            elif blob.trimmed:
                self.backend.trim(blob.id, (piece[:2] for piece in blob.pieces))
        blob.trimmed = False


def _in_memory(blob: Blob, offset: int) -> tuple[int, int]:
    """The place of this byte, and how many lie there in one piece."""
    if blob.resident and (index := bisect_left(blob.pieces, (offset + 1,))):
        start, size, place = blob.pieces[index - 1]
        if offset < start + size:
            return place + offset - start, start + size - offset
    raise Missing


def _cut(pieces: list[tuple[int, int, int]], begin: int, end: int) -> Iterator[tuple[int, int]]:
    """Removes a range from the pieces, and yields the (place, size) pairs that it covered."""
    index = max(bisect_left(pieces, (begin + 1,)) - 1, 0)
    while index < len(pieces) and pieces[index][0] < end:
        start, size, place = pieces[index]
        low, high = max(start, begin), min(start + size, end)
        if low >= high:
            index += 1
            continue
        rest = [
            piece
            for piece in ((start, low - start, place), (high, start + size - high, place + high - start))
            if piece[1]
        ]
        pieces[index : index + 1] = rest
        index += len(rest)
        yield place + low - start, high - low

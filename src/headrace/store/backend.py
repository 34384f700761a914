"""Where blobs go when they must outlive the store's process, make room in its memory, or reach other hosts."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Protocol

from headrace.errors import CorruptData

Pieces = Sequence[tuple[int, memoryview]]  # each with its offset in the blob


class Backend(Protocol):
    """Only moves and keeps bytes. Calls may block, and may come from several threads, for different blobs."""

    shared: bool  # whether it reads what other stores' backends have written

    def write(self, blob: int, size: int, pieces: Pieces, notes: bytes = b"") -> None:
        """All or nothing; raises `OutOfSpace` or `Unavailable`. What lies between the pieces is never read."""

    def read(self, blob: int, pieces: Pieces) -> None:
        """Fills the pieces, or raises `NotFound`, `CorruptData` or `Unavailable`."""

    def trim(self, blob: int, live: Iterable[tuple[int, int]]) -> None:
        """May free what lies outside these (offset, size) pairs. Does not block."""

    def delete(self, blob: int) -> None:
        """Does nothing for a blob that it lacks. Does not block."""

    def reclaim(self) -> None:
        """Gives back the space of deleted blobs now, as far as it can."""

    def inventory(self) -> dict[int, int]:
        """The size of each blob that an earlier process left."""

    def notes(self) -> dict[int, bytes | CorruptData]:
        """Of the blobs in the inventory that have any. Called once."""

    def close(self) -> None: ...

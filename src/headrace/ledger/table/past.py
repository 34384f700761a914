"""Marks, and what they and the history keep of the past.

Everything that goes is noted in order. The `log` begins at the oldest mark, and nothing in it is given up. Rows that
went before that are the `history`, which is forgotten from its old end.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import dropwhile, islice

from headrace.ledger.table.archive import Archive
from headrace.ledger.table.blobs import Blobs
from headrace.ledger.table.cells import CellMap
from headrace.ledger.table.entries import CellsChanged, Departed, Entry, Had, MarkMade
from headrace.ledger.table.rows import SLICE_ROWS


@dataclass(eq=False)
class Mark:
    """Its image is a snapshot of the partitions, which is encoded only when it is first needed."""

    pieces: list[bytes | bytearray]
    in_flight: list[Had]  # batches that had been handed out, and not yet finished
    shift: int = 0  # to add to the image's ids, after a load has renumbered the rows
    encoding: Iterator[None] = field(default_factory=lambda: iter(()))  # fills `pieces`

    def image(self) -> bytes:
        deque(self.encoding, 0)
        return b"".join(self.pieces)


class Past:
    def __init__(self, blobs: Blobs, history_bytes: int = 0) -> None:
        self._blobs, self.history_bytes = blobs, history_bytes
        self.marks: dict[str, Mark] = {}  # oldest first
        self.log: deque[Entry] = deque()
        self.history: deque[Departed] = deque()
        self.archives: dict[str, Archive] = {}

    @property
    def keeps_rows(self) -> bool:
        return bool(self.marks or self.history_bytes)

    def depart(self, entry: Departed) -> Archive:
        """Returns the archive that the rows must be added to."""
        self.log.append(entry) if self.log else self.history.append(entry)
        return self.archives.get(entry.partition) or self.archives.setdefault(entry.partition, Archive())

    def since(self, name: str) -> list[Entry]:
        own = MarkMade("", [], name)
        return list(islice(dropwhile(lambda entry: entry != own, self.log), 1, None))

    def cut_after(self, name: str) -> list[Entry]:
        """Removes the later marks and entries, and returns the entries."""
        later = self.since(name)
        for entry in later:
            self.log.pop()
            if isinstance(entry, MarkMade):
                del self.marks[entry.name]
        return [entry for entry in later if not isinstance(entry, MarkMade)]

    def tidy(self) -> None:
        self.archives = {name: archive for name, archive in self.archives.items() if archive.rows}

    def size(self) -> tuple[int, int]:
        """The rows that are kept, and the bytes of their tags."""
        every = self.archives.values()
        return sum(len(archive.rows) for archive in every), sum(archive.tags.nbytes for archive in every)

    def cell_maps(self) -> Iterator[CellMap]:
        for archive in self.archives.values():
            yield from archive.fields.values()
        yield from (entry.before for entry in self.log if isinstance(entry, CellsChanged) and entry.before)

    # Marks come and go

    def add_mark(self, name: str, mark: Mark) -> None:
        self.marks[name] = mark
        self.log.append(MarkMade("", [], name))

    def remove_mark(self, name: str) -> Iterator[None]:
        """Returns the work of letting go of what only this mark kept."""
        del self.marks[name]
        self.log.remove(MarkMade("", [], name))
        return self._shorten_log()

    def _shorten_log(self) -> Iterator[None]:
        work = 0
        while self.log and not isinstance(self.log[0], MarkMade):
            entry, work = self.log.popleft(), work + 1
            if isinstance(entry, Departed):
                self.history.append(entry)
            elif isinstance(entry, CellsChanged) and entry.before:
                entry.before.let_go(entry.rows, self._blobs)
                self._blobs.sweep()
            if not work % SLICE_ROWS:
                yield

    # The history

    def forget(self, count: int) -> None:
        """So many of its oldest rows."""
        while count:
            oldest = self.history.popleft()
            rows, rest = oldest.rows[:count], oldest.rows[count:]
            if rest:
                self.history.appendleft(Departed(oldest.partition, rest))
            self.archives[oldest.partition].remove(rows, self._blobs)
            if not self.archives[oldest.partition].rows:
                del self.archives[oldest.partition]
            count -= len(rows)
        self._blobs.sweep()

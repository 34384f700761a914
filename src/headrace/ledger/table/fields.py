"""Which cell each row has in one field."""

from __future__ import annotations

from array import array
from collections.abc import Iterator

from headrace.ledger.table.blobs import Blobs
from headrace.ledger.table.chunks import Cell, Chunk, Placement
from headrace.ledger.table.forms import Forms
from headrace.ledger.table.rows import Rows, RowSet, RunMap, runs
from headrace.protocol.cells import VARIES, Form


class Field:
    def __init__(self, name: str, blobs: Blobs) -> None:
        self.name = name
        self.forms = Forms()
        self.cells = RunMap[Placement]()
        self.tails: dict[int, tuple[Cell, ...]] = {}  # the later segments of cells that were extended
        self.ready = RowSet()  # rows whose cell is finished
        self.open = RowSet()  # rows whose cell is still being extended
        self.nbytes = 0
        self.shared = False  # whether some rows have had one cell between them
        self._blobs = blobs

    @property
    def form(self) -> Form:
        form = self.forms.merged()
        return growing(form) if (self.tails or self.open) and form.shape else form

    def has_any(self, rows: RowSet) -> bool:
        return self.ready.intersect(rows) or self.open.intersect(rows)

    def add_chunk(self, chunk: Chunk) -> None:
        nbytes = chunk.span(0, chunk.count)[1]
        family = chunk.family = self.forms.add(chunk.form, nbytes)
        if chunk.form == family.form:
            chunk.form = family.form  # one object for the many chunks of small puts
        self.nbytes += nbytes
        chunk.blob.chunks += 1
        self._blobs.count(chunk.blob, nbytes)

    def put(self, rows: Rows, chunk: Chunk, repeat: int = 1) -> None:
        """Gives the chunk's cells to rows that have none, and releases those that are for NO_ROW."""
        self.add_chunk(chunk)
        if repeat > 1:
            self.shared, chunk.sharers = True, array("i", [repeat]) * chunk.count
        position = 0
        for start, stop in runs(rows):
            if start < 0:
                self.release(chunk, position, 1)
            else:
                self.cells.set_run(start, stop, Placement(chunk, start - position if position else start, repeat))
                self.ready.add_range(start, stop)
            position += stop - start

    def append(self, rows: Rows, chunk: Chunk) -> None:
        """As `put`, but a cell that is there already grows, and all stay open."""
        self.forms.cover(growing(chunk.form))
        self.add_chunk(chunk)
        for position, row in enumerate(rows):
            if row < 0:
                self.release(chunk, position, 1)
                continue
            if self.cells.get(row) is None:
                self.cells.set_run(row, row + 1, Placement(chunk, row - position))
            else:
                self.tails[row] = (*self.tails.get(row, ()), (chunk, position))
            self.ready.discard(row)
            self.open.add(row)

    def erase(self, rows: Rows) -> None:
        for start, stop, place in self.cells.runs(rows):
            if place is None:
                continue
            if place.chunk.sharers is None:
                self.release(place.chunk, start - place.base, stop - start)
            else:
                self._unshare(place, place.chunk.sharers, start, stop)
        for start, stop in runs(rows):
            self.cells.set_run(start, stop, None)
            self.ready.remove_range(start, stop)
            self.open.remove_range(start, stop)
        for row in rows if self.tails else ():
            for chunk, position in self.tails.pop(row, ()):
                self.release(chunk, position, 1)

    def _unshare(self, place: Placement, sharers: array[int], start: int, stop: int) -> None:
        freed = []
        for position in range(place.position(start), place.position(stop - 1) + 1):
            first = place.base + position * place.repeat
            sharers[position] -= min(stop, first + place.repeat) - max(start, first)
            if not sharers[position]:
                freed.append(position)
        for first, end in runs(freed):
            self.release(place.chunk, first, end - first)

    def release(self, chunk: Chunk, first: int, count: int) -> None:
        """No row has these cells any more. `Blobs.sweep` must follow."""
        offset, nbytes = chunk.span(first, count)
        self.nbytes -= nbytes
        chunk.live -= count
        assert chunk.family is not None
        self.forms.remove(chunk.family, nbytes, not chunk.live)
        if not chunk.live:
            chunk.blob.chunks -= 1
        self._blobs.dead[chunk.blob] += (offset, nbytes) if nbytes else ()

    def segments(self, row: int) -> list[Cell]:
        place = self.cells.get(row)
        return [] if place is None else [(place.chunk, place.position(row)), *self.tails.get(row, ())]

    def stretches(self) -> Iterator[tuple[range, Chunk, range]]:
        """All that is live: some rows, their chunk, and the positions of their cells in it."""
        for start, stop, place in self.cells:
            yield range(start, stop), place.chunk, range(place.position(start), place.position(stop - 1) + 1)
        for row, tail in self.tails.items():
            for chunk, position in tail:
                yield range(row, row + 1), chunk, range(position, position + 1)

    def lengths(self, row: int) -> list[tuple[int | None, int]]:
        """The version and the tokens of each segment of a row's cell."""
        axis = self.form.length_axis
        return [(chunk.version, chunk.length(position, axis)) for chunk, position in self.segments(row)]


def growing(form: Form) -> Form:
    """The form of cells that are extended along their first axis."""
    return Form(form.kind, form.dtype, (VARIES, *form.shape[1:]), listed=True)

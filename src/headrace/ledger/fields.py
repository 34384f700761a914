"""Where each row's cell of one field lies. A cell is an int: a chunk's number, then a position in that chunk."""

from __future__ import annotations

from array import array
from collections.abc import Iterator, Sequence
from itertools import accumulate, chain, repeat
from operator import sub

from msgspec import Struct

from headrace.ledger.blobs import Blob, Blobs
from headrace.ledger.forms import Family, Forms
from headrace.protocol.cells import MIXED, TENSOR, VARIES, Cells, Column, Form
from headrace.settings import MAX_ROWS_PER_CALL

SHIFT = MAX_ROWS_PER_CALL.bit_length()  # a spare bit, so that cells of two chunks are never consecutive
POSITION = (1 << SHIFT) - 1
NEVER_WRITTEN = Form(TENSOR, "int64", (VARIES,), listed=True)


class Chunk(Struct, eq=False, gc=False):
    """The cells that one write gave one field."""

    blob: Blob
    form: Form
    start: int
    count: int
    size: int  # of every cell, unless there are offsets
    offsets: array[int] | None
    dims: Sequence[int]
    version: int | None
    live: int
    sharers: array[int] | None = None  # rows that still have each cell, after a put with `repeat`
    family: Family | None = None  # once it is in a field

    def span(self, first: int, count: int) -> tuple[int, int]:
        offsets = self.offsets
        if offsets is None:
            return self.start + first * self.size, count * self.size
        return self.start + offsets[first], offsets[first + count] - offsets[first]

    def sizes(self, first: int, count: int) -> list[int]:
        offsets = self.offsets
        if offsets is None:
            return [self.size] * count
        return list(map(sub, offsets[first + 1 : first + count + 1], offsets[first : first + count]))

    def shape(self, position: int) -> tuple[int, ...]:
        shape = self.form.shape
        if not self.dims:
            return shape
        varying = shape.count(VARIES)
        extents = iter(self.dims[position * varying : (position + 1) * varying])
        return tuple(next(extents) if extent == VARIES else extent for extent in shape)


def make_chunk(column: Column, count: int, blob: Blob, version: int | None) -> Chunk:
    sizes = column.sizes
    if isinstance(sizes, int):
        size, offsets = sizes, None
    elif count == 1:
        size, offsets = sizes[0], None
    else:
        size, offsets = 0, array("q", accumulate(sizes, initial=0))
    dims = array("q", column.dims) if column.dims else ()
    return Chunk(blob, column.form, column.start, count, size, offsets, dims, version, count)


def runs(cells: list[int]) -> Iterator[tuple[int, int]]:
    """(first cell, count) of each stretch of consecutive cells."""
    count = len(cells)
    if not count:
        return
    first = cells[0]
    if count == 1 or (cells[-1] - first == count - 1 and cells == list(range(first, first + count))):
        yield first, count
        return
    expected = first
    for cell in cells:
        if cell != expected:
            yield first, expected - first
            first = cell
        expected = cell + 1
    yield first, expected - first


class Field:
    def __init__(self, name: str, bit: int, blobs: Blobs) -> None:
        self.name = name
        self.bit = bit
        self.forms = Forms()
        self.was_written = False
        self.cells: dict[int, int] = {}  # by row id
        self.tails: dict[int, list[int]] = {}  # the later segments of cells that were extended
        self.open: set[int] = set()
        self.chunks: dict[int, Chunk] = {}
        self.nbytes = 0
        self.shared = False
        self._blobs = blobs
        self._next_chunk = 0

    @property
    def form(self) -> Form | None:
        """None until the first write."""
        if not self.was_written:
            return None
        form = self.forms.merged()
        return growing(form) if (self.tails or self.open) and form.shape else form

    def add_chunk(self, chunk: Chunk) -> range:
        """Returns its cells."""
        number = self._next_chunk
        self._next_chunk += 1
        self.chunks[number] = chunk
        self.was_written = True
        nbytes = chunk.span(0, chunk.count)[1]
        chunk.family = self.forms.add(chunk.form, nbytes)
        if chunk.form == chunk.family.form:
            chunk.form = chunk.family.form  # one object for the many chunks of small puts
        self.nbytes += nbytes
        chunk.blob.chunks += 1
        self._blobs.count(chunk.blob, nbytes)
        return range(number << SHIFT, (number << SHIFT) + chunk.count)

    def put(self, rows: Sequence[int], chunk: Chunk, copies: int = 1) -> None:
        cells: Sequence[int] = self.add_chunk(chunk)
        if copies > 1:
            self.shared = True
            chunk.sharers = array("i", [copies]) * chunk.count
            cells = [cell for cell in cells for _ in range(copies)]
        self.cells.update(zip(rows, cells))

    def append(self, rows: Sequence[int], chunk: Chunk) -> None:
        self.forms.cover(growing(chunk.form))
        for row, cell in zip(rows, self.add_chunk(chunk)):
            if row in self.cells:
                self.tails.setdefault(row, []).append(cell)
            else:
                self.cells[row] = cell
        self.open.update(rows)

    def erase(self, rows: Sequence[int]) -> bool:
        """Returns whether any of the rows had a cell."""
        cells = [cell for cell in map(self.cells.pop, rows, repeat(None)) if cell is not None]
        if not cells:
            return False
        if self.tails:
            cells += [cell for row in rows for cell in self.tails.pop(row, ())]
        if self.open:
            self.open.difference_update(rows)
        self.release([cell for cell in cells if self._last_sharer(cell)] if self.shared else cells)
        return True

    def _last_sharer(self, cell: int) -> bool:
        sharers = self.chunks[cell >> SHIFT].sharers
        if sharers is None:
            return True
        sharers[cell & POSITION] -= 1
        return not sharers[cell & POSITION]

    def release(self, cells: list[int]) -> None:
        cells.sort()
        for first, count in runs(cells):
            chunk = self.chunks[first >> SHIFT]
            offset, nbytes = chunk.span(first & POSITION, count)
            self.nbytes -= nbytes
            chunk.live -= count
            assert chunk.family is not None
            self.forms.remove(chunk.family, nbytes, whole_chunk=not chunk.live)
            if not chunk.live:
                del self.chunks[first >> SHIFT]
                chunk.blob.chunks -= 1
            if chunk.blob.chunks:
                self._blobs.trim(chunk.blob, offset, nbytes)
            else:
                self._blobs.free(chunk.blob)

    def clear(self) -> None:
        for chunk in self.chunks.values():
            self._blobs.free(chunk.blob)

    def live_spans(self) -> Iterator[tuple[Chunk, tuple[int, int]]]:
        """The (offset, size) in its blob of each stretch of cells that some row has."""
        for first, count in runs(sorted({*self.cells.values(), *chain.from_iterable(self.tails.values())})):
            chunk = self.chunks[first >> SHIFT]
            yield chunk, chunk.span(first & POSITION, count)

    def segments(self, row: int) -> list[tuple[Chunk, int]]:
        head = self.cells.get(row)
        cells = () if head is None else (head, *self.tails.get(row, ()))
        return [(self.chunks[cell >> SHIFT], cell & POSITION) for cell in cells]

    def has_elements(self, row: int) -> bool:
        return any(chunk.form.dtype and chunk.span(position, 1)[1] for chunk, position in self.segments(row))

    def length(self, row: int) -> int:
        axis = (self.form or NEVER_WRITTEN).length_axis
        return sum(_extent(chunk.shape(position), axis) for chunk, position in self.segments(row))

    def stamps(self, row: int) -> list[int]:
        """(version or -1, length) pairs."""
        axis = (self.form or NEVER_WRITTEN).length_axis
        pairs = ((chunk.version, _extent(chunk.shape(position), axis)) for chunk, position in self.segments(row))
        return [number for version, length in pairs for number in (-1 if version is None else version, length)]

    def locate(self, rows: list[int], homes: dict[int, list[int]], partial: bool = False) -> tuple[Cells, list[int]]:
        """Describes the rows' cells, and lists their bytes as (blob, offset, size) triples. Adds to `homes`."""
        form = (self.form if self.chunks else None) or NEVER_WRITTEN
        if partial and form.shape:
            form = growing(form)
        if partial or self.tails or form.kind == MIXED:
            return self._locate_each(rows, form, homes)
        cells = list(map(self.cells.__getitem__, rows))
        found, spans = Cells(self.name, form, []), list[int]()
        if self.shared:
            cells, found.picks = _distinct(cells, cells)
        for first, count in runs(cells):
            chunk, position = self.chunks[first >> SHIFT], first & POSITION
            _add_span(spans, homes, chunk, position, count)
            found.sizes += chunk.sizes(position, count)
            if chunk.form.shape != form.shape:
                for each in range(position, position + count):
                    found.dims += _varying(chunk.shape(each), form)
            elif chunk.dims:
                varying = len(chunk.dims) // chunk.count
                found.dims += chunk.dims[position * varying : (position + count) * varying]
        return self._locate_each(rows, form, homes) if self._may_hide_dtypes(spans) else (found, spans)

    def _may_hide_dtypes(self, spans: list[int]) -> bool:
        """Whether these cells are all empty, in a field where empty cells may have a dtype of their own."""
        return not spans and len(self.forms.live()) > 1

    def _locate_each(self, rows: list[int], form: Form, homes: dict[int, list[int]]) -> tuple[Cells, list[int]]:
        found, spans, forms = Cells(self.name, form, []), list[int](), list[Form]()
        if self.shared:
            rows, found.picks = _distinct(
                rows, [-1 - r if r in self.tails else self.cells.get(r, -1 - r) for r in rows]
            )
        for row in rows:
            segments = self.segments(row)
            model = _model(segments) if segments else form if form.shape else NEVER_WRITTEN
            shapes = [chunk.shape(position) for chunk, position in segments]
            if len(shapes) == 1:
                shape = shapes[0]
            else:
                rest = shapes[0][1:] if shapes else tuple(max(extent, 0) for extent in model.shape[1:])
                shape = (sum(each[0] for each in shapes), *rest)
            found.sizes.append(sum(_add_span(spans, homes, chunk, position, 1) for chunk, position in segments))
            found.dims += _varying(shape, form)
            forms.append(Form(model.kind, model.dtype, shape))
        found.forms = forms if form.kind == MIXED or self._may_hide_dtypes(spans) else None
        return found, spans


def growing(form: Form) -> Form:
    """The form of cells that are extended along their first axis."""
    return Form(form.kind, form.dtype, (VARIES, *form.shape[1:]), listed=True)


def _model(segments: list[tuple[Chunk, int]]) -> Form:
    """The form of the first segment that is not empty, which gives the cell its dtype."""
    for chunk, position in segments:
        if chunk.span(position, 1)[1]:
            return chunk.form
    return segments[0][0].form


def _extent(shape: tuple[int, ...], axis: int) -> int:
    return shape[axis] if shape else 1


def _varying(shape: tuple[int, ...], form: Form) -> list[int]:
    return [extent for extent, declared in zip(shape, form.shape) if declared == VARIES]


def _distinct(items: list[int], identities: list[int]) -> tuple[list[int], list[int] | None]:
    """One item for each identity, and where each of the given items is among those."""
    chosen = dict(zip(identities, items))
    if len(chosen) == len(items):
        return items, None
    positions = {identity: position for position, identity in enumerate(chosen)}
    return list(chosen.values()), [positions[identity] for identity in identities]


def _add_span(spans: list[int], homes: dict[int, list[int]], chunk: Chunk, position: int, count: int) -> int:
    offset, nbytes = chunk.span(position, count)
    if nbytes:
        blob = chunk.blob
        homes[blob.id] = blob.homes
        if spans and spans[-3] == blob.id and spans[-2] + spans[-1] == offset:
            spans[-1] += nbytes
        else:
            spans += (blob.id, offset, nbytes)
    return nbytes

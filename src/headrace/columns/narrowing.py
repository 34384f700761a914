"""Plans a read that has `slices=` or `pack=`, once the ledger has said what shape its cells have."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from headrace.columns import decoding, elements, packing, results
from headrace.columns.elements import Array
from headrace.columns.options import Pack, ReadOptions, value_for
from headrace.columns.packing import Sequences, TokenField
from headrace.columns.slicing import Index, Wanted, one_a_row
from headrace.errors import InvalidArgument
from headrace.protocol.cells import ARRAY, TENSOR, VARIES, Cells, Form
from headrace.protocol.windows import Window


@dataclass(frozen=True)
class Narrowing:
    slices: dict[str, Index | list[Index]]
    pack: Pack | None = None
    length: str | None = None  # as the take has it

    def __call__(self, fields: list[Cells]) -> Narrowed:
        self.require_among([cells.name for cells in fields])
        return Narrowed(self, fields)

    def require_among(self, fields: Sequence[str]) -> None:
        for name in self.slices:
            if name not in fields:
                raise InvalidArgument(f"slices names {name!r}, which is not among the fields that are read")

    def select(self, positions: Sequence[int], count: int) -> Narrowing:
        """For some of `count` rows, which have yet to be read."""
        slices = dict(self.slices)
        for name, index in slices.items():
            if isinstance(index, list):
                indices = one_a_row(name, index, count)
                slices[name] = [indices[position] for position in positions]
        return replace(self, slices=slices)


class Excerpt(dict[str, Any]):
    """Decoded columns that know which part of their cells they are."""

    tokens: dict[str, list[list[range]]]  # for each field that was read in part, each row's tokens
    sequences: Sequences | None

    def select(self, positions: Sequence[int]) -> Excerpt:
        part = Excerpt(results.select(self, positions))
        part.tokens = {name: [rows[position] for position in positions] for name, rows in self.tokens.items()}
        part.sequences = self.sequences and self.sequences.select(positions)
        return part

    def narrow(self, name: str, rows: list[Array]) -> list[Array]:
        """Cuts rows that have an entry for each token of a field's whole cells, as the field was cut."""
        if name not in self.tokens:
            return rows
        return [
            np.concatenate([row[each.start :: each.step][: len(each)] for each in ranges]) if ranges else row
            for row, ranges in zip(rows, self.tokens[name])
        ]


class Narrowed:
    def __init__(self, narrowing: Narrowing, fields: list[Cells]) -> None:
        self._fields, self._pack, slices = fields, narrowing.pack, narrowing.slices
        self._cut = {cells.name: Wanted(cells, slices[cells.name]) for cells in fields if cells.name in slices}
        self._per_token: dict[str, Wanted] = {}
        self._lengths: list[int] = []
        if (pack := narrowing.pack) is not None:
            shaped = [cells for cells in fields if cells.form.kind in (TENSOR, ARRAY) and cells.form.shape]
            candidates = {cells.name: self._cut.get(cells.name) or Wanted(cells) for cells in shaped}
            self._per_token, self._lengths = _per_token(candidates, narrowing.length)
            if pack.cp_size > 1:
                chunks = [packing.chunks(pack, length) for length in self._lengths]
                for wanted in self._per_token.values():
                    wanted.keep(chunks)
                self._cut |= self._per_token

    @property
    def windows(self) -> list[list[Window] | None] | None:
        """None if every byte is wanted, since only such a read can map the store's pages."""
        if not self._cut:
            return None
        return [self._cut[cells.name].windows() if cells.name in self._cut else None for cells in self._fields]

    def decode(self, buffers: list[Array], options: ReadOptions) -> Excerpt:
        fields = [
            self._cut[cells.name].restore(buffer) if cells.name in self._cut else cells
            for cells, buffer in zip(self._fields, buffers)
        ]
        values = Excerpt(decoding.decode(fields, buffers, options))
        values.tokens, values.sequences = {name: wanted.tokens() for name, wanted in self._cut.items()}, None
        if (pack := self._pack) is not None:
            per_token = {name: _token_field(name, each.form, pack, options) for name, each in self._per_token.items()}
            values.sequences = Sequences(pack, options, per_token, np.array(self._lengths, np.int64))
        return values


def _per_token(shaped: Mapping[str, Wanted], length: str | None) -> tuple[dict[str, Wanted], list[int]]:
    """The fields that have an entry for each token, and the number of tokens in each row."""
    lengths = {name: each.lengths() for name, each in shaped.items() if each.form.shape.count(VARIES) <= 1}
    jagged = [name for name in lengths if shaped[name].form.is_jagged]
    if not lengths:
        raise InvalidArgument("pack needs a field of tensors or arrays that differ in length on one axis at most")
    first, *others = [length] if length is not None and length in lengths else jagged or list(lengths)
    for name in others:
        if lengths[name] != lengths[first]:
            raise InvalidArgument(
                f"fields {first!r} and {name!r} differ in length, so they cannot be packed side by side; "
                "name the one that counts tokens in length="
            )
    return {name: shaped[name] for name in lengths if lengths[name] == lengths[first]}, lengths[first]


def _token_field(name: str, form: Form, pack: Pack, options: ReadOptions) -> TokenField:
    try:
        filler = decoding.filler(form, value_for(pack.value, name), options.numpy)
    except InvalidArgument as error:
        raise InvalidArgument(f"field {name!r}: {error}") from None
    # A list of arrays packs into a tensor too, as a dense array is read as one.
    is_torch = not options.numpy and (form.kind == TENSOR or filler.dtype in elements.SHARED_NAMES)
    axis = form.length_axis
    return TokenField(axis, form.shape[:axis] + form.shape[axis + 1 :], form.dtype if is_torch else None, filler)

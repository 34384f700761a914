"""Rows laid end to end, as attention kernels take them, and the way back."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from headrace.columns import elements
from headrace.columns.elements import Array
from headrace.columns.options import Pack, ReadOptions
from headrace.errors import InvalidArgument, InvalidType, NotFound


@dataclass(eq=False, repr=False)
class Packed(Mapping[str, Any]):
    """The per-token fields of a batch, end to end: `packed[field]` is `[tokens, ...]`."""

    _fields: dict[str, Any]
    cu_seqlens: Any
    """Int32, `[rows + 1]`: the bounds of the padded sequences. They are whole, whatever the `cp_size`."""
    max_seqlen: int
    """The longest of those."""
    position_ids: Any
    """Int64, `[tokens]`: each token's place in its whole sequence. The count goes on through the padding."""
    mask: Any
    """Bool, `[tokens]`: false on padding, and on rows that only fill a rank's batch up."""
    lengths: Any
    """Int64, `[rows]`: the tokens of each whole sequence, without padding."""

    def __getitem__(self, name: str) -> Any:
        if name not in self._fields:
            raise NotFound(f"the batch has no per-token field {name!r}; it has packed {', '.join(self._fields)}")
        return self._fields[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._fields)

    def __len__(self) -> int:
        return len(self._fields)

    def __repr__(self) -> str:
        return f"<Packed {', '.join(self)}: {len(self.mask)} tokens of {len(self.lengths)} rows>"


def chunks(pack: Pack, length: int) -> list[slice]:
    """This context-parallel rank's two chunks of a sequence. They may reach past its end, into the padding."""
    count = 2 * pack.cp_size
    size = (length + -length % pack._unit) // count
    return [slice(at * size, (at + 1) * size) for at in (pack.cp_rank, count - 1 - pack.cp_rank)]


class TokenField(NamedTuple):
    axis: int  # of a cell, which counts its tokens
    rest: tuple[int, ...]  # the other axes
    dtype: str | None  # torch's name for it; None to give an array
    filler: Array  # one element of padding


@dataclass(frozen=True)
class Sequences:
    """How the rows of a batch pack."""

    pack: Pack
    options: ReadOptions
    fields: dict[str, TokenField]
    lengths: Array  # of the whole sequences, of which a context-parallel rank has read only a part

    def select(self, positions: Sequence[int]) -> Sequences:
        return replace(self, lengths=self.lengths[list(positions)])

    def packed(self, values: Mapping[str, Any], real_rows: Array) -> Packed:
        padded = self._padded()
        bounds = _bounds(padded)
        if bounds[-1] > np.iinfo(np.int32).max:
            raise InvalidArgument(f"int32 cannot count {bounds[-1]} packed tokens: pack each micro-batch")
        rows, positions = self._places(self.pack.cp_rank)
        real = positions < self.lengths[rows]
        counts = np.bincount(rows[real], minlength=len(padded)).tolist()
        local = (bounds // self.pack.cp_size).tolist()
        return Packed(
            {name: self._joined(values[name], field, counts, local) for name, field in self.fields.items()},
            cu_seqlens=self._finish(bounds.astype(np.int32)),
            max_seqlen=int(padded.max(initial=0)),
            position_ids=self._finish(positions),
            mask=self._finish(real & real_rows[rows]),
            lengths=self._finish(self.lengths.copy()),
        )

    def unpack(self, values: Any, columns: Mapping[str, Any]) -> Any:
        """A jagged result shares its offsets with the `columns` of its lengths, so that torch can combine them."""
        parts, starts = self._parts(values), _bounds(self.lengths)
        order = np.empty(starts[-1], np.int64)  # for each token of the result, its place among the parts
        for rank, part in enumerate(parts):
            rows, positions = self._places(rank)
            real = np.flatnonzero(positions < self.lengths[rows])
            order[starts[rows[real]] + positions[real]] = rank * len(part) + real
        if isinstance(parts[0], np.ndarray):
            return np.split(np.concatenate(parts)[order], starts[1:])[:-1]
        import torch

        from headrace.columns import nested

        whole = parts[0] if len(parts) == 1 else torch.cat([part.to(parts[0].device) for part in parts])
        whole = whole.index_select(0, torch.from_numpy(order).to(whole.device))
        offsets, lengths = torch.from_numpy(starts).to(whole.device), self.lengths.tolist()
        for column in filter(elements.is_tensor, columns.values()):
            if nested.is_jagged(column) and column.device == whole.device and column.offsets().equal(offsets):
                offsets = column.offsets()
                break
        shortest, longest = min(lengths, default=0), max(lengths, default=0)
        if whole.requires_grad:  # only the public route, which is slow to start, is known to autograd
            return torch.nested.nested_tensor_from_jagged(whole, offsets, min_seqlen=shortest, max_seqlen=longest)
        shared = {(whole.device, tuple(lengths)): nested.Offsets(offsets, shortest, longest, {})}
        return nested.jagged(whole, lengths, 0, shared)

    def _parts(self, values: Any) -> list[Any]:
        count, tokens = self.pack.cp_size, int(self._padded().sum()) // self.pack.cp_size
        parts = list(values) if isinstance(values, (list, tuple)) else [values]
        tensors = all(elements.is_tensor(part) and elements.is_raw(part) for part in parts)
        if not (tensors or all(isinstance(part, np.ndarray) for part in parts)):
            raise InvalidType(
                "unpack takes a dense tensor or array, or a list with one from each context-parallel rank"
            )
        if len(parts) != count:
            raise InvalidArgument(f"with cp_size={count}, unpack takes a list of {count} by rank, not of {len(parts)}")
        for part in parts:
            if part.shape[:1] != (tokens,):
                raise InvalidArgument(f"unpack takes values of shape [{tokens}, ...], not {list(part.shape)}")
            if (part.shape, part.dtype) != (parts[0].shape, parts[0].dtype):
                raise InvalidArgument("the ranks' parts differ in shape or dtype")
        return parts

    def _padded(self) -> Array:
        return np.asarray(self.lengths + -self.lengths % self.pack._unit)

    def _places(self, rank: int) -> tuple[Array, Array]:
        """For each token that this rank holds, its row and its position there."""
        size = self.pack.cp_size
        shares = self._padded() // size
        rows = np.repeat(np.arange(len(shares)), shares)
        positions = np.arange(len(rows)) - _bounds(shares)[rows]
        if size > 1:
            chunk = shares[rows] // 2
            positions += chunk * np.where(positions < chunk, rank, 2 * size - 2 - rank)
        return rows, positions

    def _joined(self, column: Any, field: TokenField, counts: list[int], bounds: list[int]) -> Any:
        """A rank's padding, too, comes after all of its tokens of that row."""
        shape, pad = (bounds[-1], *field.rest), self.options.pad
        if sum(counts) == bounds[-1] and not (field.axis or pad or isinstance(column, list)):
            return _as_field(_elements(column).reshape(shape), field)  # it lies end to end already
        joined = np.empty(shape, field.filler.dtype)
        from_left = pad is not None and pad.side == "left"
        for row, count, start, end in zip(_rows(column), counts, bounds, bounds[1:]):
            tokens = np.moveaxis(row, field.axis, 0) if field.axis else row
            joined[start : start + count] = tokens[len(tokens) - count :] if from_left else tokens[:count]
            joined[start + count : end] = field.filler
        return _as_field(joined, field)

    def _finish(self, array: Array) -> Any:
        return array if self.options.numpy else elements.to_tensor(array, array.dtype.name)


def _bounds(lengths: Array) -> Array:
    return np.concatenate([[0], np.cumsum(lengths)])


def _as_field(array: Array, field: TokenField) -> Any:
    return array if field.dtype is None else elements.to_tensor(array, field.dtype)


def _elements(column: Any) -> Array:
    """A view of all that a dense or jagged column holds."""
    if isinstance(column, np.ndarray):
        return column
    from headrace.columns import nested

    return elements.from_tensor(nested.take_apart(column).values if nested.is_jagged(column) else column)


def _rows(column: Any) -> Iterator[Array]:
    if not elements.is_tensor(column):
        yield from column
        return
    from headrace.columns import nested

    if not nested.is_jagged(column):
        yield from _elements(column)
        return
    parts = nested.take_apart(column)
    yield from np.split(_elements(column), parts.starts[1:], parts.axis)

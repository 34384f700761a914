"""Between the padded batches that callers see and the unpadded cells that are stored."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

from headrace.errors import InvalidArgument, InvalidType

LENGTHS = "original_length"
Cells = dict[str, list[torch.Tensor]]


def to_cells(batch: Mapping[str, Any], unpad: bool = True) -> Cells:
    """One tensor for each row of each column, cut to the batch's `original_length` if it has one."""
    if not hasattr(batch, "items"):
        raise InvalidType(f"experience must be a dict of columns, not {type(batch).__name__}")
    cells = {name: _column(name, values) for name, values in batch.items()}
    lengths = cells.pop(LENGTHS, None)
    counts = {name: len(column) for name, column in cells.items()}
    if len(set(counts.values())) != 1:
        raise InvalidArgument(f"experience needs one or more columns with equally many rows, not {counts}")
    if lengths and unpad:
        flat, rows = torch.cat(lengths).flatten().tolist(), max(counts.values())
        if len(flat) != rows * len(cells):
            raise InvalidArgument(f"{LENGTHS} has {len(flat)} entries for {len(cells)} columns of {rows} rows")
        for position, name in enumerate(cells):
            cells[name] = cut(name, cells[name], flat[position * rows : (position + 1) * rows])
    return cells


def _column(name: str, values: Any) -> list[torch.Tensor]:
    try:
        rows = values.unbind() if isinstance(values, torch.Tensor) else values
        return [cell if cell.ndim else cell[None] for cell in map(torch.as_tensor, rows)]
    except (TypeError, ValueError, RuntimeError, IndexError) as error:
        raise InvalidType(f"column `{name}` must hold a tensor for each row: {error}") from None


def cut(name: str, column: list[torch.Tensor], lengths: list[int]) -> list[torch.Tensor]:
    for cell, length in zip(column, lengths):
        if not isinstance(length, int) or not 0 <= length <= len(cell):
            raise InvalidArgument(f"a row of `{name}` is {len(cell)} long, so its true length cannot be {length}")
    return [cell[:length] for cell, length in zip(column, lengths)]


def narrowed(cells: Cells) -> Cells:
    """int64 becomes int32."""
    result: Cells = {}
    for name, column in cells.items():
        result[name] = [cell.int() if cell.dtype == torch.int64 else cell for cell in column]
        if not all(small is cell or bool((small == cell).all()) for small, cell in zip(result[name], column)):
            raise InvalidType(f"the dock stores int64 as int32, and a value of `{name}` does not fit")
    return result


def padded(cells: Cells) -> dict[str, torch.Tensor]:
    batch = {name: pad_sequence(column, batch_first=True) for name, column in cells.items()}
    lengths = [len(cell) for column in cells.values() for cell in column]
    return {**batch, LENGTHS: torch.tensor(lengths, dtype=torch.int64)}


def pad_experience(batch: Mapping[str, Any], pad_id: int, multiple: int = 1) -> dict[str, torch.Tensor]:
    """Pads each column on the right to a multiple: integers with `pad_id`, and the rest with 0."""
    if not isinstance(multiple, int) or multiple < 1:
        raise InvalidArgument(f"multiple must be a whole number from 1, not {multiple!r}")
    result = {}
    for name, column in to_cells(batch).items():
        if not column:
            raise InvalidArgument("a batch with no rows cannot be padded")
        first, width = column[0], max(map(len, column))
        if not (name.endswith("_length") or name in ("age", "rollout_completed")):  # these hold one number a row
            width += -width % multiple
        fill = 0 if first.is_floating_point() or first.dtype == torch.bool else pad_id
        result[name] = first.new_full((len(column), width, *first.shape[1:]), fill)
        for row, cell in zip(result[name], column):
            row[: len(cell)] = cell
    return result

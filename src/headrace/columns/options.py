"""How a reader wants its values."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Literal

from headrace.errors import InvalidArgument, InvalidType


@dataclass(frozen=True)
class Pad:
    """Read jagged fields as dense ones, padded to the longest row of the batch."""

    value: float | Mapping[str, float] = 0  # for all fields, or by field; a field left out gets 0
    multiple: int = 1  # the padded length is rounded up to a multiple of this
    side: Literal["right", "left"] = "right"
    lengths: bool = True  # add an int64 `<field>_lengths` column for each padded field

    def __post_init__(self) -> None:
        _check_padding(self, "pad")
        if self.side not in ("right", "left"):
            raise InvalidArgument(f"a pad's side must be 'right' or 'left', not {self.side!r}")


@dataclass(frozen=True)
class Pack:
    """Lay the per-token fields of a batch end to end, in `batch.packed`.

    Args:
        multiple: Each sequence is padded to a multiple of this.
        value: The padding, for all fields or by field. A field that is left out gets 0.
        cp_rank: This reader's context-parallel rank.
        cp_size: Above 1, each sequence is padded to a multiple of `2 * cp_size` too, and cut into that many chunks.
            Only chunks `cp_rank` and `2 * cp_size - 1 - cp_rank` are read.
    """

    multiple: int = 1
    value: float | Mapping[str, float] = 0
    cp_rank: int = 0
    cp_size: int = 1

    def __post_init__(self) -> None:
        _check_padding(self, "pack")
        _check_whole(self, "pack", "cp_size", 1)
        _check_whole(self, "pack", "cp_rank", 0)
        if self.cp_rank >= self.cp_size:
            raise InvalidArgument(f"there is no context-parallel rank {self.cp_rank} among {self.cp_size}")

    @property
    def _unit(self) -> int:
        """What each padded length is a multiple of."""
        return self.multiple if self.cp_size == 1 else math.lcm(self.multiple, 2 * self.cp_size)


def value_for(value: float | Mapping[str, float], field: str) -> float:
    return value.get(field, 0) if isinstance(value, Mapping) else value


def _check_padding(options: Pad | Pack, what: str) -> None:
    if isinstance(options.value, Mapping):
        object.__setattr__(options, "value", dict(options.value))
    for value in options.value.values() if isinstance(options.value, Mapping) else [options.value]:
        if not isinstance(value, Real):
            raise InvalidType(f"a {what} value must be a number, not {value!r}")
    _check_whole(options, what, "multiple", 1)


def _check_whole(options: Pad | Pack, what: str, name: str, least: int) -> None:
    number = getattr(options, name)
    if not isinstance(number, Integral) or int(number) < least:
        raise InvalidArgument(f"a {what}'s {name} must be a whole number of at least {least}, not {number!r}")
    object.__setattr__(options, name, int(number))  # a narrow numpy integer would overflow


@dataclass(frozen=True)
class ReadOptions:
    numpy: bool = False  # arrays instead of tensors, without importing torch
    pad: Pad | None = None
    allow_pickle: bool = True
    jagged: bool = False  # dense cells of rank 1 or more come back as jagged tensors too
    own_dtypes: bool = False  # if all the cells read are empty, they keep the dtypes in which they were put

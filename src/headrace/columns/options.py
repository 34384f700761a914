"""How a reader wants its values."""

from __future__ import annotations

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
        if isinstance(self.value, Mapping):
            object.__setattr__(self, "value", dict(self.value))
        for value in self.value.values() if isinstance(self.value, Mapping) else [self.value]:
            if not isinstance(value, Real):
                raise InvalidType(f"a pad value must be a number, not {value!r}")
        multiple: object = self.multiple
        if not isinstance(multiple, Integral) or self.multiple < 1:
            raise InvalidArgument(f"a pad's multiple must be a whole number of at least 1, not {multiple!r}")
        if self.side not in ("right", "left"):
            raise InvalidArgument(f"a pad's side must be 'right' or 'left', not {self.side!r}")


@dataclass(frozen=True)
class ReadOptions:
    numpy: bool = False  # arrays instead of tensors, without importing torch
    pad: Pad | None = None
    allow_pickle: bool = True
    jagged: bool = False  # dense cells of rank 1 or more come back as jagged tensors too
    own_dtypes: bool = False  # if all the cells read are empty, they keep the dtypes in which they were put

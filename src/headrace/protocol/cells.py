"""What the ledger knows about values: their form and size, never their bytes.

`Form`, `Column` and `Write` are stored too, by position: add fields only at the end, with defaults.
"""

from __future__ import annotations

from typing import Annotated

from msgspec import Meta, Struct

from headrace.protocol.types import Natural
from headrace.settings import MAX_FIELDS

TENSOR = "tensor"  # raw C-order elements of a dtype that torch has, named as torch names it
ARRAY = "array"  # raw C-order elements that come back as numpy arrays
MIXED = "mixed"  # a field whose values differ in kind, rank or dtype; never the form of one write
VARIES = -1


class Form(Struct, frozen=True, array_like=True, gc=False):
    """How cells are laid out. Kinds other than the three above are opaque: no dtype, no shape."""

    kind: str
    dtype: str = ""
    shape: tuple[int, ...] = ()  # of one cell; VARIES where cells differ, or where a nested tensor is ragged
    listed: bool = False  # put as a list or a nested tensor, so it comes back jagged even if no axis varies

    @property
    def is_jagged(self) -> bool:
        return bool(self.shape) and (self.listed or VARIES in self.shape)

    @property
    def length_axis(self) -> int:
        """The axis that counts tokens."""
        return self.shape.index(VARIES) if VARIES in self.shape else 0


NO_VALUES = Form("none")  # of a field whose values have all gone


class Column(Struct, array_like=True, gc=False):
    """One field of one write. Its cells lie back to back in the write's blob, from `start`."""

    name: str
    form: Form
    sizes: int | list[int]  # bytes of every cell, or of each
    dims: list[int] = []  # for each cell in turn, its extent on each axis that VARIES
    start: int = 0

    @property
    def element_dtype(self) -> str:
        """Empty if the column has no elements: `torch.tensor([])` is float32 only by accident."""
        return self.form.dtype if (self.sizes if isinstance(self.sizes, int) else any(self.sizes)) else ""


class Write(Struct, array_like=True, omit_defaults=True):
    """The values of one call, and where their bytes lie."""

    columns: Annotated[list[Column], Meta(max_length=MAX_FIELDS)]
    nbytes: Natural = 0
    blob: Natural = 0
    stores: Annotated[list[int], Meta(max_length=8)] = []
    # The (offset, size) pairs of large values, which a store may have already. The ledger never sees these.
    buffers: list[int] = []


class Cells(Struct, array_like=True, gc=False):
    """One field of one read. Its distinct cells arrive back to back in one buffer."""

    name: str
    form: Form  # of the whole field, whichever rows are read
    sizes: list[int]  # bytes of each distinct cell
    dims: list[int] = []  # for each distinct cell in turn, its extent on each axis of `form` that VARIES
    # Each distinct cell's own form, with no axis that VARIES. Given if the field is MIXED, and if the cells are all
    # empty and may have been put in another dtype than the field's.
    forms: list[Form] | None = None
    picks: list[int] | None = None  # each row's cell, where rows share cells; else one cell a row, in order


def merge_forms(old: Form, new: Form) -> Form:
    """The form that covers both. Dtypes are the caller's concern."""
    if old == new:
        return old
    if old.kind != new.kind or len(old.shape) != len(new.shape):
        return Form(MIXED, old.dtype or new.dtype)
    shape = tuple(a if a == b else VARIES for a, b in zip(old.shape, new.shape))
    return Form(old.kind, old.dtype, shape, old.listed or new.listed)

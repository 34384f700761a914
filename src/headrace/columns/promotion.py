"""One dtype for tensors of several, where that changes no value. Importing this module imports torch."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np
import torch

from headrace.columns import elements

_FLOATS = {torch.bfloat16, torch.float16, torch.float32, torch.float64, torch.complex64, torch.complex128}
_INTEGERS: dict[torch.dtype, np.dtype[Any]] = {
    getattr(torch, name): dtype for dtype, name in elements.SHARED_NAMES.items() if dtype.kind in "biu"
}


def exact_dtype(rows: Sequence[torch.Tensor]) -> torch.dtype | None:
    """A dtype that holds every value of the rows, or None. Torch's own promotion would round large integers."""
    filled = [row for row in rows if row.numel()] or rows[:1]
    dtypes = {row.dtype for row in filled}
    if len(dtypes) == 1:
        return dtypes.pop()
    floats, integers = dtypes & _FLOATS, dtypes & _INTEGERS.keys()
    if floats | integers != dtypes:
        return None  # float8 and the like, which torch does not promote
    arrays = [elements.from_tensor(row) for row in filled if row.dtype in integers]
    largest = max((max(int(array.max()), -int(array.min())) for array in arrays), default=0)
    if not floats:
        wide = np.result_type(*(_INTEGERS[dtype] for dtype in integers))
        if wide.kind == "f":  # uint64 beside a signed dtype
            return torch.int64 if largest < 2**63 else None
        return next(dtype for dtype, same in _INTEGERS.items() if same == wide)
    narrowest = reduce(torch.promote_types, floats)
    for dtype in (narrowest, *(torch.promote_types(narrowest, wider) for wider in (torch.float32, torch.float64))):
        if largest <= 2 / torch.finfo(dtype).eps:  # up to here, a float holds every integer
            return dtype
    return None

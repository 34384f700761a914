"""Dtypes by name, and the moves between tensors, arrays and raw bytes that copy nothing.

All layout work is done on numpy arrays. A torch dtype that numpy lacks rides in an integer "carrier" of its size.
"""

from __future__ import annotations

import ast
import sys
from functools import cache, lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.lib.format import descr_to_dtype
from numpy.typing import NDArray

from headrace.errors import InvalidType

if TYPE_CHECKING:
    import torch

Array = NDArray[Any]

_INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
_SHARED: dict[str, np.dtype[Any]] = {
    name: np.dtype(name) for name in ("bool", *_INTEGERS, "float16", "float32", "float64", "complex64", "complex128")
}
SHARED_NAMES = {dtype: name for name, dtype in _SHARED.items()}  # the dtypes that both libraries have
_WIDE_CARRIERS = {"bfloat16": "int16", "bits16": "int16", "complex32": "int32", "bcomplex32": "int32"}

# Mantissa bits, exponent bias, and the codes that are not finite.
_FLOAT8 = {
    "float8_e4m3fn": (3, 7, {0x7F: np.nan, 0xFF: np.nan}),
    "float8_e4m3fnuz": (3, 8, {0x80: np.nan}),
    "float8_e5m2fnuz": (2, 16, {0x80: np.nan}),
    "float8_e5m3fnu": (3, 15, {0xFF: np.nan}),
}


def is_tensor(value: object) -> bool:
    loaded = sys.modules.get("torch")
    return loaded is not None and isinstance(value, getattr(loaded, "Tensor", ()))


@cache
def tensor_dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def array_dtype_name(dtype: np.dtype[Any]) -> str | None:
    """Torch's name, else the description that .npy files use. None if raw bytes and a name cannot rebuild it."""
    if dtype.metadata or dtype.hasobject or not dtype.itemsize:
        return None
    return SHARED_NAMES.get(dtype) or _describe(dtype)


@lru_cache(256)
def _describe(dtype: np.dtype[Any]) -> str | None:
    try:
        name = repr(dtype.descr if dtype.names else dtype.str)
        return name if array_dtype(name) == dtype else None
    except (TypeError, ValueError, SyntaxError):
        return None


@lru_cache(256)
def array_dtype(name: str) -> np.dtype[Any]:
    return _SHARED[name] if name in _SHARED else descr_to_dtype(ast.literal_eval(name))


@lru_cache(256)
def carrier(name: str) -> np.dtype[Any]:
    """The numpy dtype that holds the elements of the torch dtype of this name."""
    return _SHARED[name if name in _SHARED else _WIDE_CARRIERS.get(name, "uint8")]


def is_raw(tensor: torch.Tensor) -> bool:
    """Whether a dtype, a shape and elements say all there is to this tensor."""
    import torch

    return tensor.layout is torch.strided and not (tensor.is_quantized or tensor.is_meta or tensor.is_nested)


def plain_view(tensor: torch.Tensor) -> Array | None:
    """The quick way for most tensors: those that numpy can view as they are. None for any other."""
    if tensor.is_cpu and tensor_dtype_name(tensor.dtype) in _SHARED:
        try:
            return tensor.numpy()
        except (RuntimeError, TypeError):  # it needs a gradient, or is sparse, nested or conjugated
            pass
    return None


def from_tensor(tensor: torch.Tensor) -> Array:
    """The elements in their carrier, contiguous and in host memory: a view where they already are."""
    name = tensor_dtype_name(tensor.dtype)
    if name in _SHARED:
        return tensor.contiguous().numpy(force=True)
    import torch

    plain = tensor.detach().resolve_conj().resolve_neg()
    return plain.view(getattr(torch, carrier(name).name)).contiguous().numpy(force=True)


def to_tensor(array: Array, name: str) -> torch.Tensor:
    import torch

    tensor = torch.from_numpy(array)
    if name in _SHARED:
        return tensor
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise InvalidType(f"torch {torch.__version__} has no dtype {name!r}")
    return tensor.view(dtype)


def to_numpy(array: Array, name: str) -> Array:
    """Carried elements as numbers. Floats that numpy lacks are widened, which changes no value."""
    if name in _SHARED:
        return array
    flat = array.reshape(-1)
    wide: Array
    if name == "bfloat16":
        wide = (flat.astype(np.int32) << 16).view(np.float32)
    elif name == "complex32":
        wide = flat.view(np.float16).astype(np.float32).view(np.complex64)
    else:
        wide = _float8_values(name)[flat]
    return wide.reshape(array.shape)


@cache
def _float8_values(name: str) -> Array:
    codes = np.arange(256)
    if name == "float8_e5m2":  # the upper byte of a float16
        return (codes << 8).astype(np.uint16).view(np.float16).astype(np.float32)
    if name == "float8_e8m0fnu":
        return np.append(2.0 ** (codes[:-1] - 127), np.nan).astype(np.float32)
    if name not in _FLOAT8:
        raise InvalidType(f"numpy has nothing like the dtype {name}; read it as a tensor")
    bits, bias, special = _FLOAT8[name]
    sign = 0 if name.endswith("fnu") else 0x80  # the "u" is for unsigned
    exponent, fraction = (codes & ~sign) >> bits, codes % 2**bits / 2**bits
    values = np.where(codes & sign, -1, 1) * (fraction + (exponent > 0)) * 2.0 ** (np.maximum(exponent, 1) - bias)
    values[list(special)] = list(special.values())
    return np.asarray(values, np.float32)


def to_bytes(array: Array) -> memoryview:
    """The elements in C order: a view where they already are."""
    return array.ravel().view(np.uint8).data


def from_bytes(raw: Array, dtype: np.dtype[Any]) -> Array:
    """A flat view of bytes as elements, or a copy where a neighbouring cell has left them misaligned."""
    array = raw.view(dtype)
    return array if array.flags.aligned else array.copy()

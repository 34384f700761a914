"""Taking nested tensors apart and building them. Importing this module imports torch."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from functools import cache, lru_cache
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch


class Offsets(NamedTuple):
    tensor: torch.Tensor
    shortest: int
    longest: int
    models: dict[Any, torch.Tensor]  # a tensor built on these offsets, by the layout of its values


# By device and row lengths. Torch combines two jagged tensors only if they hold the very same offsets object.
SharedOffsets = dict[tuple[torch.device, tuple[int, ...]], Offsets]


class Jagged(NamedTuple):
    values: torch.Tensor
    axis: int  # of a row, and so of `values`
    starts: list[int]
    lengths: list[int]
    has_gaps: bool

    def row(self, index: int) -> torch.Tensor:
        return self.values.narrow(self.axis, self.starts[index], self.lengths[index])


def is_jagged(tensor: torch.Tensor) -> bool:
    """By type where it can be, since asking a jagged tensor for any attribute takes ten microseconds."""
    if type(tensor) is torch.Tensor:
        return False
    return (private_route_works() and type(tensor) is _nested_tensor_class()) or tensor.layout is torch.jagged


def take_apart(tensor: Any) -> Jagged:
    if private_route_works():
        values, axis = tensor._values, tensor._ragged_idx - 1
    else:
        values = tensor.values()
        axis = [isinstance(size, torch.SymInt) for size in tensor.shape].index(True) - 1
    offsets, lengths = tensor.offsets().numpy(force=True), tensor.lengths()
    spans = offsets[1:] - offsets[:-1] if lengths is None else lengths
    return Jagged(values, axis, offsets[:-1].tolist(), spans.tolist(), lengths is not None)


def unbind(tensor: torch.Tensor) -> tuple[list[torch.Tensor], int | None]:
    """The rows of a nested tensor, and their ragged axis if it is jagged."""
    if not is_jagged(tensor):
        return list(tensor.detach().unbind()) if tensor.size(0) else [], None
    parts = take_apart(tensor)
    return [parts.row(index) for index in range(len(parts.starts))], parts.axis


def jagged(values: torch.Tensor, lengths: Sequence[int], axis: int, shared: SharedOffsets) -> torch.Tensor:
    """A jagged tensor over `values`, which holds the rows joined along `axis`."""
    key = values.device, tuple(lengths)
    offsets = shared.get(key)
    if offsets is None:
        bounds = torch.from_numpy(np.fromiter(accumulate(lengths, initial=0), np.int64, len(lengths) + 1))
        bounds = bounds if values.is_cpu else bounds.to(values.device)
        offsets = shared[key] = Offsets(bounds, min(lengths, default=0), max(lengths, default=0), {})
    if not private_route_works():
        return _build_publicly(values, offsets, axis)
    layout = axis, values.shape, values.stride()
    if layout in offsets.models and _twins_work():
        return _build_twin(offsets.models[layout], values)
    tensor = offsets.models[layout] = _build_privately(values, offsets, axis)
    return tensor


def from_rows(rows: list[torch.Tensor], axis: int | None, shared: SharedOffsets) -> Any:
    """Rows that differ only on `axis` as a jagged tensor; with no axis, as a strided one."""
    if axis is None or not rows:
        return strided(rows)
    return jagged(torch.cat(rows, axis), [row.shape[axis] for row in rows], axis, shared)


def strided(rows: list[torch.Tensor], dtype: torch.dtype | None = None) -> Any:
    """Rows that differ on any axes as a strided nested tensor, or as they are if torch cannot nest their dtype."""
    try:
        return torch.nested.nested_tensor(rows, dtype=dtype)
    except RuntimeError:
        return rows


def select(tensor: torch.Tensor, indices: Sequence[int], shared: SharedOffsets) -> Any:
    if not is_jagged(tensor):
        rows = unbind(tensor)[0]
        return strided([rows[index] for index in indices], tensor.dtype)
    parts = take_apart(tensor)
    pieces = [parts.row(index) for index in indices] or [parts.values.narrow(parts.axis, 0, 0)]
    return jagged(torch.cat(pieces, parts.axis), [parts.lengths[index] for index in indices], parts.axis, shared)


def _build_publicly(values: torch.Tensor, offsets: Offsets, axis: int) -> torch.Tensor:
    return torch.nested.nested_tensor_from_jagged(
        values, offsets.tensor, jagged_dim=axis + 1, min_seqlen=offsets.shortest, max_seqlen=offsets.longest
    )


def _build_privately(values: torch.Tensor, offsets: Offsets, axis: int) -> torch.Tensor:
    tensor: Any = _nested_tensor_class()(values, offsets.tensor, _ragged_idx=axis + 1)
    # Given to the constructor, these would make it import the compiler, which takes seconds.
    compiler = sys.modules.get("torch._dynamo")
    mark = getattr(compiler, "mark_dynamic", None)
    tensor._metadata_cache = {
        "min_seqlen": _length_holder(offsets.shortest, mark),
        "max_seqlen": _length_holder(offsets.longest, mark),
    }
    return tensor  # type: ignore[no-any-return]


def _build_twin(model: Any, values: Any) -> torch.Tensor:
    """`model` over other values of the same layout. It skips symbolic arithmetic, half the constructor's time."""
    tensor: Any = torch.Tensor._make_wrapper_subclass(
        type(model), model._size, model._strides, 0, torch.contiguous_format, values.dtype, torch.jagged, values.device,
        False, False, "sizes", False, True, _dispatch_keys(), storage_size=values.untyped_storage().size(),
    )  # fmt: skip
    for twin, original in ((tensor, model), (values, model._values)):
        for name, state in vars(original).items():
            vars(twin)[name] = state.copy() if type(state) in (dict, set) else state
    tensor._values = values
    return tensor  # type: ignore[no-any-return]


@cache
def _dispatch_keys() -> Any:
    bindings: Any = torch._C
    return bindings.DispatchKeySet(bindings.DispatchKey.NestedTensor).add(bindings.DispatchKey.AutogradNestedTensor)


@cache
def _twins_work() -> bool:
    """Whether a twin is, in every way that can be seen, what this torch's constructor makes."""

    def make(tensor: Any) -> Any:
        state = {
            name: id(each) if isinstance(each, torch.Tensor) else repr(each) for name, each in vars(tensor).items()
        }
        keys = repr(torch._C._dispatch_keys(tensor))
        return state, keys, tensor.shape, tensor.stride(), tensor.dtype, tensor.layout, tensor.untyped_storage().size()

    try:
        offsets, values = Offsets(torch.tensor([0, 1, 4], device="cpu"), 1, 3, {}), torch.zeros(4, 2, device="cpu")
        twin = _build_twin(_build_privately(values.long(), offsets, 0), values)
        return bool(make(twin) == make(_build_privately(values, offsets, 0)))
    except Exception:
        return False


@cache
def _nested_tensor_class() -> Any:
    from torch.nested._internal.nested_tensor import NestedTensor

    return NestedTensor


@lru_cache(4096)
def _length_holder(length: int, mark_dynamic: Any) -> torch.Tensor:
    """Torch keeps a length as the shape of an empty tensor, marked so that compiled code is not tied to it."""
    with torch.inference_mode(False):  # later reads, which may train, get this same tensor
        holder = torch.empty(length, 0, device="cpu")
    if mark_dynamic:
        mark_dynamic(holder, 0)
    return holder


@cache
def private_route_works() -> bool:
    """Whether this torch's internals are as expected. They are several times faster than the public route."""
    try:
        values = torch.zeros(2, 4, device="cpu")
        offsets = torch.tensor([0, 1, 4], device="cpu")
        probe: Any = _build_privately(values, Offsets(offsets, 1, 3, {}), 1)
        return (
            probe.layout is torch.jagged
            and probe._values is values
            and probe.offsets() is offsets
            and probe._ragged_idx == 2
            and isinstance(probe.shape[2], torch.SymInt)
            and (probe._maybe_min_seqlen, probe._maybe_max_seqlen) == (1, 3)
        )
    except Exception:
        return False

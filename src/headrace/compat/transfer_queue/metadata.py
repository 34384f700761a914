"""A batch of rows named by index. What costs something for each row is built when first asked for."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from functools import cached_property
from types import MappingProxyType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.compat.transfer_queue import schema
from headrace.compat.transfer_queue.pieces import chunk_ranges, copy_of, united
from headrace.compat.transfer_queue.schema import Described, Schema
from headrace.compat.transfer_queue.values import row_count, same
from headrace.errors import InvalidArgument, InvalidType
from headrace.protocol.tags import Tags
from headrace.switch import releases


class BatchMeta:
    """Which rows and fields a batch has, with their tags and shapes, and no values."""

    _described: dict[str, Described]  # stands in for `field_schema` until that is built
    _all_ready: bool  # likewise for `production_status`
    _stored_tags: dict[int, Tags]  # by index, as the service last had them; never changed in place

    def __init__(
        self,
        global_indexes: Iterable[int] = (),
        partition_ids: Iterable[str] = (),
        field_schema: Mapping[str, Mapping[str, Any]] | None = None,
        production_status: Any = None,
        extra_info: Mapping[str, Any] | None = None,
        custom_meta: Sequence[Tags] | None = None,
        _custom_backend_meta: Sequence[Tags] | None = None,
    ) -> None:
        self.global_indexes = list(map(operator.index, global_indexes))
        self.partition_ids = list(partition_ids)
        self.extra_info: dict[str, Any] = dict(extra_info or {})
        self.field_schema = schema.select(field_schema or {})
        self._described, self._all_ready, self._stored_tags = {}, False, {}
        if production_status is not None:
            self.production_status = np.array(production_status, np.int8)
        if custom_meta:
            self.custom_meta = list(map(copy_of, custom_meta))
        if _custom_backend_meta:
            self._custom_backend_meta = list(map(copy_of, _custom_backend_meta))
        columns = {name: getattr(self, name) for name in _PER_ROW if name in vars(self)}
        for name, entry in self.field_schema.items():
            for part in (schema.SHAPES, schema.DTYPES):
                if entry.get(part) is not None:
                    columns[f"{part} of `{name}`"] = entry[part]
        for name, column in columns.items():
            if len(column) != self.size:
                raise InvalidArgument(f"Length mismatch: {name} has {len(column)} entries for {self.size} rows")

    @classmethod
    def _of(
        cls, partition: str, rows: list[int], described: dict[str, Described], ready: bool, tags: Iterable[Tags] = ()
    ) -> BatchMeta:
        """From a reply, whose lists it takes over."""
        meta = cls.__new__(cls)
        meta.global_indexes, meta.partition_ids, meta.extra_info = rows, [partition] * len(rows), {}
        meta._described, meta._all_ready, meta._stored_tags = described, ready, dict(zip(rows, tags))
        return meta

    @classmethod
    def empty(cls, extra_info: Mapping[str, Any] | None = None) -> BatchMeta:
        return cls(extra_info=extra_info)

    @cached_property
    def field_schema(self) -> Schema:
        described, self._described = self._described, {}
        return {name: schema.of_description(each, self.size) for name, each in described.items()}

    @cached_property
    def production_status(self) -> NDArray[np.int8]:
        return np.full(self.size, self._all_ready, np.int8)

    @cached_property
    def custom_meta(self) -> list[Tags]:
        return [copy_of(self._stored_tags.get(row, {})) for row in self.global_indexes]

    @cached_property
    def _custom_backend_meta(self) -> list[Tags]:
        return [{} for _ in self.global_indexes]

    def __getstate__(self) -> dict[str, Any]:
        state = dict(vars(self))
        if "production_status" in state:  # Ray would hand an array back read-only
            state["production_status"] = np.asarray(self.production_status).tolist()
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if "production_status" in state:
            self.production_status = np.array(state["production_status"], np.int8)

    def __repr__(self) -> str:
        return (
            f"BatchMeta(size={self.size}, field_names={self.field_names}, is_ready={self.is_ready}, "
            f"global_indexes={self.global_indexes}, extra_info={self.extra_info})"
        )

    @property
    def size(self) -> int:
        return len(self.global_indexes)

    def __len__(self) -> int:
        return len(self.global_indexes)

    @property
    def field_names(self) -> list[str]:
        return sorted(vars(self).get("field_schema", self._described))

    @property
    def is_ready(self) -> bool:
        return bool(self.size and np.all(self.production_status))

    @property
    def samples(self) -> Samples:
        return Samples(self)

    def get_dtypes(self, field_name: str) -> list[Any]:
        return schema.dtypes(self.field_schema[field_name], self.size)

    def get_shapes(self, field_name: str) -> list[Any]:
        return schema.shapes(self.field_schema[field_name], self.size)

    # Notes on the batch as a whole

    def get_extra_info(self, key: str, default: Any = None) -> Any:
        return self.extra_info.get(key, default)

    def set_extra_info(self, key: str, value: Any) -> None:
        self.extra_info[key] = value

    def update_extra_info(self, info_dict: Mapping[str, Any]) -> None:
        self.extra_info.update(info_dict)

    def has_extra_info(self, key: str) -> bool:
        return key in self.extra_info

    def remove_extra_info(self, key: str) -> Any:
        return self.extra_info.pop(key, None)

    def clear_extra_info(self) -> None:
        self.extra_info.clear()

    def get_all_extra_info(self) -> dict[str, Any]:
        return deepcopy(self.extra_info)

    # Tags

    def update_custom_meta(self, custom_meta: Sequence[Tags | None] | None) -> None:
        if custom_meta is None:
            return
        if len(custom_meta) != self.size:
            raise InvalidArgument(f"custom_meta has {len(custom_meta)} entries, which does not match {self.size} rows")
        for own, given in zip(self.custom_meta, custom_meta):
            own.update(given or {})

    def get_all_custom_meta(self) -> list[Tags]:
        return list(map(copy_of, self.custom_meta))

    def clear_custom_meta(self) -> None:
        self.custom_meta = [{} for _ in self.global_indexes]

    def _changed_tags(self) -> list[Tags] | None:
        """Only these go with a put, so that it undoes nobody's newer update."""
        if "custom_meta" not in vars(self):
            return None
        stored = (self._stored_tags.get(row, {}) for row in self.global_indexes)
        changed = [
            {name: value for name, value in tags.items() if name not in old or not same(value, old[name])}
            for tags, old in zip(self.custom_meta, stored)
        ]
        return changed if any(changed) else None

    def _tags_were_stored(self) -> None:
        self._stored_tags = dict(zip(self.global_indexes, self.get_all_custom_meta()))

    # Fields

    def add_fields(self, tensor_dict: Any, set_all_ready: bool = True) -> BatchMeta:
        if (count := row_count(tensor_dict)) != self.size:
            raise InvalidArgument(f"batch size mismatch: the metadata has {self.size} rows and the data {count}")
        self.field_schema.update({name: schema.of_column(column) for name, column in tensor_dict.items()})
        if set_all_ready:
            self._were_written({})
        return self

    def _were_written(self, described: Mapping[str, Described]) -> None:
        if "field_schema" in vars(self):
            self.field_schema.update({name: schema.of_description(each, self.size) for name, each in described.items()})
        else:
            self._described = {**self._described, **described}
        self._all_ready = True
        vars(self).pop("production_status", None)

    def select_fields(self, field_names: Iterable[str]) -> BatchMeta:
        chosen = self.copy()
        chosen.field_schema = {name: chosen.field_schema[name] for name in field_names if name in chosen.field_schema}
        return chosen

    def union(self, other: BatchMeta | None) -> BatchMeta:
        if not other or not self:
            return (other or self).copy()
        if releases.followed().union_adds_rows:
            own = set(self.global_indexes)
            added = [at for at, row in enumerate(other.global_indexes) if row not in own]
            return self.concat([self, other._select(added)])
        for name in ("global_indexes", "partition_ids"):
            if getattr(self, name) != getattr(other, name):
                raise InvalidArgument(f"{name} do not match, so these batches have no union")
        both = self.copy()
        both.field_schema.update(schema.select(other.field_schema))
        both.production_status &= other.production_status
        both.extra_info.update(copy_of(other.extra_info))
        both.update_custom_meta(other.get_all_custom_meta())
        both._custom_backend_meta = [a | b for a, b in zip(both._custom_backend_meta, other._custom_backend_meta)]
        both._stored_tags = {
            row: self._stored_tags.get(row, {}) | other._stored_tags.get(row, {}) for row in self.global_indexes
        }
        return both

    # Rows

    def _select(self, positions: Sequence[int]) -> BatchMeta:
        rows, stored = [self.global_indexes[at] for at in positions], self._stored_tags
        chosen = self._of("", rows, {}, self._all_ready, [stored.get(row, {}) for row in rows] if stored else ())
        chosen.partition_ids = [self.partition_ids[at] for at in positions]
        chosen.field_schema = schema.select(self.field_schema, positions)
        chosen.extra_info = dict(self.extra_info)
        if "production_status" in vars(self):
            chosen.production_status = np.asarray(self.production_status, np.int8)[list(positions)]
        for name in ("custom_meta", "_custom_backend_meta"):
            if name in vars(self):
                setattr(chosen, name, [copy_of(vars(self)[name][at]) for at in positions])
        return chosen

    def select_samples(self, sample_indices: Iterable[int]) -> BatchMeta:
        positions = list(map(operator.index, sample_indices))
        if positions and not 0 <= min(positions) <= max(positions) < self.size:
            raise InvalidArgument(f"sample indices must be in range [0, {self.size})")
        return self._select(positions)

    def __getitem__(self, item: int | slice) -> BatchMeta:
        if not isinstance(item, (int, np.integer, slice)):
            raise InvalidType(f"a BatchMeta is indexed by an int or a slice, not by a {type(item).__name__}")
        positions = range(self.size)[item]
        return self._select(positions if isinstance(positions, range) else [positions])

    def copy(self) -> BatchMeta:
        twin = self._select(range(self.size))
        twin.extra_info = copy_of(self.extra_info)
        return twin

    def reorder(self, indices: Iterable[int]) -> None:
        positions = list(map(operator.index, indices))
        if sorted(positions) != list(range(self.size)):
            raise InvalidArgument(f"indices must be a permutation of the {self.size} positions")
        vars(self).update(vars(self._select(positions)))

    def chunk(self, chunks: int) -> list[BatchMeta]:
        return list(map(self._select, chunk_ranges(self.size, chunks)))

    def chunk_by_partition(self) -> list[BatchMeta]:
        return list(map(self._select, self._positions_by_partition().values()))

    def _positions_by_partition(self) -> dict[str, list[int]]:
        positions: dict[str, list[int]] = {}
        for position, partition in enumerate(self.partition_ids):
            positions.setdefault(partition, []).append(position)
        return positions

    @classmethod
    def concat(cls, data: Iterable[BatchMeta | None], validate: bool = True) -> BatchMeta:
        pieces = list(filter(None, data))
        if not pieces:
            return cls.empty()
        for piece in pieces[1:] if validate else ():
            _require_same_fields(pieces[0], piece)
        joined = cls(
            [row for piece in pieces for row in piece.global_indexes],
            [partition for piece in pieces for partition in piece.partition_ids],
            schema.concat([(piece.field_schema, piece.size) for piece in pieces]),
            np.concatenate([piece.production_status for piece in pieces]),
            united(piece.extra_info for piece in pieces),
            [tags for piece in pieces for tags in piece.custom_meta],
            [notes for piece in pieces for notes in piece._custom_backend_meta],
        )
        joined._stored_tags = {row: tags for piece in pieces for row, tags in piece._stored_tags.items()}
        return joined


_PER_ROW = ("partition_ids", "production_status", "custom_meta", "_custom_backend_meta")


def _require_same_fields(one: BatchMeta, other: BatchMeta) -> None:
    if one.field_names != other.field_names:
        raise InvalidArgument(f"Field names do not match: {one.field_names} and {other.field_names}")
    for name, entry in one.field_schema.items():
        theirs = other.field_schema[name]
        if entry.get("dtype") != theirs.get("dtype") and schema.DTYPES not in entry | theirs:
            raise InvalidArgument(f"dtype mismatch in field `{name}`: {entry.get('dtype')} and {theirs.get('dtype')}")


class FieldView(Mapping[str, Any]):
    """One row's schema entry, read by key or, as older callers do, by attribute."""

    def __init__(self, entry: dict[str, Any]) -> None:
        vars(self).update(entry)

    def __getitem__(self, key: str) -> Any:
        return vars(self)[key]

    def __iter__(self) -> Iterator[str]:
        return iter(vars(self))

    def __len__(self) -> int:
        return len(vars(self))

    def __repr__(self) -> str:
        return repr(vars(self))


@dataclass(frozen=True)
class Sample:
    """A view of one row of a `BatchMeta`."""

    _meta: BatchMeta
    _position: int

    @property
    def global_index(self) -> int:
        return self._meta.global_indexes[self._position]

    @property
    def partition_id(self) -> str:
        return self._meta.partition_ids[self._position]

    @property
    def production_status(self) -> int:
        return int(self._meta.production_status[self._position])

    @property
    def custom_meta(self) -> Mapping[str, Any]:
        return MappingProxyType(self._meta.custom_meta[self._position])

    @property
    def fields(self) -> Mapping[str, FieldView]:
        entries = schema.select(self._meta.field_schema, [self._position])
        for entry in entries.values():
            entry["shape"] = schema.shapes(entry, 1)[0]
            entry.pop(schema.SHAPES, None)
            entry.pop(schema.DTYPES, None)
        return MappingProxyType({name: FieldView(entry) for name, entry in entries.items()})


class Samples(Sequence[Sample]):
    def __init__(self, meta: BatchMeta) -> None:
        self._meta = meta

    def __len__(self) -> int:
        return self._meta.size

    def __getitem__(self, item: Any) -> Any:
        found = range(len(self))[item]
        return [Sample(self._meta, at) for at in found] if isinstance(found, range) else Sample(self._meta, found)

    def __eq__(self, other: object) -> bool:
        """Older callers test for emptiness with `== []`."""
        return isinstance(other, (list, Samples)) and len(self) == len(other) and list(self) == list(other)

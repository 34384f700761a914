"""A batch of rows named by key."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from headrace.compat.transfer_queue.errors import Refused
from headrace.compat.transfer_queue.pieces import chunk_ranges, copy_of, united
from headrace.errors import InvalidArgument


@dataclass
class KVBatchMeta:
    """Keys with their tags, and no values. `fields=None` means all."""

    keys: list[str] = field(default_factory=list)
    tags: list[dict[str, Any]] = field(default_factory=list)
    partition_id: str | None = None
    fields: list[str] | None = None
    extra_info: dict[str, Any] | None = field(default_factory=dict)

    def __post_init__(self) -> None:
        if len(self.keys) != len(self.tags):
            raise InvalidArgument(f"keys and tags must have same length, not {len(self.keys)} and {len(self.tags)}")
        if len(set(self.keys)) < len(self.keys):
            raise InvalidArgument("Got duplicated keys")
        if self.fields is not None and len(set(self.fields)) < len(self.fields):
            raise InvalidArgument("Got duplicated fields")
        self.keys, self.tags = list(self.keys), list(map(copy_of, self.tags))
        self.fields = None if self.fields is None else list(self.fields)
        self.extra_info = copy_of(self.extra_info)

    @property
    def size(self) -> int:
        return len(self.keys)

    def __len__(self) -> int:
        return len(self.keys)

    def __str__(self) -> str:
        return f"KVBatchMeta(size={self.size}, field_names={self.fields}, extra_info={self.extra_info})"

    def _select(self, positions: Sequence[int]) -> KVBatchMeta:
        keys, tags = [self.keys[at] for at in positions], [self.tags[at] for at in positions]
        return KVBatchMeta(keys, tags, self.partition_id, self.fields, self.extra_info)

    def select_keys(self, keys_to_select: Sequence[str]) -> KVBatchMeta:
        if len(set(keys_to_select)) < len(keys_to_select):
            raise InvalidArgument("Contain duplicate keys")
        positions = {key: position for position, key in enumerate(self.keys)}
        if missing := [key for key in keys_to_select if key not in positions]:
            raise Refused(f"keys {missing} not found in current batch")
        return self._select([positions[key] for key in keys_to_select])

    def reorder(self, indexes: Sequence[int]) -> None:
        if len(indexes) != self.size:
            raise InvalidArgument(f"the number of indexes, {len(indexes)}, does not match the {self.size} keys")
        positions = [range(self.size)[index] for index in indexes]
        if len(set(positions)) < self.size:
            raise InvalidArgument("Contain duplicate indexes")
        self.keys, self.tags = [self.keys[at] for at in positions], [self.tags[at] for at in positions]

    def chunk(self, chunks: int) -> list[KVBatchMeta]:
        return list(map(self._select, chunk_ranges(self.size, chunks)))

    @classmethod
    def concat(cls, data: Iterable[KVBatchMeta | None]) -> KVBatchMeta:
        pieces = list(filter(None, data))
        if not pieces:
            return cls()
        first = pieces[0]
        for piece in pieces:
            if piece.fields is not None and set(piece.fields) != set(first.fields or ()):
                raise InvalidArgument(f"Field names do not match: {first.fields} and {piece.fields}")
            if piece.partition_id != first.partition_id:
                raise InvalidArgument(f"Partition do not match: {first.partition_id!r} and {piece.partition_id!r}")
        keys, tags = [key for piece in pieces for key in piece.keys], [tag for piece in pieces for tag in piece.tags]
        return cls(keys, tags, first.partition_id, first.fields, united(piece.extra_info for piece in pieces) or None)

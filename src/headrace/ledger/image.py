"""The ledger's state as plain records. Snapshots and checkpoints hold these: add fields only with defaults."""

from __future__ import annotations

from msgspec import Struct

from headrace.ledger.facts import Leased, SharePlan
from headrace.protocol.cells import Column, Form
from headrace.protocol.options import PartitionSettings
from headrace.protocol.replies import Done
from headrace.protocol.status import StoreStatus
from headrace.protocol.types import TagValue


class ChunkImage(Struct, array_like=True):
    blob: int
    column: Column
    count: int
    version: int | None


class FieldImage(Struct, omit_defaults=True):
    name: str
    form: Form | None
    chunks: list[ChunkImage] = []
    # Row, chunk and position of each segment, in the order of a row's segments.
    rows: list[int] = []
    chunk_of: list[int] = []
    position_of: list[int] = []
    open: list[int] = []
    families: list[Form] = []  # for each kind, dtype and rank that the field has had


class RowImage(Struct, array_like=True, omit_defaults=True, gc=False):
    """Sets of fields and tasks are positions in the partition's `sets`."""

    id: int
    key: str | None
    tags: dict[str, TagValue]
    done: int
    stamp: int | None
    first_fields: int
    first_version: int | None = None
    first_tags: dict[str, TagValue] | None = None
    emitted: bool = False
    state: int = 0
    heirs: int | None = 0  # None: all fields
    tries: int = 0


class GroupImage(Struct, array_like=True):
    id: int
    name: int | str | None
    rows: list[int]
    arrived: int
    closed: bool
    started: bool
    enrolled: int | None
    deadline: tuple[float, str] | None


class ShareImage(Struct, array_like=True):
    plan: SharePlan
    held: list[int]
    version: int
    had: list[tuple[int, int]]


class DealImage(Struct, array_like=True):
    index: int
    peers: int
    keep: bool
    retired: bool
    shares: list[ShareImage]


class DealerImage(Struct):
    ticket: str
    size: int
    next_index: int
    ends: dict[bytes, int]
    sessions: list[int]
    deals: list[DealImage]


class LeaseImage(Struct):
    terms: Leased  # with the rows that it still has
    held: list[int]
    masked: list[int]
    current: bool  # whether its global batch, if it has one, is still in progress


class TaskImage(Struct):
    name: str
    uses: dict[int, int]
    finished: int
    handed: int
    max_staleness_seen: int
    dealers: list[DealerImage]
    leases: list[LeaseImage]
    extends: bool


class PartitionImage(Struct):
    name: str
    instance: int
    settings: PartitionSettings
    version: int
    sealed: bool
    sets: list[list[int]]
    fields: list[FieldImage]
    written: list[str]
    rows: list[RowImage]
    tasks: list[TaskImage]
    groups: list[GroupImage]
    forbidden: list[tuple[int | str | None, str, float]]
    admitted: int | None
    step: tuple[int, int]
    closed_step: tuple[int, str] | None
    filter_ended: list[str]
    emitted_by: list[str]
    rows_put: int
    owed: float
    dropped: dict[str, int]
    dropped_groups: dict[str, int]
    lost: list[int | str]


class SessionImage(Struct):
    id: int
    worker: str
    last: dict[int, tuple[int, Done | None]]


class BlobImage(Struct, array_like=True):
    id: int
    homes: list[int]
    size: int


class Image(Struct):
    service: int
    next_row: int
    next_serial: int
    counters: dict[str, int]
    blobs: list[BlobImage]  # in a checkpoint, its packs, numbered from 1
    partitions: list[PartitionImage]
    sessions: list[SessionImage] = []
    stores: list[StoreStatus] = []
    loaded_at: int = 0

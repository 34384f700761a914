"""The ledger's state as plain records. Snapshots and checkpoints hold these: add fields only with defaults.

A run is the start and stop of consecutive row ids, at most MAX_RUN_ROWS of them.
"""

from __future__ import annotations

from typing import Any

from msgspec import Struct

from headrace.ledger.table.entries import AnyEntry, Departed, Had
from headrace.ledger.table.facts import Leased, Outcome, ShardPlan
from headrace.protocol.cells import Column, Form
from headrace.protocol.options import PartitionSettings
from headrace.protocol.status import StoreStatus
from headrace.protocol.types import TagValue

MAX_RUN_ROWS = 4096
LOST_BLOB = -1  # in place of a pack, for bytes of the past that went down with their store

Runs = list[tuple[int, int]]
TagList = list[dict[str, TagValue]]  # one for each row, or one for all


class Section(Struct, kw_only=True):
    """A record that may be large, and so is written piece by piece."""


class SavedChunk(Struct, array_like=True):
    blob: int
    column: Column
    count: int
    version: int | None

    def identity(self, field: str) -> tuple[str, int, int]:
        """A table, its archive and a mark's image may all list the same chunk."""
        return field, self.blob, self.column.start


class SavedField(Section, kw_only=True):
    name: str
    families: list[Form]  # for each kind, dtype and rank that the field has had
    cells: list[tuple[int, int, int, int, int]]  # a run, a position in `chunks`, and the rest of a `Placement`
    tails: list[tuple[int, int, int]]  # the row, chunk and position of each later segment
    chunks: list[SavedChunk]
    open: Runs


class SavedShard(Struct, array_like=True):
    plan: ShardPlan
    held: list[int]
    version: int
    masked: list[int]
    fetched_by: list[tuple[int, int]]


class SavedBatch(Struct, array_like=True):
    index: int
    peers: int
    keep: bool
    terms: dict[str, str]
    retired: bool
    shards: list[SavedShard]


class SavedSeries(Struct):
    name: str
    size: int
    next_index: int
    batches: list[SavedBatch]
    ends: dict[bytes, int] = {}
    sessions: list[int] = []
    players: dict[int, int] = {}


class SavedLease(Struct):
    terms: Leased  # with the rows that it still has
    held: list[int]
    fillers: list[int]
    current: bool  # whether its global batch, if it has one, is still known


class SavedTask(Section, kw_only=True):
    name: str
    done: Runs
    uses: list[tuple[int, int]]
    finished: int
    handed: int
    max_staleness_seen: int
    reads: list[tuple[str, ...]]
    extends: bool
    filter_ended: bool
    series: list[SavedSeries]
    leases: list[SavedLease]
    replay: list[Had] = []
    rewound_at: int = 0


class SavedPolicy(Section, kw_only=True):
    name: str
    state: Any
    by_id: list[tuple[int, int]]


class SavedRows(Section, kw_only=True):
    name: str
    settings: PartitionSettings
    sealed: bool
    rows: Runs
    emitted: Runs
    keys: list[tuple[int, str]]
    origins: list[tuple[int, int, tuple[str, ...], int | None]]
    stamps: list[tuple[int, int, int]]
    tags: list[tuple[int, int, TagList, TagList | None]]  # a run, its tags, and its first tags if those differ
    fields: list[SavedField]


class SavedPartition(SavedRows, kw_only=True):
    instance: int
    version: int
    peak: int = 0
    aside: Runs
    removed: Runs
    deleted: Runs
    replaced: list[tuple[str | None, int, int]]  # a field, and a run
    tasks: list[SavedTask]
    groups: list[tuple[int, int | str | None, int, bool]]  # id, name, rows that have arrived, and whether closed
    members: list[tuple[int, int, int]]  # a run, and its group
    deadlines: list[tuple[int, tuple[float, str]]]
    forbidden: list[tuple[int | str | None, tuple[str, float]]]
    closed_idle: bool
    policies: list[SavedPolicy]
    emitted_by: list[str]
    rows_put: int
    dropped: dict[str, int]
    dropped_groups: dict[str, int]
    lost: list[int | str]


class SavedArchive(SavedRows, kw_only=True):
    fates: list[tuple[int, int, float, str, str, bool]]  # a run, and its `Fate`
    members: list[tuple[int, int, int, int | str | None]]  # a run, and its group's id and name
    done: list[tuple[str, int, int]]  # a task, and a run
    uses: list[tuple[str, int, int]]  # a task, a row, and a count


class SavedMark(Struct):
    name: str
    image: bytes  # a `Snapshot` with nothing but partitions and versions, whose chunks name this one's blobs
    in_flight: list[Had]
    shift: int


class SavedPast(Section, kw_only=True):
    archives: list[SavedArchive]
    history: list[Departed]
    log: list[AnyEntry]
    overwritten: list[SavedField]  # for the entries of the log that name them by position
    marks: list[SavedMark]


class SavedSession(Struct):
    id: int
    worker: str
    last: dict[int, tuple[int, Outcome | None]]


class Snapshot(Section, kw_only=True):
    service: int  # this and the next come first in every format, which is how our files are told from others
    next_row: int
    format: int
    next_serial: int
    loaded_at: int
    counters: dict[str, int]
    history_bytes: int = 0
    partitions: list[SavedPartition]
    past: SavedPast | None = None
    blobs: list[tuple[int, list[int], int]]  # id, stores and size; in a checkpoint, its packs, numbered from 1
    sessions: list[SavedSession]
    stores: list[StoreStatus]

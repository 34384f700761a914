"""The ledger's state as plain records. Snapshots and checkpoints hold these: add fields only with defaults.

A run is the start and stop of consecutive row ids, at most MAX_RUN_ROWS of them.
"""

from __future__ import annotations

from typing import Any

from msgspec import Struct

from headrace.ledger.table.facts import Leased, Outcome, ShardPlan
from headrace.protocol.cells import Column, Form
from headrace.protocol.options import PartitionSettings
from headrace.protocol.status import StoreStatus
from headrace.protocol.types import TagValue

MAX_RUN_ROWS = 4096

Runs = list[tuple[int, int]]
TagList = list[dict[str, TagValue]]  # one for each row, or one for all


class Section(Struct, kw_only=True):
    """A record that may be large, and so is written piece by piece."""


class SavedChunk(Struct, array_like=True):
    blob: int
    column: Column
    count: int
    version: int | None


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


class SavedPolicy(Section, kw_only=True):
    name: str
    state: Any
    by_id: list[tuple[int, int]]


class SavedPartition(Section, kw_only=True):
    name: str
    instance: int
    settings: PartitionSettings
    version: int
    sealed: bool
    rows: Runs
    aside: Runs
    removed: Runs
    deleted: Runs
    emitted: Runs
    replaced: list[tuple[str | None, int, int]]  # a field, and a run
    keys: list[tuple[int, str]]
    origins: list[tuple[int, int, tuple[str, ...], int | None]]
    stamps: list[tuple[int, int, int]]
    tags: list[tuple[int, int, TagList, TagList | None]]  # a run, its tags, and its first tags if those differ
    fields: list[SavedField]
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
    partitions: list[SavedPartition]
    blobs: list[tuple[int, list[int], int]]  # id, stores and size; in a checkpoint, its packs, numbered from 1
    sessions: list[SavedSession]
    stores: list[StoreStatus]

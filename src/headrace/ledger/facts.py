"""Every change to the ledger's state. These are the journal's records: add fields only at the end, with defaults."""

from __future__ import annotations

from msgspec import Struct

from headrace.protocol.commands import NewRows, Write
from headrace.protocol.options import PartitionSettings
from headrace.protocol.replies import Done
from headrace.protocol.status import StoreStatus
from headrace.protocol.types import RowTags


class Fact(Struct, tag=True, array_like=True):
    pass


class PartitionFact(Fact):
    partition: str


class Configured(PartitionFact):
    settings: PartitionSettings
    instance: int


class Added(PartitionFact):
    first: int
    rows: NewRows
    write: Write | None
    emitter: str | None = None
    finished_by: list[str] = []
    group: int | None = None  # an existing group that all the rows join


class Wrote(PartitionFact):
    rows: list[int]  # distinct negative numbers stand for cells that no row gets
    write: Write
    version: int | None
    append: bool = False  # to cells that stay open


class CellsClosed(PartitionFact):
    rows: list[int]
    fields: list[str]


class Erased(PartitionFact):
    rows: list[int]
    fields: list[str]


class Tagged(PartitionFact):
    rows: list[int]
    tags: RowTags
    replace: bool = False


class Succeeded(PartitionFact):
    """Emitted rows stand in for these, for any task that misses one of `fields` (None: any field) on them."""

    rows: list[int]
    fields: list[str] | None


class Finished(PartitionFact):
    task: str
    rows: list[int]
    skipped: str | None = None  # why the task will never see them


class Unfinished(PartitionFact):
    task: str | None
    rows: list[int] | None


class Removed(PartitionFact):
    rows: list[int]
    reason: str | None = None  # None for rows that were freed or deleted, not dropped
    groups: list[int] = []  # dropped whole


class Evicted(PartitionFact):
    rows: list[int]


class Regenerated(PartitionFact):
    rows: list[int]


class SetAside(PartitionFact):
    rows: list[int]


class GroupsClosed(PartitionFact):
    groups: list[int]
    forget: list[int | str] = []  # names of failed groups for which no more rows will come


class GroupsForbidden(PartitionFact):
    """Groups that failed before their first row came."""

    names: list[int | str]
    reason: str


class DeadlineSet(PartitionFact):
    groups: list[int]
    seconds: float
    reason: str


class Enrolled(PartitionFact):
    groups: list[int]


class StepClosed(PartitionFact):
    """The quota enrols no other group in this version, until this task comes back for more. None: it has."""

    task: str | None


class FilterEnded(PartitionFact):
    """The task's stream has ended without the rows that its filter left, so it will set no tags on them."""

    task: str


class Sealed(PartitionFact):
    pass


class Cleared(PartitionFact):
    pass


class Advanced(PartitionFact):
    version: int


class SharePlan(Struct, array_like=True):
    rows: list[int]
    fill: list[int] = []  # rows to repeat, masked, after `rows`
    micro: list[list[int]] | None = None
    masked: list[int] = []  # positions; fixed by the first fetch, so that peers agree


class Dealt(PartitionFact):
    task: str
    ticket: str
    index: int
    peers: int
    keep: bool
    shares: list[SharePlan]


class DealingEnded(PartitionFact):
    task: str
    ticket: str
    size: int
    index: int
    where: bytes


class WentOn(PartitionFact):
    """A stream has left behind a share that it gave back. `rows` return to the task, for a later global batch."""

    task: str
    index: int
    rank: int
    reader: tuple[int, int]  # session and peer
    rows: list[int]


class Dissolved(PartitionFact):
    task: str
    ticket: str


class Seat(Struct, array_like=True):
    ticket: str
    index: int
    rank: int
    peer: int
    masked: list[int] = []


class Leased(PartitionFact):
    lease: int
    session: int
    call: int
    task: str
    rows: list[int]
    version: int
    writes: tuple[str, ...] = ()
    partial: tuple[str, ...] = ()
    timeout: float | None = None
    seat: Seat | None = None


class Unleased(Fact):
    lease: int
    rows: list[int]
    how: str  # "committed", "extended", "dropped", "released", or one of BLAMED


BLAMED = frozenset({"failed", "worker died", "lease timed out"})
GIVEN_UP = BLAMED | {"released", "host went silent"}


class Answered(Fact):
    session: int
    slot: int
    call: int
    outcome: Done | None  # None: abandoned


class SessionOpened(Fact):
    session: int
    worker: str


class SessionClosed(Fact):
    session: int


class StoreJoined(Fact):
    store: StoreStatus


class BlobsLost(Fact):
    store: int
    blobs: list[int]
    store_too: bool = False


class Copied(Fact):
    blob: int
    store: int


class Loaded(Fact):
    image: bytes
    packs: list[Write]


AnyFact = (
    Configured | Added | Wrote | CellsClosed | Erased | Tagged | Succeeded | Finished | Unfinished | Removed
    | Regenerated | SetAside | GroupsClosed | GroupsForbidden | DeadlineSet | Enrolled | Sealed | Cleared | Advanced
    | Dealt | DealingEnded | Dissolved | Leased | Unleased | Answered | SessionOpened | SessionClosed | StoreJoined
    | BlobsLost | Copied | Evicted | Loaded | StepClosed | FilterEnded | WentOn
)  # fmt: skip

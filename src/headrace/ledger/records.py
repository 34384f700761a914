"""The things that the ledger keeps track of."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from msgspec import Struct

from headrace.ledger.facts import Leased, SharePlan
from headrace.protocol.replies import Done

if TYPE_CHECKING:
    from headrace.ledger.partition import Partition
    from headrace.ledger.views import Query, View

PRESENT, SET_ASIDE, DROPPED, DELETED = range(4)
NO_TAGS: dict[str, Any] = {}


class Caller(NamedTuple):
    """A slot has one call at a time, so the last outcome of each is enough to recognise a retry."""

    session: int
    slot: int
    call: int


class Origin(Struct, frozen=True, gc=False, array_like=True):
    """How a row began, shared by all rows of a put."""

    fields: int  # bits
    version: int | None
    emitted: bool


# A million of these must not weigh on the cycle collector. `Groups` breaks the row-group cycle by hand.
class Row(Struct, eq=False, gc=False):
    id: int
    key: str | None
    tags: dict[str, Any]  # replaced, never changed in place
    first_tags: dict[str, Any]
    origin: Origin
    ready: int  # a bit for each finished cell
    done: int  # a bit for each task that has finished it
    stamp: int | None  # the oldest
    group: Group | None = None
    state: int = PRESENT
    holds: int = 0  # leases and shares that keep its bytes readable, even after it is removed
    heirs: int = 0  # bits of the fields for which emitted rows stand in
    tries: int = 0
    tagged: int = 0  # the second in which it was added, or its tags last changed; see `Moves`

    @property
    def label(self) -> str:
        return f"row {self.id}" if self.key is None else f"key {self.key!r}"


class Group(Struct, eq=False, gc=False):
    id: int  # its first row's
    name: int | str | None
    rows: list[Row]
    arrived: int = 0
    closed: bool = False
    complete: bool = False  # closed, and finished by the generating task if there is one
    started: bool = False  # by the generating task; behind a gate, this is what costs credit
    enrolled: int | None = None  # the version in whose quota it is
    deadline: tuple[float, str] | None = None  # seconds, and the reason to give


@dataclass(eq=False)
class Session:
    id: int
    worker: str
    attached: bool = False
    leases: dict[int, Lease] = field(default_factory=dict)
    last: dict[int, tuple[int, Done | None]] = field(default_factory=dict)  # by slot


@dataclass(eq=False, slots=True)
class Lease:
    terms: Leased
    partition: Partition
    task: Task
    rows: dict[int, Row]  # not yet given back
    began: float
    share: Share | None = None
    masked_rows: Sequence[Row] = ()

    @property
    def session(self) -> int:
        return self.terms.session

    @property
    def version(self) -> int:
        return self.terms.version

    def owns(self, row: Row) -> bool:
        """False once the row was dropped, regenerated or finished by a peer."""
        return self.task.held.get(row.id) is (self.share or self)


@dataclass(eq=False)
class Share:
    """One rank's part of a global batch, reserved until that rank finishes it."""

    deal: Deal
    plan: SharePlan
    rows: list[Row]  # its own, then those that fill it up
    left: int  # rows that are still to be finished
    version: int
    had: list[tuple[int, int]] = field(default_factory=list)  # (session, peer) of everyone who fetched it
    readers: int = 0  # leases on it now
    session = 0  # so that it is nobody's own lease

    @property
    def own_rows(self) -> list[Row]:
        return self.rows[: len(self.plan.rows)]


@dataclass(eq=False)
class Deal:
    dealer: Dealer
    index: int
    peers: int
    keep: bool
    shares: list[Share] = field(default_factory=list)
    retired: bool = False


@dataclass(eq=False)
class Dealer:
    """One series of global batches."""

    size: int
    deals: dict[int, Deal] = field(default_factory=dict)
    next_index: int = 0
    ends: dict[bytes, int] = field(default_factory=dict)  # by filter, since one may end where another goes on
    sessions: set[int] = field(default_factory=set)  # that have taken part


@dataclass(eq=False)
class Task:
    name: str
    bit: int
    max_uses: float = 1
    held: dict[int, Lease | Share] = field(default_factory=dict)  # by row id
    uses: dict[int, int] = field(default_factory=dict)  # of rows that will be replayed
    dealers: dict[str, Dealer] = field(default_factory=dict)  # by ticket
    views: dict[Query, View] = field(default_factory=dict)  # least recently used first
    leases: dict[int, Lease] = field(default_factory=dict)
    extends: bool = False  # whether it has been seen to, in which case the open cells are its own to close
    done_present: int = 0
    finished: int = 0
    handed: int = 0
    busy_seconds: float = 0.0
    wait_seconds: float = 0.0
    max_staleness_seen: int = 0


@dataclass(eq=False)
class Counter:
    """A version, which several partitions may share."""

    value: int = 0
    partitions: dict[str, Partition] = field(default_factory=dict)

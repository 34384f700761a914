"""Reads stored records of any format, and puts a checkpoint in the place of all that the ledger has."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import msgspec
from msgspec.structs import replace

from headrace.errors import CorruptData, OutOfSpace
from headrace.ledger.commands.checks import check_write
from headrace.ledger.diagnostics.invariants import validate
from headrace.ledger.recovery import format1
from headrace.ledger.recovery.restoring import restore
from headrace.ledger.recovery.snapshot import Snapshot
from headrace.ledger.state import Partition, State
from headrace.ledger.table import facts
from headrace.ledger.table.past import Past
from headrace.protocol.cells import Write
from headrace.protocol.commands import Load

MAX_COUNT = 2**53  # so that sums and later steps stay within 64 bits

_MISTAKES = (AssertionError, LookupError, ValueError, TypeError, ArithmeticError, AttributeError, RecursionError)
_decode_facts = msgspec.msgpack.Decoder(list[facts.AnyFact]).decode


class _Header(msgspec.Struct):
    format: int = 1


def format_of(snapshot: bytes) -> int:
    return msgspec.msgpack.decode(snapshot, type=_Header).format


def decode(snapshot: bytes) -> Snapshot:
    try:
        if format_of(snapshot) == 1:
            snapshot = format1.upgrade_snapshot(snapshot)
        return msgspec.msgpack.decode(snapshot, type=Snapshot)
    except (msgspec.MsgspecError, *_MISTAKES) as error:
        raise CorruptData(f"the description of the rows cannot be read: {error}") from None


def decode_facts(record: bytes) -> list[facts.AnyFact]:
    """A journal that an earlier release began has records of both formats."""
    return _decode_facts(format1.upgrade_facts(record) if format1.is_facts(record) else record)


def load_checked(state: State, command: Load, service: int, max_rows: int | None) -> None:
    for pack in command.packs:
        check_write(state, None, pack, 0)
    snapshot = decode(command.snapshot)
    rows = sum(stop - start for partition in snapshot.partitions for start, stop in partition.rows)
    if max_rows is not None and rows > max_rows:  # a load replaces every row, so only its own count
        raise OutOfSpace(f"the checkpoint has {rows} rows, and max_rows is {max_rows}; raise max_rows")
    _rehearse(state, snapshot, command.packs, service)
    state.recorded.append(facts.Loaded(command.snapshot, command.packs))
    load(state, snapshot, command.packs, service)


def _rehearse(state: State, snapshot: Snapshot, packs: list[Write], service: int) -> None:
    """Raises if the load would go wrong halfway."""
    if [pack.nbytes for pack in packs] != [size for _, _, size in snapshot.blobs]:
        raise CorruptData("the checkpoint's data does not match its description")
    rehearsal, partitions = State(state.now), snapshot.partitions
    rehearsal.blobs.stores = {
        key: replace(store, stored_bytes=0, kept_bytes=0) for key, store in state.blobs.stores.items()
    }
    try:
        if snapshot.sessions or snapshot.stores or any(task.leases for each in partitions for task in each.tasks):
            raise ValueError("it is a snapshot")
        if not all(0 <= count < MAX_COUNT for count in _counts(snapshot)):
            raise ValueError("a count is out of range")
        if not all(0 <= v < 2**63 for v in (*snapshot.counters.values(), *(each.version for each in partitions))):
            raise ValueError("a version is out of range")
        if len({each.name for each in partitions}) < len(partitions):
            raise ValueError("a partition is there twice")
        restore(rehearsal, snapshot, packs, _shift(state, snapshot, service))
        validate(rehearsal)
    except (msgspec.MsgspecError, *_MISTAKES) as error:
        raise CorruptData(f"the checkpoint's description contradicts itself: {error!r}") from None


def _counts(snapshot: Snapshot) -> Iterator[int]:
    yield from (snapshot.next_row, snapshot.next_serial)
    for each in snapshot.partitions:
        yield from (each.rows_put, *each.dropped.values(), *each.dropped_groups.values())
        yield from (count for task in each.tasks for count in (task.finished, task.handed, *dict(task.uses).values()))
    for archive in snapshot.past.archives if snapshot.past else ():
        yield from (count for _, _, count in archive.uses)


def _shift(state: State, snapshot: Snapshot, service: int) -> int:
    """An id that this service has given to some other row must never name one of these."""
    ids = [entry[0] for each in snapshot.partitions for entries in (each.rows[:1], each.groups) for entry in entries]
    ids += [0] if snapshot.past else []
    return 0 if snapshot.service == service or min(ids, default=state.next_row) >= state.next_row else state.next_row


def load(state: State, snapshot: Snapshot, packs: list[Write], service: int) -> None:
    with replacing_partitions(state):
        state.past = Past(state.blobs, state.past.history_bytes)
        restore(state, snapshot, packs, _shift(state, snapshot, service))


@contextmanager
def replacing_partitions(state: State) -> Iterator[list[Partition]]:
    """Gives the old ones, which have been taken away. The body makes the new ones, and recounts the bytes."""
    state.free_all()
    old = [state.close(name) for name in list(state.partitions)]
    yield old
    instances = {partition.name: partition.instance for partition in old}
    state.loaded_at = state.next_serial
    for name, partition in state.partitions.items():
        # The same instance, so that streams go on over the new rows.
        partition.instance = instances.get(name, state.next_serial)
        state.next_serial += 1

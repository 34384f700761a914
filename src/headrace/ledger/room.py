"""Whether new rows may come in now. A store guards its own memory; this decides who waits when it is full."""

from __future__ import annotations

from collections import Counter

from headrace.errors import OutOfSpace, Sealed
from headrace.ledger.partition import Partition
from headrace.ledger.records import SET_ASIDE, Caller
from headrace.ledger.restoring import decode
from headrace.ledger.state import State
from headrace.protocol.commands import ReserveSpace
from headrace.settings import format_bytes


class Room:
    def __init__(self, state: State, max_rows: int | None) -> None:
        self.state = state
        self._max_rows = max_rows
        self._promised: dict[tuple[int, int], ReserveSpace] = {}  # by session and slot, until that slot's next call

    def promise(self, caller: Caller, admit: ReserveSpace) -> None:
        self._promised[caller.session, caller.slot] = admit

    def redeem(self, session: int, slot: int | None = None) -> None:
        if self._promised:
            self._promised = {k: v for k, v in self._promised.items() if k[0] != session or slot not in (None, k[1])}

    def obstacle(self, admit: ReserveSpace) -> str | None:
        """Why the put must wait, if it must. Raises if waiting cannot help."""
        partition = self.state.partitions.get(admit.partition)
        if partition and admit.rows:
            require_unsealed(partition)
        joining = _joining(partition, admit.rows, admit.groups, admit.repeat)
        for store in filter(None, map(self.state.blobs.stores.get, admit.stores)):
            budget = format_bytes(store.capacity_bytes)
            if admit.nbytes > store.capacity_bytes:
                raise OutOfSpace(
                    f"a put of {format_bytes(admit.nbytes)} is larger than the whole budget of {budget}: "
                    "split it, or raise capacity_bytes"
                )
            if store.spills or (joining and joining == admit.rows):
                continue
            # One that completes a group and starts another leaves half the overdraft to commits.
            limit = (store.capacity_bytes + store.ceiling_bytes) // 2 if joining else store.capacity_bytes
            used = store.stored_bytes + sum(a.nbytes for a in self._promised.values() if store.id in a.stores)
            if used + admit.nbytes > limit:
                return f"the store at {store.address} is full, with {format_bytes(used)} of {budget} in use"
        return None if joining else self._row_obstacle(partition, admit.rows)

    def holds_back(self, partition: Partition | None, rows: int, groups: list[int | str] | None, repeat: int) -> bool:
        return self._row_obstacle(partition, rows) is not None and not _joining(partition, rows, groups, repeat)

    def require_rows_fit(self, checkpoint: bytes) -> None:
        """A load replaces every row, so only its own count."""
        if self._max_rows is not None:
            rows = sum(row.state <= SET_ASIDE for each in decode(checkpoint).partitions for row in each.rows)
            if rows > self._max_rows:
                raise OutOfSpace(f"the checkpoint has {rows} rows, and max_rows is {self._max_rows}; raise max_rows")

    def _row_obstacle(self, partition: Partition | None, rows: int) -> str | None:
        if self._max_rows is not None:
            if rows > self._max_rows:
                raise OutOfSpace(f"a put of {rows} rows is larger than max_rows, which is {self._max_rows}")
            present = sum(len(each.rows) for each in self.state.partitions.values())
            if present + rows > self._max_rows:
                return f"the service is full, with {present} of {self._max_rows} rows"
        if partition is not None and (ratio := partition.settings.ratio) is not None:
            middle = ratio.samples_per_insert * ratio.min_rows
            # Always let rows in when the task could not take one more, or a large put would block both sides.
            starved = partition.unfinished(partition.task(ratio.task)) < max(ratio.min_rows, partition.last_take)
            starved = starved or partition.owed - partition.last_take < middle - ratio.slack
            if not starved and partition.owed + rows * ratio.samples_per_insert > middle + ratio.slack:
                return f"`{ratio.task}` is behind its ratio of {ratio.samples_per_insert:g} samples a row"
        return None


def require_unsealed(partition: Partition) -> None:
    if partition.sealed:
        raise Sealed(f"`{partition.name}` is sealed, so it takes no more puts")


def _joining(partition: Partition | None, rows: int, names: list[int | str] | None, repeat: int) -> int:
    """How many of the rows go to groups that have started to arrive."""
    if partition is None:
        return 0
    groups, size = partition.groups, partition.settings.group_size
    if names is not None:
        return sum(count for name, count in Counter(names).items() if name in groups.by_name)
    filling = groups.by_name.get(None)
    return min(rows, size - filling.arrived) if filling and size and not groups.own_size(repeat) else 0

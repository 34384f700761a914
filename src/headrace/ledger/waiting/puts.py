"""Puts that wait for room. They go in the order in which they came, so that small ones cannot starve a large one."""

from __future__ import annotations

from collections import OrderedDict
from dataclasses import dataclass, field
from itertools import takewhile

from headrace.ledger.commands.budget import MemoryBudget, Resource
from headrace.ledger.table.groups import GroupName
from headrace.ledger.waiting.waiters import Line, Queues, Waiter, Waiters, discard
from headrace.protocol.commands import ReserveSpace
from headrace.protocol.replies import Done

# A reader may need the later puts before it can free the room that the first one waits for. So they may pass it after
# a while, which doubles each time: in the end that is longer than any reader needs, and the first gets in.
PATIENCE_SECONDS, MAX_PATIENCE_SECONDS = 1.0, 64.0


@dataclass
class _OfPartition:
    next_row: int  # when they last looked
    restored: tuple[int, int]
    waiters: Line = field(default_factory=Line)
    by_group: dict[GroupName, dict[Waiter, None]] = field(default_factory=dict)


class Puts(Queues):
    def __init__(self, waiters: Waiters, budget: MemoryBudget) -> None:
        super().__init__(waiters)
        self.budget = budget
        self.by_partition: dict[str, _OfPartition] = {}
        self._patience: dict[Resource, float] = {}  # where some wait only because the first does
        self._passing = False

    def attempt(self, waiter: Waiter) -> Done | None:
        request, budget = waiter.command, self.budget
        obstacle = budget.obstacle(request, waiter.caller, -1 if self._passing else waiter.arrival)
        if obstacle is None:
            budget.reserve(waiter.caller, request)
            return Done()
        if waiter.place is None:
            own = self.by_partition.setdefault(request.partition, _OfPartition(self.state.next_row, self._restored()))
            own.waiters[waiter] = None
            for name in _group_names(request):
                own.by_group.setdefault(name, {})[waiter] = None
        if (resource := obstacle.resource) != waiter.place:
            self._leave_queue(waiter)
            self._join_queue(waiter, resource)
        self._be_patient(resource)
        return None

    def remove(self, waiter: Waiter) -> None:
        if waiter.place is not None:
            self._leave_queue(waiter)
            own = self.by_partition[waiter.command.partition]
            del own.waiters[waiter]
            for name in _group_names(waiter.command):
                discard(own.by_group, name, waiter)
            if not own.waiters:
                del self.by_partition[waiter.command.partition]

    def _join_queue(self, waiter: Waiter, resource: Resource) -> None:
        """One that comes from another queue goes ahead of the later puts here."""
        waiter.place, queue = resource, self.budget.queues.setdefault(resource, OrderedDict())
        later = list(takewhile(lambda caller: queue[caller] > waiter.arrival, reversed(queue)))
        if len(later) == len(queue):
            self._patience.pop(resource, None)
        queue[waiter.caller] = waiter.arrival
        for caller in reversed(later):
            queue.move_to_end(caller)

    def _leave_queue(self, waiter: Waiter) -> None:
        if (resource := waiter.place) is not None:
            if next(iter(self.budget.queues[resource])) == waiter.caller:
                self._patience.pop(resource, None)
                self.state.timers.cancel(("patience", resource))
                self.budget.relieved.add(resource)
            discard(self.budget.queues, resource, waiter.caller)

    def _be_patient(self, resource: Resource) -> None:
        if resource not in self._patience:
            self._patience[resource] = PATIENCE_SECONDS
            self.state.timers.set(("patience", resource), self.state.now + PATIENCE_SECONDS)

    def let_others_pass(self, resource: Resource) -> None:
        patience = self._patience[resource] = min(2 * self._patience[resource], MAX_PATIENCE_SECONDS)
        self.state.timers.set(("patience", resource), self.state.now + patience)
        self._passing = True
        try:
            for caller in list(self.budget.queues[resource])[1:]:
                self.waiters.retry(self.waiters.all[caller])
        finally:
            self._passing = False

    def wake(self, name: str) -> None:
        """Rows of a group that has begun need not wait, and none can go into a sealed partition."""
        own, partition = self.by_partition.get(name), self.state.partitions.get(name)
        if own is None or partition is None:
            return
        new, own.next_row = range(own.next_row, self.state.next_row), self.state.next_row
        restored, own.restored = own.restored != self._restored(), self._restored()
        groups = partition.groups
        begun = [each.name for each in groups.of(new) if each.id >= new.start and groups.by_name.get(each.name) is each]
        lines = [own.waiters] if partition.sealed or restored else [own.by_group.get(name, ()) for name in begun]
        for waiter in dict.fromkeys(waiter for line in lines for waiter in line):
            self.waiters.retry(waiter)

    def _restored(self) -> tuple[int, int]:
        """Changes whenever old groups may have come back."""
        return self.state.loaded_at, self.state.rewinds

    def admit(self) -> None:
        """Lets in those at the front of every queue whose resource has grown."""
        budget, stores = self.budget, self.state.blobs.relieved
        budget.relieved.update((kind, store) for store in stores for kind in ("store", "overdraft"))
        stores.clear()
        while budget.relieved:
            resource = min(budget.relieved, key=str)  # any fixed order
            budget.relieved.remove(resource)
            if queue := budget.queues.get(resource):
                self.waiters.retry(self.waiters.all[next(iter(queue))])


def _group_names(request: ReserveSpace) -> set[GroupName]:
    return {None} if request.groups is None else {*request.groups}

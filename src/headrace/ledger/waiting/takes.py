"""Takes that wait for rows, or for their partition."""

from __future__ import annotations

import heapq
from functools import partial

from headrace.ledger.commands import take as taking
from headrace.ledger.commands.grant import TakeCall
from headrace.ledger.ready.backlog import Backlog
from headrace.ledger.waiting.lines import BacklogLines
from headrace.ledger.waiting.samplers import Samplers
from headrace.ledger.waiting.waiters import Line, Queues, Waiter, Waiters, discard
from headrace.protocol.commands import Take
from headrace.protocol.replies import Ended, Granted, Reply


class Takes(Queues):
    def __init__(self, waiters: Waiters, samplers: Samplers) -> None:
        super().__init__(waiters)
        self._samplers = samplers
        self.early: dict[str, dict[Waiter, None]] = {}  # by the partition, which does not exist yet
        self.by_partition: dict[str, dict[Backlog, BacklogLines]] = {}
        self._awake: dict[str, dict[BacklogLines, None]] = {}
        self._behind: dict[BacklogLines, None] = {}

    def attempt(self, waiter: Waiter) -> Reply | None:
        take: Take = waiter.command
        call = waiter.call
        if call is None or call.index.discarded:
            partition = self.state.partitions.get(take.partition)
            instance = take.instance if call is None or take.outlasts_clear else call.partition.instance
            if instance is not None and (partition is None or partition.instance != instance):
                return Ended()  # cleared under the caller
            self._unfile(waiter)
            if partition is None:
                waiter.call = None
                self.early.setdefault(take.partition, {})[waiter] = None
                return Granted(0, [], 0, 0) if take.poll else None
            index = taking.index_for(partition, take)
            call = waiter.call = TakeCall(self.state, partition, index, waiter.caller, take, waiter.began)
        reply = None
        try:
            reply = self._samplers.attempt(waiter) if take.sampler else taking.attempt(call)
            if reply is None and take.poll and not take.sampler:
                reply = Granted(0, [], call.partition.version, call.partition.instance)
            return reply
        finally:
            if reply is None:
                self._file(waiter, call)

    def _file(self, waiter: Waiter, call: TakeCall) -> None:
        if waiter.place is None:
            own, backlog = self.by_partition.setdefault(call.partition.name, {}), call.index.backlog
            if backlog not in own:
                own[backlog] = BacklogLines(call.partition, backlog)
                self._keep_awake(own[backlog])
            waiter.place = own[backlog]
        waiter.place.add(waiter, call.index)

    def _keep_awake(self, lines: BacklogLines) -> None:
        self._awake.setdefault(lines.partition.name, {})[lines] = None

    def _unfile(self, waiter: Waiter) -> None:
        if self.early:
            discard(self.early, waiter.command.partition, waiter)
        if (lines := waiter.place) is not None:
            waiter.place = None
            lines.remove(waiter)
            if not lines.waiters:
                if lines.backlog.wake is not None:
                    lines.backlog.wake()
                discard(self._awake, lines.partition.name, lines)
                discard(self.by_partition, lines.partition.name, lines.backlog)
                self._behind.pop(lines, None)

    def remove(self, waiter: Waiter) -> None:
        self._unfile(waiter)
        if waiter.command.sampler:
            self._samplers.remove(waiter)

    def wake(self, name: str) -> None:
        if name in self.early and name in self.state.partitions:
            for waiter in list(self.early[name]):
                self.waiters.retry(waiter)
        if name in self._awake:
            self._serve([lines for lines in self._awake[name] if not lines.behind])

    @property
    def busy(self) -> bool:
        return bool(self._behind or self.waiters.behind)

    def work(self) -> None:
        """One slice of catching up for a single take, and one for a backlog's lines."""
        if self.waiters.behind:
            waiter = next(iter(self.waiters.behind))
            self.waiters.retry(waiter)
            if waiter not in self.waiters.behind and waiter.place is not None:
                self._look_again(waiter.place)
        if self._behind:
            del self._behind[lines := next(iter(self._behind))]
            self._serve([lines])

    def _look_again(self, lines: BacklogLines) -> None:
        lines.look_again()
        self._behind[lines] = None

    def _serve(self, backlogs: list[BacklogLines]) -> None:
        """The oldest waiter first, whatever its terms."""
        waiters, heap = self.waiters, list[tuple[int, int, Line]]()
        for lines in backlogs:
            heap += [(next(iter(line)).arrival, id(line), line) for line in lines.due()]
            if lines.behind:
                self._behind[lines] = None
        heapq.heapify(heap)
        while heap:
            line = heapq.heappop(heap)[2]
            if (first := next(iter(line), None)) is None or not waiters.is_waiting(first):
                continue
            if first not in waiters.behind and waiters.retry(first):
                line.pop(first, None)
                if line:
                    heapq.heappush(heap, (next(iter(line)).arrival, id(line), line))
            elif first in waiters.behind and len(line) > 1:  # however it leaves, the others must get their turn
                self._look_again(first.place)
        for lines in backlogs:
            if (session := lines.last_holder()) in waiters.by_session:
                for waiter in [each for each in waiters.by_session[session] if each.place is lines]:
                    waiters.retry(waiter)
            if lines.can_sleep:
                discard(self._awake, lines.partition.name, lines)
                lines.partition.indexes.sleep(lines.backlog, partial(self._keep_awake, lines))

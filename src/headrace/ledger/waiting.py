"""Calls that cannot be answered yet. Each is an entry here, answered by the change that it waits for."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import islice

from headrace.errors import Error, NotFound, Timeout
from headrace.ledger import explain, rules, taking
from headrace.ledger.lookup import find_task
from headrace.ledger.records import Caller
from headrace.ledger.room import Room
from headrace.ledger.sampling import Samplers
from headrace.ledger.state import State
from headrace.ledger.views import View
from headrace.protocol.commands import ReserveSpace, CallSampler, Take, Watch
from headrace.protocol.replies import Done, Ended, Failed, Granted, Reply, Watched
from headrace.protocol.status import Event


@dataclass(eq=False, slots=True)
class Waiter:
    caller: Caller
    command: Take | Watch | ReserveSpace | CallSampler
    began: float
    view: View | None = None
    declined: tuple[int, int, bool] | None = None  # the state in which its sampler last chose nothing


class Waits:
    def __init__(self, state: State, room: Room, sampler_names: tuple[str, ...]) -> None:
        self.state, self._room = state, room
        self.replies: list[tuple[Caller, Reply]] = []
        self.all: dict[Caller, Waiter] = {}
        self.admits: dict[Waiter, None] = {}
        self.samplers = Samplers(self, sampler_names)
        self.by_partition: dict[str, dict[Waiter, None]] = {}  # watches, and takes whose partition does not exist
        self._views: dict[str, dict[View, None]] = {}  # those that have waiters

    def submit(self, caller: Caller, command: Take | Watch | ReserveSpace | CallSampler) -> None:
        if isinstance(command, Take):
            taking.check(command)
        self.cancel(caller)
        waiter = self.all[caller] = Waiter(caller, command, self.state.now)
        self.attempt(waiter)
        if caller not in self.all:
            return
        if isinstance(command, ReserveSpace):
            self.admits[waiter] = None
        elif not isinstance(command, CallSampler):
            self._file(waiter, command.partition)
        if command.timeout is not None:
            self.state.timers.set(("waiter", caller), self.state.now + command.timeout)

    def _file(self, waiter: Waiter, partition: str) -> None:
        if waiter.view is None:
            self.by_partition.setdefault(partition, {})[waiter] = None
        else:
            waiter.view.add_waiter(waiter)
            self._views.setdefault(partition, {})[waiter.view] = None

    def _unfile(self, waiter: Waiter, partition: str) -> None:
        view = waiter.view
        if view is not None and waiter in view.waiters:
            view.remove_waiter(waiter)
            if not view.waiters:
                _remove(self._views, partition, view)
        _remove(self.by_partition, partition, waiter)

    def cancel(self, caller: Caller) -> None:
        waiter = self.all.pop(caller, None)
        if waiter is None:
            return
        command, state = waiter.command, self.state
        if command.timeout is not None:
            state.timers.cancel(("waiter", caller))
        if isinstance(command, ReserveSpace):
            self.admits.pop(waiter, None)
        elif not isinstance(command, CallSampler):
            self._unfile(waiter, command.partition)
        self.samplers.forget(waiter)
        if (view := waiter.view) is not None and waiter.began < state.now:
            view.task.wait_seconds += state.now - waiter.began
            state.totals.task(view.task.name).wait_seconds += state.now - waiter.began
        if waiter.began < state.now and (event := self.event(waiter, ended=True)) is not None:
            state.remember(event)

    def event(self, waiter: Waiter, ended: bool) -> Event | None:
        """For the history: the wait of a take, of a put for room, or of a worker for a version."""
        command, state = waiter.command, self.state
        if isinstance(command, CallSampler) or (isinstance(command, Watch) and command.version is None):
            return None
        what = ("block" if isinstance(command, ReserveSpace) else "wait") + ("ed" if ended else "ing")
        task, worker = command.task if isinstance(command, Take) else None, state.worker(waiter.caller.session)
        return Event(state.now, what, command.partition, [], task=task or "", worker=worker, began=waiter.began)

    def answer(self, waiter: Waiter, reply: Reply) -> None:
        self.cancel(waiter.caller)
        self.replies.append((waiter.caller, reply))

    def attempt(self, waiter: Waiter) -> None:
        command = waiter.command
        try:
            reply: Reply | None = None
            if isinstance(command, Take):
                reply = self._take(waiter, command)
            elif isinstance(command, Watch):
                reply = self._watch(command)
            elif isinstance(command, CallSampler):
                self.samplers.enqueue(command.sampler, waiter)
            elif self._room.obstacle(command) is None:
                self._room.promise(waiter.caller, command)
                reply = Done()
        except Error as error:
            reply = Failed.of(error)
        if reply is not None:
            self.answer(waiter, reply)

    def _take(self, waiter: Waiter, take: Take) -> Reply | None:
        partition, view = self.state.partitions.get(take.partition), waiter.view
        if take.outlasts_clear and view is not None and view.partition is not partition:
            self._unfile(waiter, take.partition)
            view = waiter.view = None
            self._file(waiter, take.partition)
        instance = take.instance if view is None else view.partition.instance
        if instance is not None and (partition is None or partition.instance != instance):
            return Ended()  # cleared under the caller
        if partition is None:
            return Granted(0, [], 0, 0) if take.poll else None
        if view is None or view.partition is not partition or view.settings is not partition.settings:
            filed = waiter in self.by_partition.get(take.partition, ()) or view is not None
            self._unfile(waiter, take.partition)
            view = waiter.view = taking.view_for(partition, take)
            if filed:
                self._file(waiter, take.partition)
        if take.sampler is not None:
            return self.samplers.attempt(waiter, take, view)
        reply = taking.attempt(waiter.caller, take, view)
        if isinstance(reply, Ended) and view.where and view.exhausted():
            rules.end_filter(partition, view.task)
        return Granted(0, [], partition.version, partition.instance) if reply is None and take.poll else reply

    def _watch(self, watch: Watch) -> Watched | None:
        partition = self.state.partitions.get(watch.partition)
        if partition is None and watch.settings is not None:  # it was there when the wait began
            if watch.finished_by is not None:
                raise NotFound(f"`{watch.partition}` was cleared before `{watch.finished_by}` had finished it")
            shared = self.state.counters.get(watch.settings.versions or "")
            if shared is not None and watch.version is not None and shared.value >= watch.version:
                return Watched(shared.value, 0)
        if partition is None:
            return Watched(0, 0) if watch.changed_since not in (None, 0) else None
        if watch.version is not None and partition.version < watch.version:
            return None
        if watch.finished_by is not None:
            task = find_task(partition, watch.finished_by)
            if not partition.sealed or partition.unfinished(task):
                return None
        return None if partition.changes == watch.changed_since else Watched(partition.version, partition.changes)

    def wake(self, partition: str, everyone: bool = False) -> None:
        for view in list(self._views.get(partition, ())):
            passed = 0
            # A few at a time: usually the first takes all that there is, and the rest need no look.
            while (everyone or view.may_answer()) and (few := list(islice(view.waiters, passed, 2 * passed + 1))):
                for waiter in few:
                    if waiter in view.waiters:
                        self.attempt(waiter)
                passed += sum(waiter in view.waiters for waiter in few)
        for waiter in list(self.by_partition.get(partition, ())):
            self.attempt(waiter)

    def wake_homeless(self) -> None:
        """After an advance: a shared version outlives the partition through which it is awaited."""
        for partition in [name for name in self.by_partition if name not in self.state.partitions]:
            self.wake(partition)

    def wake_admits(self) -> None:
        for waiter in list(self.admits):
            self.attempt(waiter)

    def expire(self, caller: Caller) -> None:
        waiter = self.all[caller]
        seconds = round(waiter.command.timeout or 0, 2)  # a put's is what was left of the caller's
        self.answer(waiter, Failed.of(Timeout(f"after {seconds:g} s, {self.why(waiter)}")))

    def why(self, waiter: Waiter) -> str:
        command = waiter.command
        if isinstance(command, ReserveSpace):
            return explain.admit(self.state, command, self._room.obstacle(command) or "")
        if isinstance(command, Watch):
            return explain.watch(self.state, command)
        sampler = self.samplers.why(waiter)
        if isinstance(command, CallSampler):
            return sampler
        text = explain.take(self.state, command, waiter.view, waiter.caller.session)
        return "; ".join(filter(None, [text, sampler, self.why_puts_wait(command.partition)]))

    def why_puts_wait(self, partition: str) -> str:
        for waiter in self.admits:
            if isinstance(waiter.command, ReserveSpace) and waiter.command.partition == partition:
                return self.why(waiter)
        return ""


def _remove(index: dict[str, dict[Waiter, None]] | dict[str, dict[View, None]], name: str, item: object) -> None:
    members = index.get(name)
    if members is not None:
        members.pop(item, None)  # type: ignore[call-overload]
        if not members:
            del index[name]

"""What all the kinds of waiting call have in common."""

from __future__ import annotations

import itertools
from abc import ABC, abstractmethod
from collections import OrderedDict
from dataclasses import dataclass
from typing import Any

from headrace.errors import Error
from headrace.ledger.commands.grant import TakeCall
from headrace.ledger.commands.pick import Behind
from headrace.ledger.state import Caller, State
from headrace.protocol.commands import CallSampler, ReserveSpace, Take, Watch
from headrace.protocol.replies import Failed, Reply
from headrace.protocol.status import Event

# A take whose index is still catching up may well have its rows, so it gets this long past its timeout. A client
# waits a little longer than that for the answer.
CATCH_UP_SECONDS = 1.5


@dataclass(eq=False, slots=True)
class Waiter:
    caller: Caller
    command: Any
    queues: Queues
    began: float
    arrival: int
    place: Any = None  # where its queues have filed it
    call: TakeCall | None = None  # for a take whose partition exists
    deadline: float | None = None  # once it has a timer


Line = OrderedDict[Waiter, None]  # oldest first; unlike a dict, it stays quick when it is emptied from the front


class Queues(ABC):
    """Keeps the waiters of one kind."""

    def __init__(self, waiters: Waiters) -> None:
        self.waiters, self.state = waiters, waiters.state

    @abstractmethod
    def attempt(self, waiter: Waiter) -> Reply | None:
        """Returns the answer, or else makes sure that the waiter is filed."""

    @abstractmethod
    def remove(self, waiter: Waiter) -> None:
        """It may never have been filed."""


class Waiters:
    def __init__(self, state: State) -> None:
        self.state = state
        self.all: dict[Caller, Waiter] = {}
        self.by_session: dict[int, dict[Waiter, None]] = {}
        self.behind: dict[Waiter, None] = {}  # takes that wait only for their index to catch up
        self.replies: list[tuple[Caller, Reply]] = []
        self._arrivals = itertools.count()

    def submit(self, caller: Caller, command: Take | Watch | ReserveSpace | CallSampler, queues: Queues) -> None:
        self.cancel(caller)
        waiter = self.all[caller] = Waiter(caller, command, queues, self.state.now, next(self._arrivals))
        if not self.retry(waiter):
            self.by_session.setdefault(caller.session, {})[waiter] = None

    def retry(self, waiter: Waiter) -> bool:
        """Returns whether it has been answered."""
        self.behind.pop(waiter, None)
        try:
            reply = waiter.queues.attempt(waiter)
        except Behind:
            self.behind[waiter] = None
            self._set_timer(waiter, CATCH_UP_SECONDS)
            return False
        except Error as error:
            reply = Failed.of(error)
        if reply is not None:
            self.answer(waiter, reply)
        else:
            self._set_timer(waiter)  # only now, so that even a timeout of zero gets one whole attempt
        return reply is not None

    def _set_timer(self, waiter: Waiter, extra: float = 0.0) -> None:
        timeout = waiter.command.timeout
        if timeout is not None and waiter.deadline != (deadline := waiter.began + timeout + extra):
            waiter.deadline = deadline
            self.state.timers.set(("timeout", waiter.caller), deadline)

    def retry_line(self, line: Line) -> None:
        """If the first cannot be answered, nor can those behind it."""
        while line and self.retry(next(iter(line))):
            pass

    def is_waiting(self, waiter: Waiter) -> bool:
        return self.all.get(waiter.caller) is waiter

    def answer(self, waiter: Waiter, reply: Reply) -> None:
        self.cancel(waiter.caller)
        self.replies.append((waiter.caller, reply))

    def cancel(self, caller: Caller) -> None:
        waiter, state = self.all.pop(caller, None), self.state
        if waiter is None:
            return
        waiter.queues.remove(waiter)
        self.behind.pop(waiter, None)
        discard(self.by_session, caller.session, waiter)
        if waiter.deadline is not None:
            state.timers.cancel(("timeout", caller))
        if waiter.began < state.now:
            if waiter.call is not None:
                waiter.call.index.task.wait_seconds += state.now - waiter.began
                state.totals.task(waiter.call.index.task.name).wait_seconds += state.now - waiter.began
            if (event := self.event(waiter, ended=True)) is not None:
                state.history.add(event)

    def event(self, waiter: Waiter, ended: bool) -> Event | None:
        """For the history: the wait of a take, of a put for room, or of a worker for a version."""
        command, state = waiter.command, self.state
        if isinstance(command, CallSampler) or (isinstance(command, Watch) and command.version is None):
            return None
        what = ("block" if isinstance(command, ReserveSpace) else "wait") + ("ed" if ended else "ing")
        task, worker = command.task if isinstance(command, Take) else None, state.worker(waiter.caller.session)
        return Event(state.now, what, command.partition, (), task=task or "", worker=worker, began=waiter.began)


def discard(index: dict[Any, Any], key: object, member: object) -> None:
    """From a dict of dicts, which keeps no empty one."""
    if (members := index.get(key)) is not None:
        members.pop(member, None)
        if not members:
            del index[key]

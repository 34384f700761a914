"""Takes whose rows a user's sampler chooses. It runs elsewhere, and gets one question at a time."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from headrace.errors import Error, NotFound, SamplerError
from headrace.ledger import taking
from headrace.ledger.granting import describe_rows, grant
from headrace.ledger.lookup import near
from headrace.ledger.picking import first
from headrace.ledger.records import Caller
from headrace.ledger.views import View
from headrace.protocol.commands import CallSampler, NextSamplerRequest, Take
from headrace.protocol.replies import Answer, Ended, Failed, Granted, SamplerRequest, Reply

if TYPE_CHECKING:
    from headrace.ledger.waiting import Waiter, Waits


@dataclass
class _Asked:
    question: SamplerRequest
    waiter: Waiter
    situation: tuple[int, int, bool] | None
    at: float


@dataclass
class _Host:
    name: str
    session: int | None = None
    died: bool = False
    listener: Caller | None = None  # its call that awaits the next question
    asked: _Asked | None = None
    queue: dict[Waiter, None] = field(default_factory=dict)


def _situation(view: View) -> tuple[int, int, bool]:
    return view.changes, view.partition.version, view.exhausted()


class Samplers:
    def __init__(self, waits: Waits, names: tuple[str, ...]) -> None:
        self._waits = waits
        self._hosts = {name: _Host(name) for name in names}
        self._serial = itertools.count(1)

    def _host(self, name: str) -> _Host:
        if name not in self._hosts:
            raise NotFound(f"the service was started with no sampler `{name}`{near(name, self._hosts)}")
        return self._hosts[name]

    def attempt(self, waiter: Waiter, take: Take, view: View) -> Reply | None:
        host = self._host(take.sampler or "")
        if waiter in host.queue or (host.asked and host.asked.waiter is waiter):
            return None
        taking.prepare(view, take)
        enough = take.min_size if take.min_size is not None else max(take.batch_size or 1, take.min_ready)
        if (view.rows >= enough or (view.rows and view.exhausted())) and waiter.declined != _situation(view):
            self.enqueue(host.name, waiter)
            return None
        if take.poll:
            return describe_rows(view.partition, take, [])
        # Rows that the sampler leaves when no more can come are left for good.
        over = view.exhausted() and all(holder.session == waiter.caller.session for holder in view.task.held.values())
        return Ended() if over else None

    def enqueue(self, name: str, waiter: Waiter) -> None:
        host = self._host(name)
        if host.died:
            raise SamplerError(f"the process of sampler `{name}` has died")
        host.queue[waiter] = None
        self._ask(host)

    def forget(self, waiter: Waiter) -> None:
        for host in self._hosts.values():
            host.queue.pop(waiter, None)

    def _ask(self, host: _Host) -> None:
        if host.listener is None or not host.queue:
            return
        waiter = next(iter(host.queue))
        del host.queue[waiter]
        command, view, situation = waiter.command, waiter.view, None
        if isinstance(command, Take) and view is not None:
            units = first(view.pool, command.max_offered) if command.max_offered else sorted(view.ready)
            rows = [] if view.partition.dismantled else [row.id for unit in units for row in view.members(unit)]
            situation = _situation(view)
            question = SamplerRequest(
                next(self._serial), command.sampler_args, command.partition, view.task.name, command.batch_size, rows,
                final=situation[2],
            )  # fmt: skip
        else:
            question = SamplerRequest(next(self._serial), command.args if isinstance(command, CallSampler) else b"")
        host.asked = _Asked(question, waiter, situation, self._waits.state.now)
        self._waits.replies.append((host.listener, question))
        host.listener = None

    def listen(self, caller: Caller, command: NextSamplerRequest) -> None:
        host = self._host(command.sampler)
        asked, host.asked = host.asked, None
        host.session, host.died = caller.session, False
        if asked is not None and self._waits.all.get(asked.waiter.caller) is asked.waiter:
            reply: Reply | None
            try:
                reply = self._accept(host, asked, command) if command.answers == asked.question.id else None
            except Error as error:
                reply = Failed.of(error)
            if reply is None:
                self._waits.attempt(asked.waiter)
            else:
                self._waits.answer(asked.waiter, reply)
        host.listener = caller
        self._ask(host)

    def _accept(self, host: _Host, asked: _Asked, answer: NextSamplerRequest) -> Granted | Answer | None:
        """None: the take is to be looked at afresh."""
        take, view = asked.waiter.command, asked.waiter.view
        if answer.error is not None:
            raise SamplerError(f"sampler `{host.name}` failed: {answer.error}")
        if not isinstance(take, Take) or view is None:
            return Answer(answer.result)
        chosen = set(answer.rows)
        if len(chosen) < len(answer.rows):
            raise SamplerError(f"sampler `{host.name}` chose a row twice")
        if strangers := chosen.difference(asked.question.rows):
            raise SamplerError(f"sampler `{host.name}` chose row {min(strangers)}, which it was not offered")
        if not chosen and not answer.result:
            asked.waiter.declined = asked.situation
            return None
        if self._waits.state.partitions.get(take.partition) is not view.partition:
            return None
        taking.prepare(view, take)
        rows = [row for row in map(view.partition.rows.get, answer.rows) if row is not None]
        units = {row.group.id if row.group and view.query.whole_groups else row.id for row in rows}
        if len(rows) < len(chosen) or not units <= view.ready.keys():
            return None  # taken or removed while the sampler thought
        if {row.id for unit in units for row in view.members(unit)} != chosen:
            raise SamplerError(f"sampler `{host.name}` split a group, but the take asks for whole ones")
        granted = grant(asked.waiter.caller, take, view, rows) if rows else describe_rows(view.partition, take, [])
        granted.result = answer.result
        return granted

    def stop_listening(self, caller: Caller) -> None:
        for host in self._hosts.values():
            if host.listener == caller:
                host.listener = None

    def session_lost(self, session: int) -> None:
        for host in self._hosts.values():
            if host.session == session:
                waiters = [*([host.asked.waiter] if host.asked else []), *host.queue]
                host.died, host.listener, host.asked = True, None, None
                for waiter in waiters:
                    if self._waits.all.get(waiter.caller) is waiter:
                        failure = SamplerError(f"the process of sampler `{host.name}` has died")
                        self._waits.answer(waiter, Failed.of(failure))

    def why(self, waiter: Waiter) -> str:
        for host in self._hosts.values():
            if host.asked and (host.asked.waiter is waiter or waiter in host.queue):
                seconds = self._waits.state.now - host.asked.at
                return f"sampler `{host.name}` has been busy with one question for {seconds:.1f} s"
            if waiter in host.queue:
                return f"the process of sampler `{host.name}` has not connected"
        return "the sampler chose none of them" if waiter.declined else ""

"""Clients that come and go, and calls that they give up on."""

from __future__ import annotations

from msgspec.structs import replace

from headrace.errors import InvalidArgument
from headrace.ledger.commands.commit import give_back
from headrace.ledger.commands.lookup import find_rows
from headrace.ledger.state import Caller, State
from headrace.ledger.table import facts

RETRY_MEMORY_SECONDS = 900.0  # how long the outcomes of a lost client are kept, should it return and retry


def attach(state: State, session: int, worker: str) -> None:
    if session not in state.sessions:
        state.record(facts.SessionOpened(session, worker))
    state.sessions[session].attached = True
    state.timers.cancel(("session", session))
    state.timers.cancel(("forget", session))


def detach(state: State, session: int, how: str) -> None:
    known = state.sessions[session]
    known.attached = False
    for lease in list(known.leases.values()):
        give_back(state, lease, how)
    for slot, (call, _) in list(known.last.items()):
        _undo_finish(state, Caller(session, slot, call))
    if how == "released" or not known.last:
        state.record(facts.SessionClosed(session))
    else:
        state.timers.set(("forget", session), state.now + RETRY_MEMORY_SECONDS)


def earlier_outcome(state: State, caller: Caller) -> facts.Outcome | None:
    """What the call did, if this is a retry of one that took effect."""
    call, outcome = state.sessions[caller.session].last.get(caller.slot, (-1, None))
    if caller.call > call:
        return None
    if caller.call < call or outcome is None:
        raise InvalidArgument("this call was abandoned")
    return outcome


def abandon(state: State, caller: Caller) -> None:
    session = state.sessions[caller.session]
    for lease in [lease for lease in session.leases.values() if lease.terms.call == caller.call]:
        give_back(state, lease, "released")
    if _undo_finish(state, caller) or session.last.get(caller.slot, (-1, None))[0] < caller.call:
        state.record(facts.Answered(*caller, None))  # the call itself may still be on its way


def confirm(state: State, caller: Caller) -> None:
    if (outcome := _unconfirmed(state, caller)) is not None:
        state.record(facts.Answered(*caller, replace(outcome, rows=[], unconfirmed=None)))


def _unconfirmed(state: State, caller: Caller) -> facts.Outcome | None:
    call, outcome = state.sessions[caller.session].last.get(caller.slot, (-1, None))
    return outcome if call == caller.call and outcome is not None and outcome.unconfirmed else None


def _undo_finish(state: State, caller: Caller) -> bool:
    """Makes due again the rows that a take finished for a caller who never had them."""
    if (outcome := _unconfirmed(state, caller)) is None or outcome.unconfirmed is None:
        return False
    name, task = outcome.unconfirmed
    if name in state.partitions and (rows := find_rows(state.partitions[name], outcome.rows, missing_ok=True)):
        state.record(facts.Unfinished(name, task, rows))
    confirm(state, caller)  # so that it is undone only once; a retry takes afresh
    return True

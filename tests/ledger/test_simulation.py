from collections import Counter

import pytest

from headrace.ledger import facts, machine, partition, state, waiting
from headrace.ledger.fields import Field
from tests.ledger.simulation import simulate


def test_the_promises_hold_through_delays_duplicates_crashes_and_restarts():
    happened = sum((simulate(seed) for seed in range(24)), Counter())
    # Or the simulation would pass by never reaching the hard cases.
    hard = (facts.Regenerated, facts.SetAside, facts.Dealt, facts.Enrolled, facts.Loaded, facts.BlobsLost)
    assert all(happened[kind.__name__] for kind in hard)


def forget_to_finish(self, task, rows, skipped):
    self.hand_back(task, rows)


def forget_outcomes(state, fact):
    pass


def journal_no_tags(self, fact):
    self.apply(fact)
    if not isinstance(fact, facts.Tagged):
        self.recorded.append(fact)


PLANTED = {
    "a commit that does not finish its rows": lambda patch: patch.setattr(
        partition.Partition, "finish", forget_to_finish
    ),
    "a retry that is applied again": lambda patch: patch.setitem(state._ON_STATE, facts.Answered, forget_outcomes),
    "a waiter that is never woken": lambda patch: patch.setattr(waiting.Waits, "wake", lambda *_, **__: None),
    "a stale row that is handed out": lambda patch: patch.setattr("headrace.ledger.taking.tidy", lambda *_: None),
    "a dead worker that keeps its lease": lambda patch: patch.setattr(machine.rules, "revoke", lambda *_: None),
    "a shared cell that is freed early": lambda patch: patch.setattr(Field, "_last_sharer", lambda *_: True),
    "bytes that are never freed": lambda patch: patch.setattr("headrace.ledger.blobs.Blobs.discard", lambda *_: None),
    "a change that misses the journal": lambda patch: patch.setattr(state.State, "record", journal_no_tags),
}


@pytest.mark.parametrize("bug", PLANTED)
def test_it_catches(bug, monkeypatch):
    PLANTED[bug](monkeypatch)
    with pytest.raises((AssertionError, KeyError)):
        for seed in range(24):
            simulate(seed)

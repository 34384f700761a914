"""A mistake of our own in the middle of a step. The service must never answer from state that its journal lacks."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import headrace
from headrace.settings import KIB, MIB
from tests.cluster.fleets import alive
from tests.faults.support import FAULTY_LEDGER, contents, kill, memory_in_use, rows, seen
from tests.support import eventually


@pytest.fixture(autouse=True)
def _faulty_ledger(at_start):
    at_start(FAULTY_LEDGER)


@pytest.mark.parametrize("word", ["FAIL", "BREAK"])
@pytest.mark.parametrize("call", ["put", "update", "commit"])
def test_a_failed_call_leaves_no_trace_before_a_restart_or_after(serve, tmp_path, call, word):
    service = serve(state_dir=tmp_path / "state")
    with headrace.connect(service.address) as client:
        train = client.partition("train")
        ids = train.put(rows([0, 1]))
        held = train.take("reward", ["n"], 2, numpy=True)
        before = seen(train)
        calls = {
            "put": lambda: train.put(rows([2, 3], MIB), tags={"note": word}),
            "update": lambda: train.update(ids, rows([4, 5], MIB), tags={"note": word}),
            "commit": lambda: held.commit({"y": np.ones((2, MIB), np.uint8)}, tags={"note": word}),
        }
        with pytest.raises(headrace.InternalError, match="on purpose"):
            calls[call]()
        assert seen(train) == before
        eventually(lambda: memory_in_use(client) < MIB)

        assert held.commit({"y": np.arange(2)}).skipped == []
        train.put(rows([6]))
        before = seen(train)
        kill(service)
        serve(state_dir=tmp_path / "state")
        assert seen(train) == before and before[0] == [0, 1, 6]


@pytest.mark.parametrize("journal", [True, False])
def test_calls_that_were_waiting_go_on_waiting_and_are_answered(serve, tmp_path, journal):
    service = serve(state_dir=tmp_path / "state" if journal else None, capacity_bytes=MIB)
    with ThreadPoolExecutor() as pool, headrace.connect(service.address) as client:
        train = client.partition("train")
        large = train.put(rows([0], 900 * KIB))
        version = pool.submit(train.wait_version, 1)
        taking = pool.submit(train.take, "update", ["n"], 1, where={"new": True}, numpy=True)
        putting = pool.submit(train.put, rows([1], 900 * KIB), tags={"new": True})
        eventually(lambda: client.status().waiting_puts and "update" in train.status().tasks)
        with pytest.raises(headrace.InternalError):
            train.update(large, tags={"note": "FAIL"})
        assert (client.status().waiting_puts, train.status().tasks["update"].waiters) == (1, 1)
        train.delete(large)
        train.advance()
        assert (putting.result(30), taking.result(30)["n"].tolist(), version.result(30)) == ([1], [1], 1)


def test_other_stores_and_workers_are_still_known_afterwards(serve, tmp_path):
    ledger = serve(state_dir=tmp_path / "state", store=False)
    serve(join=ledger.address)
    with headrace.connect(ledger.address) as client:
        train = client.partition("train")
        ids = train.put(rows([0, 1]))
        with headrace.connect(ledger.address) as worker:
            worker.partition("train").take("update", ["n"], 2, numpy=True)
            with pytest.raises(headrace.InternalError):
                train.update(ids, tags={"note": "FAIL"})
            status = client.status()
            assert (status.clients, [store.up for store in status.stores]) == (2, [True])
        train.put(rows([2]))
        assert train.take("update", ["n"], 3, numpy=True, timeout=30)["n"].tolist() == contents(train) == [0, 1, 2]


def test_without_a_journal_a_service_whose_state_is_damaged_stops(serve):
    service = serve()
    with headrace.connect(service.address) as client, pytest.raises(headrace.Unavailable):
        client.partition("train").put(rows([0]), tags={"note": "BREAK"})
    eventually(lambda: not alive(service.pid))


def test_a_failure_outside_any_call_stops_the_service_and_a_restart_has_every_row(serve, at_start, tmp_path):
    service = serve(state_dir=tmp_path / "state")
    with headrace.connect(service.address) as client:
        train = client.partition("train")
        train.put(rows([0, 1]))
        train.take("update", [], 2, numpy=True, lease_timeout=0.05)
        eventually(lambda: not alive(service.pid))
        at_start("")
        serve(state_dir=tmp_path / "state")
        assert train.take("update", ["n"], 2, numpy=True, timeout=30)["n"].tolist() == [0, 1]

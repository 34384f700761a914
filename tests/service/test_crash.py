"""SIGKILL of the ledger or a store, with a state folder and without."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pytest

import headrace
from headrace.protocol import commands
from headrace.protocol.replies import Done
from headrace.settings import KIB, MIB
from tests.faults.support import Raw, checked, contents, flip, kill, rows
from tests.support import eventually


@pytest.mark.parametrize("fsync", [False, True])
def test_acknowledged_work_survives(serve, tmp_path, fsync):
    service = serve(state_dir=tmp_path, fsync=fsync)
    with headrace.connect(service.address) as client:
        gate = headrace.Gate(groups_per_version=2, max_staleness=1)
        train = client.partition("train", group_size=2, tasks=["rollout", "update"], generator="rollout", gate=gate)
        train.put(rows(range(6)), tags=[{"source": "a"}] * 6, groups=["p", "p", "q", "q", "r", "r"])
        client.partition("large").put(rows([7], MIB))
        train.advance()
        train.take("rollout", ["n"], 4, whole_groups=True, numpy=True).commit({"reward": np.arange(4.0)})
        before = train.status()
    kill(service)

    with headrace.connect(serve(state_dir=tmp_path, fsync=fsync).address) as client:
        train = client.partition("train")
        after = train.status()
        assert (after.version, after.groups, after.gate, after.fields) == (1, 3, before.gate, before.fields)
        assert (after.gate.accepted > 0, contents(client.partition("large"))) == (True, [7])
        assert train.take("rollout", ["n"], 2, numpy=True)["n"].tolist() == [4, 5]
        batch = train.take("update", ["n", "x", "reward"], 4, numpy=True)
        assert (checked(batch), batch["reward"].tolist()) == ([0, 1, 2, 3], [0, 1, 2, 3])
        assert (batch.groups, batch.tags[0]) == (["p", "p", "q", "q"], {"source": "a"})


@pytest.mark.parametrize("transport", ["auto", "tcp"])
def test_clients_carry_on_with_their_leases_and_waits(serve, tmp_path, transport):
    service = serve(state_dir=tmp_path)
    with headrace.connect(service.address, transport=transport) as client, ThreadPoolExecutor() as pool:
        train = client.partition("train")
        train.put(rows([0, 1]))
        held = train.take("reward", ["n"], 2, numpy=True)
        waiting = pool.submit(train.take, "update", ["reward"], 2, numpy=True, timeout=60)
        eventually(lambda: "update" in (tasks := train.status().tasks) and tasks["update"].waiters)
        kill(service)
        committing = pool.submit(held.commit, {"reward": np.array([5, 6])})
        assert serve(state_dir=tmp_path).address == service.address
        assert committing.result().skipped == []
        assert waiting.result()["reward"].tolist() == [5, 6]


def test_a_put_that_waits_for_room_outlives_a_restart(serve, tmp_path):
    service = serve(state_dir=tmp_path, capacity_bytes=MIB)
    with headrace.connect(service.address) as client, ThreadPoolExecutor() as pool:
        train = client.partition("train")
        first = train.put(rows([0], 900 * KIB))
        putting = pool.submit(train.put, rows([1], 900 * KIB), timeout=60)
        eventually(lambda: client.status().waiting_puts)
        kill(service)
        serve(state_dir=tmp_path, capacity_bytes=MIB)
        eventually(lambda: client.status().waiting_puts or putting.done())
        train.delete(first)
        assert (putting.result(), contents(train)) == ([1], [1])


def test_a_call_whose_answer_was_lost_is_not_done_twice(serve, tmp_path):
    put, answers = commands.Put(partition="train", rows=commands.NewRows(3)), []
    for _ in range(2):
        service = serve(state_dir=tmp_path)
        with Raw(service) as anchor, Raw(service) as caller, headrace.connect(service.address) as client:
            anchor.hello("anchor", 7)
            caller.hello("caller", 7)
            answers.append((caller.ask(put), client.partition("train").count()))
            kill(service)
    assert answers == [(Done(3, 0), 3)] * 2


@pytest.mark.parametrize("between", ["nothing", "other takes", "restart", "load"])
def test_the_tasks_that_skip_an_emitted_row_do_not_depend_on_what_is_cached(serve, tmp_path, between):
    service, terms = serve(state_dir=tmp_path / "state"), {"numpy": True, "timeout": 0}
    with headrace.connect(service.address) as client:
        train = client.partition("train")
        train.put({"prompt": ["p"]})
        train.seal()
        train.take("filter", ["prompt"], 1, **terms).commit()
        train.take("log", [], 1, **terms).commit()
        if between == "other takes":
            for number in range(100):
                assert train.take("other", ["prompt"], 1, where={f"tag{number}": 1}, **terms) is None
        elif between == "restart":
            kill(service)
            serve(state_dir=tmp_path / "state")
        elif between == "load":
            client.save(tmp_path / "saved")
            client.load(tmp_path / "saved")
        train.take("agent", ["prompt"], 1, numpy=True, timeout=30).commit(emit={"turn": ["a"]})
        assert train.take("filter", ["prompt"], 1, **terms) is None
        assert train.take("log", ["turn"], 1, **terms)["turn"] == ["a"]


@pytest.mark.parametrize("restart", [False, True])
@pytest.mark.parametrize("confirmed", [False, True])
def test_a_take_without_a_lease_is_undone_if_its_caller_dies_before_it_confirms(serve, tmp_path, confirmed, restart):
    service = serve(state_dir=tmp_path)
    with headrace.connect(service.address) as client:
        train = client.partition("train")
        train.put(rows([0, 1]))
        with Raw(service) as anchor, Raw(service) as caller:
            anchor.hello("anchor", 7)
            caller.hello("caller", 7)
            granted = caller.ask(commands.Take(partition="train", task="t", poll=True, finish=True))
            assert (granted.rows, granted.lease) == ([0, 1], 0)
            if confirmed:
                anchor.send(commands.Confirm(slot=0, call=1))
                anchor.ask(commands.Partitions())  # a notice has no answer of its own to wait for
            if restart:
                kill(service)
                serve(state_dir=tmp_path, host_timeout=1)
        eventually(lambda: client.status().clients == 1)
        train.put(rows([2, 3]))
        batch = train.take("t", ["n"], 2 if confirmed else 4, numpy=True, timeout=30)
        assert batch["n"].tolist() == ([2, 3] if confirmed else [0, 1, 2, 3])


def test_a_store_comes_back_with_its_bytes(serve, tmp_path):
    ledger = serve(store=False)
    store = serve(join=ledger.address, state_dir=tmp_path)
    with headrace.connect(ledger.address) as client, ThreadPoolExecutor() as pool:
        train = client.partition("train")
        train.put(rows([0, 1], 256 * KIB))
        kill(store)
        reading = pool.submit(train.get, [0, 1], numpy=True)
        serve(join=ledger.address, state_dir=tmp_path)
        train.put(rows([2], 256 * KIB))
        assert (checked(reading.result()), contents(train), train.status().dropped) == ([0, 1], [0, 1, 2], {})


def test_the_journal_is_compacted(serve, tmp_path):
    service = serve(state_dir=tmp_path)
    with headrace.connect(service.address) as client:
        train = client.partition("train")
        train.put(rows([3]))
        for turn in range(40):
            train.update([0], tags=[{"note": str(turn) * (500 * KIB)}])
        eventually(lambda: not (tmp_path / "journal-0").exists())
        kill(service)
        # Of the 34 MiB written, the first 16 have become a snapshot of 2. Up to 6 more are claimed for later steps.
        assert sum(path.stat().st_size for path in tmp_path.iterdir()) < 28 * MIB
        serve(state_dir=tmp_path)
        assert (train.list()[0]["note"][:4], contents(train)) == ("3939", [3])


@pytest.fixture
def folder(serve, tmp_path):
    """A killed service's, with rows 0 and 1 from two puts, the second of which is the journal's last record."""
    service = serve(state_dir=tmp_path)
    with headrace.connect(service.address) as client:
        for number in range(2):
            client.partition("train").put(rows([number]))
        kill(service)
    return tmp_path


@pytest.mark.parametrize("filler", [b"", b"\xff" * 500])
def test_a_torn_tail_is_dropped(serve, folder, filler):
    journal = folder / "journal-0"
    journal.write_bytes(journal.read_bytes().rstrip(b"\0")[:-9] + filler)
    for expected in ([0], [0, 9]):  # and what is written after it survives in turn
        service = serve(state_dir=folder)
        with headrace.connect(service.address) as client:
            assert contents(client.partition("train")) == expected
            client.partition("train").put(rows([9]))
            kill(service)


def test_damage_is_refused_by_name_and_destroys_nothing(serve, folder):
    identity = (folder / "identity.json").read_bytes()
    for name, at in [("journal-0", 30), ("identity.json", identity.index(b',"secret"') - 1)]:
        path = folder / name
        sound = path.read_bytes()
        flip(path, at)
        with pytest.raises(headrace.CorruptData, match=f"{name} is damaged"):
            serve(state_dir=folder)
        path.unlink()
        with pytest.raises(headrace.CorruptData, match=f"{name} is missing"):
            serve(state_dir=folder)
        path.write_bytes(sound)
    with headrace.connect(serve(state_dir=folder).address) as client:
        assert contents(client.partition("train")) == [0, 1]


def test_a_damaged_blob_is_never_served(serve, folder):
    [blob] = (folder / "blobs").iterdir()
    flip(blob, -20)
    service = serve(state_dir=folder)
    with headrace.connect(service.address) as client:
        train = client.partition("train")
        with pytest.raises(headrace.CorruptData, match=blob.name):
            contents(train)
        kill(service)
        os.truncate(blob, blob.stat().st_size - 1)
        serve(state_dir=folder)
        assert (len(contents(train)), train.status().dropped) == (1, {"lost": 1})


def test_two_services_cannot_share_a_folder(serve, tmp_path):
    with headrace.connect(serve(state_dir=tmp_path).address) as client:
        client.partition("train").put(rows([0]))
        with pytest.raises(headrace.Unavailable, match="another service is using"):
            serve(state_dir=tmp_path)
        assert contents(client.partition("train")) == [0]


def test_without_a_state_folder_every_call_fails_clearly(serve):
    service = serve()
    with headrace.connect(service.address) as client, ThreadPoolExecutor() as pool:
        train = client.partition("train")
        waiting = pool.submit(train.take, "reward", ["n"], 1, numpy=True)
        eventually(lambda: train.status().tasks)
        kill(service)
        for call in (waiting.result, train.count):
            with pytest.raises(headrace.Unavailable, match="with state_dir"):
                call()
        serve(listen=service.address)
        with pytest.raises(headrace.Unavailable, match="replaced"):
            train.count()


def test_a_client_gives_up_on_a_service_that_stays_down(serve, tmp_path):
    service = serve(state_dir=tmp_path)
    with headrace.connect(service.address, reconnect_timeout=0.1) as client:
        kill(service)
        with pytest.raises(headrace.Unavailable, match="did not come back"):
            client.partitions()


@pytest.mark.slow
def test_a_frozen_service_does_not_outlast_a_timeout(serve):
    service = serve()
    with headrace.connect(service.address) as client:
        train = client.partition("train")
        os.kill(service.pid, signal.SIGSTOP)
        try:
            with pytest.raises(headrace.Timeout):
                train.take("reward", ["n"], 1, timeout=0)
        finally:
            os.kill(service.pid, signal.SIGCONT)
        assert train.count() == 0


@pytest.mark.slow
def test_each_outage_has_its_own_reconnect_timeout(serve, tmp_path):
    service = serve(state_dir=tmp_path)
    with headrace.connect(service.address, reconnect_timeout=10) as client, ThreadPoolExecutor() as pool:
        train = client.partition("train")
        waiting = pool.submit(train.take, "reward", ["n"], 1, numpy=True)
        for quiet_seconds in (0.1, 11):
            eventually(lambda: "reward" in (tasks := train.status().tasks) and tasks["reward"].waiters)
            assert not wait([waiting], quiet_seconds).done
            kill(service)
            service = serve(state_dir=tmp_path)
        train.put(rows([4]))
        assert waiting.result()["n"].tolist() == [4]

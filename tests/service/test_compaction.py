"""A real service compacts its journal while calls go on, and is killed at each stage of that."""

import pytest

import headrace
from tests.cluster.fleets import alive
from tests.faults.support import FAULTY_LEDGER, contents, kill, rows, seen
from tests.support import eventually

# The first compaction waits to write its draft until the test lets it. The process dies just before `death`.
SLOW_COMPACTION = """
    import os, signal, sys, time
    from headrace.service import journal

    journal.COMPACT_FROM_BYTES = 4096

    def watch(event, arguments):
        if event not in ("open", "os.rename", "os.remove"):
            return
        name = os.path.basename(str(arguments[0]))
        if (event, name) == ("open", "snapshot.draft") and not os.path.exists({paused!r} + ".over"):
            open({paused!r}, "w").close()
            while not os.path.exists({paused!r} + ".over"):
                time.sleep(0.005)
        if (event, name) == {death!r}:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(watch)
"""
DEATHS = {
    "before the draft": ("open", "snapshot.draft"),
    "before the steps are added to the draft": ("open", "journal-1"),
    "before the rename": ("os.rename", "snapshot.draft"),
    "before the old journal is removed": ("os.remove", "journal-0"),
    "afterwards": None,
}


@pytest.mark.parametrize("death", DEATHS.values(), ids=DEATHS)
def test_calls_that_were_answered_during_a_compaction_survive_a_kill(at_start, serve, tmp_path, death):
    folder, paused = tmp_path / "state", tmp_path / "paused"
    at_start(SLOW_COMPACTION.format(paused=str(paused), death=death))
    service = serve(state_dir=folder)
    with headrace.connect(service.address) as client:
        train, numbers = client.partition("train", tasks=["reward", "update"]), iter(range(10**6))

        def work():
            train.put(rows([next(numbers) for _ in range(3)]), tags={"version": train.advance()})
            train.take("reward", ["n"], 2, numpy=True).commit({"reward": [0, 1]})
            train.take("update", ["reward"], 1, numpy=True).commit()

        eventually(lambda: work() or paused.exists())
        for _ in range(3):
            work()
        held = train.take("reward", ["n"], 2, numpy=True)
        before = seen(train)
        paused.with_suffix(".over").touch()
        if death is None:
            eventually(lambda: not (folder / "journal-0").exists())
            kill(service)
        eventually(lambda: not alive(service.pid))

        at_start("")
        serve(state_dir=folder)
        assert seen(train) == before
        assert held.commit({"reward": [0, 1]}).skipped == []
    renamed = death in (None, ("os.remove", "journal-0"))
    left = sorted(path.name for kind in ("journal", "snapshot") for path in folder.glob(f"{kind}*"))
    assert left == (["journal-1", "snapshot-1"] if renamed else ["journal-0"])


def test_an_internal_error_during_a_compaction_leaves_no_trace_in_the_new_snapshot(at_start, serve, tmp_path):
    folder, paused = tmp_path / "state", tmp_path / "paused"
    at_start(SLOW_COMPACTION.format(paused=str(paused), death=None) + FAULTY_LEDGER)
    service = serve(state_dir=folder)
    with headrace.connect(service.address) as client:
        train = client.partition("train")
        ids = train.put(rows([0, 1]), tags={"long": "x" * 4096})
        eventually(paused.exists)
        train.put(rows([2]))
        with pytest.raises(headrace.InternalError):
            train.put(rows([3]), tags={"note": "FAIL"})
        train.delete(ids[:1])
        paused.with_suffix(".over").touch()
        eventually(lambda: not (folder / "journal-0").exists())
        train.put(rows([4]))
        with pytest.raises(headrace.InternalError):  # this one replays the new files
            train.put(rows([5]), tags={"note": "FAIL"})
        assert contents(train) == [1, 2, 4]
        kill(service)
        serve(state_dir=folder)
        assert contents(train) == [1, 2, 4]

"""With `fsync`, steps share the journal's flushes, and nothing leaves the service before its flush."""

from concurrent.futures import ThreadPoolExecutor, wait

import pytest

import headrace
from headrace.service.journal import read_records
from headrace.settings import MIB
from tests.faults.support import contents, kill, rows
from tests.support import eventually


@pytest.fixture
def flushes(at_start, tmp_path):
    """The journal's flushes wait while the file `hold` exists, and fail while `fail` does. Returns their count."""
    at_start(f"""
        import errno, os, time
        real = os.fsync
        def fsync(fd):
            if "journal-" in os.readlink(f"/proc/self/fd/{{fd}}"):
                with open("{tmp_path}/count", "a") as count:
                    count.write(".")
                while os.path.exists("{tmp_path}/hold"):
                    time.sleep(0.005)
                if os.path.exists("{tmp_path}/fail"):
                    raise OSError(errno.EIO, "Input/output error")
            real(fd)
        os.fsync = fsync
    """)
    return lambda: (tmp_path / "count").stat().st_size


def steps(tmp_path):
    return len(list(read_records(tmp_path / "state/journal-0")))


def test_puts_share_a_flush_and_nobody_hears_of_them_before_it(serve, tmp_path, flushes):
    service = serve(state_dir=tmp_path / "state", fsync=True)
    with headrace.connect(service.address) as client, ThreadPoolExecutor(9) as pool:
        train = client.partition("train")
        train.put(rows([0]))
        flushed, before = flushes(), steps(tmp_path)
        (tmp_path / "hold").touch()
        calls = [pool.submit(train.put, rows([number])) for number in range(1, 9)]
        eventually(lambda: steps(tmp_path) == before + 8)
        calls.append(pool.submit(train.count))
        early = wait(calls, 0.2).done
        (tmp_path / "hold").unlink()
        assert (early, [call.result() for call in calls][-1]) == (set(), 9)
        assert flushes() - flushed <= 3  # one more may be the flush of every five seconds
        assert sorted(contents(train)) == list(range(9))


def test_bytes_stay_until_the_fact_that_frees_them_is_flushed(serve, tmp_path, flushes):
    service = serve(state_dir=tmp_path / "state", fsync=True)
    with headrace.connect(service.address) as client, ThreadPoolExecutor() as pool:
        train = client.partition("train")
        ids = train.put(rows([0], MIB))
        [pack] = (tmp_path / "state/blobs").iterdir()
        sound = pack.read_bytes()
        (tmp_path / "hold").touch()
        deleting = pool.submit(train.delete, ids)
        early = wait([deleting], 1.2).done  # time enough for the store to tidy
        unchanged = pack.exists() and pack.read_bytes() == sound
        (tmp_path / "hold").unlink()
        assert (early, unchanged, deleting.result()) == (set(), True, 1)
        eventually(lambda: not pack.exists())


def test_a_failed_flush_is_never_acknowledged(serve, tmp_path, flushes):
    service = serve(state_dir=tmp_path / "state", fsync=True)
    with headrace.connect(service.address, reconnect_timeout=0.1) as client:
        train = client.partition("train")
        train.put(rows([0]))
        (tmp_path / "fail").touch()
        with pytest.raises(headrace.Unavailable):
            train.put(rows([1]))


def test_writers_go_on_through_compactions(serve, tmp_path):
    service = serve(state_dir=tmp_path, fsync=True)
    with headrace.connect(service.address) as client, ThreadPoolExecutor(4) as pool:
        train = client.partition("train")
        train.put(rows(range(4)))

        def work(row):
            for turn in range(10):
                train.update([row], tags=[{"turn": turn, "note": "x" * (MIB // 2)}])

        list(pool.map(work, range(4)))
        eventually(lambda: not (tmp_path / "journal-0").exists())
        kill(service)
        serve(state_dir=tmp_path, fsync=True)
        assert [tags["turn"] for tags in train.list().values()] == [9] * 4

import json
import os
import signal
from collections import defaultdict
from itertools import pairwise

import numpy as np
import pytest

import headrace
from headrace.ledger.table.context import HISTORY_EVENTS
from tests.support import eventually


def records(path, phase="X"):
    """Without the calls, which test_keys.py covers."""
    found = json.loads(path.read_text())["traceEvents"]
    return [record for record in found if record["ph"] == phase and record.get("cat") != "call"]


def test_work_and_waits_ended_or_not(cli, serve, background, tmp_path):
    with headrace.connect(serve().address) as client:
        train = client.partition("train")
        taking = background(train.take, "reward", "x", 2, numpy=True)
        eventually(lambda: train.status().tasks)
        train.put({"x": np.ones(5)})
        first, second = taking.result(), train.take("reward", "x", 3, numpy=True)
        first.commit()
        train.advance()
        background(train.take, "update", "reward", 2, numpy=True)
        eventually(lambda: "update" in train.status().tasks)
        cli("trace", "-o", tmp_path / "run.json", "-a", client.address)
        second.release()
    slices = records(tmp_path / "run.json")
    assert sorted((s["name"], s["args"]["outcome"], s["args"]["rows"]) for s in slices) == [
        ("reward", "committed", 2),
        ("reward", "holding", 3),
        ("wait", "waited", 0),
        ("wait", "waiting", 0),
    ]
    names = {(m["pid"], m.get("tid")): m["args"]["name"] for m in records(tmp_path / "run.json", "M")}
    assert all(names[s["pid"], None].endswith(f"pid {os.getpid()}") for s in slices)
    lanes = defaultdict(list)
    for each in sorted(slices, key=lambda s: s["ts"]):
        lanes[each["pid"], each["tid"]].append(each)
    assert sorted(names[lane] for lane in lanes) == ["reward", "reward", "update"]  # the two leases overlap
    assert all(a["ts"] + a["dur"] <= b["ts"] for lane in lanes.values() for a, b in pairwise(lane))
    assert [moment["name"] for moment in records(tmp_path / "run.json", "i")] == ["advanced 1"]


def work(train, count):
    train.put({"x": np.ones(count)})
    for _ in range(count):
        train.take("reward", [], 1, numpy=True).commit()


@pytest.mark.slow
def test_following_ends_with_the_service(start, serve, tmp_path):
    service = serve()
    with headrace.connect(service.address) as client:
        work(client.partition("train"), 2)
    recorder = start("trace", "--follow", "-o", tmp_path / "run.json", "-a", service.address)
    assert "recording" in recorder.stderr.readline()
    service.close()
    assert recorder.wait() == 0
    assert [each["name"] for each in records(tmp_path / "run.json")] == ["reward"] * 2


@pytest.mark.parametrize("count", [5, pytest.param(HISTORY_EVENTS // 2, marks=pytest.mark.slow)])
def test_following_records_each_span_once(start, serve, tmp_path, count):
    with headrace.connect(serve().address) as client:
        train = client.partition("train")
        work(train, 3)
        recorder = start("trace", "--follow", "-o", tmp_path / "run.json", "-a", client.address)
        assert "recording" in recorder.stderr.readline()
        work(train, count)
        recorder.send_signal(signal.SIGINT)
        assert recorder.wait() == 0
    assert len(records(tmp_path / "run.json")) == 3 + count


@pytest.mark.parametrize("ending", [["--follow"], ["--seconds", "0.000001"]], ids=["signal", "deadline"])
def test_work_just_before_the_end_is_recorded(cli, serve, tmp_path, monkeypatch, ending):
    def work_and_interrupt(text):
        if "recording" in text:
            work(client.partition("train"), 2)
            if "--follow" in ending:
                signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr("headrace.cli.trace.tell", work_and_interrupt)
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    with headrace.connect(serve().address) as client:
        try:
            cli("trace", *ending, "-o", tmp_path / "run.json", "-a", client.address)
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler)
    assert len(records(tmp_path / "run.json")) == 2


@pytest.mark.parametrize("place", ["", "missing/run.json"])
def test_a_place_that_cannot_be_written(cli, tmp_path, place):
    assert "cannot write" in cli("trace", "-o", tmp_path / place, code=1).err

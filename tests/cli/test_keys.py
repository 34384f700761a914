"""What the commands show of callers that use keys and no tasks."""

import json
import os
import socket
import subprocess
import sys

import numpy as np
import pytest
import torch
from tensordict import TensorDict

import headrace
from headrace.cli.callers import describe_calls, measure_calls
from headrace.client.naming import worker_name
from headrace.compat import transfer_queue as tq
from headrace.protocol import commands
from headrace.protocol.replies import Done
from headrace.protocol.status import Call
from headrace.service.calls import MAX_CALLS, CallLog


@pytest.fixture
def step(cli, serve, monkeypatch):
    """Half of a step through the drop-in, as verl makes it."""
    monkeypatch.setenv("HEADRACE_ADDRESS", serve().address)
    tq.init()
    tq.kv_batch_put([*"abc"], "train", tags=[{"is_prompt": True, "status": "pending"}] * 3)
    tq.kv_put("a", "train", tag={"status": "running"})
    keys = [f"a_{number}" for number in range(12)]
    tags = [{"status": "success", "seq_len": 10 * number} for number in range(12)]
    tq.kv_batch_put(keys, "train", TensorDict({"ids": torch.zeros(12, 32, dtype=torch.int64)}, [12]), tags)
    tq.kv_list()
    tq.kv_batch_get(keys[:4], "train", "ids")
    tq.kv_batch_put(keys[:4], "train", TensorDict({"advantages": torch.zeros(4, 16)}, [4]))
    tq.kv_clear(["c", "never put"], "train")
    with pytest.raises((KeyError, ValueError)):
        tq.kv_batch_get("c", "train")
    yield worker_name()  # before `cli` changes sys.argv
    tq.close()


def test_status_shows_tags_fields_and_callers(cli, step):
    text = cli("status").out
    lines = [" ".join(line.split()) for line in text.splitlines()]
    assert "nothing to do" not in text
    assert {
        "status 14 'success' (12), 'running' (1), 'pending' (1)",
        "seq_len 12 0 to 110, median 60",
        "is_prompt 2 True (2)",
        "2 none",
        "8 ids",
        "4 those above, and advantages",
        "ids 12 3.0 KiB",
        "advantages 4 256 B",
    } <= set(lines)
    own = [line.removeprefix(step).split() for line in lines if line.startswith(step)]
    assert [words[0] for words in own] == ["clear", "get", "list", "put"] and own[1][-2:] == ["1", "failed"]


def test_json_has_the_same(cli, step):
    record = json.loads(cli("status", "--json").out)
    contents, seconds = record["contents"]["train"], record["traffic"]["seconds"]
    assert contents["field_bytes"] == {"ids": 12 * 32 * 8, "advantages": 4 * 16 * 4}
    assert {"fields": ["ids", "advantages"], "rows": 4} in contents["field_sets"]
    assert contents["tags"]["status"]["values"][0] == {"value": "success", "rows": 12}
    assert record["activity"]["bottleneck"] == {"task": None, "reason": "no caller uses tasks"}
    totals = {
        each["call"]: [round(each[f"{what}_per_second"] * seconds) for what in ("calls", "rows", "bytes")]
        for each in record["traffic"]["callers"]
    }
    assert totals == {"put": [4, 20, 3328], "list": [1, 15, 0], "get": [2, 4, 1024], "clear": [1, 1, 0]}


def test_trace_has_a_span_for_each_call(cli, step, tmp_path):
    cli("trace", "-o", tmp_path / "run.json")
    records = json.loads((tmp_path / "run.json").read_text())["traceEvents"]
    spans = [each for each in records if each["ph"] == "X"]
    assert [(s["name"], s["args"].get("first key"), s["args"]["rows"], s["args"]["outcome"]) for s in spans] == [
        ("put", "a", 3, "done"),
        ("put", "a", 1, "done"),
        ("put", "a_0", 12, "done"),
        ("list", None, 15, "done"),
        ("get", "a_0", 4, "done"),
        ("put", "a_0", 4, "done"),
        ("clear", "c", 1, "done"),
        ("get", "c", 0, "NotFound"),
    ]
    names = {each["pid"]: each["args"]["name"] for each in records if each["name"] == "process_name"}
    assert all(names[span["pid"]] == step and span["dur"] > 0 for span in spans)


def test_why_speaks_of_keys(cli, step):
    assert cli("why", "train").out.startswith("no key has been stuck for a minute")
    assert cli("why", "train", "b").out.endswith("while others moved on: is_prompt=True, status='pending'\n")
    assert "no task or key `c`" in cli("why", "train", "c", code=1).err


def test_tags_of_every_kind(cli, serve):
    mixed = [True, 1, None, float("nan"), np.float32(0.5), ["a", "list"], "x" * 5000, ""]
    tags = [{"mixed": mixed[n % 8], "uid": f"u{n}", "score": n / 4 if n else None, "": ""} for n in range(16)]
    with headrace.connect(serve().address) as client:
        client.partition("train").put({"x": np.ones(16)}, tags=tags)
        text = " ".join(cli("status", "-a", client.address).out.split())
        record = json.loads(cli("status", "--json", "-a", client.address).out, parse_constant=pytest.fail)
    shown = [True, 1, None, "nan", 0.5, "<object>", "x" * 57 + "...", ""]
    assert record["contents"]["train"]["tags"]["mixed"]["values"] == [{"value": each, "rows": 2} for each in shown]
    assert "True (2), 1 (2), None (2)" in text
    assert "uid 16 16 different, such as 'u0' (1), 'u1' (1), 'u2' (1)" in text
    assert "score 16 0.25 to 3.75, median 2; None (1)" in text


def test_a_caller_is_named_by_its_script_and_not_its_arguments(cli, serve, tmp_path):
    address, script = serve().address, tmp_path / os.fsdecode(b"feed\xff.py")
    script.write_text(f"import headrace, os; headrace.connect({address!r}).partition('p').list(); print(os.getpid())")
    pid = int(subprocess.run([sys.executable, script, "--token=hunter2"], capture_output=True, check=True).stdout)
    [rates] = json.loads(cli("status", "--json", "-a", address).out)["traffic"]["callers"]
    assert rates["caller"] == f"feed?.py on {socket.gethostname()} pid {pid}"


def test_a_quiet_caller_outlasts_a_flood_of_calls_until_it_leaves():
    log, clear = CallLog(), commands.Clear(partition="p")
    log.note(1, "trainer", clear, Done(), 0, 0)
    for _ in range(MAX_CALLS):
        log.note(2, "agent", clear, Done(), 290, 290)
    read = log.read(0)
    assert (len(read.calls), read.missed, log.read(read.end).calls) == (MAX_CALLS, 1, [])
    agent, trainer = measure_calls(read.calls, read.latest, 290, 300).callers
    assert agent.calls_per_second == pytest.approx(MAX_CALLS / 10)
    assert (trainer.calls_per_second, trainer.seconds_since_last) == (0, 300)
    log.forget(1)
    assert [call.worker for call in log.read(0).latest] == ["agent"]


def test_many_processes_of_one_title_share_a_line():
    calls = [Call(1, 1, "put", f"ray::Agent on host pid {pid}", "p", rows=5, nbytes=2560) for pid in range(8)]
    _, line = describe_calls(measure_calls(calls, [], 0, 10))
    assert " ".join(line.split()) == "ray::Agent, 8 processes put 0.80 4.0 2.0 KiB 9.0 s ago"

"""Checkpoints and stopped state folders as sources."""

import json
import os
import shutil
import signal
import threading

import numpy as np
import pyarrow.parquet as pq
import pytest

import headrace
from headrace.service import owner
from tests.fixtures.make import FIXTURES

FILLER = b"\x11\x22\x33\x44" * 8


def contents(folder):
    paths = [folder, *folder.rglob("*")]
    return {path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in paths}


@pytest.fixture
def query(cli):
    def run(sql, *options):
        return [
            tuple(json.loads(line).values()) for line in cli("query", "p", sql, "--json", *options).out.splitlines()
        ]

    return run


@pytest.mark.parametrize("option", ["--checkpoint", "--state-dir"])
def test_history_and_shared_bytes_with_no_service(cli, query, serve, tmp_path, option):
    service = serve(state_dir=tmp_path / "state", history_bytes=2**24)
    turns = np.random.default_rng(0).integers(0, 1000, 30_000)
    with headrace.connect(service.address) as client:
        partition = client.partition("p")
        for key, length in zip("abc", (20_000, 25_000, 30_000)):
            partition.put({"ids": [turns[:length]]}, keys=[key])
        partition.delete(["a"])
        assert client.status().stores[0].saved_bytes
        client.save(tmp_path / "saved")
    os.kill(service.pid, signal.SIGKILL)
    service.close()
    folder = tmp_path / ("saved" if option == "--checkpoint" else "state")
    before = contents(folder)
    assert query("SELECT _gone_why, ids FROM rows", option, folder) == [
        ("deleted", turns[:20_000].tolist()),
        (None, turns[:25_000].tolist()),
        (None, turns.tolist()),
    ]
    assert "It has gone: deleted" in cli("show", "p", "a", option, folder).out
    assert "not found" in cli("show", "p", "z", option, folder, code=1).err
    cli("export", option, folder, "-o", tmp_path / "all")
    assert pq.read_table(tmp_path / "all" / "p.parquet")["_key"].to_pylist() == ["b", "c"]
    assert contents(folder) == before


@pytest.mark.parametrize("option", ["--checkpoint", "--state-dir"])
def test_damage_to_another_field_does_not_matter(cli, query, serve, tmp_path, option):
    with serve(state_dir=tmp_path / "state") as service, headrace.connect(service.address) as client:
        image = np.frombuffer(FILLER * 10_000, np.uint8)[None]
        client.partition("p").put({"reward": np.array([0.5]), "image": image})
        client.save(tmp_path / "saved")
    folder = tmp_path / ("saved" if option == "--checkpoint" else "state")
    [file] = [path for path in folder.rglob("*") if path.is_file() and FILLER in path.read_bytes()]
    with file.open("r+b") as opened:
        opened.seek(file.read_bytes().index(FILLER) + image.size // 2)
        opened.write(b"\0")
    assert query("SELECT reward, _len_image FROM rows", option, folder) == [(0.5, image.size)]
    assert "damaged" in cli("query", "p", "SELECT len(image) FROM rows", option, folder, code=1).err


@pytest.mark.parametrize("pooled", [True, False])
def test_several_stores(cli, query, serve, tmp_path, pooled):
    state = tmp_path / "state"
    ledger = serve(state_dir=state / "ledger", store=False)
    folders = [state / f"store-{number:056x}" for number in range(2)] if pooled else [tmp_path / "a", tmp_path / "b"]
    stores = [serve(join=ledger.address, state_dir=folder) for folder in folders]
    for number, store in enumerate(stores):
        with headrace.connect(ledger.address, store=store.address) as client:
            client.partition("p").put({"n": np.array([number])})
    for process in (ledger, *stores):
        process.close()
    others = [] if pooled else [argument for folder in folders for argument in ("--state-dir", folder)]
    assert query("SELECT n FROM rows", "--state-dir", state, *others) == [(0,), (1,)]
    assert "none has a ledger's" in cli("query", "p", "--state-dir", folders[0], code=1).err
    shutil.rmtree(folders[1])
    assert "another --state-dir" in cli("query", "p", "FROM rows", "--state-dir", state, *others[:2], code=1).err


def test_a_folder_in_use_or_missing(cli, serve, tmp_path):
    serve(state_dir=tmp_path / "state")
    assert "a service is using" in cli("query", "p", "--state-dir", tmp_path / "state", code=1).err
    assert "there is no state folder" in cli("show", "p", "a", "--state-dir", tmp_path / "none", code=1).err
    assert not (tmp_path / "none").exists()


def test_a_folder_that_another_host_uses(cli, serve, tmp_path, monkeypatch):
    with serve(state_dir=tmp_path) as service, headrace.connect(service.address) as client:
        client.partition("p")
    sign, done = tmp_path / f"owner-elsewhere-{'0' * 16}", threading.Event()
    sign.touch()

    def keep_touching():
        while not done.wait(0.05):
            sign.touch()

    (toucher := threading.Thread(target=keep_touching)).start()
    try:
        assert "a service is using" in cli("query", "p", "--state-dir", tmp_path, code=1).err
    finally:
        done.set()
        toucher.join()
    monkeypatch.setattr(owner, "SILENCE_SECONDS", 0.1)
    assert "waiting to see" in cli("query", "p", "--state-dir", tmp_path).err
    os.utime(sign, (0, 0))
    assert not cli("query", "p", "--state-dir", tmp_path).err and sign.exists()


@pytest.mark.parametrize(("kind", "option"), [("checkpoint", "--checkpoint"), ("state", "--state-dir")])
def test_the_first_releases_folders(cli, tmp_path, kind, option):
    folder = shutil.copytree(FIXTURES / "format1" / kind, tmp_path / kind)
    expected, before = json.loads((FIXTURES / "format1/expected.json").read_text())[kind], contents(folder)
    for name, summary in expected.items():
        assert len(cli("query", name, "FROM rows", "--json", option, folder).out.splitlines()) == summary["rows"]
    assert contents(folder) == before

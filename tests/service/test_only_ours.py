"""A save replaces what an earlier save wrote, and nothing else."""

import errno
import fcntl
import json
import os
import shutil
from pathlib import Path

import pytest

import headrace
from headrace.client import checkpoint
from headrace.compat import transfer_queue as tq
from tests.faults.support import contents, flip, rows, tree
from tests.fixtures.make import FIXTURES

RELEASED = FIXTURES / "format1/checkpoint"
NOTES = json.dumps({"storage_saved": True, "user_metadata": {}}, indent=2)
SUFFIXES = ["", ".old", ".tmp"]


@pytest.fixture(scope="module")
def client():
    with headrace.connect() as client:
        client.partition("train").put(rows([0]))
        yield client


@pytest.fixture(scope="module")
def dropin():
    class OwnSampler(tq.BaseSampler):  # which runs in a process of its own, and has state to save
        def sample(self, ready_indexes, batch_size, *_, **__):
            return ready_indexes[:batch_size], ready_indexes[:batch_size]

    tq.init({"controller": {"sampler": OwnSampler}})
    tq.kv_put("key", "train", tag={"n": 1})
    yield tq
    tq.close()


def fill(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def refuses(save, path, root):
    before = tree(root)
    with pytest.raises(headrace.InvalidArgument, match="is not a checkpoint"):
        save(path)
    assert tree(root) == before


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize(
    "files",
    [
        {"data-train.bin": "tokens"},
        {"data-00001.bin": "tokens"},
        {"manifest.json": '{"format": 1, "files": []}', "data-00001.bin": "tokens"},
        {"rows.msgpack": "a table"},
        {"rows.msgpack": "", "data-00001.bin": "tokens"},
        {"manifest.json/notes.txt": "notes"},
    ],
    ids=",".join,
)
def test_familiar_names_prove_nothing(client, tmp_path, files, suffix):
    fill(tmp_path / f"saved{suffix}", files)
    refuses(client.save, tmp_path / "saved", tmp_path)


@pytest.mark.parametrize("name", ["data-train.bin", "data-00099.bin"])
def test_a_file_added_to_a_checkpoint_is_kept(client, tmp_path, name):
    fill(shutil.copytree(RELEASED, tmp_path / "saved"), {name: "tokens"})
    refuses(client.save, tmp_path / "saved", tmp_path)


@pytest.mark.parametrize("suffix", [".old", ".tmp"])
def test_a_link_to_another_checkpoint_is_not_followed(client, tmp_path, suffix):
    (tmp_path / f"saved{suffix}").symlink_to(shutil.copytree(RELEASED, tmp_path / "best"))
    refuses(client.save, tmp_path / "saved", tmp_path)


def test_a_file_that_appears_during_the_save_is_kept(client, tmp_path, monkeypatch):
    write = checkpoint._write
    monkeypatch.setattr(checkpoint, "_write", lambda *a: fill(tmp_path / "saved", {"model.pt": "weights"}) or write(*a))
    with pytest.raises(headrace.InvalidArgument, match=r"model\.pt"):
        client.save(tmp_path / "saved")
    assert tree(tmp_path) == {"saved": None, "saved/model.pt": b"weights"}


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("left", ["all", "no manifest", "half a manifest", "no image", "an empty image", "nothing"])
def test_the_first_releases_checkpoints_and_remains_are_replaced(client, tmp_path, suffix, left):
    folder = shutil.copytree(RELEASED, tmp_path / f"saved{suffix}")
    gone = {"no manifest": "manifest.json", "no image": "rows.*", "an empty image": "*", "nothing": "*"}
    for path in folder.glob(gone.get(left, "none")):
        path.unlink()
    fill(folder, {"half a manifest": {"manifest.json": '{"form'}, "an empty image": {"rows.msgpack": ""}}.get(left, {}))
    client.save(tmp_path / "saved")
    client.load(tmp_path / "saved")
    assert (os.listdir(tmp_path), client.partitions()) == (["saved"], ["train"])


@pytest.mark.parametrize("face", ["client", "dropin"])
def test_a_save_follows_one_that_died_at_any_step(request, tmp_path, monkeypatch, face):
    """A copy of the folder before each change to it is what a kill at that moment would leave."""
    api, live, copies = request.getfixturevalue(face), tmp_path / "live", []
    save, load = (api.save, api.load) if face == "client" else (api.save_checkpoint, api.load_checkpoint)
    save(live / "saved")

    def copying(real):
        def call(*arguments, **options):
            copies.append(shutil.copytree(live, tmp_path / str(len(copies))))
            return real(*arguments, **options)

        return call

    with monkeypatch.context() as patch:
        for owner, name in ((os, "fsync"), (Path, "rename"), (Path, "unlink"), (Path, "rmdir")):
            patch.setattr(owner, name, copying(getattr(owner, name)))
        save(live / "saved")
    assert len(copies) > 10
    for copy in copies:
        load(copy / "saved")
        save(copy / "saved")
        assert os.listdir(copy) == ["saved"]


def test_without_locks_two_saves_never_publish_a_mixture(client, serve, tmp_path, monkeypatch):
    def no_locks(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    def overtaken(folder, name, data, write=checkpoint._write):
        if name == checkpoint.MANIFEST:
            monkeypatch.setattr(checkpoint, "_write", interrupted)
            with pytest.raises(KeyboardInterrupt):
                other.save(tmp_path / "saved")
        return write(folder, name, data)

    def interrupted(*arguments, write=checkpoint._write):
        write(*arguments)
        raise KeyboardInterrupt

    client.save(tmp_path / "saved")
    with headrace.connect(serve().address) as other:
        monkeypatch.setattr(fcntl, "flock", no_locks)
        monkeypatch.setattr(checkpoint, "_write", overtaken)
        with pytest.raises(headrace.InvalidArgument, match="another save"):
            client.save(tmp_path / "saved")
        other.load(tmp_path / "saved")
        assert contents(other.partition("train")) == [0]


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize(
    "files",
    [
        {"metadata.json": '{"model": "qwen"}'},
        {"metadata.json": NOTES, "model.pt": "weights"},
        {"metadata.json": NOTES, "headrace/notes.txt": "notes"},
        {"sampler_state.pkl": "a trainer's own"},
    ],
    ids=",".join,
)
def test_the_dropin_keeps_a_users_folder(dropin, tmp_path, files, suffix):
    fill(tmp_path / f"saved{suffix}", files)
    refuses(dropin.save_checkpoint, tmp_path / "saved", tmp_path)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_the_dropin_replaces_the_first_releases_checkpoint(dropin, tmp_path, suffix):
    shutil.copytree(RELEASED, tmp_path / f"saved{suffix}" / ("headrace.tmp" if suffix == ".tmp" else "headrace"))
    fill(tmp_path / f"saved{suffix}", {} if suffix == ".tmp" else {"metadata.json": NOTES, "sampler_state.pkl": "old"})
    dropin.save_checkpoint(tmp_path / "saved")
    dropin.load_checkpoint(tmp_path / "saved")
    assert (os.listdir(tmp_path), dropin.kv_list()) == (["saved"], {"train": {"key": {"n": 1}}})


def test_the_dropins_halves_replace_only_their_own_files(dropin, tmp_path):
    client = dropin.get_client()
    fill(tmp_path, {"model.pt": "weights", "sampler_state.pkl": "a trainer's own"})
    refuses(client.save_controller_checkpoint, tmp_path / "model.pt", tmp_path)
    refuses(client.save_storage_checkpoint, tmp_path, tmp_path)
    for _ in range(2):
        client.save_controller_checkpoint(tmp_path / "controller.pkl")
        client.save_storage_checkpoint(tmp_path / "storage")


def test_the_dropins_load_moves_nothing(dropin, tmp_path):
    fill(tmp_path / "saved.old", {"metadata.json": '{"model": "qwen"}'})
    with pytest.raises(headrace.NoCheckpoint):
        dropin.load_checkpoint(tmp_path / "saved")
    assert os.listdir(tmp_path) == ["saved.old"]


def test_a_damaged_sampler_state_is_refused(dropin, tmp_path):
    dropin.save_checkpoint(tmp_path / "saved")
    file = tmp_path / "saved/sampler_state.pkl"
    flip(file, file.read_bytes().index(b"states"))  # it is still a sound pickle
    with pytest.raises(headrace.CorruptData, match=r"sampler_state\.pkl.*checksum"):
        dropin.load_checkpoint(tmp_path / "saved")

"""Following an older release of the original. test_differential.py checks the same against the real ones."""

import os
import subprocess
import sys

import pytest
import torch
import transfer_queue as tq

import headrace
from headrace.switch import releases
from tests.dropin.helpers import batch, numbered


@pytest.fixture
def follow(monkeypatch):
    return lambda version: monkeypatch.setenv(releases.VARIABLE, version)


@pytest.fixture
def install(monkeypatch, tmp_path):
    """Puts the metadata of the original on the path, after the drop-in's own."""

    def install(version):
        folder = tmp_path / f"transferqueue-{version}.dist-info"
        folder.mkdir()
        (folder / "METADATA").write_text(f"Metadata-Version: 2.1\nName: TransferQueue\nVersion: {version}\n")
        monkeypatch.setattr(sys, "path", [*sys.path, str(tmp_path)])
        releases._choose.cache_clear()

    yield install
    releases._choose.cache_clear()


@pytest.mark.parametrize(
    ("installed", "followed"),
    [
        ("0.1.6", "0.1.6"),
        ("0.1.10.dev0", "0.1.10"),
        ("0.1.2", "0.1.5"),
        ("0.2", "0.1.11"),
        ("0.1.6+headrace", "0.1.11"),
        ("unknown", "0.1.11"),
    ],
)
def test_the_installed_original_decides_unless_the_variable_does(install, follow, installed, followed):
    install(installed)
    assert releases.followed().version == followed
    follow("0.1.8")
    assert releases.followed().version == "0.1.8"


@pytest.mark.parametrize("value", ["0.1.4", "0.1.12", "latest", "0.1"])
def test_an_unknown_release_is_refused(follow, value):
    follow(value)
    with pytest.raises(headrace.InvalidArgument, match=f"HEADRACE_TQ_VERSION must be one of 0.1.5, .*not '{value}'"):
        releases.followed()


def test_the_version_is_that_of_the_release():
    command = [sys.executable, "-c", "import transfer_queue; print(transfer_queue.__version__)"]
    assert subprocess.check_output(command, env={**os.environ, releases.VARIABLE: "0.1.6"}) == b"0.1.6+headrace\n"


@pytest.mark.parametrize(("version", "dense"), [("0.1.6", True), ("0.1.7", False)])
def test_rows_of_equal_shape_are_dense_until_0_1_6(shared_client, follow, name, version, dense):
    follow(version)
    ids = torch.arange(8).view(2, 4)
    tq.kv_batch_put(["a", "b"], name, batch(ids=ids))
    tq.kv_put("short", name, {"ids": torch.arange(3)})
    meta = shared_client.kv_retrieve_meta(["b", "a"], name)
    for got in tq.kv_batch_get(["b", "a"], name)["ids"], shared_client.get_data(meta)["ids"]:
        assert (got.is_nested, [row.tolist() for row in got.unbind()]) == (not dense, ids.flip(0).tolist())
    assert tq.kv_batch_get(["a", "short"], name)["ids"].layout is torch.jagged


@pytest.mark.parametrize(("version", "found", "left"), [("0.1.8", 0, ["a", "b"]), ("0.1.9", 1, ["b"])])
def test_one_missing_key_hides_the_others_until_0_1_8(shared_client, follow, name, version, found, left):
    follow(version)
    tq.kv_batch_put(["a", "b"], name, numbered(2))
    assert shared_client.kv_retrieve_meta(["a", "nobody"], name).size == found
    assert shared_client.kv_retrieve_meta(["a", "a"], name).size == 2
    tq.kv_clear(["a", "nobody"], name)
    tq.kv_clear("a", "no such partition")
    assert list(tq.kv_list(name)[name]) == left


def test_a_union_adds_rows_in_0_1_6_only(follow):
    one, other = tq.BatchMeta([1, 2], "pp"), tq.BatchMeta([2, 3], "pp")
    follow("0.1.6")
    assert one.union(other).global_indexes == [1, 2, 3]
    follow("0.1.7")
    with pytest.raises(ValueError, match="global_indexes"):
        one.union(other)

"""A field's dtype and rank are those of the values that it has now. Its ragged axis outlasts them."""

import numpy as np
import pytest
import torch

import headrace
from headrace.service.journal import COMPACT_FROM_BYTES
from tests.client.helpers import numbered, plain, take
from tests.faults.support import kill
from tests.support import eventually

PLACEHOLDER = {"x": torch.zeros(1)}
REAL = {"x": torch.tensor([[2**62 + 1, 2]])}


def is_real(column):
    return (column.is_nested, column.dtype, column.tolist()) == (False, torch.int64, REAL["x"].tolist())


ENDINGS = {
    "deleted": ({}, lambda part, rows: part.delete(rows)),
    "cleared": ({}, lambda part, rows: part.clear()),
    "freed": ({"tasks": ["train"]}, lambda part, rows: take(part, "train", ["x"], 1).commit()),
    "dropped": ({}, lambda part, rows: take(part, "train", ["x"], 1).drop("bad")),
    "evicted": ({"keep_rows": 1}, lambda part, rows: part.put(numbered(1))),
    "replaced by an object": ({}, lambda part, rows: (part.update(rows, {"x": [None]}), part.delete(rows))),
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_dtype_and_rank_go_with_the_last_value(client, name, ending):
    settings, end = ENDINGS[ending]
    part = client.partition(name, **settings)
    rows = part.put(PLACEHOLDER)
    with pytest.raises(headrace.InvalidType, match="`x` holds float32"):
        part.put(REAL)
    end(part, rows)
    assert is_real(part.get(part.put(REAL), ["x"])["x"])


def test_a_write_over_all_the_values_may_change_the_dtype(part):
    rows = part.put({"x": torch.zeros(1), "n": torch.zeros(1)}, repeat=2)
    with pytest.raises(headrace.InvalidType, match="`x` holds float32"):
        part.update(rows[:1], REAL)
    part.update(rows, {"x": REAL["x"].repeat(2, 1)})
    assert is_real(part.get(rows[1:])["x"])
    batch = take(part, "work", ["n"], 2)
    with pytest.raises(headrace.InvalidType, match="`x` holds int64"):
        batch.select([0]).commit({"x": torch.tensor([True])})
    part.reset("work")
    take(part, "other", ["n"], 2).commit({"x": torch.tensor([True, False])})
    assert part.get(rows)["x"].dtype == torch.bool


def test_a_deleted_row_keeps_its_dtype_while_a_worker_may_still_read_it(part):
    rows = part.put(PLACEHOLDER)
    batch = take(part, "work", ["x"], 1)
    part.delete(rows)
    with pytest.raises(headrace.InvalidType):
        part.put(REAL)
    batch.release()
    assert is_real(part.get(part.put(REAL))["x"])


@pytest.mark.parametrize(
    "odd",
    [[None], torch.tensor([7]), [np.arange(2)]],
    ids=["object", "rank", "array"],
)
def test_an_odd_value_changes_the_container_only_while_it_lives(part, odd):
    rows, other = part.put(REAL), part.put({"x": odd})
    column = part.get(rows)["x"]
    assert not isinstance(column, torch.Tensor) or column.is_nested
    part.delete(other)
    assert is_real(part.get(rows)["x"])


@pytest.mark.parametrize("loaded", [False, True])
def test_an_axis_that_has_varied_stays_ragged_when_the_field_is_emptied(serve, tmp_path, loaded):
    with headrace.connect(serve().address) as client:
        part = client.partition("p")
        for length in (100, 150):
            part.delete(part.put({"x": torch.ones(1, 4, length)}))
        if loaded:
            client.save(tmp_path / "saved")
            client.load(tmp_path / "saved")
        rows = part.put({"x": torch.ones(4, 4, 200), "pair": torch.ones(4, 2)})
        assert part.get(rows, pad=headrace.Pad(multiple=256))["x"].shape == (4, 4, 256)
        assert take(part, "work", ["x", "pair"], max_tokens=400).rows == rows[:2]


def test_a_placeholder_of_another_dtype_does_not_make_a_field_ragged(part):
    part.delete(part.put({"x": torch.zeros(1, 1)}))
    assert is_real(part.get(part.put(REAL))["x"])


@pytest.mark.parametrize("route", ["journal", "snapshot", "checkpoint"])
def test_a_restart_or_a_load_brings_no_old_form_back(serve, tmp_path, route):
    service = serve(state_dir=tmp_path / "state")
    with headrace.connect(service.address) as client:
        gone, changed = client.partition("gone"), client.partition("changed")
        gone.delete(gone.put(PLACEHOLDER))
        changed.put(PLACEHOLDER, keys=["a"])
        changed.update(["a"], REAL)
        client.save(tmp_path / "saved")
        if route == "snapshot":  # tags fill the journal until the service replaces it
            count = COMPACT_FROM_BYTES // 10**6 + 2
            client.partition("filler").put(numbered(count), tags=[{"text": "x" * 10**6}] * count)
            eventually(lambda: list((tmp_path / "state").glob("snapshot-*")))
    kill(service)
    with headrace.connect(serve(state_dir=None if route == "checkpoint" else tmp_path / "state").address) as client:
        if route == "checkpoint":
            client.load(tmp_path / "saved")
        gone, changed = client.partition("gone"), client.partition("changed")
        assert is_real(gone.get(gone.put(REAL))["x"])
        assert is_real(changed.get(["a"])["x"])
        with pytest.raises(headrace.InvalidType, match="`x` holds int64"):
            changed.put(PLACEHOLDER)


EMPTY, IDS = torch.tensor([]), torch.tensor([2**62 + 1])


@pytest.mark.parametrize("puts", [[[EMPTY], [IDS]], [[IDS], [EMPTY]], [[EMPTY, IDS]], [EMPTY[None], IDS[None]]])
def test_an_empty_tensor_takes_the_dtype_of_the_others(part, puts):
    rows = [row for column in puts for row in part.put({"x": column})]
    assert sorted(plain(part.get(rows)["x"])) == [[], IDS.tolist()]
    assert [part.get([row])["x"].dtype for row in rows] == [torch.int64] * 2
    with pytest.raises(headrace.InvalidType, match="`x` holds int64"):
        part.put({"x": [torch.ones(1)]})


def test_an_empty_row_does_not_keep_the_dtype_of_its_put(part):
    empty, full = part.put({"x": [EMPTY, torch.ones(2)]})
    part.delete([full])
    [new] = part.put({"x": [IDS]})
    assert plain(part.get([empty, new])["x"]) == [[], IDS.tolist()]


def test_empty_arrays_decide_nothing_either(part):
    rows = part.put({"x": [np.array([]), np.array([3], np.int8)]})
    assert [(row.dtype, row.tolist()) for row in part.get(rows, numpy=True)["x"]] == [(np.int8, []), (np.int8, [3])]
    with pytest.raises(headrace.InvalidType, match="row 2 has dtype float32, but row 1 has int64"):
        part.put({"y": [EMPTY, IDS, torch.ones(1)]})


def test_a_cell_may_be_extended_from_and_by_empty_tensors(part):
    rows = part.put(numbered(1))
    for piece, done in (EMPTY, False), (IDS, False), (EMPTY, False), (IDS, True):
        take(part, "rollout", ["n"], 1, partial=["x"]).extend({"x": [piece]}, done=done)
    assert plain(part.get(rows)["x"]) == [IDS.tolist() * 2]
    part.put({"x": [None]})
    assert plain(part.get(rows)["x"]) == [IDS.tolist() * 2]


def test_a_field_that_held_objects_can_be_extended_once_they_have_gone(part):
    part.delete(part.put({"x": ["text"]}))
    rows = part.put(numbered(1))
    batch = take(part, "rollout", ["n"], 1, partial=["x"])
    assert plain(batch["x"]) == [[]]
    batch.extend({"x": IDS[None]}, done=True)
    column = part.get(rows)["x"]
    assert (column.is_nested, plain(column)) == (True, [IDS.tolist()])

import asyncio
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import transfer_queue as tq
from tensordict import NonTensorData, NonTensorStack

from tests.dropin.helpers import batch, jagged, numbered, rows

pytestmark = pytest.mark.usefixtures("shared_client")


def test_a_put_returns_merged_tags_and_the_fields_that_all_keys_have(name):
    tq.kv_put("a", name, {"old": 1, "own": 2}, {"step": 1, "status": "new"})
    tq.kv_put("b", name, {"old": 1})
    meta = tq.kv_batch_put(["b", "a"], name, numbered(2), [{}, {"status": "done"}])
    assert meta == tq.KVBatchMeta(["b", "a"], [{}, {"step": 1, "status": "done"}], name, ["old", "x"], {})
    assert list(tq.kv_list(name)[name]) == ["a", "b"]


def test_a_get_follows_the_keys_and_skips_fields_that_some_lack(name):
    tq.kv_batch_put(["a", "b"], name, batch(z=torch.tensor([1, 2]), y=torch.tensor([3, 4])))
    tq.kv_put("a", name, {"own": 1})
    got = tq.kv_batch_get(["b", "a", "b"], name, ["z", "values", "own", "y"])
    assert [(field, column.tolist()) for field, column in got.items()] == [("y", [4, 3, 4]), ("z", [2, 1, 2])]
    assert tq.kv_batch_get("a", name, "values").batch_size == (0,)


def test_a_get_never_returns_fewer_rows(name):
    tq.kv_put("a", name, {"x": 1})
    tq.kv_put("bare", name, tag={"n": 1})
    for keys, partition, message in [(["a", "b"], name, "not found"), ("a", "nowhere", "not found")]:
        with pytest.raises(ValueError, match=message):
            tq.kv_batch_get(keys, partition)
    for select in (None, "x"):
        with pytest.raises(ValueError, match="not ready"):
            tq.kv_batch_get(["a", "bare"], name, select)


def test_a_get_by_meta_keeps_to_its_fields(name):
    meta = tq.kv_put("a", name, {"x": 1})
    tq.kv_put("a", name, {"later": 2})
    assert list(tq.kv_batch_get_by_meta(meta).keys()) == ["x"]
    with pytest.raises(ValueError, match=r"select_fields.*not found"):
        tq.kv_batch_get_by_meta(meta, "later")
    with pytest.raises(ValueError, match="partition"):
        tq.kv_batch_get_by_meta(tq.KVBatchMeta(["a"], [{}]))


@pytest.mark.parametrize(
    ("error", "call"),
    [
        (ValueError, lambda p: tq.kv_put("a", p)),
        (ValueError, lambda p: tq.kv_put("a", p, {"x": jagged(1, 2)})),
        (ValueError, lambda p: tq.kv_put("a", p, [1])),
        (ValueError, lambda p: tq.kv_put("a", p, numbered(2))),
        (ValueError, lambda p: tq.kv_batch_put(["a"], p)),
        (ValueError, lambda p: tq.kv_batch_put(["a"], p, numbered(2))),
        (ValueError, lambda p: tq.kv_batch_put(["a", "b"], p, numbered(2), [{}])),
        (ValueError, lambda p: tq.kv_batch_put(["a", "a"], p, numbered(2))),
        (ValueError, lambda p: tq.kv_clear([], p)),
        (TypeError, lambda p: tq.kv_batch_put(("a", "b"), p, numbered(2))),
        (TypeError, lambda p: tq.kv_put(1, p, {"x": 1})),
        (RuntimeError, lambda p: tq.kv_put("a", p, {"x": 1}, {"n": 1}, lambda _: 1 / 0)),
        (RuntimeError, lambda p: tq.kv_put("a", p, {"x": 1}, None, lambda _: {"y": [1]})),
        (RuntimeError, lambda p: tq.kv_put("a", p, {"x": 1}, None, lambda _: {"x": [1, 2]})),
    ],
)
def test_a_refused_call_leaves_nothing(name, error, call):
    with pytest.raises(error):
        call(name)
    assert tq.kv_list(name) == {}


def test_clearing_keeps_the_partition(name):
    tq.kv_put("a", name, tag={})
    assert tq.kv_clear(["a", "unknown"], name) is tq.kv_clear("a", "nowhere") is None
    assert tq.kv_list(name) == {name: {}} and tq.kv_list()[name] == {}


def test_a_parser_sees_plain_columns_and_decides_what_is_stored(name):
    def parse(columns):
        assert (type(columns["x"]), columns["path"], type(columns["ids"])) == (torch.Tensor, ["a", "bb"], list)
        return {**columns, "path": [torch.ones(len(path)) for path in columns["path"]]}

    tq.kv_batch_put(
        ["a", "b"], name, batch(x=torch.ones(2), path=NonTensorStack("a", "bb"), ids=jagged(1, 2)), None, parse
    )
    assert rows(tq.kv_batch_get(["a", "b"], name)["path"]) == [[1], [1, 1]]


def test_containers_follow_the_rows_that_are_read(name):
    columns = {
        "dense": torch.ones(3, 1, dtype=torch.bfloat16),
        "flat": torch.ones(3),
        "maybe": NonTensorStack(*map(NonTensorData, [torch.ones(2), torch.ones(3), None])),
        "images": NonTensorStack(*map(NonTensorData, [torch.ones(1, 2), torch.ones(3, 2), torch.ones(2, 5)])),
        "wrapped": NonTensorData([1, (2,), {3}], batch_size=[3]),
        "same": NonTensorData("all", batch_size=[3]),
    }
    tq.kv_batch_put(["a", "b", "c"], name, batch(3, **columns))
    two, three = tq.kv_batch_get(["a", "b"], name), tq.kv_batch_get(["a", "b", "c"], name)
    assert three["dense"].offsets().tolist() == [0, 1, 2, 3] and three["dense"].dtype == torch.bfloat16
    assert not three["flat"].is_nested
    assert two["maybe"].offsets().tolist() == [0, 2, 5] and isinstance(three.get("maybe"), NonTensorStack)
    assert (two["images"].layout, three["images"].layout) == (torch.jagged, torch.strided)
    assert (list(three["wrapped"]), list(three["same"])) == ([1, (2,), {3}], ["all"] * 3)


def test_a_field_keeps_the_axis_on_which_it_is_known_to_vary(name):
    for key, length in zip("abc", (4, 4, 5)):
        tq.kv_put(key, name, {"position_ids": torch.ones(3, length)})
    assert tq.kv_batch_get(["a", "b"], name)["position_ids"].offsets().tolist() == [0, 4, 8]


def test_values_that_are_not_tensors_stay_as_they_are(name):
    tq.kv_put("a", name, {"n": 3, "list": [1, 2], "array": np.arange(2), "none": None}, {"t": torch.ones(2)})
    got = tq.kv_batch_get("a", name)
    assert all(isinstance(column, NonTensorStack) for column in got.values())
    assert (got["n"][0], got["list"][0], got["none"][0], type(got["array"][0])) == (3, [1, 2], None, np.ndarray)
    assert tq.kv_list(name)[name]["a"]["t"].tolist() == [1, 1]


def test_a_result_is_the_callers_own(name):
    tq.kv_put("a", name, {"x": torch.ones(2)})
    tq.kv_batch_get("a", name)["x"].values().zero_()
    assert rows(tq.kv_batch_get("a", name)["x"]) == [[1, 1]]


def test_any_thread_and_any_loop_will_do(name):
    async def both(number):
        tq.kv_put("a", name, tag={f"sync{number}": 1})
        await tq.async_kv_put("a", name, tag={f"async{number}": 1})

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda number: asyncio.run(both(number)), range(16)))
    assert len(asyncio.run(tq.async_kv_list(name))[name]["a"]) == 32
    assert pickle.loads(pickle.dumps(tq.async_kv_put)) is tq.async_kv_put

"""Rows of one field that differ in dtype."""

import subprocess
import sys

import numpy as np
import pytest
import torch
import transfer_queue as tq
from tensordict import NonTensorStack

import headrace
from tests.dropin.helpers import batch, jagged, rows

pytestmark = pytest.mark.usefixtures("shared_client")


def of(dtype, *numbers):
    return torch.tensor(numbers, dtype=getattr(torch, dtype))


def test_a_cleared_placeholder_leaves_no_trace(shared_client, name):
    tq.kv_batch_put(["warm"], name, batch(ids=torch.zeros(1)))
    tq.kv_put("other", name, {"n": 1})
    tq.kv_clear("warm", name)
    assert shared_client.get_meta(["ids"], 1, name, mode="force_fetch").get_dtypes("ids") == [None]
    tq.kv_batch_put(["a", "b"], name, batch(2, ids=jagged(1, 2)))
    meta = shared_client.kv_retrieve_meta(["a", "b"], name)
    assert (meta.get_dtypes("ids"), meta.get_shapes("ids")) == ([torch.int64] * 2, [(1,), (2,)])
    assert rows(shared_client.get_data(meta)["ids"]) == [[0], [0, 1]]


PAIRS = [  # two rows, and the dtype of a read of both; None if they stay apart
    (of("uint8", 255), of("uint16", 511, 65535), torch.uint16),
    (of("int8", -128), of("uint16", 65535), torch.int32),
    (of("bool", True), of("int64", 2**63 - 1), torch.int64),
    (of("bool", True), of("bfloat16", 0.5), torch.bfloat16),
    (of("uint64", 2**63 - 1), of("int8", -1), torch.int64),
    (of("uint64", 2**63), of("int8", -1), None),
    (of("bfloat16", 2.0**100), of("float16", 1 + 2**-10), torch.float32),
    (of("int64", 1, 0), of("float32", 0.1), torch.float32),
    (of("int64", 257), of("bfloat16", 0.5), torch.float32),
    (of("int64", -(2**24) - 1), of("float32", 0.1), torch.float64),
    (of("int64", 2**53 + 1), of("float64", 0.1), None),
    (of("int64", -(2**63)), of("float16", 0.5), None),
    (of("float64", 0.1), of("complex64", 1j), torch.complex128),
    (of("float32"), of("int64", 2**62 + 1), torch.int64),
    (of("float32"), of("int64"), torch.float32),
    (of("float32", 1.5).to(torch.float8_e4m3fn), of("float32", 0.1), None),
]


@pytest.mark.parametrize("together", [False, True], ids=["two puts", "one put"])
@pytest.mark.parametrize(("one", "other", "dtype"), PAIRS)
def test_each_row_is_as_it_was_put_and_a_read_of_both_loses_nothing(name, one, other, dtype, together):
    if together:
        tq.kv_batch_put(["a", "b"], name, batch(x=NonTensorStack(one, other)))
    else:
        tq.kv_put("a", name, {"x": one})
        tq.kv_put("b", name, {"x": other})
    for key, put in ("a", one), ("b", other):
        got = tq.kv_batch_get(key, name)["x"]
        assert (got.dtype, got.values().tolist()) == (put.dtype, put.tolist())
    both = tq.kv_batch_get(["a", "b"], name)["x"]
    cells = list(both) if dtype is None else both.unbind()
    assert [cell.dtype for cell in cells] == ([one.dtype, other.dtype] if dtype is None else [dtype] * 2)
    assert [cell.tolist() for cell in cells] == [one.tolist(), other.tolist()]


def test_rewards_of_two_dtypes_are_one_dense_tensor_and_arrays_stay_as_they_are(name):
    tq.kv_put("a", name, {"reward": torch.tensor(1), "array": np.array([1], np.uint8)})
    tq.kv_put("b", name, {"reward": torch.tensor(0.5), "array": np.array([0.1])})
    got = tq.kv_batch_get(["a", "b"], name)
    assert (got["reward"].dtype, got["reward"].tolist()) == (torch.float32, [1, 0.5])
    assert [(row.dtype, row.tolist()) for row in got["array"]] == [(np.uint8, [1]), (np.float64, [0.1])]


def test_metadata_has_each_rows_dtype_however_it_is_cut_and_joined(shared_client, name):
    first = shared_client.put(batch(x=torch.ones(2, 3)), partition_id=name)
    shared_client.put(batch(x=torch.ones(1, 2, dtype=torch.int8)), partition_id=name)
    shared_client.put(batch(x=torch.ones(1, 1, dtype=torch.bool)), metadata=first[1])
    meta = shared_client.get_meta(["x"], 3, name, task_name="t")
    dtypes = [torch.float32, torch.bool, torch.int8]
    assert (meta.get_dtypes("x"), meta.get_shapes("x")) == (dtypes, [(3,), (1,), (2,)])
    assert [each.field_schema["x"]["dtype"] for each in (meta, *meta.chunk(3))] == [None, *dtypes]
    assert [sample.fields["x"].dtype for sample in meta.samples] == dtypes
    assert tq.BatchMeta.concat(meta.chunk(3)[::-1]).get_dtypes("x") == dtypes[::-1]
    fetched = [shared_client.get_meta(["x"], 1, name, task_name="u") for _ in dtypes]
    assert tq.BatchMeta.concat(fetched).get_dtypes("x") == dtypes


def test_the_native_api_reads_and_exports_such_rows_but_adds_no_third_dtype(shared_client, name, tmp_path):
    tq.kv_put("a", name, {"x": of("int64", 2**53 + 1), "y": of("uint8", 3)})
    tq.kv_put("b", name, {"x": of("float32", 0.5), "y": of("uint16", 511)})
    with headrace.connect(shared_client._info.address) as client:
        part = client.partition(name)
        got = part.get(["a", "b"], numpy=True)["x"]
        assert [(row.dtype, row.tolist()) for row in got] == [(np.int64, [2**53 + 1]), (np.float32, [0.5])]
        with pytest.raises(headrace.InvalidType, match="`x` holds int64 and float32"):
            part.put({"x": [of("bool", True)]})
        parquet = pytest.importorskip("pyarrow.parquet")
        export = [sys.executable, "-m", "headrace", "export", name, "--address", client.address]
        subprocess.run([*export, "-o", tmp_path / "rows.parquet"], check=True)
        table = parquet.read_table(tmp_path / "rows.parquet")
        assert (table["x"].to_pylist(), table["y"].to_pylist()) == (["[9007199254740993]", "[0.5]"], [[3], [511]])
        tq.kv_clear("b", name)
        assert part.get(["a"])["x"].dtype == torch.int64

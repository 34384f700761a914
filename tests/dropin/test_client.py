import asyncio
import multiprocessing
import os
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transfer_queue as tq
from tensordict import NonTensorStack
from transfer_queue.client import AsyncTransferQueueClient

import headrace
from headrace.client.session import Session
from tests.dropin.helpers import batch, fetch, jagged, numbered, rows
from tests.support import eventually


def native(start):
    return headrace.connect(start.conf.controller.zmq_info.address)


def test_each_task_consumes_ready_rows_once_until_it_is_reset(start):
    client = start()
    meta = client.put(numbered(5), partition_id="p")
    assert fetch(client, 1, fields=["x", "y"]) == fetch(client, 6) == fetch(client, 1, "nowhere") == []
    assert [fetch(client, 2), fetch(client, 2), fetch(client, 2), fetch(client, 1, task="u")] == [
        [0, 1],
        [2, 3],
        [],
        [0],
    ]
    client.put(numbered(5), meta)
    assert client.get_consumption_status("t", "p")[1].tolist() == [1, 1, 1, 1, 0]
    assert not client.check_consumption_status("t", "p")
    assert fetch(client, 1) == [4] and client.check_consumption_status("t", "p")
    assert client.reset_consumption("p", "t") and client.reset_consumption("nowhere")
    assert (fetch(client, 1), fetch(client, 1, task="u")) == ([0], [1])
    assert client.get_partition_list() == ["p"]


def test_a_write_back_extends_the_same_metadata_and_sends_only_changed_tags(start):
    client = start()
    tq.kv_put("a", "p", {"x": torch.tensor(0)}, {"status": "new", "seen": [1]})
    meta = pickle.loads(pickle.dumps(client.get_meta(["x"], 1, "p", task_name="t").chunk(1)[0]))
    tq.kv_put("a", "p", tag={"status": "newer"})
    meta.custom_meta[0]["seen"].append(2)
    assert client.put(batch(ids=jagged(3)), meta) is meta
    assert (meta.field_names, meta.is_ready, meta.get_shapes("ids")) == (["ids", "x"], True, [(3,)])
    assert tq.kv_list()["p"]["a"] == {"status": "newer", "seen": [1, 2]}
    meta.clear_custom_meta()
    meta.update_custom_meta([{"only": 1}])
    client.set_custom_meta(meta)
    assert client.kv_list()["p"]["a"] == {"only": 1}
    for wrong in ({"metadata": meta}, {"metadata": tq.BatchMeta()}, {}):
        with pytest.raises(ValueError):
            client.put(numbered(2, 0), **wrong)


def test_insert_force_fetch_and_the_schema(start):
    client = start()
    meta = client.get_meta(["x"], 3, "p", mode="insert")
    assert (meta.is_ready, meta.get_dtypes("x"), meta.get_shapes("x")) == (False, [None] * 3, [None] * 3)
    with pytest.raises(RuntimeError, match="no field"):
        client.get_data(meta)
    client.put(batch(x=torch.ones(2), ids=jagged(1, 2), text=NonTensorStack("a", "b")), meta[1:])
    with pytest.raises(tq.StorageKeyNotFoundError):
        client.get_data(meta)
    everything = client.get_meta(["ids", "unknown"], 1, "p", mode="force_fetch")
    assert (everything.field_names, everything.production_status.tolist()) == (["ids"], [0, 1, 1])
    assert client.get_production_status(["ids", "x"], "p")[1].tolist() == [[0, 0], [1, 1], [1, 1]]
    assert client.get_production_status(["unknown"], "p") == client.get_consumption_status("t", "q") == (None, None)
    schema = client.get_meta(["x", "ids", "text"], 2, "p", task_name="t").field_schema
    assert schema["x"] == {"dtype": torch.float32, "shape": (1,), "is_nested": False, "is_non_tensor": False}
    assert (schema["ids"]["per_sample_shapes"], schema["text"]["is_non_tensor"]) == ([(1,), (2,)], True)
    with pytest.raises(RuntimeError):
        client.get_meta(["x"], 1, "nowhere", mode="force_fetch")


def test_old_metadata_never_reaches_new_rows(start):
    client = start()
    old = client.put(numbered(2), partition_id="p")
    for clear in (lambda: client.clear_samples(old), lambda: client.clear_partition("p")):
        clear()
        clear()
        client.put(numbered(2), partition_id="p")
        with pytest.raises(tq.StorageKeyNotFoundError):
            client.get_data(old)
        with pytest.raises(RuntimeError):
            client.put(numbered(2), old)


def test_one_batch_can_span_partitions(start):
    client = start()
    train, val = client.put(batch(ids=jagged(1, 2)), partition_id="t"), client.put(batch(ids=jagged(3)), None, "v")
    both = tq.BatchMeta.concat([train[0], val, train[1]])
    got = client.get_data(client.put(numbered(3), both))
    assert (rows(got["ids"]), got["x"].tolist()) == ([[0], [0, 1, 2], [0, 1]], [0, 1, 2])
    assert fetch(client, 2, "t") == [0, 2]


def test_keys_and_indexes_name_the_same_rows_as_the_native_api(start):
    client = start()
    unkeyed = client.put(numbered(1), partition_id="p").global_indexes
    assert client.kv_retrieve_meta(["a"], "p").size == client.kv_retrieve_meta("a", "nowhere").size == 0
    meta = client.put(numbered(7, 5), client.kv_retrieve_meta(["a", "b"], "p", create=True))
    assert client.kv_retrieve_keys(meta.global_indexes[::-1] + unkeyed, "p") == ["b", "a", None]
    for error, arguments in [(TypeError, ("0", "p")), (ValueError, ([], "p")), (RuntimeError, (0, "nowhere"))]:
        with pytest.raises(error):
            client.kv_retrieve_keys(*arguments)
    with native(start) as other:
        assert other.partition("p").get(["b"])["x"].tolist() == [6]


def test_reserved_rows_hold_the_checks_back_but_not_the_end_of_a_stream(start, monkeypatch):
    monkeypatch.setenv("TQ_PRE_ALLOC_SAMPLE_NUM", "4")
    client = start()
    for partition, is_last in (("p", False), ("short", True)):
        client.put(numbered(2), partition_id=partition, is_last=is_last)
        assert client.check_production_completed(partition) == is_last
        assert not client.check_stream_drained("t", partition)
        assert fetch(client, 2, partition) == [0, 1]
        assert client.check_stream_drained("t", partition) == is_last
        assert not client.check_production_status(["x"], partition)
        assert not client.check_consumption_status("t", partition)
    assert [each.tolist() for each in client.get_consumption_status("t", "p")] == [[0, 1, 2, 3], [1, 1, 0, 0]]
    client.put(numbered(2), partition_id="p")
    assert fetch(client, 2) and client.check_production_status(["x"], "p") and client.check_consumption_status("t", "p")
    with pytest.raises(RuntimeError, match="sealed"):
        client.put(numbered(1), partition_id="short")


def test_a_blocking_fetch_waits_and_a_cancelled_one_consumes_nothing(start, monkeypatch):
    monkeypatch.setenv("TQ_CONTROLLER_GET_METADATA_TIMEOUT", "100")
    client = start(polling_mode=False)
    client.put(numbered(1), partition_id="p")
    with native(start) as other, ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(fetch, client, 2)
        eventually(lambda: any(task.waiters for task in other.partition("p").status().tasks.values()))
        client.put(numbered(4, 1), partition_id="p")
        assert waiting.result() == [0, 1]

    async def cancel_after(turns):
        call = asyncio.ensure_future(client.async_get_meta(["x"], 4, "p", task_name=f"after {turns}"))
        for _ in range(turns):
            await asyncio.sleep(0)
        call.cancel()
        return await asyncio.gather(call, return_exceptions=True)

    for turns in range(12):
        if not isinstance(asyncio.run(cancel_after(turns))[0], tq.BatchMeta):
            assert fetch(client, 4, task=f"after {turns}") == [0, 1, 2, 3]
        assert client.check_consumption_status(f"after {turns}", "p")


@pytest.mark.parametrize("when", ["before it has the reply", "afterwards"])
def test_a_fetch_consumes_its_rows_only_if_its_caller_lives_to_get_them(start, when):
    client = start()
    client.put(numbered(2), partition_id="p")

    def fetch_and_die():
        if when == "before it has the reply":
            Session.confirm = lambda *_: os._exit(0)
        client.get_meta(["x"], 2, "p", task_name="t")
        os._exit(0)

    with native(start) as other:
        clients = other.status().clients
        child = multiprocessing.get_context("fork").Process(target=fetch_and_die)
        child.start()
        child.join()
        eventually(lambda: other.status().clients == clients)
        assert child.exitcode == 0 and "t" in other.partition("p").status().tasks
    assert fetch(client, 2) == ([] if when == "afterwards" else [0, 1])


def test_a_shortage_ends_in_a_runtime_error(start, monkeypatch):
    monkeypatch.setenv("TQ_CONTROLLER_GET_METADATA_TIMEOUT", "0.01")
    with pytest.raises(RuntimeError, match="TimeoutError"):
        fetch(start(polling_mode=False), 1)


def test_a_client_is_built_from_the_config_alone(start):
    start().put(numbered(1), partition_id="p")
    conf = pickle.loads(pickle.dumps(start.conf))
    for error, address in ((ValueError, None), (TypeError, "127.0.0.1:1")):
        with pytest.raises(error):
            tq.TransferQueueClient("c", address)
    client = tq.TransferQueueClient("c", conf.controller.zmq_info)
    with pytest.raises(RuntimeError, match="initialize_storage_manager"):
        client.put(numbered(1), partition_id="p")
    client.initialize_storage_manager("SimpleStorage", conf.backend.SimpleStorage)
    assert fetch(client, 1) == [0]
    client.close()
    assert tq.get_client().get_partition_list() == ["p"]
    assert not hasattr(AsyncTransferQueueClient, "put")


@pytest.mark.parametrize("sampler", ["SequentialSampler", "GRPOGroupNSampler"])
def test_a_blocking_fetch_waits_on_through_a_clear(start, sampler):
    client = start(polling_mode=False, sampler=sampler)
    client.put(numbered(1), partition_id="p")
    with headrace.connect(client._info.address) as native, ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(client.get_meta, ["x"], 2, "p", task_name="t")
        eventually(lambda: native.partition("p").status().tasks["t"].waiters)
        client.clear_partition("p")
        client.put(numbered(2), partition_id="p")
        assert waiting.result().size == 2

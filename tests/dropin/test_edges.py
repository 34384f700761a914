"""What particular trainers need: internals that they probe, long keys, shared chats and other devices."""

import warnings

import pytest
import torch
import transfer_queue as tq
from tensordict import NonTensorData, NonTensorStack
from transfer_queue.dataloader.streaming_dataset import chunk_batch_fn
from transfer_queue.metadata import extract_field_schema
from transfer_queue.storage.managers.base import KVStorageManager
from transfer_queue.utils.tensor_utils import get_nbytes

from headrace.columns import nested
from headrace.settings import MAX_KEY_CHARS
from tests.dropin.helpers import batch, jagged, numbered

CHAT = [{"role": "system", "content": "be brief"}, {"role": "user", "content": "2+2?"}]


def test_the_probed_internals_describe_what_is_really_stored(shared_client, name):
    data = batch(score=torch.tensor([0.5, 1]), ids=jagged(1, 3), text=NonTensorStack("a", "b"))
    meta = shared_client.put(data, partition_id=name)
    assert extract_field_schema(data) == meta.field_schema
    assert extract_field_schema(batch(x=torch.ones(2, 3))[:0]) == {}
    cells = [cell if isinstance(cell, str) else cell.tolist() for cell in KVStorageManager._generate_values(data)]
    assert cells == [[0], [0, 1, 2], 0.5, 1, "a", "b"]
    assert get_nbytes(meta.get_dtypes("ids"), meta.get_shapes("ids")) == [8, 24]
    with pytest.raises(ValueError, match="1 dtypes"):
        get_nbytes([torch.int8], [])


def test_a_key_may_be_as_long_as_a_prompt(shared_client, name):
    key = "é" * MAX_KEY_CHARS
    tq.kv_batch_put([key], name, numbered(1))
    assert (list(tq.kv_list(name)[name]), tq.kv_batch_get(key, name)["x"].tolist()) == ([key], [0])
    with pytest.raises(ValueError, match=str(MAX_KEY_CHARS)):
        tq.kv_batch_put([key + "x"], name, numbered(1))


@pytest.mark.parametrize("parser", [None, dict])
def test_a_list_as_long_as_the_batch_is_split_with_one_warning(shared_client, name, parser):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        for _ in range(2):
            tq.kv_batch_put(["a", "b"], name, batch(2, chat=NonTensorData(CHAT)), data_parser=parser)
    [warning] = [str(each.message) for each in caught]
    assert "field 'chat'" in warning and "NonTensorStack(*[items] * rows)" in warning
    assert list(tq.kv_batch_get(["a", "b"], name)["chat"]) == CHAT


def test_the_warning_names_a_field_inside_another(shared_client, name):
    with pytest.warns(UserWarning, match="field 'extra.chat'"):
        tq.kv_batch_put(["a", "b"], name, batch(2, extra=batch(2, chat=NonTensorData(CHAT))))


@pytest.mark.filterwarnings("error:field")
def test_the_spellings_that_the_warning_gives_are_quiet_and_right(shared_client, name):
    data = batch(2, each=NonTensorStack(*CHAT), whole=NonTensorStack(*[CHAT] * 2), other=NonTensorData(CHAT[:1]))
    tq.kv_batch_put(["a", "b"], name, data)
    got = tq.kv_batch_get(["a", "b"], name)
    assert [list(got[field]) for field in ("each", "whole", "other")] == [CHAT, [CHAT] * 2, [CHAT[:1]] * 2]


def test_every_micro_batch_keeps_a_shared_list_whole():
    pieces = chunk_batch_fn(batch(2, chat=NonTensorData(CHAT)), tq.BatchMeta([0, 1], "pp"))
    assert [list(data["chat"]) for data, _ in pieces] == [[CHAT], [CHAT]]


@pytest.mark.parametrize("private", [True, False])
def test_micro_batches_have_their_offsets_on_the_device_of_their_values(monkeypatch, private):
    # Offsets on the meta device cannot be read, so only the values are there. It stands in for a GPU.
    elsewhere, here = jagged(1, 2, 3, 4), jagged(1, 2, 3, 4)
    data = batch(4, elsewhere=elsewhere, here=here)
    parts = nested.take_apart(elsewhere)
    moved, take_apart = parts._replace(values=parts.values.to("meta")), nested.take_apart
    monkeypatch.setattr(nested, "take_apart", lambda tensor: moved if tensor is elsewhere else take_apart(tensor))
    if not private:
        monkeypatch.setattr(nested, "private_route_works", lambda: False)
    pieces = chunk_batch_fn(data, tq.BatchMeta(range(4), "pppp"), 2)
    for field, device in ("elsewhere", "meta"), ("here", "cpu"):
        columns = [piece[field] for piece, _ in pieces]
        assert [(each.values().device.type, each.offsets().device.type) for each in columns] == [(device, device)] * 2
        assert [len(each.values()) for each in columns] == [3, 7]

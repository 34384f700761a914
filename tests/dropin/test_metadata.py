import pickle

import numpy as np
import pytest
import torch
from transfer_queue import BatchMeta, KVBatchMeta

from tests.dropin.helpers import batch, jagged


def meta_of(*lengths, first=0, **more):
    count = len(lengths)
    tags = [{"length": length} for length in lengths]
    meta = BatchMeta(range(first, first + count), ["p"] * count, custom_meta=tags, **more)
    return meta.add_fields(batch(ids=jagged(*lengths)))


def keyed(keys, **more):
    return KVBatchMeta(list(keys), [{"key": key} for key in keys], **{"partition_id": "p", **more})


def test_rows_keep_their_shapes_and_tags_however_they_are_moved():
    meta = meta_of(1, 2, 3, 4, 5, extra_info={"step": 1})
    pieces = meta.chunk(3) + meta[:1].chunk(2)[1:]
    assert [piece.size for piece in pieces] == [2, 2, 1, 0] and not pieces[-1]
    pieces[0].set_extra_info("own", torch.ones(2))
    joined = BatchMeta.concat(pieces[::-1])
    joined.reorder([4, 3, 2, 1, 0])
    assert joined.global_indexes == [1, 0, 3, 2, 4] and not meta.has_extra_info("own")
    for each in (joined, joined[np.int64(-1)], joined[1:4], joined.select_samples([2, 2]), joined.copy()):
        expected = [(row + 1,) for row in each.global_indexes]
        assert each.get_shapes("ids") == [(tag["length"],) for tag in each.custom_meta] == expected
        assert [sample.fields["ids"].shape for sample in each.samples] == expected and each.is_ready


def test_a_union_takes_the_other_sides_word():
    one, other = meta_of(1, 2, extra_info={"a": 1, "b": 1}), BatchMeta([0, 1], ["p", "p"], None, [1, 0], {"b": 2})
    other.add_fields(batch(x=torch.ones(2, 3)), set_all_ready=False).update_custom_meta([{"length": 9}, {"new": 1}])
    both = one.union(other)
    assert (both.field_names, both.extra_info, both.production_status.tolist()) == (
        ["ids", "x"],
        {"a": 1, "b": 2},
        [1, 0],
    )
    assert both.custom_meta == [{"length": 9}, {"length": 2, "new": 1}] and one.field_names == ["ids"]
    assert BatchMeta().union(one).global_indexes == one.union(BatchMeta.empty()).global_indexes == [0, 1]
    assert both.select_fields(["x", "unknown"]).field_names == ["x"]


def test_a_field_nested_in_any_piece_is_nested_in_the_result():
    dense = BatchMeta([7], ["q"]).add_fields(batch(ids=torch.ones(1, 4, dtype=torch.int64)))
    joined = BatchMeta.concat([dense, meta_of(1, 2)])
    assert joined.field_schema["ids"]["is_nested"] and joined.get_shapes("ids") == [(4,), (1,), (2,)]
    assert [piece.global_indexes for piece in joined.chunk_by_partition()] == [[7], [0, 1]]


def test_it_is_a_plain_value():
    tags = [{"deep": [1]}]
    meta = BatchMeta([0], ["p"], production_status=[0], custom_meta=tags)
    meta.custom_meta[0]["deep"].append(2)
    meta.get_all_custom_meta()[0]["deep"].append(3)
    buffers = []
    twin = pickle.loads(pickle.dumps(meta, 5, buffer_callback=buffers.append), buffers=map(bytes, buffers))
    twin.production_status[0] = 1
    assert (tags, twin.custom_meta, twin.is_ready, meta.is_ready) == ([{"deep": [1]}], [{"deep": [1, 2]}], True, False)
    assert twin != meta and BatchMeta().samples == [] and meta.samples != []
    with pytest.raises(TypeError):
        meta.samples[0].custom_meta["new"] = 1


def test_keyed_batches_are_cut_and_joined():
    meta = keyed("abc", fields=["x", "y"], extra_info={"step": 1})
    pieces = meta.chunk(4)
    assert [piece.keys for piece in pieces] == [["a"], ["b"], ["c"], []] and KVBatchMeta.concat(pieces) == meta
    pieces[0].tags[0]["new"] = pieces[0].extra_info["new"] = 1
    meta.reorder([2, 0, 1])
    assert meta == keyed("cab", fields=["x", "y"], extra_info={"step": 1})
    assert meta.select_keys(["b", "c"]).tags == [{"key": "b"}, {"key": "c"}]
    assert KVBatchMeta.concat([keyed("a", fields=["x"]), keyed("b")]) == keyed("ab", fields=["x"], extra_info=None)


@pytest.mark.parametrize(
    ("error", "message", "call"),
    [
        (ValueError, "partition_ids", lambda: BatchMeta([0], [])),
        (ValueError, "range", lambda: meta_of(1).select_samples([-1])),
        (IndexError, None, lambda: meta_of(1)[1]),
        (TypeError, None, lambda: meta_of(1)["ids"]),
        (KeyError, None, lambda: meta_of(1).get_dtypes("x")),
        (ValueError, "permutation", lambda: meta_of(1, 2).reorder([0, 0])),
        (ValueError, "custom_meta", lambda: meta_of(1).update_custom_meta([{}, {}])),
        (ValueError, "batch size", lambda: meta_of(1).add_fields(batch(x=torch.ones(2)))),
        (ValueError, "global_indexes do not match", lambda: meta_of(1).union(meta_of(1, first=1))),
        (ValueError, "partition_ids do not match", lambda: meta_of(1).union(BatchMeta([0], ["q"]))),
        (ValueError, "Field names", lambda: BatchMeta.concat([meta_of(1), BatchMeta([1], ["p"])])),
        (ValueError, "dtype", lambda: BatchMeta.concat([meta_of(1), meta_of(1).add_fields(batch(ids=torch.ones(1)))])),
        (
            ValueError,
            "conflicting values",
            lambda: BatchMeta.concat([meta_of(1, extra_info={"a": np.arange(n)}) for n in (2, 3)], validate=False),
        ),
        (ValueError, "keys and tags must have same length", lambda: KVBatchMeta(["a"])),
        (ValueError, "Got duplicated keys", lambda: keyed("aa")),
        (ValueError, "Got duplicated fields", lambda: keyed("a", fields=["x", "x"])),
        (ValueError, "Contain duplicate keys", lambda: keyed("a").select_keys(["a", "a"])),
        (RuntimeError, "not found in current batch", lambda: keyed("a").select_keys(["b"])),
        (ValueError, "does not match", lambda: keyed("a").reorder([])),
        (ValueError, "Contain duplicate indexes", lambda: keyed("ab").reorder([0, 0])),
        (ValueError, "Field names do not", lambda: KVBatchMeta.concat([keyed("a"), keyed("b", fields=["x"])])),
        (ValueError, "Partition do not", lambda: KVBatchMeta.concat([keyed("a"), keyed("b", partition_id="q")])),
        (ValueError, "conflicting", lambda: KVBatchMeta.concat([keyed(k, extra_info={"a": k}) for k in "ab"])),
    ],
)
def test_misuse_raises_what_callers_catch(error, message, call):
    with pytest.raises(error, match=message):
        call()

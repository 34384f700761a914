import multiprocessing.pool
import pickle

import pytest
import torch

import headrace
from headrace.compat.dock import GRPOTransferDock, TopicClient, pad_experience
from tests.support import eventually, waits_in

COLUMNS, CONSUMERS = ["prompts", "responses", "score"], ["reward", "train"]


def ramps(*lengths):
    return [torch.arange(1, length + 1) for length in lengths]


def lists(column):
    return [cell.tolist() for cell in column]


@pytest.fixture
def topics(client, name):
    """A default topic of four groups of two."""
    with TopicClient(client, name) as topics:
        topics.add_topic(4, 2, COLUMNS, CONSUMERS, timeout=0.01)
        yield topics


@pytest.fixture
def full(topics):
    """Row i has a prompt of length i + 1."""
    topics.put_experience({"prompts": ramps(*range(1, 9))}, range(8))
    return topics


@pytest.fixture
def other(shared_service, name):
    """A second worker, with a connection of its own."""
    with headrace.connect(shared_service.address) as client:
        yield TopicClient(client, name)


def test_a_read_needs_whole_ready_groups(topics):
    topics.put_experience({"prompts": ramps(1, 2, 3)}, [1, 2, 3])
    assert topics.get_experience("reward", ["prompts"], 4) == (None, None)
    assert topics.get_experience("reward", ["prompts", "score"], 2) == (None, None)
    batch, indexes = topics.get_experience("reward", ["prompts"], 2)
    assert (indexes, batch["prompts"].tolist()) == ([2, 3], [[1, 2, 0], [1, 2, 3]])
    assert topics.get_experience("reward", ["prompts"], 1, get_n_samples=False)[1] == [1]
    assert not topics.all_consumed("reward")
    assert not topics.all_updated("prompts")


def test_each_consumer_gets_each_row_once_even_if_the_size_does_not_divide(full, other):
    for consumer in CONSUMERS:
        first, last = (worker.get_experience(consumer, ["prompts"], 6)[1] for worker in (full, other))
        assert (len(first), sorted(first + last)) == (6, list(range(8)))
        assert full.all_consumed(consumer)
        assert full.get_experience(consumer, ["prompts"], 2) == (None, None)
    assert full.all_updated("prompts")


def test_the_choice_is_random(topics):
    topics.clear_and_resize_topic(200, 1)
    topics.put_experience({"score": torch.zeros(200)}, range(200))
    assert max(topics.get_experience("train", ["score"], 50)[1]) >= 100


def test_a_padded_batch_is_stored_unpadded(full):
    full.put_experience({"responses": ramps(3, 0)}, [0, 1])
    batch, _ = full.get_experience("reward", ["prompts", "responses"], indexes=[0, 1])
    assert batch["original_length"].tolist() == [1, 2, 3, 0]
    full.put_experience(batch, [4, 5])
    full.put_experience(batch, [6, 7], unpad=False)
    stored, _ = full.get_experience("reward", ["responses"], indexes=[4, 5, 6, 7], pad=False)
    assert lists(stored["responses"]) == [[1, 2, 3], [], [1, 2, 3], [0, 0, 0]]


def test_pad_experience_rounds_up_and_fills_by_dtype():
    batch = {"ids": ramps(1, 3), "logp": [torch.ones(2), torch.ones(1)], "prompt_length": torch.tensor([1, 3])}
    padded = pad_experience(batch, pad_id=9, multiple=4)
    assert padded["ids"].tolist() == [[1, 9, 9, 9], [1, 2, 3, 9]]
    assert padded["logp"].tolist() == [[1, 1, 0, 0], [1, 0, 0, 0]]
    assert padded["prompt_length"].tolist() == [[1], [3]]
    read = {"ids": torch.tensor([[5, 0], [5, 0]]), "original_length": torch.tensor([1, 2])}
    assert pad_experience(read, pad_id=9)["ids"].tolist() == [[5, 9], [5, 0]]


def test_results_for_filler_rows_vanish(full):
    batch, indexes = full.get_experience("reward", ["prompts"], indexes=[0, 1], dp_size=4, require_dp_padding=True)
    assert (indexes, batch["prompts"].tolist()) == ([0, 1, -2, -2], [[1, 0], [1, 2], [1, 2], [1, 2]])
    full.put_experience({"score": torch.tensor([1.0, 2.0, 3.0, 4.0])}, indexes)
    batch, indexes = full.get_experience("train", ["score"], indexes=range(8))
    assert (indexes, batch["score"].tolist()) == ([0, 1], [[1.0], [2.0]])


def test_a_read_by_index_consumes_and_can_be_repeated(full):
    for _ in range(2):
        assert full.get_experience("train", ["prompts"], indexes=[5, 0, 5, 1, 4])[1] == [5, 0, 5, 1, 4]
    assert sorted(full.get_experience("train", ["prompts"], 8)[1]) == [2, 3, 6, 7]
    assert full.get_experience("train", ["score"], indexes=[0]) == (None, None)


def test_partial_data_is_read_only_on_request(topics):
    topics.put_experience({"responses": ramps(1, 1)}, [0, 1], data_status="partial_ready")
    assert topics.get_experience("reward", ["responses"], 2) == (None, None)
    assert topics.get_experience("train", ["responses"], 2, allow_partial_ready_data=True)[1] == [0, 1]
    topics.put_experience({"responses": ramps(2, 2)}, [0, 1])
    assert topics.get_experience("reward", ["responses"], 2)[0]["responses"].tolist() == [[1, 2], [1, 2]]


@pytest.mark.parametrize(("whole_groups", "count"), [(True, 4), (False, 2)])
def test_balanced_reads_have_equal_lengths(full, whole_groups, count):
    totals = []
    while not full.all_consumed("train"):
        batch, _ = full.get_experience(
            "train", ["prompts"], count, get_n_samples=whole_groups, use_batch_seqlen_balance=True
        )
        totals.append(int(batch["original_length"].sum()))
    assert totals == [36 * count // 8] * (8 // count)


def test_marks_can_be_undone(full):
    full.get_experience("train", ["prompts"], 8)
    full.reset_consumer_status("train", [2, 3])
    assert full.get_experience("train", ["prompts"], 2)[1] == [2, 3]
    full.reset_consumer_status("train")
    full.clear_data_status(["prompts"], [0])
    assert full.get_experience("train", ["prompts"], 8) == (None, None)
    assert sorted(full.get_experience("train", ["prompts"], 6)[1]) == [2, 3, 4, 5, 6, 7]


def test_clients_share_defaults_reservations_and_metrics_until_the_step_ends(full, other):
    full.register_consumer_columns_dict({"reward": ["prompts"]})
    assert (other.get_columns("reward"), other.get_columns("train")) == (["prompts"], [])
    assert list(other.get_experience("reward", None, 8, pad=False)[0]) == ["prompts"]
    assert [each.prefetch_request_index(5) for each in (full, other, full)] == [[0, 1, 2, 3, 4], [5, 6, 7], None]
    for worker, value in ((full, 1.0), (other, 2.0)):
        worker.update_metrics("time", [value], cumulate=True)
        worker.update_metrics("last", value)
    assert full.get_metrics() == {"time": [1.0, 2.0], "last": 2.0}
    assert min(full.get_timings().values()) > 0

    full.clear_topic()
    assert (other.get_metrics(), other.get_timings()) == ({}, {"put": 0, "get": 0})
    assert other.get_experience("reward", None, 2) == (None, None)
    assert not other.all_consumed("reward")
    assert other.prefetch_request_index(1) == [0]


def test_topics_are_separate_and_can_be_resized_and_deleted(full, other):
    full.add_topic(1, 1, ["x"], ["c"], metrics={"k": 1}, topic="second")
    assert other.get_metrics("second") == {"k": 1}
    other.clear_and_resize_topic(1, 3, topic="second")
    full.put_experience({"x": [1, 2, 3]}, [0, 1, 2], topic="second")
    assert full.get_experience("c", ["x"], 3, topic="second")[1] == [0, 1, 2]
    other.delete_topic("second")
    assert full.all_updated("prompts")
    other.reset_all()
    for topic in ("second", "default_topic"):
        with pytest.raises(headrace.NotFound, match=topic):
            full.get_metrics(topic)


def test_a_lost_worker_gives_back_only_what_it_had_not_finished(full, other):
    other.get_experience("reward", ["prompts"], 4)
    _, held = other.get_experience("reward", ["prompts"], 4)
    other.put_experience({"score": [1.0, 1.0]}, held[:2])
    assert full.all_consumed("reward")
    other._client.close()
    eventually(lambda: not full.all_consumed("reward"))
    assert full.get_experience("reward", ["prompts"], 8)[1] == held[2:]


def test_an_exception_hands_rows_back_and_close_does_not(full, other):
    with pytest.raises(ZeroDivisionError), other:
        other.get_experience("train", ["prompts"], 8)
        raise ZeroDivisionError
    with other:
        assert len(other.get_experience("train", ["prompts"], 8)[1]) == 8
    assert full.all_consumed("train")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda t: t.add_topic(1, 1, ["x"], ["c"]), "exists already"),
        (lambda t: t.add_topic(2, 1, ["x"], ["c"], max_age=2, topic="p"), "needs gbs_train"),
        (lambda t: t.add_topic(2, 1, ["x"], ["c"], max_age=2, gbs_train=3, topic="p"), "never supply"),
        (lambda t: t.clear_and_resize_topic(0, 2), "prompts_num"),
        (lambda t: t.put_experience({"prompts": [1], "typo": [1]}, [0]), "no column 'typo'"),
        (lambda t: t.put_experience({"prompts": [1, 2]}, [0, 8]), "index 8 is outside"),
        (lambda t: t.put_experience({"prompts": [1, 2]}, [0]), "2 rows for 1 indexes"),
        (lambda t: t.put_experience({"prompts": [1]}, [0.5]), "whole numbers"),
        (lambda t: t.put_experience({"prompts": ["text"]}, [0]), "must hold a tensor"),
        (lambda t: t.put_experience({"prompts": [1], "original_length": [2]}, [0]), "true length"),
        (lambda t: t.put_experience({"prompts": [1]}, [0], data_status="done"), "data_status"),
        (lambda t: t.get_experience("typo", ["prompts"], 2), "no consumer 'typo'"),
        (lambda t: t.get_experience("train", ["prompts"], 3), "multiple of the group size"),
        (lambda t: t.get_experience("train", ["prompts"]), "experience_count"),
        (lambda t: t.get_experience("train", None, 2), "no columns"),
        (lambda t: t.increment_ages(), "no partial rollout"),
    ],
)
def test_a_mistake_is_refused_and_changes_nothing(full, call, message):
    with pytest.raises(headrace.InvalidArgument, match=message):
        call(full)
    batch, indexes = full.get_experience("train", ["prompts"], 8, pad=False)
    assert lists(batch["prompts"]) == lists(ramps(*(index + 1 for index in indexes)))
    assert len(indexes) == 8


def test_the_dock_narrows_integers_and_takes_additions(client):
    dock = GRPOTransferDock(1, 2, addition_columns=["images"], addition_consumers=["judge"], client=client)
    dock.put_experience({"prompts": ramps(1, 2), "images": [torch.ones(2, 3), torch.ones(1, 3)]}, [0, 1])
    batch, _ = dock.get_experience("judge", ["prompts", "images"], 2)  # gbs_train=0 holds nothing back
    assert (batch["prompts"].dtype, batch["images"].shape) == (torch.int32, (2, 2, 3))
    assert dock.get_incomplete_response_num() == 2
    with pytest.raises(headrace.InvalidType, match="does not fit"):
        dock.put_experience({"labels": torch.tensor([2**40])}, [0])
    dock.clear()
    assert not dock.all_updated("prompts")


def test_a_copy_of_the_dock_waits_for_named_rows_and_only_the_original_deletes(serve):
    client = headrace.connect(serve().address)
    dock = GRPOTransferDock(1, 1, client=client)
    copy = pickle.loads(pickle.dumps(dock))
    with multiprocessing.pool.ThreadPool(1) as pool:
        read = pool.apply_async(copy.get_experience, ("actor_train", ["returns"], None, [0]))
        assert not read.ready()
        dock.put_experience({"returns": [0.5]}, [0])
        assert read.get(30)[0]["returns"].tolist() == [[0.5]]
    copy.close()
    assert dock.all_consumed("actor_train")
    dock.close()
    assert client.partitions() == []


def test_the_old_spelling_of_gbs_train_warns(client):
    with pytest.warns(DeprecationWarning, match="gbs_train") as caught:
        GRPOTransferDock(2, 1, max_age=2, GBS_train=1, client=client)
    assert caught[0].filename == __file__


def test_no_consumer_is_done_in_the_middle_of_a_clear(client):
    dock = GRPOTransferDock(2, 2, client=client)
    worker = pickle.loads(pickle.dumps(dock))
    with multiprocessing.pool.ThreadPool(1) as pool:
        answers = pool.map_async(worker.all_consumed, ["rule_reward"] * 100)
        while not answers.ready():
            dock.clear()
    assert not any(answers.get())


def test_a_read_by_index_waits_on_through_a_clear(client):
    dock = GRPOTransferDock(1, 1, client=client)
    rows = dock._topics._table("default_topic").partition
    with multiprocessing.pool.ThreadPool(1) as pool:
        waiting = pool.apply_async(dock.get_experience, ["trainer", ["labels"]], {"indexes": [0]})
        eventually(lambda: waits_in(client, rows))
        dock.clear()
        dock.put_experience({"labels": [7]}, [0])
        assert waiting.get(30)[0]["labels"].tolist() == [[7]]


def test_a_topic_works_after_a_load_has_renumbered_its_rows(serve, tmp_path):
    with headrace.connect(serve().address) as old, headrace.connect(serve().address) as new:
        for client in (old, new):
            TopicClient(client).add_topic(2, 1, COLUMNS, CONSUMERS)
        TopicClient(old).put_experience({"prompts": [5, 6]}, [0, 1])
        old.save(tmp_path / "saved")
        new.load(tmp_path / "saved")
        batch, indexes = TopicClient(new).get_experience("train", ["prompts"], indexes=[1])
        assert (batch["prompts"].tolist(), indexes) == ([[6]], [1])

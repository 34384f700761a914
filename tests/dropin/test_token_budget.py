"""What Relax needs: micro-batches by tokens, in rounds and windows, and samplers of its own built on them."""

import asyncio
import random
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
import transfer_queue as tq

from tests.dropin.helpers import batch, fetch, numbered
from tests.dropin.test_samplers import put_lengths


class Direct:
    """Calls a sampler as a controller does: a row stays ready until its own rank has asked for it."""

    def __init__(self, lengths, ranks=2, budget=10, **settings):
        self.sampler, self.lengths, self.consumed = tq.StreamingTokenBudgetSampler(**settings), list(lengths), set()
        self.config = {"dp_size": ranks, "token_budget": budget, "task_name": "t", "partition_id": "p"}

    def __call__(self, rank, index, **more):
        tags = {row: {"total_lengths": length} for row, length in enumerate(self.lengths) if length is not None}
        partition = SimpleNamespace(get_custom_meta=lambda rows: tags)
        ready = [row for row in range(len(self.lengths)) if row not in self.consumed]
        rows, _ = self.sampler(ready, 0, dp_rank=rank, batch_index=index, partition=partition, **self.config, **more)
        self.consumed.update(rows)
        return "dummy" if self.sampler.is_dummy_round("p", "t", rank, index) else rows


def test_ranks_get_equal_numbers_of_rows_with_the_heaviest_share_first():
    ask = Direct([1, 2, 3, 9], budget=100, balance_unit_multiplier=2)
    assert [ask(0, 0), ask(1, 0)] == [[0, 3], [1, 2]]
    tied = Direct([5] * 4, budget=100, balance_unit_multiplier=2)
    assert [tied(0, 0), tied(1, 0)] == [[0, 3], [1, 2]]


def test_a_fast_rank_is_not_dealt_the_rows_of_a_slow_one():
    ask = Direct([10] * 6)
    assert [ask(0, index) for index in range(4)] == [[1], [3], [5], []]
    assert [ask(1, index) for index in range(4)] == [[0], [2], [4], []]


def test_one_group_is_dealt_at_once_even_if_it_does_not_divide_among_the_ranks():
    ask = Direct([4, 5, 6], ranks=3, n_samples_per_prompt=2, budget=100)
    assert [ask(rank, 0) for rank in range(3)] == [[1], [0], []]
    ask.lengths += [1]
    assert ask(2, 0) == [2]


def test_a_row_of_unknown_length_goes_alone():
    ask = Direct([None, 1, 1, None], ranks=1)
    assert [ask(0, index) for index in range(3)] == [[0], [1, 2], [3]]


def test_a_rank_that_fell_behind_gets_a_dummy_for_the_round_that_it_missed():
    ask = Direct([10, 1])
    assert [ask(0, 0), ask(1, 0)] == [[0], [1]]
    ask.lengths += [10]
    assert [ask(0, 1), ask(1, 1)] == [[2], []]
    assert [ask(1, 1, production_done=True), ask(0, 2, production_done=True), ask(1, 2)] == ["dummy", [], []]


def test_the_last_row_of_a_window_goes_to_a_rank_that_waits():
    ask, window = Direct([10]), {"rollout_mini_index": 0, "window_quota": 2}
    assert [ask(0, 0, **window), ask(1, 0, **window)] == [[0], []]
    ask.lengths += [10, 10]
    assert [ask(1, 0, **window), ask(0, 1, **window)] == [[1], []]


def test_without_a_batch_index_whole_units_go_first_and_the_tail_goes_last():
    ask = Direct([3, 4, 5])
    assert [ask(0, None), ask(1, None), ask(0, None)] == [[1], [0], []]
    assert ask(0, None, production_done=True) == [2]


def test_the_state_that_the_first_release_saved_still_loads():
    ask = Direct([4, 4, 4, 4, 9, 9])
    ask.consumed = {1}
    queues = {"p": {"t": {0: {2: 4}, 1: {0: 4, 3: 4}}}}
    ask.sampler.load_checkpoint({"_states": {"p": {"t": {0: {0: ([1], [1])}}}}, "_queues": queues})
    assert [ask(0, 0), ask(1, 0), ask(0, 1), ask(1, 1), ask(0, 2)] == [[1], [0, 3], [2], [4], [5]]


def ask(client, rank, index, ranks=2, budget=10, partition="p", **config):
    """The values of `x`, and the metadata's `extra_info`."""
    config |= {"dp_rank": rank, "dp_size": ranks, "batch_index": index}
    meta = client.get_meta(["x"], partition_id=partition, task_name="t", token_budget=budget, sampling_config=config)
    return client.get_data(meta)["x"].tolist() if meta else [], meta.extra_info


@pytest.mark.parametrize("polling", [True, False])
def test_an_empty_answer_says_whether_to_wait_run_a_dummy_or_end(start, monkeypatch, tmp_path, polling):
    monkeypatch.setenv("TQ_CONTROLLER_GET_METADATA_TIMEOUT", "-1" if polling else "0.5")
    client = start(sampler=tq.StreamingTokenBudgetSampler(), polling_mode=polling)
    first, second = ({"rollout_mini_index": window, "window_quota": 3} for window in range(2))
    assert ask(client, 0, 0, **first) == ([], {}) and not client.check_window_drained("t", "p", 0, 3)
    put_lengths(client, [10] * 4)
    assert ask(client, 0, 0, **first) == ([1], {"window_dispatched": 2})
    assert not client.check_window_drained("t", "p", 0, 3)
    tq.save_checkpoint(tmp_path / "saved")
    for _ in range(2):
        assert ask(client, 0, 1, **first) == ([3], {"window_dispatched": 3})
        assert [ask(client, 1, index, **first) for index in range(3)] == [
            ([0], {"window_dispatched": 3}),
            ([], {"dummy_round": True}),
            ([], {"stream_end": True}),
        ]
        assert asyncio.run(client.async_check_window_drained("t", "p", 0, 3))
        tq.load_checkpoint(tmp_path / "saved")
    client.clear_partition("p")
    put_lengths(client, [10], is_last=True)
    assert not client.check_window_drained("t", "p", 1, 3)
    assert [ask(client, 0, index, **second) for index in range(2)] == [
        ([0], {"window_dispatched": 1}),
        ([], {"stream_end": True}),
    ]
    assert client.check_window_drained("t", "p", 1, 3)


def test_a_sampler_without_windows_has_one_for_the_whole_partition(start):
    client = start()
    client.put(numbered(2), partition_id="p", is_last=True)
    assert not client.check_window_drained("t", "p", 0, 1)
    assert fetch(client, 2) == [0, 1] and client.check_window_drained("t", "p", 0, 1)


def test_ranks_at_their_own_pace_run_equal_rounds_and_share_every_row_once(start):
    client = start(sampler=tq.StreamingTokenBudgetSampler(n_samples_per_prompt=2))
    lengths = random.Random(1).choices(range(1, 12), k=48)

    def train(rank):
        windows = []
        for window in range(2):
            windows.append(rounds := [])
            while True:
                config = {"rollout_mini_index": window, "window_quota": 24}
                rows, info = ask(client, rank, 1000 * window + len(rounds), ranks=3, **config)
                if info.get("stream_end"):
                    break
                if rows or info.get("dummy_round"):
                    rounds.append(rows)
        return windows

    with ThreadPoolExecutor(6) as pool:
        stages = pool.map(train, [0, 1, 2] * 2)  # two pipeline stages for each rank
        for first in range(0, 48, 2):
            put_lengths(client, lengths[first : first + 2], first, is_last=first == 46)
        stages = list(stages)
    assert stages[:3] == stages[3:]
    served = [[rows for rank in stages[:3] for rows in rank[window]] for window in range(2)]
    assert [len({len(rank[window]) for rank in stages}) for window in range(2)] == [1, 1]
    assert [sum(map(len, window)) for window in served] == [24, 24]
    assert sorted(row for window in served for rows in window for row in rows) == list(range(48))


def test_a_subclass_can_plan_the_rounds_itself(start, tmp_path):
    class Episodes(tq.StreamingTokenBudgetSampler):
        """Gives rank 0 the ready rows of whole episodes, and notes the round in their tags."""

        def _prepare_batch_index(self, name, task, index, ranks, budget, underfill, ready, partition, done, window, _):
            tags = partition.get_custom_meta(sorted(partition.global_indexes))
            taken = self._assigned_global.setdefault((name, task), set())
            unready = Counter(tags[row]["episode"] for row in tags.keys() - ready - taken)
            rows = [row for row in ready if not unready[tags[row]["episode"]]]
            lengths = self._resolved_lengths[name, task] = dict.fromkeys(rows, 4)
            if rows := rows[: self._select_up_to_budget(rows, lengths, budget)]:
                taken.update(rows)
                partition.set_custom_meta({row: {**tags[row], "round": index, "done": done} for row in rows})
                self._cache_result(name, task, 0, index, (rows, rows))
                self._dummy_rounds.setdefault((name, task), set()).add((1, index))
                self._dispatched[name, task] = {window: len(taken)}

    client, window = start(sampler=Episodes()), {"rollout_mini_index": 7, "window_quota": 4}
    client.put(numbered(3), partition_id="p", custom_meta=[{"episode": name} for name in "abb"])
    late = client.put(batch(y=torch.ones(1)), partition_id="p", custom_meta=[{"episode": "a"}], is_last=True)
    assert ask(client, 0, 0, **window) == ([1, 2], {"window_dispatched": 2})
    assert [ask(client, 1, 0, **window), ask(client, 0, 1, **window)] == [([], {"dummy_round": True}), ([], {})]
    client.put(numbered(4, 3), late)
    config = {"dp_rank": 0, "dp_size": 2, "batch_index": 1, **window}
    meta = client.get_meta(["x"], partition_id="p", task_name="t", token_budget=10, sampling_config=config)
    assert meta.custom_meta == [{"episode": "a", "round": 1, "done": True}] * 2
    assert client.check_window_drained("t", "p", 7, 4)


@pytest.mark.parametrize("fails", [False, True])
def test_a_last_put_that_overtakes_an_earlier_one_does_not_shut_it_out(start, fails):
    client, began, overtaken = start(), threading.Event(), threading.Event()

    def slow_parser(columns):
        began.set()
        assert overtaken.wait(60) and not fails
        return columns

    with ThreadPoolExecutor(1) as pool:
        earlier = pool.submit(client.put, numbered(2), partition_id="p", data_parser=slow_parser)
        assert began.wait(60)
        client.put(numbered(3, 2), partition_id="p", is_last=True)
        completed_early = client.check_production_completed("p")
        overtaken.set()
    assert not completed_early and bool(earlier.exception()) == fails and client.check_production_completed("p")
    assert fetch(client, 3) == ([2] if fails else [2, 0, 1])


def test_puts_started_together_all_arrive(start):
    client = start()

    async def produce():
        large = batch(x=torch.arange(2), padding=torch.zeros(2, 2**20))
        await asyncio.gather(
            client.async_put(large, partition_id="p"), client.async_put(numbered(3, 2), partition_id="p", is_last=True)
        )

    asyncio.run(produce())
    assert sorted(fetch(client, 3)) == [0, 1, 2] and client.check_stream_drained("t", "p")

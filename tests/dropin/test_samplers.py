import pytest
import torch
import transfer_queue as tq
from transfer_queue.sampler.seqlen_balanced_sampler import get_seqlen_balanced_partitions

from tests.dropin.helpers import batch, fetch, numbered


def subclassed(kind):
    """Runs `sample` in the sampler's process, where the class itself is left to the ledger."""
    return type(f"My{kind.__name__}", (kind,), {"__module__": "__main__"})


both_ways = pytest.mark.parametrize("form", [lambda kind: kind, subclassed], ids=["built in", "subclass"])


def put_lengths(client, lengths, start=0, **more):
    tags = [{"total_lengths": length} for length in lengths]
    return client.put(numbered(start + len(lengths), start), partition_id="p", custom_meta=tags, **more)


@both_ways
def test_ranks_get_the_same_rows_again_until_those_are_cleared(start, form):
    client = start(sampler=form(tq.RankAwareSampler), polling_mode=False)
    first = client.put(numbered(4), partition_id="p")
    client.put(numbered(12, 10), partition_id="q")
    for _ in range(2):
        assert fetch(client, 2, dp_rank=1, batch_index=0) == [0, 1]
        assert fetch(client, 2, dp_rank=0, batch_index=0) == [2, 3]
        assert fetch(client, 2, "q", dp_rank=0, batch_index=0) == [10, 11]
    client.clear_samples(first)
    client.put(numbered(6, 4), partition_id="p")
    assert fetch(client, 2, dp_rank=1, batch_index=0) == [4, 5]
    client.clear_partition("q")
    client.put(numbered(2), partition_id="q")
    assert fetch(client, 2, "q", dp_rank=0, batch_index=0) == [0, 1]
    with pytest.raises(RuntimeError, match=r"dp_rank.*greater than or equal to 0"):
        fetch(client, 1, "q", task="u", dp_rank=-1, batch_index=0)


@both_ways
def test_groups_follow_the_order_of_puts_and_are_never_mixed(start, form):
    client = start(sampler=form(tq.GRPOGroupNSampler)(n_samples_per_prompt=2))
    metas = []
    for number in range(4):
        metas.append(client.put(numbered(number + 1, number), partition_id="p"))
        client.put(numbered(1), partition_id="other")
    for number in (1, 2):
        client.put(batch(y=torch.ones(1)), metas[number])
    assert fetch(client, 2, fields=["x", "y"]) == []
    client.put(batch(y=torch.ones(1)), metas[3])
    assert [fetch(client, 2, fields=["x", "y"], dp_rank=0, batch_index=0) for _ in range(2)] == [[2, 3]] * 2
    with pytest.raises(RuntimeError, match="must be a multiple of n_samples_per_prompt"):
        fetch(client, 1)


def test_groups_can_follow_a_tag(start):
    client = start(sampler=tq.GRPOGroupNSampler(2, group_tag="uid"))
    client.put(numbered(2), partition_id="p", custom_meta=[{"uid": "a"}, {"uid": "b"}])
    tq.kv_put("k2", "p", {"x": torch.tensor(2)}, {"uid": "b"})
    assert [fetch(client, 2), fetch(client, 2)] == [[1, 2], []]
    assert tq.kv_batch_put(["k2", "k3"], "p", numbered(4, 2), [{}, {"uid": "a"}]).tags == [{"uid": "b"}, {"uid": "a"}]
    assert fetch(client, 2) == [0, 3]
    for put in (lambda: client.put(numbered(1), partition_id="p"), lambda: tq.kv_put("k4", "p", {"x": 1})):
        with pytest.raises(ValueError, match="`uid`"):
            put()


@both_ways
def test_a_balanced_deal_keeps_a_slow_ranks_share(start, form):
    client = start(sampler=form(tq.SeqlenBalancedSampler)(n_samples_per_prompt=2, dp_size=2))
    put_lengths(client, [9, 9, 8, 8, 2, 2, 1, 1])
    client.put(numbered(16, 8), partition_id="p")  # with no lengths
    fast = [fetch(client, 4, dp_rank=0, batch_index=index) for index in range(3)]
    assert not client.check_consumption_status("t", "p")
    slow = [fetch(client, 4, dp_rank=1, batch_index=index) for index in range(3)]
    assert sorted(map(sorted, [fast[0], slow[0]])) == [[0, 1, 6, 7], [2, 3, 4, 5]]
    assert sorted(fast[1] + slow[1]) == list(range(8, 16)) and fast[2] == slow[2] == []
    assert fetch(client, 4, dp_rank=2) == [] and client.check_consumption_status("t", "p")


def test_a_token_budget_serves_what_fits_and_flushes_the_rest(start):
    client = start(sampler=tq.StreamingTokenBudgetSampler(n_samples_per_prompt=2))
    lengths = [4, 4, 4, 4, 50, 4, 3]

    def take(rank, index, **more):
        return fetch(client, None, token_budget=10, dp_rank=rank, dp_size=2, batch_index=index, **more)

    put_lengths(client, lengths[:3])
    assert take(0, 0, allow_underfill=False) == []
    served = [take(0, 0), take(1, 0)]
    assert sorted(served) == [[0], [1]] and take(0, 1) == [] and take(1, 0) == served[1]
    put_lengths(client, lengths[3:], 3, is_last=True)
    served += [take(rank, index) for index in range(1, 5) for rank in range(2)]
    assert sorted(row for rows in served for row in rows) == list(range(7))
    assert all(len(rows) == 1 or sum(lengths[row] for row in rows) <= 10 for rows in served)
    assert max(map(len, served)) == 2 and client.check_stream_drained("t", "p")
    assert fetch(client, 2, task="without a budget") == [0, 1]


def test_a_users_sampler_sees_tags_keeps_state_and_may_leave_rows_unconsumed(start, tmp_path):
    class Best(tq.BaseSampler):
        def sample(self, ready_indexes, batch_size, partition, partition_id, fail=False, **_):
            assert not fail, "as asked"
            tags = partition.get_custom_meta(ready_indexes)
            calls = self._states[partition_id] = self._states.get(partition_id, 0) + 1
            best = sorted(ready_indexes, key=lambda row: -tags[row]["total_lengths"])[:batch_size]
            return best, best[:1] if calls > 1 else []

    client = start(sampler=Best)
    put_lengths(client, [1, 3, 2])
    tq.save_checkpoint(tmp_path / "saved")
    for _ in range(2):
        assert [fetch(client, 2) for _ in range(4)] == [[1, 2], [1, 2], [2, 0], []]
        tq.load_checkpoint(tmp_path / "saved")
    with pytest.raises(RuntimeError, match="as asked"):
        fetch(client, 1, fail=True)
    assert fetch(client, 1) == [1]


def test_samplers_can_be_called_directly():
    where = {"task_name": "t", "partition_id": "p"}
    assert tq.SequentialSampler()([5, 3], 3) == ([5, 3], [5, 3])
    groups = tq.GRPOGroupNSampler(2)
    assert groups([8, 1, 4, 3, 7, 9], 4) == ([3, 4, 7, 8],) * 2 and groups([1, 3, 4], 4) == ([], [])
    ranks = tq.RankAwareSampler()
    assert ranks([1], 2, dp_rank=0, batch_index=0, **where) == ([], []) and not ranks._states
    assert ranks([1, 2], 2, dp_rank=0, batch_index=0, **where) == ranks([], 2, dp_rank=0, batch_index=0, **where)
    assert ranks._states == {"p": {"t": {0: {0: [1, 2]}}}}
    assert ranks.has_cached_result("p", "t", {"dp_rank": 0, "batch_index": 0}) and not ranks.has_cached_result("p", "t")
    balanced = tq.SeqlenBalancedSampler(dp_size=2)
    assert [balanced([1, 2, 3, 4, 5], 2, dp_rank=rank)[0] for rank in range(3)] == [[1, 2], [3, 4], []]
    for make in (lambda: tq.GRPOGroupNSampler(0), lambda: tq.SeqlenBalancedSampler(dp_size=0)):
        with pytest.raises(ValueError, match="must be positive"):
            make()
    with pytest.raises(TypeError):
        tq.BaseSampler()


def test_balanced_partitions():
    assert sorted(get_seqlen_balanced_partitions([9, 1, 5, 5], 2, True)) == [[0, 1], [2, 3]]
    assert sorted(get_seqlen_balanced_partitions([1, 1, 1, 3], 2, False)) == [[0, 1, 2], [3]]
    assert all(get_seqlen_balanced_partitions([0, 0, 0], 3, False))
    for lengths in ([1], [1, 2, 3]):
        with pytest.raises(AssertionError):
            get_seqlen_balanced_partitions(lengths, 2, True)

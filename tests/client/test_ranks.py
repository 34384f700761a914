"""Data-parallel ranks, their peers, balanced lengths and token budgets."""

import numpy as np
import pytest

import headrace
from headrace import Ranks
from tests.client.helpers import await_waiters, blocked, drain, numbered, numbers, plain, take, tokens


def shares(part, fields, batch_size, size, options=None, **ranks):
    return [
        take(part, "update", fields, batch_size, ranks=Ranks(r, size, **ranks), **options or {}) for r in range(size)
    ]


def lengths(batch):
    return [len(row) for row in batch["ids"]]


def test_all_shares_of_a_global_batch_are_reserved_together(part):
    part.put(numbered(3))
    blocked(part, "update", ["n"], 4, ranks=Ranks(0, 2))
    part.put(numbered(5, 3))
    fast = [take(part, "update", ["n"], 4, ranks=Ranks(0, 2)) for _ in range(2)]
    slow = [take(part, "update", ["n"], 4, ranks=Ranks(1, 2)) for _ in range(2)]
    assert (numbers(fast), numbers(slow)) == ([[0, 1], [4, 5]], [[2, 3], [6, 7]])
    assert [batch.index for batch in fast + slow] == [0, 1, 0, 1]


@pytest.mark.parametrize("rows", [0, 1, 6, 7, 11])
@pytest.mark.parametrize("tail", ["pad", "drop"])
def test_all_ranks_see_the_same_batches_and_the_same_end(client, another_client, name, background, rows, tail):
    part = client.partition(name, tasks=["update"])
    workers = [another_client().partition(name) for _ in range(3)]
    streams = [
        background(drain, worker, "update", ["n"], 6, ranks=Ranks(rank, 3, tail=tail), timeout=30)
        for rank, worker in enumerate(workers)
    ]
    for n in range(rows):
        part.put(numbered(1, n))
    part.seal()
    seen = [stream.result() for stream in streams]
    assert len({tuple(map(len, batches)) for batches in seen}) == 1
    real = sorted(n for batches in seen for batch in batches for n in batch["n"][batch.mask])
    assert real == list(range(rows if tail == "pad" else rows // 6 * 6))
    assert part.count() == 0


def test_what_is_written_for_masked_rows_is_never_stored(part):
    ids = part.put(numbered(1))
    part.seal()
    real, filler = shares(part, ["n"], 4, 2)
    assert (plain(real.mask), plain(filler.mask), filler.rows) == ([True], [False], [-1])
    real.commit({"by": ["real"]})
    filler.commit({"by": ["filler"]})
    assert (part.count(), part.get(ids, "by", numpy=True)) == (1, {"by": ["real"]})


def test_a_ranked_stream_ends_whoever_still_holds_a_lease(part, another_client):
    part.put(numbered(2))
    part.seal()
    take(another_client().partition(part.name), "update", ["n"], 2, ranks=Ranks(1, 2))
    assert numbers(drain(part, "update", ["n"], 2, ranks=Ranks(0, 2))) == [[0]]


def test_a_restarted_rank_gets_its_share_again(part, another_client):
    part.put(numbered(8))
    take(part, "update", ["n"], 4, ranks=Ranks(0, 2)).commit()
    with another_client() as dying:
        take(dying.partition(part.name), "update", ["n"], 4, ranks=Ranks(1, 2))
    batch = take(another_client().partition(part.name), "update", ["n"], 4, ranks=Ranks(1, 2))
    assert (batch.index, plain(batch["n"])) == (0, [2, 3])


def test_peers_get_the_same_rows_even_after_the_first_has_finished(client, another_client, name):
    part = client.partition(name, tasks=["update"])
    part.put(numbered(4))
    part.seal()
    terms = {"ranks": Ranks(0, 1, peers=2)}
    assert numbers(drain(part, "update", ["n"], 2, **terms)) == [[0, 1], [2, 3]]
    assert numbers(drain(another_client().partition(name), "update", ["n"], 2, **terms)) == [[0, 1], [2, 3]]
    assert part.count() == 0


def test_one_peer_commits_and_the_rows_stay_readable_for_the_others(client, name):
    part = client.partition(name, tasks=["update"])
    part.put(numbered(2))
    take(part, "update", ["n"], 2, ranks=Ranks(0, 1, peers=2, peer=0), index=0).commit()
    late = take(part, "update", ["n"], 2, ranks=Ranks(0, 1, peers=2, peer=1), index=0, lazy=True)
    assert plain(late["n"]) == [0, 1]


def test_a_peer_that_only_reads_does_not_finish_rows_under_the_one_that_writes(part, another_client):
    ids = part.put(numbered(2))
    part.seal()
    terms = {"ranks": Ranks(0, 1, peers=2), "writes": ["log_probs"]}
    drain(another_client().partition(part.name), "ref", ["n"], 2, **terms)
    assert take(part, "ref", ["n"], 2, **terms).commit({"log_probs": [1, 2]}).skipped == []
    assert part.get(ids, "log_probs", numpy=True) == {"log_probs": [1, 2]}


@pytest.mark.parametrize(("sizes", "totals"), [((9, 7, 6, 5, 3, 2), [16, 16]), ((10, 4, 4, 4, 1, 1), [12, 12])])
def test_ranks_get_equal_tokens(part, sizes, totals):
    part.put({"ids": tokens(sizes)})
    assert [sum(lengths(batch)) for batch in shares(part, ["ids"], 6, 2, balance="tokens")] == totals


def test_1024_log_normal_lengths_over_8_ranks_are_within_a_thousandth_of_the_bound(part):
    sizes = np.random.default_rng(0).lognormal(6, 1, 1024).astype(int) + 1
    part.put({"n": sizes}, tags=[{"length": int(size)} for size in sizes])
    totals = [batch["n"].sum() for batch in shares(part, ["n"], 1024, 8, {"length": "length"}, balance="tokens")]
    assert sum(totals) == sizes.sum()
    assert max(totals) <= 1.001 * max(sizes.sum() / 8, sizes.max())


def test_attention_cost_weighs_long_rows_more(part):
    sizes = [10_000, 1000, 1000, 7000, 6000, 3000]  # by tokens, 10,000 goes with 3,000 and 1,000
    part.put({"ids": tokens(sizes)})
    batches = shares(part, ["ids"], 6, 2, balance="attention", hidden_size=1)
    assert sorted(sorted(lengths(batch)) for batch in batches) == [[1000, 1000, 10_000], [3000, 6000, 7000]]


def test_balancing_keeps_groups_whole_unless_told_otherwise(client, name):
    for split, totals in ((False, [2, 18]), (True, [10, 10])):
        part = client.partition(f"{name}-{split}", group_size=2)
        part.put({"ids": tokens([9, 9, 1, 1])})
        batches = shares(part, ["ids"], 4, 2, {"whole_groups": True}, balance="tokens", split_groups=split)
        assert sorted(sum(lengths(batch)) for batch in batches) == totals


def test_a_global_batch_need_not_divide_evenly(part):
    ids = part.put({"ids": tokens([8, 7, 6, 5, 4, 3, 2])})
    batches = shares(part, ["ids"], 7, 3, balance="tokens")
    assert sorted(row for batch in batches for row in batch.rows) == ids
    assert sorted(map(len, batches)) == [2, 2, 3]


def test_a_token_budget_counts_the_only_jagged_field(part):
    part.put({"ids": tokens([4, 5, 3, 7, 2]), "dense": np.zeros((5, 100))})
    part.seal()
    assert list(map(lengths, drain(part, "work", ["ids", "dense"], max_tokens=10))) == [[4, 5], [3, 7], [2]]


def test_with_several_jagged_fields_length_names_a_field_or_tag(part):
    part.put({"ids": tokens([4, 4, 4]), "other": tokens([1, 1, 9])}, tags={"cost": 8})
    with pytest.raises(headrace.InvalidArgument, match="length="):
        take(part, "a", ["ids", "other"], max_tokens=8)
    assert len(take(part, "a", ["ids", "other"], max_tokens=8, length="ids")) == 2
    assert len(take(part, "b", ["ids", "other"], max_tokens=8, length="cost")) == 1


@pytest.mark.parametrize(("sizes", "budget", "count"), [((8, 7, 6, 5, 4), 15, 2), ((7, 7, 7), 11, 3)])
def test_micro_batches_fit_their_budget_and_keep_their_rows_metadata(part, sizes, budget, count):
    ids = part.put({"ids": tokens(sizes)}, tags=[{"size": size} for size in sizes])
    micros = list(take(part, "update", ["ids"], len(sizes), micro_tokens=budget).micro_batches())
    assert len(micros) == count
    assert sorted(row for micro in micros for row in micro.rows) == ids
    for micro in micros:
        assert sum(lengths(micro)) <= budget
        assert lengths(micro) == [tags["size"] for tags in micro.tags]


def test_every_rank_runs_as_many_micro_batches(part):
    part.put({"ids": tokens([9, 9, 9, 1, 1, 1])})
    batches = shares(part, ["ids"], 6, 2, {"micro_tokens": 10, "micro_multiple": 2})
    for batch in batches:
        assert [len(micro) > 0 for micro in batch.micro_batches()] == [True] * 4
        for micro in batch.micro_batches():
            micro.commit({"seen": [True] * len(micro)})
    assert (part.status().fields["seen"], part.status().tasks["update"].leased) == (6, 0)


def test_the_staleness_bound_holds_for_a_rank_that_comes_late(part):
    part.put(numbered(2), version=0)
    take(part, "update", ["n"], 2, ranks=Ranks(0, 2), max_staleness=0)
    part.advance()
    assert plain(take(part, "update", ["n"], 2, ranks=Ranks(1, 2), max_staleness=0).mask) == [False]


def test_a_share_that_ages_before_its_rank_comes_has_its_values_even_under_regenerate(part):
    part.put(numbered(2))
    take(part, "rollout", ["n"], 2).commit({"out": [0, 1]})
    terms = {"max_staleness": 0, "on_stale": "regenerate"}
    take(part, "update", ["out"], 2, ranks=Ranks(0, 2), **terms).commit()
    part.advance()
    late = take(part, "update", ["out"], 2, ranks=Ranks(1, 2), **terms)
    assert (plain(late.mask), late["out"], part.status().dropped) == ([False], [1], {"stale": 1})


def test_a_rank_that_gave_back_only_masked_rows_resumes_with_the_others(part):
    part.put(numbered(1))
    part.seal()
    for batch in shares(part, ["n"], 2, 2):
        batch.release()
    assert [len(drain(part, "update", ["n"], 2, ranks=Ranks(rank, 2))) for rank in (1, 0)] == [1, 1]


def test_each_filter_has_an_end_of_its_own(part):
    part.put(numbered(4), tags=[{"level": n // 2} for n in range(4)])
    part.seal()
    for rank in range(2):  # the first is through both before the second begins
        for level in range(2):
            batches = drain(part, "update", ["n"], 2, ranks=Ranks(rank, 2), where={"level": level})
            assert numbers(batches) == [[2 * level + rank]]


def in_step(streams):
    """Each global batch of the streams, which must all end together."""
    return zip(*streams, strict=True)


@pytest.mark.parametrize(("size", "peers"), [(1, 1), (2, 1), (1, 2)])
def test_rows_that_a_ranked_stream_releases_come_in_a_later_batch(client, name, size, peers):
    part = client.partition(name, tasks=["update"])
    part.put(numbered(6))
    part.seal()
    seats = [Ranks(rank, size, peers, peer) for rank in range(size) for peer in range(peers)]
    for batches in in_step([part.stream("update", ["n"], 2, ranks=seat, numpy=True, timeout=0) for seat in seats]):
        for batch in batches[:peers] if batches[0].index == 0 else ():
            batch.release()
    assert (part.status().tasks["update"].finished, part.count()) == (6, 0)


@pytest.mark.parametrize("released", [0, 2], ids=["first", "masked tail"])
def test_a_release_leaves_no_batch_behind_for_the_next_epoch(part, released):
    part.put(numbered(5))
    part.seal()
    for epoch in range(2):
        streams = [part.stream("update", ["n"], 2, ranks=Ranks(rank, 2), numpy=True, timeout=0) for rank in range(2)]
        seen = []
        for batches in in_step(streams):
            seen += [n for batch in batches for n in batch["n"][batch.mask]]
            if (epoch, batches[1].index) == (0, released):
                batches[1].release()
        part.reset()
    assert sorted(seen) == [0, 1, 2, 3, 4]


def test_a_peer_that_is_ahead_after_a_resume_takes_nothing_from_the_one_that_commits(part):
    part.put(numbered(6))
    part.seal()
    terms = {"numpy": True, "timeout": 30}
    reader, writer = (
        headrace.StreamingDataLoader(
            headrace.StreamingDataset(part, "ref", ["n"], 2, ranks=Ranks(0, 1, 2, peer), **terms)
        )
        for peer in range(2)
    )
    for _ in zip(reader, writer):
        break
    assert numbers(reader) == [[0, 1], [2, 3], [4, 5]]
    assert [batch.commit({"out": [0, 0]}).skipped for batch in writer] == [[], [], []]


def test_peers_that_move_on_part_by_part_finish_every_row(client, name):
    part = client.partition(name, tasks=["update"])
    part.put(numbered(8))
    part.seal()
    terms = {"micro_batch_size": 2, "numpy": True, "timeout": 30}
    peers = [
        headrace.StreamingDataset(part, "update", ["n"], 4, ranks=Ranks(0, 1, 2, peer), **terms) for peer in (0, 1)
    ]
    assert [numbers(batches) for batches in in_step(peers)] == [[[n, n + 1]] * 2 for n in range(0, 8, 2)]
    assert part.count() == 0


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_streams_that_were_a_batch_apart_go_on_in_step_after_a_load(serve, tmp_path, order):
    with headrace.connect(serve().address) as client:
        part = client.partition("train")
        part.put(numbered(6))
        part.seal()
        client.save(tmp_path / "saved")
        streams = [part.stream("update", ["n"], 2, ranks=Ranks(rank, 2), numpy=True, timeout=0) for rank in range(2)]
        for rank in (0, 1, 0):
            next(streams[rank]).commit()
        client.load(tmp_path / "saved")
        seen = [sorted(numbers(batches)) for batches in in_step([streams[rank] for rank in order])]
        assert seen == [[[0], [1]], [[2], [3]], [[4], [5]]]


def real_numbers(batches):
    return [n for batch in batches for n in plain(batch["n"][batch.mask])]


def test_a_restarted_rank_gets_what_it_has_committed_masked_and_stays_in_step(part, another_client):
    part.put(numbered(12))
    part.seal()
    with another_client() as first:
        for _ in range(2):
            take(first.partition(part.name), "ref", ["n"], 4, ranks=Ranks(0, 2)).commit({"by": ["first"] * 2})
    again = []
    for batch in another_client().partition(part.name).stream("ref", ["n"], 4, ranks=Ranks(0, 2), numpy=True):
        again.append(batch)
        batch.commit({"by": ["second"] * 2})
        if batch.index == 2:
            break
    other = drain(part, "ref", ["n"], 4, ranks=Ranks(1, 2))
    assert [batch.index for batch in again] == [batch.index for batch in other] == [0, 1, 2]
    assert (real_numbers(again), real_numbers(other)) == ([8, 9], [2, 3, 6, 7, 10, 11])
    ids = list(part.list())
    assert part.get(ids[::4], "by", numpy=True) == {"by": ["first", "first", "second"]}
    assert part.status().tasks["ref"].finished == 12


def test_a_rank_that_died_halfway_through_its_shard_gets_only_the_rest_unmasked(part, another_client):
    part.put(numbered(4))
    with another_client() as dying:
        take(dying.partition(part.name), "update", ["n"], 4, ranks=Ranks(0, 2)).select([0]).commit()
    batch = take(another_client().partition(part.name), "update", ["n"], 4, ranks=Ranks(0, 2))
    assert (batch.index, plain(batch["n"]), plain(batch.mask)) == (0, [0, 1], [False, True])


OTHER_TERMS = {
    "batch_size": {"batch_size": 2},
    "where": {"where": {"source": "math"}},
    "max_staleness": {"max_staleness": 1},
    "order": {"order": headrace.Order("random")},
    "peers": {"ranks": Ranks(1, 2, peers=2)},
    "tail": {"ranks": Ranks(1, 2, tail="drop")},
}


@pytest.mark.parametrize("culprit", OTHER_TERMS)
def test_a_rank_that_passes_other_terms_is_refused_and_its_shard_stays(part, culprit):
    part.put(numbered(4), tags={"source": "math"})
    terms = {"batch_size": 4, "ranks": Ranks(1, 2)}
    take(part, "update", ["n"], 4, ranks=Ranks(0, 2)).commit()
    with pytest.raises(headrace.InvalidArgument, match=f"must pass the same terms: rank 1 passes {culprit}="):
        take(part, "update", ["n"], **terms | OTHER_TERMS[culprit])
    assert plain(take(part, "update", ["n"], **terms)["n"]) == [2, 3]


def test_ranks_that_have_all_restarted_may_pass_new_terms(part, another_client):
    part.put(numbered(4))
    with another_client() as old:
        take(old.partition(part.name), "update", ["n"], 4, ranks=Ranks(0, 2))
    assert numbers(shares(part, ["n"], 2, 2)) == [[0], [1]]


@pytest.mark.parametrize("releaser", [0, 1])
def test_rows_released_in_the_last_batch_bring_all_ranks_one_more(client, another_client, name, background, releaser):
    part = client.partition(name, tasks=["update"])
    part.put(numbered(4))
    part.seal()
    slow = part.stream("update", ["n"], 4, ranks=Ranks(releaser, 2), numpy=True, timeout=30)
    last = next(slow)
    quick = another_client().partition(name)
    others = background(drain, quick, "update", ["n"], 4, ranks=Ranks(1 - releaser, 2), timeout=30)
    await_waiters(part, "update")
    last.release()
    own = [last, *slow]
    assert [batch.index for batch in own] == [batch.index for batch in others.result()] == [0, 1]
    assert sorted(real_numbers(own[1:] + others.result())) == [0, 1, 2, 3]
    assert (part.status().tasks["update"].finished, part.count()) == (4, 0)


LAST_RANK = """
    import sys, headrace
    client = headrace.connect(sys.argv[1])
    client.partition(sys.argv[2]).take("update", ["n"], 4, ranks=headrace.Ranks(0, 2), numpy=True).commit()
    print("committed")
    sys.stdin.readline()
    client.close()
"""


@pytest.mark.parametrize("how", ["closes", "is killed"])
def test_a_waiting_take_gets_the_reserved_rows_when_the_last_rank_goes(client, part, processes, background, how):
    part.put(numbered(4))
    rank = processes.start(LAST_RANK, client.address, part.name)
    assert rank.stdout.readline() == "committed\n"
    waiting = background(take, part, "update", ["n"], 2, timeout=None)  # a timeout would look once more
    await_waiters(part, "update")
    rank.stdin.close() if how == "closes" else rank.kill()
    assert plain(waiting.result(30)["n"]) == [2, 3]

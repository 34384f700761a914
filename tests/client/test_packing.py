"""`pack=`, context parallelism, and `unpack`."""

import asyncio
import math
import random

import numpy as np
import pytest
import torch

import headrace
from headrace import Pack, Pad, Ranks
from tests.client.helpers import plain, take
from tests.client.traffic import over_tcp

TOKENS = [[1, 2, 3, 4, 5, 6, 7, 8], [11, 12, 13]]


@pytest.fixture
def two(part):
    part.put({"tokens": list(map(torch.tensor, TOKENS)), "reward": torch.tensor([0.5, 1.0]), "text": ["a", "b"]})
    return part


def rank_share(cell, pack, value):
    """One row on one rank, worked out the slow way."""
    unit = math.lcm(pack.multiple, 2 * pack.cp_size) if pack.cp_size > 1 else pack.multiple
    padded = np.concatenate([cell, np.full((-len(cell) % unit, *cell.shape[1:]), value, cell.dtype)])
    if pack.cp_size == 1:
        return padded
    chunks = np.split(padded, 2 * pack.cp_size)
    return np.concatenate([chunks[pack.cp_rank], chunks[-1 - pack.cp_rank]])


def test_rows_lie_end_to_end_and_other_fields_stay_as_they_were(two):
    batch = two.take("t", ["tokens", "reward", "text"], pack=Pack(multiple=4, value=-1))
    packed = batch.packed
    assert {name: column.tolist() for name, column in packed.items()} == {"tokens": [*TOKENS[0], *TOKENS[1], -1]}
    assert packed.cu_seqlens.dtype == torch.int32 and packed.cu_seqlens.tolist() == [0, 8, 12]
    assert packed.max_seqlen == 8 and packed.lengths.tolist() == [8, 3]
    assert packed.position_ids.tolist() == [*range(8), *range(4)]
    assert packed.mask.tolist() == [True] * 11 + [False]
    assert plain(batch["tokens"]) == TOKENS and batch.data["reward"].tolist() == [0.5, 1.0]
    with pytest.raises(headrace.NotFound, match="no per-token field 'reward'"):
        packed["reward"]


def test_context_parallel_ranks_get_megatrons_layout_and_commit_the_whole(two):
    first, second = (
        two.take("t", ["tokens"], 2, ranks=Ranks(0, 1, peers=2, peer=rank), pack=Pack(cp_rank=rank, cp_size=2))
        for rank in range(2)
    )
    assert first.packed["tokens"].tolist() == [1, 2, 7, 8, 11, 0]
    assert second.packed["tokens"].tolist() == [3, 4, 5, 6, 12, 13]
    assert first.packed.position_ids.tolist() == [0, 1, 6, 7, 0, 3]
    assert first.packed.mask.tolist() == [True] * 5 + [False]
    assert (first.packed.cu_seqlens.tolist(), first.packed.max_seqlen) == ([0, 8, 12], 8)
    assert plain(first["tokens"]) == [[1, 2, 7, 8], [11]]
    assert plain(first.token_versions("tokens")) == [[-1] * 4, [-1]]
    first.commit({"echo": first.unpack([each.packed["tokens"].bfloat16() for each in (first, second)])})
    echo = two.get(first.rows, ["echo"])["echo"]
    assert echo.dtype == torch.bfloat16 and plain(echo) == TOKENS


@pytest.mark.parametrize("transport", ["auto", "tcp"])
def test_any_batch_packs_by_the_rule_and_unpacks_to_its_rows(another_client, name, transport):
    client, rng = another_client(transport=transport), random.Random(transport)
    for case in range(40):
        part, repeat = client.partition(f"{name}.{case}"), rng.choice([1, 2])
        lengths = [9, 2, *(rng.choice([0, 1, rng.randrange(30)]) for _ in range(3))]
        cells = [100 * row + np.arange(3 * length).reshape(length, 3) for row, length in enumerate(lengths)]
        wrap = rng.choice([np.array, torch.tensor])
        part.put({"x": list(map(wrap, cells)), "turned": [wrap(cell.T) for cell in cells]}, repeat=repeat)
        cut = rng.choice([np.s_[:], np.s_[:], np.s_[1:20], np.s_[::-2]])
        cells = [cell[cut] for cell in cells for _ in range(repeat)]
        options = {
            "slices": None if cut == np.s_[:] else {"x": cut, "turned": np.s_[:, cut]},
            "numpy": rng.random() < 0.5,
            "lazy": rng.random() < 0.5,
            "pad": rng.choice([None, None, True, Pad(side="left", multiple=2)]),
        }
        size, multiple = rng.randint(1, 3), rng.choice([1, 1, 3, 4])
        packs = [Pack(multiple, -7, rank, size) for rank in range(size)]
        batches = [take(part, f"rank{pack.cp_rank}", ["x", "turned"], pack=pack, **options) for pack in packs]
        if rng.random() < 0.5:
            chosen = rng.sample(range(len(cells)), rng.randrange(len(cells)))
            batches, cells = [batch.select(chosen) for batch in batches], [cells[at] for at in chosen]
        for pack, batch in zip(packs, batches):
            packed, shares = batch.packed, [rank_share(cell, pack, -7).tolist() for cell in cells]
            expected = [token for share in shares for token in share]
            assert isinstance(packed["x"], np.ndarray if options["numpy"] else torch.Tensor)
            assert packed["x"].tolist() == packed["turned"].tolist() == expected, case
            assert packed.mask.tolist() == [token[0] != -7 for token in expected]
            assert np.diff(packed.cu_seqlens.tolist()).tolist() == [size * len(share) for share in shares]
            places = [rank_share(np.arange(size * len(share)), pack, -1) for share in shares]
            assert packed.position_ids.tolist() == [at for each in places for at in each]
        whole = batches[-1].unpack([batch.packed["x"] for batch in batches])
        assert plain(whole) == plain(cells) if cells else len(whole) == 0


def test_a_context_parallel_rank_reads_only_its_chunks(another_client, name):
    part = another_client(transport="tcp").partition(name)
    cells = [np.full((length, 48, 8), n, np.int16) for n, length in enumerate((1000, 777, 2048), 1)]  # none is a repeat
    part.put({"experts": cells})
    for rank in range(4):
        pack = Pack(cp_rank=rank, cp_size=4)
        batch, moved = over_tcp(lambda pack=pack: take(part, f"rank{pack.cp_rank}", ["experts"], pack=pack))
        own = np.concatenate([rank_share(cell, pack, 0) for cell in cells])
        assert np.array_equal(batch.packed["experts"], own) and 1 <= moved / (2 * np.count_nonzero(own)) <= 1.2


def test_length_chooses_among_fields_of_different_lengths(two):
    two.update(list(two.list()), {"answer": [torch.ones(2), torch.ones(1)], "flags": [torch.ones(8), torch.ones(3)]})
    fields = ["answer", "tokens", "flags"]
    with pytest.raises(headrace.InvalidArgument, match=r"'answer' and 'tokens' differ in length.*length="):
        two.take("t", fields, pack=Pack())
    batch = two.take("t", fields, 2, timeout=30, length="tokens", pack=Pack(value={"flags": 9}, cp_size=2))
    assert list(batch.packed) == ["tokens", "flags"] and plain(batch["answer"]) == [[1, 1], [1]]
    assert batch.packed["tokens"][-1] == 0 and batch.packed["flags"][-1] == 9


def test_dense_fields_pack_too(part):
    part.put({"x": torch.arange(6.0).reshape(2, 3).bfloat16(), "n": torch.arange(2)})
    assert part.take("a", ["x", "n"], pack=Pack()).packed["x"].tolist() == [0, 1, 2, 3, 4, 5]
    for numpy, dtype in ((False, torch.bfloat16), (True, np.float32)):
        packed = part.take(f"b{numpy}", ["x", "n"], numpy=numpy, pack=Pack(value=1.5, cp_size=2)).packed
        assert packed["x"].dtype == dtype and packed["x"].tolist() == [0, 1.5, 3, 1.5]


def test_a_row_that_only_fills_a_rank_up_is_masked(part):
    part.put({"x": [np.ones(3)] * 3})
    part.seal()
    batches = [take(part, "t", ["x"], 4, ranks=Ranks(rank, 2), pack=Pack()) for rank in range(2)]
    assert sorted(int(batch.packed.mask.sum()) for batch in batches) == [3, 6]
    for batch in batches:
        batch.commit({"y": batch.unpack(batch.packed["x"] * 2)})
    assert plain(part.get(list(part.list()), ["y"], numpy=True)["y"]) == [[2, 2, 2]] * 3


@pytest.mark.parametrize(("numpy", "lazy"), [(False, False), (False, True), (True, False)])
def test_a_batch_of_no_rows_has_an_empty_pack(part, numpy, lazy):
    part.put({"x": [torch.ones(3, 2)]})
    empty = take(part, "t", ["x"], pack=Pack(cp_size=2), numpy=numpy, lazy=lazy).select([])
    assert empty.packed["x"].shape == (0, 2)
    assert (empty.packed.cu_seqlens.tolist(), empty.packed.max_seqlen) == ([0], 0)
    empty.commit({"y": empty.unpack([empty.packed["x"]] * 2)})


def test_packing_without_padding_copies_nothing_even_from_the_store(part):
    part.put({"x": [torch.rand(100_000), torch.rand(50_000)]})
    batch = part.take("t", ["x"], pack=Pack(), zero_copy=True)
    address = batch.packed["x"].data_ptr()
    assert address == batch["x"].values().data_ptr()
    with open("/proc/self/maps") as maps:
        arenas = [[int(end, 16) for end in line.split()[0].split("-")] for line in maps if "memfd:" in line]
    assert any(start <= address < end for start, end in arenas)


def test_unpacked_values_keep_their_gradient_and_combine_with_the_batch(two):
    batch = two.take("t", ["tokens"], pack=Pack(multiple=4))
    assert plain(batch.unpack(torch.ones(12)) * batch["tokens"]) == TOKENS
    weights = torch.ones(12, requires_grad=True)
    unpacked = batch.unpack(weights)
    (unpacked * batch["tokens"]).values().sum().backward()
    assert weights.grad.tolist() == [*TOKENS[0], *TOKENS[1], 0]
    batch.commit({"weights": unpacked})


@pytest.mark.parametrize(
    ("fields", "pack", "message"),
    [
        (["tokens"], lambda: Pack(multiple=0), "multiple must be"),
        (["tokens"], lambda: Pack(multiple=2**40), "over the limit"),
        (["tokens"], lambda: Pack(cp_size=1.5), "cp_size must be"),
        (["tokens"], lambda: Pack(cp_rank=2, cp_size=2), "no context-parallel rank 2"),
        (["tokens"], lambda: Pack(value="0"), "must be a number"),
        (["tokens"], lambda: Pack(value=0.5), "'tokens': int64 cannot hold"),
        (["tokens"], lambda: "yes", "must be a headrace.Pack"),
        (["reward", "text"], Pack, "pack needs a field"),
    ],
)
def test_a_bad_pack_is_refused_and_loses_no_row(two, fields, pack, message):
    with pytest.raises(headrace.InvalidArgument, match=message):
        two.take("t", fields, pack=pack())
    assert len(two.take("t", fields, 2, timeout=30)) == 2


def test_unpack_refuses_what_does_not_fit(two):
    batch = two.take("a", ["tokens"], pack=Pack(cp_size=2))
    for values, message in (
        (torch.ones(6), "a list of 2 by rank"),
        ([torch.ones(1, 6)] * 2, r"shape \[6, ...\], not \[1, 6\]"),
        ([torch.ones(6), torch.ones(6).long()], "differ in shape or dtype"),
        ([torch.ones(6), np.ones(6)], "dense tensor or array"),
    ):
        with pytest.raises(headrace.InvalidArgument, match=message):
            batch.unpack(values)
    with pytest.raises(headrace.InvalidArgument, match="not packed"):
        two.take("b", ["tokens"]).unpack(torch.ones(11))


def test_asyncio(two, shared_service):
    async def echo():
        async with headrace.connect_async(shared_service.address) as client:
            part = await client.partition(two.name)
            await part.seal()
            async for batch in part.stream("t", ["tokens"], 1, pack=Pack(multiple=5), lazy=True):
                await batch.load()
                assert len(batch.packed["tokens"]) in (5, 10)
                await batch.commit({"echo": batch.unpack(batch.packed["tokens"])})

    asyncio.run(echo())
    assert plain(two.get(list(two.list()), ["echo"])["echo"]) == TOKENS


@pytest.mark.parametrize("workers", [0, 1])
def test_the_loader_packs_each_micro_batch(two, workers):
    two.seal()

    def items(task, collate=None, **options):
        dataset = headrace.StreamingDataset(two, task, ["tokens"], 2, micro_batch_size=1, **options)
        with headrace.StreamingDataLoader(
            dataset, workers, collate_fn=collate, multiprocessing_context="fork"
        ) as loader:
            yield from loader

    shares = items("a", lambda batch: batch.packed, pack=Pack(cp_size=2))
    assert [packed["tokens"].tolist() for packed in shares] == [[1, 2, 7, 8], [11, 0]]
    for batch in items("b", pack=Pack(multiple=4), slices={"tokens": [np.s_[5:], np.s_[:2]]}):
        assert batch.packed.cu_seqlens.tolist() == [0, 4]
        batch.commit({"echo": batch.unpack(batch.packed["tokens"])})
    assert plain(two.get(list(two.list()), ["echo"])["echo"]) == [[6, 7, 8], [11, 12]]


def test_a_transformers_model_gives_a_packed_micro_batch_the_log_probs_of_its_rows(part):
    masking = pytest.importorskip("transformers.masking_utils")
    if not hasattr(masking, "find_packed_sequence_indices"):
        pytest.skip("this transformers finds the bounds of packed rows only with flash attention")
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=50, initializer_range=0.3, use_cache=False, **sizes)).eval()

    @torch.no_grad()
    def log_probs(tokens, positions=None):
        return (
            model(tokens[None], position_ids=None if positions is None else positions[None]).logits[0].log_softmax(-1)
        )

    rows = part.put({"tokens": [torch.randint(50, (length,)) for length in (7, 3, 12, 1, 9, 6)]})
    batch = part.take("t", ["tokens"], 6, micro_tokens=20, pack=Pack(multiple=4))
    for micro in batch.micro_batches():
        packed = micro.packed
        unbounded = micro.unpack(log_probs(packed["tokens"]))
        micro.commit({"packed": micro.unpack(log_probs(packed["tokens"], packed.position_ids)), "unbounded": unbounded})
    got = part.get(rows)
    alone = torch.cat([log_probs(tokens) for tokens in got["tokens"].unbind()])
    torch.testing.assert_close(got["packed"].values(), alone, atol=1e-4, rtol=0)
    assert (got["unbounded"].values() - alone).abs().max() > 0.1

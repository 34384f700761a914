"""`slices=`, with numpy's own indexing as the oracle."""

import asyncio
import pickle
import random

import numpy as np
import pytest
import torch

import headrace
from headrace.protocol.windows import Window
from headrace.settings import MIB
from headrace.store.strided import copy_window
from tests.client.helpers import plain, take
from tests.client.traffic import over_tcp, read_from_files
from tests.support import eventually

S = np.s_


@pytest.fixture(params=["auto", "tcp"])
def either(request, another_client, name):
    """A partition, through shared memory and through TCP."""
    return another_client(transport=request.param).partition(name)


def any_index(rng, rank):
    def bound():
        return rng.choice([None, None, rng.randint(-9, 9), rng.choice([-(10**20), 10**20])])

    steps = [None, None, None, 1, 2, 3, -1, -2, 50]
    index = tuple(slice(bound(), bound(), rng.choice(steps)) for _ in range(rng.randint(1, rank)))
    return index[0] if len(index) == 1 and rng.random() < 0.5 else index


def counting(shape, start=0, dtype=np.int32):
    return (start + np.arange(np.prod(shape))).astype(dtype).reshape(shape)


def assert_rows(column, expected, note=""):
    assert len(column) == len(expected), note
    for got, wanted in zip(column, expected):
        np.testing.assert_array_equal(got, wanted, err_msg=str(note), strict=True)


def routing(count, tokens):
    return list(np.random.default_rng(0).integers(0, 256, (count, tokens, 48, 8), np.int16))


@pytest.mark.parametrize("seed", range(4))
def test_any_slice_of_any_field_is_what_numpy_gives(either, seed):
    rng = random.Random(seed)
    for field in map(str, range(25)):
        rank, dtype = rng.randint(1, 4), rng.choice([np.uint8, np.int16, np.float32, np.complex128])
        shape, ragged = [rng.randint(1, 7) for _ in range(rank)], rng.sample(range(rank), rng.randint(0, min(rank, 2)))
        stored = {}
        for _ in range(rng.randint(1, 3)):
            shapes = [[rng.randint(0, 8) if at in ragged else size for at, size in enumerate(shape)] for _ in range(3)]
            cells, repeat = [counting(each, rng.randrange(99), dtype) for each in shapes], rng.choice([1, 1, 3])
            ids = either.put({field: cells if ragged else np.stack(cells)}, repeat=repeat)
            stored |= {row: cells[at // repeat] for at, row in enumerate(ids)}
        for _ in range(6):
            rows = rng.sample(list(stored), rng.randint(1, len(stored)))
            by_row = rng.random() < 0.4
            indices = [any_index(rng, rank) for _ in rows] if by_row else [any_index(rng, rank)] * len(rows)
            got = either.get(rows, [field], numpy=True, slices={field: indices if by_row else indices[0]})
            assert_rows(got[field], [stored[row][index] for row, index in zip(rows, indices)], (shape, indices))


def test_an_extended_cell_is_sliced_across_its_segments_and_so_are_its_versions(either):
    [row], whole, rng = either.put({"n": [0]}), counting((12, 5, 3)), random.Random(0)
    batch = take(either, "generate", ["n"], partial=["x"], slices={"x": S[1:, :2]})
    assert plain(batch["x"]) == [[]]
    batch.release()
    versions = np.repeat([0, 1, 2], [5, 1, 6])
    for version in range(3):
        take(either, "generate", ["n"]).extend({"x": [whole[versions == version]]}, done=False, version=version)
    for _ in range(40):
        index = any_index(rng, 3)
        assert_rows(either.get([row], [], partial=["x"], numpy=True, slices={"x": index})["x"], [whole[index]], index)
    batch = take(either, "generate", ["n"], partial=["x"], slices={"x": S[7:2:-1, 1:]}, lazy=True)
    assert plain(batch.token_versions("x")) == [[2, 2, 1, 0, 0]]


def test_a_window_is_copied_out_of_scattered_memory():
    whole, rng = counting((6, 5, 4), dtype=np.uint8), random.Random(0)
    window, expected = Window(0, 3, ((6, 20), (2, 8))), whole[:, :3:2, :3].tobytes()
    for _ in range(50):
        cuts = sorted(rng.sample(range(1, window.reach), rng.randint(0, 6)))
        target = bytearray(window.nbytes)
        copy_window(memoryview(target), window, [each.data for each in np.split(whole.ravel()[: window.reach], cuts)])
        assert target == expected


def test_containers_and_dtypes_are_kept(either):
    dense, cells = torch.arange(24.0).reshape(2, 4, 3).bfloat16(), [torch.arange(5), torch.arange(2)]
    rows = either.put({"dense": dense, "jagged": cells, "whole": cells, "text": ["a", "b"]})
    got = either.get(rows, slices={"dense": S[::-2, 1:], "jagged": S[1:4]})
    assert got["dense"].dtype == torch.bfloat16 and got["dense"].equal(dense[:, [3, 1], 1:])
    assert got["jagged"].is_nested and plain(got["jagged"]) == [[1, 2, 3], [1]]
    assert plain(got["whole"]) == plain(cells) and list(got["text"]) == ["a", "b"]
    assert either.get(rows, ["dense"], slices={"dense": [S[:1], S[1:2]]})["dense"].is_nested
    padded = either.get(rows, ["jagged"], slices={"jagged": slice(torch.tensor(1), np.int8(4))}, pad=True)
    assert padded["jagged"].tolist() == [[1, 2, 3], [1, 0, 0]] and padded["jagged_lengths"].tolist() == [3, 1]
    assert len(either.get([], ["dense", "jagged"], slices={"dense": S[:1], "jagged": []})) == 0


def test_cells_of_different_ranks_are_each_sliced(part):
    rows = part.put({"x": [counting((4,))]}) + part.put({"x": [counting((3, 2))]})
    assert plain(part.get(rows, numpy=True, slices={"x": S[:0:-1]})["x"]) == [[3, 2, 1], [[4, 5], [2, 3]]]


@pytest.mark.parametrize("lazy", [False, True])
def test_a_list_follows_its_rows_into_the_parts_of_a_batch(part, lazy):
    rows = part.put({"x": [counting((4,), 10 * n) for n in range(3)]})
    batch = take(part, "t", ["x"], rows=rows[::-1], slices={"x": [S[:1], S[1:3], S[3:]]}, lazy=lazy)
    parts = [pickle.loads(pickle.dumps(each)) for each in batch.micro_batches(2)]
    assert [plain(each["x"]) for each in parts] == [[[20], [11, 12]], [[3]]]


@pytest.mark.parametrize(
    ("slices", "error", "message"),
    [
        (S[:2], headrace.InvalidType, "dict of field names"),
        ({"x": 1}, headrace.InvalidType, "an index is a slice"),
        ({"x": range(2)}, headrace.InvalidType, "an index is a slice"),
        ({"x": S[..., :1]}, headrace.InvalidType, "an index is a slice"),
        ({"x": S[:1.5]}, headrace.InvalidType, "whole numbers"),
        ({"x": S[::0]}, headrace.InvalidArgument, "step cannot be zero"),
        ({"y": S[:1]}, headrace.InvalidArgument, "not among the fields"),
        ({"x": S[:1, :1]}, headrace.InvalidArgument, "2 axes"),
        ({"x": [S[:1]]}, headrace.InvalidArgument, "1 slices were given for 2 rows"),
        ({"text": S[:1]}, headrace.InvalidType, "holds objects"),
    ],
)
def test_bad_slices_are_refused_and_lose_no_row(part, slices, error, message):
    rows = part.put({"x": counting((2, 3)), "text": ["ab", "cd"]})
    with pytest.raises(error, match=message):
        part.get(rows, slices=slices)
    with pytest.raises(error, match=message):
        take(part, "t", ["x", "text"], 2, slices=slices)
    assert take(part, "t", ["x"], 2, timeout=30).rows == rows


@pytest.mark.parametrize("index", [S[100:228], S[:, 12:18], S[::-4, 40:, :2]], ids=["tokens", "layers", "both"])
def test_only_the_slice_crosses_the_network(another_client, name, index):
    part, cells = another_client(transport="tcp").partition(name), routing(8, 1024)
    rows = part.put({"experts": cells})
    got, moved = over_tcp(lambda: part.get(rows, numpy=True, slices={"experts": index}))
    assert_rows(got["experts"], [cell[index] for cell in cells])
    assert 1 <= moved / sum(cell[index].nbytes for cell in cells) <= 1.2


def test_rows_that_share_a_cell_share_its_slice_on_the_network_but_not_in_the_result(another_client, name):
    part, [cell] = another_client(transport="tcp").partition(name), routing(1, 256)
    rows = part.put({"experts": [cell]}, repeat=8)
    got, moved = over_tcp(lambda: part.get(rows, numpy=True, slices={"experts": S[:128]})["experts"])
    assert 1 <= moved / cell[:128].nbytes <= 1.2
    got[0][:] = -1
    assert_rows(got[1:], [cell[:128]] * 7)


def test_a_range_of_tokens_reads_little_more_than_itself_from_a_spill_file(serve, tmp_path):
    service, cells = serve(capacity_bytes=16 * MIB, spill_dir=tmp_path), routing(2, 8192)
    with headrace.connect(service.address) as client:
        part = client.partition("train")
        rows = part.put({"experts": cells})
        part.put({"newer": np.ones((1, 12 * MIB), np.uint8)})
        eventually(lambda: client.status().stores[0].spilled_bytes >= 12 * MIB)
        before = read_from_files(service.pid)
        got = part.get(rows, numpy=True, slices={"experts": S[3000:5000]})
        assert 1 <= (read_from_files(service.pid) - before) / (2 * cells[0][3000:5000].nbytes) <= 1.2
        assert_rows(got["experts"], [cell[3000:5000] for cell in cells])
        assert_rows(part.get(rows, numpy=True, slices={"experts": S[:, 3:5]})["experts"], [c[:, 3:5] for c in cells])


@pytest.mark.parametrize("transport", ["auto", "tcp"])
def test_an_asyncio_client_slices_rows_from_several_stores(serve, transport):
    ledger, cells = serve(store=False), routing(2, 16)
    for cell in cells:
        with headrace.connect(ledger.address, store=serve(join=ledger.address).address) as client:
            client.partition("train").put({"experts": [cell]})

    async def read():
        async with headrace.connect_async(ledger.address, transport=transport) as client:
            part = await client.partition("train")
            batch = await part.take("t", ["experts"], 2, numpy=True, slices={"experts": S[4:, 1:3]})
            return batch["experts"], (await part.get(batch.rows, numpy=True, slices={"experts": S[-2:]}))["experts"]

    taken, got = asyncio.run(read())
    assert_rows(taken, [cell[4:, 1:3] for cell in cells])
    assert_rows(got, [cell[-2:] for cell in cells])

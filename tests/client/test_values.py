"""What went in comes out, however the rows were scattered and whichever way the bytes travel."""

import gc
import random

import numpy as np
import pytest
import torch
from tensordict import TensorDict

import headrace
from headrace import Pad
from tests.client.helpers import plain, take

SMALL, LARGE = 4, 2**16  # elements a row: bytes that travel in the call, and through shared memory


@pytest.fixture(scope="module", autouse=True)
def _one_torch_thread():
    """On a busy machine, torch's threads spend seconds waiting for each other."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(params=["auto-auto", "tcp-tcp", "auto-tcp", "tcp-auto"])
def ends(request, another_client, name):
    """A writer's and a reader's handle, over each pair of transports."""
    return [another_client(transport=transport).partition(name) for transport in request.param.split("-")]


def columns(numbers, width):
    return {
        "dense": torch.stack([torch.arange(width) + n for n in numbers]),
        "half": torch.tensor(numbers, dtype=torch.bfloat16),
        "jagged": [torch.arange(n % 3 * width, dtype=torch.float32) - n for n in numbers],
        "text": [f"row {n}" for n in numbers],
        "extra": [{"pixels": torch.full((2, width), n)} if n % 2 else None for n in numbers],
    }


def assert_columns(result, numbers, width):
    expected = columns(numbers, width)
    for field in ("dense", "half"):
        torch.testing.assert_close(result[field], expected[field], rtol=0, atol=0)
    assert result["jagged"].layout == torch.jagged
    torch.testing.assert_close(list(result["jagged"].unbind()), expected["jagged"], rtol=0, atol=0)
    assert list(result["text"]) == expected["text"]
    torch.testing.assert_close(list(result["extra"]), expected["extra"], rtol=0, atol=0)


@pytest.mark.parametrize("width", [SMALL, LARGE])
@pytest.mark.parametrize("zero_copy", [False, True])
def test_rows_scattered_over_many_puts_come_back_in_the_order_asked(ends, width, zero_copy):
    writer, reader = ends
    number_of = {}
    for numbers, repeat in (([0], 1), ([1, 2, 3], 1), ([4, 5], 2), ([6], 3)):
        ids = writer.put(columns(numbers, width), repeat=repeat)
        number_of.update(zip(ids, np.repeat(numbers, repeat).tolist()))
    wanted = random.Random(0).choices(list(number_of), k=12)
    assert_columns(reader.get(wanted, zero_copy=zero_copy), [number_of[row] for row in wanted], width)
    batch = reader.take("work", list(columns([0], 1)), len(number_of), zero_copy=zero_copy)
    assert_columns(batch, list(number_of.values()), width)
    assert_columns(batch.select([5, 0]), [4, 0], width)
    writer.clear()


@pytest.mark.parametrize("width", [SMALL, LARGE])
def test_commits_of_parts_land_on_their_own_rows(ends, width):
    writer, reader = ends
    ids = writer.put({"n": list(range(5))})
    batch = writer.take("work", ["n"], 5)
    for positions in ([4, 1], [0], [3, 2]):
        batch.select(positions).commit(columns(positions, width))
    assert_columns(reader.get(ids), list(range(5)), width)
    writer.clear()


@pytest.mark.parametrize("width", [SMALL, 2 * LARGE])
@pytest.mark.parametrize("zero_copy", [False, True])
@pytest.mark.parametrize("transport", ["auto", "tcp"])
def test_a_result_outlives_its_rows_and_its_client(part, another_client, width, zero_copy, transport):
    ids = part.put({"x": torch.ones(4, width)})
    with another_client(transport=transport) as reader:
        result = reader.partition(part.name).get(ids, zero_copy=zero_copy)["x"]
    part.clear()
    gc.collect(0)
    for _ in range(3):  # these would reuse the freed pages
        part.put({"x": torch.zeros(4, width)})
    assert result.sum() == 4 * width
    part.clear()


def test_a_zero_copy_result_outlives_the_service():
    with headrace.serve() as service, headrace.connect(service.address) as client:
        part = client.partition("train")
        result = part.get(part.put({"x": np.ones((4, LARGE))}), zero_copy=True, numpy=True)["x"]
    assert result.sum() == 4 * LARGE


@pytest.mark.parametrize("width", [SMALL, 2 * LARGE])
@pytest.mark.parametrize("zero_copy", [False, True])
def test_changing_a_result_or_its_source_changes_nothing_else(part, width, zero_copy):
    source = torch.ones(2, width)
    ids = part.put({"x": source}, repeat=2)
    source.zero_()
    first, second = (part.get(ids, zero_copy=zero_copy)["x"] for _ in range(2))
    first[0] = 7
    part.update(ids[3], {"x": torch.zeros(1, width)})
    assert (first[:, -1].tolist(), second[:, -1].tolist()) == ([7, 1, 1, 1], [1, 1, 1, 1])
    assert part.get(ids)["x"][:, -1].tolist() == [1, 1, 1, 0]


def test_the_container_follows_the_put_and_never_the_rows_read(part):
    equal = [torch.ones(3), torch.ones(3)]
    nested = torch.nested.as_nested_tensor(equal, layout=torch.jagged)
    ids = part.put({"dense": torch.stack(equal), "listed": equal, "nested": nested})
    for rows in (ids, ids[:1]):
        result = part.get(rows)
        assert [result[field].is_nested for field in ("dense", "listed", "nested")] == [False, True, True]


def test_dense_puts_of_different_widths_come_back_jagged(part):
    narrow, wide = part.put({"x": torch.ones(2, 2)}), part.put({"x": torch.ones(1, 3)})
    assert plain(part.get(narrow + wide)["x"]) == [[1, 1], [1, 1], [1, 1, 1]]
    assert part.get(narrow)["x"].is_nested


def test_puts_of_different_kinds_keep_each_cells_type(part):
    ids = [*part.put({"x": torch.ones(1, 2)}), *part.put({"x": [None, "text"]}), *part.put({"x": torch.ones(1)})]
    vector, nothing, text, scalar = part.take("work", ["x"], len(ids))["x"]
    assert (vector.tolist(), nothing, text, scalar.shape, scalar.dtype) == ([1, 1], None, "text", (), torch.float32)


def test_a_tensordict_goes_in_and_comes_out(part):
    data = TensorDict({"x": torch.arange(3), "inner": {"y": torch.eye(3)}}, batch_size=[3])
    ids = part.put(data)
    for result in (part.get(ids), part.take("work", ["x", "inner"], 3).data):
        assert isinstance(result, TensorDict)
        assert result.batch_size == (3,)
        assert (result == data).all()


def test_a_read_can_be_padded(part):
    ids = [*part.put({"ids": [torch.tensor([1, 2, 3])]}), *part.put({"ids": [torch.tensor([4])]})]
    batch = part.take("work", ["ids"], 2, pad=Pad(value=-1, multiple=4))
    assert (plain(batch["ids"]), plain(batch["ids_lengths"])) == ([[1, 2, 3, -1], [4, -1, -1, -1]], [3, 1])
    assert plain(batch.select([1])["ids_lengths"]) == [1]
    assert plain(part.get(ids, pad=Pad(side="left"), numpy=True)["ids"]) == [[1, 2, 3], [0, 0, 4]]


def test_jagged_fields_written_by_different_stages_multiply(part):
    part.put({"mask": [torch.ones(2), torch.zeros(3)]})
    batch = part.take("ref", ["mask"], 2)
    batch.commit({"log_probs": batch["mask"] - 2})
    batch = part.take("update", ["mask", "log_probs"], 2)
    assert plain(batch["mask"] * batch["log_probs"]) == [[-1, -1], [0, 0, 0]]


def test_no_rows_is_no_error(part):
    assert part.put({"x": torch.ones(0, 3)}) == []
    part.put({"x": torch.ones(1, 3)})
    assert part.get([], ["x"]).batch_size == (0,)


def test_tags_keep_their_types(part):
    tags = {"int": 1, "float": 1.0, "bool": True, "none": None, "tuple": (1, "a"), "numpy": np.float32(0.5)}
    part.put({"n": [0]}, tags=tags)
    for result in (*part.list().values(), *take(part, "work", ["n"]).tags):
        assert [(value, type(value)) for value in result.values()] == [(value, type(value)) for value in tags.values()]


def test_a_numpy_worker_never_imports_torch(part, shared_service, processes):
    ids = part.put(columns([1, 2], LARGE))
    part.seal()
    worker = processes.start(
        """
        import sys, headrace
        part = headrace.connect(sys.argv[1]).partition(sys.argv[2])
        for batch in part.stream("work", ["dense", "half", "jagged", "extra"], 1, numpy=True):
            batch.commit({"sum": batch["half"] + batch["dense"][:, 1] + batch["jagged"][0][0] * batch.mask})
        print("torch" in sys.modules)
        """,
        shared_service.address,
        part.name,
    )
    assert worker.stdout.read() == "False\n"
    assert plain(part.get(ids)["sum"]) == [2, 3]

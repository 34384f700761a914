import pickle

import numpy as np
import pytest
import torch
from tensordict import NonTensorData, NonTensorStack, TensorDict, lazy_stack

from headrace.columns import encode, row_sums, select, to_tensordict
from headrace.errors import InvalidArgument, InvalidType

pytestmark = pytest.mark.filterwarnings("ignore:.*prototype:UserWarning")


def plain(value):
    if isinstance(value, (TensorDict, dict)):
        return {key: plain(entry) for key, entry in value.items()}
    if isinstance(value, torch.Tensor) and value.is_nested:
        return [row.tolist() for row in value.unbind()]
    if isinstance(value, list):
        return [plain(item) for item in value]
    return value.tolist() if hasattr(value, "tolist") else value


def jagged(*rows):
    return torch.nested.nested_tensor([torch.tensor(row) for row in rows], layout=torch.jagged)


def inner():
    deeper = TensorDict({"z": torch.tensor([5, 6])}, [2])
    return TensorDict({"d": torch.eye(2), "j": jagged([1], [2, 3]), "s": NonTensorStack("a", "b"), "in": deeper}, [2])


@pytest.fixture
def values(table):
    columns = {
        "dense": torch.eye(2),
        "a": jagged([1], [2, 3]),
        "b": jagged([4], [5, 6]),
        "positions": [torch.ones(3, 1), torch.zeros(3, 2)],
        "images": [torch.ones(1, 2), torch.zeros(2, 1)],
        "objects": [{"k": 1}, [1, 2]],
        "dates": np.array(["2020", "2021"], "M8[Y]"),
        "inner": inner(),
    }
    return table.put(columns).get()


def test_non_tensor_columns_of_a_tensordict(table, route):
    columns = {
        "items": NonTensorData(["a", "b"]),
        "other_list": NonTensorData([1, 2, 3]),
        "text": "s",
        "none": NonTensorData(None),
        "strings": np.array(["x", "yy"]),
        "objects": np.array([{}, None]),
        "tensors": NonTensorStack(NonTensorData(torch.ones(1)), NonTensorData(torch.ones(2))),
    }
    with pytest.warns(UserWarning, match="field 'items'") as caught:
        got = table.put(TensorDict(columns, [2])).get()
    assert sum("as long as the batch" in str(warning.message) for warning in caught) == 1
    assert got["tensors"].layout is torch.jagged
    assert plain(got) == {
        "items": ["a", "b"],
        "other_list": [[1, 2, 3]] * 2,
        "text": ["s", "s"],
        "none": [None, None],
        "strings": ["x", "yy"],
        "objects": [{}, None],
        "tensors": [[1], [1, 1]],
    }


def test_batches_without_fields_or_a_batch_size():
    assert (encode({}).count, encode({}).columns, encode(TensorDict({}, [3])).count) == (0, [], 0)
    assert encode(TensorDict({"a": torch.ones(3)})).count == 3


def test_a_lazy_stack_loses_no_field(table):
    rows = [TensorDict({"a": torch.ones(n), "b": torch.ones(1), "s": str(n)}) for n in (1, 2)]
    assert plain(table.put(lazy_stack(rows)).get()) == {"a": [[1], [1, 1]], "b": [[1], [1]], "s": ["1", "2"]}
    with pytest.raises(InvalidArgument, match="'b': row 1"):
        encode(lazy_stack([rows[0], rows[1].exclude("b")]))


def test_a_tensordict_as_a_column(through, route):
    got = through(inner(), allow_pickle=False)
    assert (type(got), got.batch_size, plain(got)) == (TensorDict, (2,), plain(inner()))
    one = through(inner(), rows=[1])
    assert (one["d"].is_nested, one["j"].is_nested, one["in", "z"].tolist()) == (False, True, [6])
    row = {"d": [0, 1], "j": [2, 3], "s": "b", "in": {"z": 6}}
    assert plain(through(inner(), numpy=True)[1]) == plain(through(inner(), [None])[1]) == row
    assert plain(through(inner(), TensorDict({"o": torch.ones(1)}, [1]))[1:]) == [row, {"o": 1}]
    assert through(inner(), rows=[]).batch_size == (0,)
    wide = TensorDict({"t": torch.ones(2, 3), "s": "text"}, [2, 3])
    assert (through(wide).batch_size, plain(through(wide))) == ((2, 3), plain(wide))


def test_a_tensordict_inside_a_cell(through):
    got = through([{"td": inner()}], allow_pickle=False)[0]["td"]
    assert (type(got), got.batch_size, plain(got)) == (TensorDict, (2,), plain(inner()))


def test_to_tensordict(values, table, route):
    batch = to_tensordict(values, 2)
    assert (batch.batch_size, batch.device, type(batch.get("objects"))) == ((2,), None, NonTensorStack)
    assert batch["dense"] is values["dense"]
    assert list(batch["objects"]) == [{"k": 1}, [1, 2]]
    simple = batch.select("dense", "objects")
    assert plain(torch.cat([simple[1:], simple.clone()]))["objects"] == [[1, 2], {"k": 1}, [1, 2]]
    simple.lock_()
    assert not to_tensordict(values, 2).get("objects").tensordicts[0].is_locked
    assert plain(table.put(batch).get([2, 3])["objects"]) == values["objects"]
    empty = to_tensordict(table.get([]), 0)
    assert (empty.batch_size, set(empty.keys()), empty.get("objects").tolist()) == ((0,), set(values), [])


@pytest.mark.parametrize("rows", [[1], [1, 0, 1]])
def test_select_matches_a_read_of_those_rows(values, table, route, rows):
    got, expected = select(values, rows), table.get(rows)
    assert plain(got) == plain(expected)
    assert [type(column) for column in got.values()] == [type(column) for column in expected.values()]
    assert got["a"].offsets() is got["b"].offsets()
    assert isinstance(got["positions"].shape[2], torch.SymInt)


def test_select_none_or_too_far(values):
    assert to_tensordict(select(values, []), 0)["a"].size(0) == 0
    for name in values:
        with pytest.raises(InvalidArgument):
            select({name: values[name]}, [2])


def send(connection, values):
    connection.send(values)
    connection.recv()  # shared memory is fetched from this process


def test_results_cross_processes(values):
    values["used"] = values["a"] * 2
    context = torch.multiprocessing.get_context("fork")
    for sent in values, to_tensordict(values, 2):
        near, far = context.Pipe()
        child = context.Process(target=send, args=(far, sent), daemon=True)
        child.start()
        far.close()
        results = near.recv(), pickle.loads(pickle.dumps(sent))
        near.send(None)
        child.join()
        for got in results:
            assert plain(got) == plain(sent)
            assert (got["a"] * got["b"]).to_padded_tensor(0).tolist() == [[4, 0], [10, 18]]


@pytest.mark.parametrize(
    "column",
    [
        [1, 5.0],
        [[1], (2, 3)],
        torch.tensor([[1, 0], [2, 3]]).bfloat16(),
        torch.tensor([1.0, 5.0], requires_grad=True),
        np.array([[[1, 0]], [[2, 3]]]),
        [torch.tensor(True), np.array([2, 3])],
        jagged([1], [2, 3]),
        NonTensorStack(NonTensorData(1), NonTensorData([2, 3])),
    ],
    ids=lambda column: type(column).__name__,
)
def test_row_sums(column):
    assert repr(row_sums(column)) == "[1.0, 5.0]"


def test_row_sums_name_the_row_that_is_no_number():
    for cell in None, "2", 1j:
        with pytest.raises(InvalidType, match="row 1"):
            row_sums([1, cell])

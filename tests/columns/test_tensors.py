import pickle

import numpy as np
import pytest
import torch

from headrace.columns import Pad, ReadOptions, decode, encode
from headrace.errors import InvalidArgument, InvalidType
from headrace.protocol.cells import TENSOR, VARIES, Cells, Form

pytestmark = pytest.mark.filterwarnings("ignore:.*(prototype|experimental|deprecated):UserWarning")

DTYPES = sorted(
    {v for v in vars(torch).values() if isinstance(v, torch.dtype) and "qint" not in str(v).replace("qu", "q")}, key=str
)
FLOAT8 = [dtype for dtype in DTYPES if "float8" in str(dtype)]


def rows_of(column):
    return [row.tolist() for row in (column.unbind() if isinstance(column, torch.Tensor) else column)]


def ramps(*shapes):
    return [torch.arange(int(np.prod(shape))).reshape(shape) + 100 * row for row, shape in enumerate(shapes)]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_torch_dtype_keeps_its_bits(through, dtype):
    raw = torch.randint(2 if dtype is torch.bool else 256, (3, 32), dtype=torch.uint8)
    sent = raw.view(dtype)
    results = through(sent), through([sent[0], sent[1], sent[2]]).values(), through([{"t": sent}])[0]["t"]
    for got in results:
        assert got.dtype == dtype
        assert torch.equal(got.view(torch.uint8).flatten(), raw.flatten())
    assert torch.equal(through(sent[::2]).view(torch.uint8), raw[::2])


@pytest.mark.parametrize(
    "sent",
    [
        torch.arange(24.0).reshape(2, 3, 4).permute(2, 0, 1),
        torch.arange(24).bfloat16().reshape(4, 6).T[1:, ::2],
        torch.arange(3).expand(4, 3),
        torch.arange(9)[::9],
        torch.tensor([[1 + 2j]]).conj(),
        torch.tensor([1 + 2j, 3j]).conj().imag,
        torch.ones(2, 2, requires_grad=True) * 2,
        torch.nn.Parameter(torch.ones(2, 2)),
        torch.empty(3, 0, 2),
    ],
)
def test_any_view_comes_back_dense_and_without_gradient(through, sent):
    got = through(sent)
    assert torch.equal(got, sent)
    assert (type(got), got.requires_grad) == (torch.Tensor, False)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_cuda_tensors_come_back_on_the_cpu(through):
    sent = torch.rand(2, 3, device="cuda").bfloat16()
    assert torch.equal(through(sent), sent.cpu())
    assert torch.equal(through([{"t": sent}])[0]["t"], sent.cpu())
    for column in [sent[0], sent[1, :2]], torch.nested.nested_tensor([sent[0], sent[1, :2]], layout=torch.jagged):
        assert rows_of(through(column)) == rows_of(column)


def test_contiguous_memory_is_copied_in_neither_direction():
    sent = torch.rand(4, 8)
    jagged = torch.nested.nested_tensor_from_jagged(sent.view(-1), torch.tensor([0, 1, 9, 9, 32]))
    encoded = encode({"dense": sent, "jagged": jagged, "list": list(sent), "dicts": [{"t": row} for row in sent]})
    assert [len(parts) for parts in encoded.parts[:2]] == [1, 1]
    for parts in encoded.parts:
        assert sum(len(part) for part in parts if np.shares_memory(part, sent.numpy())) == sent.nbytes
    buffer = np.zeros(sent.nbytes, np.uint8)
    fields = [Cells("d", Form(TENSOR, "float32", (8,), listed), [32] * 4) for listed in (False, True)]
    dense, listed = (decode([field], [buffer], ReadOptions())["d"] for field in fields)
    assert dense.data_ptr() == listed.values().data_ptr() == buffer.ctypes.data


@pytest.mark.parametrize(
    "dtype",
    ["M8[ms]", "m8[s]", ">i4", "longdouble", "V8", [("a", "i1"), ("b", "f4", 2)], np.dtype("i1,f8", align=True)],
)
def test_numpy_only_dtypes_come_back_as_arrays(through, dtype):
    sent = np.arange(6).astype(dtype).reshape(2, 3)
    for got in (
        through(sent),
        through([{"a": sent}], allow_pickle=False)[0]["a"],
        np.stack(through(list(sent)), dtype=dtype),
    ):
        assert got.dtype == sent.dtype
        assert np.array_equal(got, sent)


def test_arrays(through):
    sent = np.arange(6, dtype=np.int16).reshape(2, 3)[::-1].T
    assert torch.equal(through(sent), torch.tensor([[3, 0], [4, 1], [5, 2]], dtype=torch.int16))
    got = through([sent[0], sent[1, :1]])
    assert [(type(row), row.dtype, row.tolist()) for row in got] == [
        (np.ndarray, "i2", [3, 0]),
        (np.ndarray, "i2", [4]),
    ]
    assert through(np.array(["a"]), np.array(["long", ""])) == ["a", "long", ""]
    assert through(np.array([{"a": 1}, None])) == [{"a": 1}, None]
    assert through(np.ma.array([[1, 2]], mask=[[0, 1]]))[0].tolist() == [1, None]


@pytest.mark.parametrize(
    ("shapes", "axis"),
    [([(2,), (0,), (3,)], 0), ([(2, 4), (2, 4)], 0), ([(3, 2), (3, 5), (3, 0)], 1), ([(2, 1, 3), (2, 4, 3)], 1)],
)
def test_lists_come_back_jagged_on_one_axis_whichever_rows_are_read(through, route, shapes, axis):
    sent = ramps(*shapes)
    for column in sent, through(sent):
        for rows in [1, 0], [1], [0, 1, 0], []:
            got = through(column, rows=rows)
            assert isinstance(got.shape[axis + 1], torch.SymInt)
            assert got.size(0) == len(rows)
            assert not rows or rows_of(got) == [sent[row].tolist() for row in rows]


def test_jagged_fields_combine_and_pad_to_their_longest_row(table, route):
    got = table.put({"a": ramps((2,), (3,)), "b": ramps((2,), (3,)), "c": ramps((1,), (4,))}).get()
    assert rows_of(got["a"] + got["b"]) == [[0, 2], [200, 202, 204]]
    assert got["a"].to_padded_tensor(0).shape == (2, 3)
    assert got["c"].to_padded_tensor(0).shape == (2, 4)


def test_a_model_trains_on_a_jagged_result(through, route):
    embedding = torch.nn.Embedding(2, 1)
    embedding(through([torch.tensor([0]), torch.tensor([1, 1])])).values().sum().backward()
    assert embedding.weight.grad.tolist() == [[1], [2]]


def test_jagged_views_store_only_their_rows(through):
    values, build = torch.arange(10), torch.nested.nested_tensor_from_jagged
    assert rows_of(through(build(values, torch.tensor([2, 3, 5])))) == [[2], [3, 4]]
    assert rows_of(through(build(values, torch.tensor([0, 5, 10]), torch.tensor([1, 2])))) == [[0], [5, 6]]
    with pytest.raises(InvalidArgument, match=r"'x'.*offsets"):
        through(build(values, torch.tensor([0, 5, 11])))


def test_containers_follow_the_whole_field(through):
    assert torch.equal(through([torch.tensor(1), torch.tensor(2)], torch.tensor([3]), jagged=True), torch.arange(1, 4))
    assert through(torch.ones(1, 2), torch.ones(1, 3), rows=[0]).layout is torch.jagged
    assert through(torch.ones(2, 1), jagged=True).offsets().tolist() == [0, 1, 2]
    assert through(torch.ones(2, 3), rows=[]).shape == (0, 3)
    images = ramps((3, 2, 2), (3, 1, 4))
    for got in through(images), through(torch.nested.nested_tensor(images)):
        assert (got.is_nested, got.layout, rows_of(got)) == (True, torch.strided, rows_of(images))
    assert through(images, rows=[]).size(0) == 0


def test_a_mixed_field_is_a_list(through):
    got = through(
        [None], torch.ones(1, 2).double(), ["abc"], torch.tensor([5.0]).double(), [np.ones(1)], rows=[2, 1, 0, 3, 4, 1]
    )
    assert [type(cell) for cell in got] == [str, torch.Tensor, type(None), torch.Tensor, np.ndarray, torch.Tensor]
    assert got[1].data_ptr() % 8 == 0
    got[1] += 1
    assert [got[row].tolist() for row in (1, 3, 4, 5)] == [[2, 2], 5, [1], [1, 1]]
    assert rows_of(through(ramps((2,), (1, 1)))) == [[0, 1], [[100]]]


def test_rows_that_share_a_cell_are_independent(table):
    got = table.put({"dense": torch.zeros(1, 2), "jagged": [torch.zeros(2)], "list": [[0, 0]]}).get([0, 0])
    for column in got.values():
        column[0][0] = 1
        assert (list(column[0]), list(column[1])) == ([1, 0], [0, 0])


@pytest.mark.parametrize(
    ("form", "sizes", "dims", "expected"),
    [
        (Form(TENSOR, "int64", (VARIES,), True), [0, 0], [0, 0], [[], []]),
        (Form(TENSOR, "int64", (1,), True), [0, 16, 8], [], [[], [0, 0], [0]]),
    ],
)
def test_absent_and_joined_partial_cells(form, sizes, dims, expected):
    got = decode([Cells("x", form, sizes, dims)], [np.zeros(sum(sizes), np.uint8)], ReadOptions())
    assert rows_of(got["x"]) == expected


@pytest.mark.parametrize("dtype", [torch.bfloat16, *FLOAT8], ids=str)
def test_numpy_reads_widen_floats_exactly(through, dtype):
    sent = torch.arange(256**dtype.itemsize).to(torch.uint8 if dtype.itemsize == 1 else torch.int16).view(dtype)
    np.testing.assert_array_equal(through(sent, numpy=True), sent.float().numpy(), strict=True)


@pytest.mark.parametrize("as_numpy", [False, True])
def test_padding(table, as_numpy):
    table.put({"ids": ramps((1,), (3,)), "p": [torch.ones(n).bfloat16() for n in (2, 0)], "dense": torch.ones(2, 1)})
    pad = pickle.loads(pickle.dumps(Pad({"p": -1.5}, multiple=2, side="left")))
    assert {name: column.tolist() for name, column in table.get(pad=pad, numpy=as_numpy).items()} == {
        "ids": [[0, 0, 0, 0], [0, 100, 101, 102]],
        "ids_lengths": [1, 3],
        "p": [[1, 1], [-1.5, -1.5]],
        "p_lengths": [2, 0],
        "dense": [[1], [1]],
    }
    got = table.get([], pad=Pad(lengths=False), numpy=as_numpy)
    assert {name: tuple(column.shape) for name, column in got.items()} == {"ids": (0, 0), "p": (0, 0), "dense": (0, 1)}


def test_padding_other_axes(through):
    assert through(ramps((2, 1), (2, 2)), pad=Pad(-1))[0].tolist() == [[0, -1], [1, -1]]
    assert through(ramps((1, 2), (2, 1)), pad=Pad(-1)).tolist() == [[[0, 1], [-1, -1]], [[100, -1], [101, -1]]]


@pytest.mark.parametrize("as_numpy", [False, True])
@pytest.mark.parametrize(
    ("dtype", "value"),
    [(torch.uint8, -1), (torch.bool, 2), (torch.int64, 0.5), (torch.int32, np.inf), (torch.half, 1e9)],
)
def test_a_pad_value_that_does_not_fit_is_refused(through, dtype, value, as_numpy):
    with pytest.raises(InvalidArgument, match=r"'x'.*pad value"):
        through([torch.ones(1, dtype=dtype)], pad=Pad(value), numpy=as_numpy)


def test_bad_padding(table):
    for settings in {"multiple": 0}, {"multiple": 1.5}, {"side": "up"}, {"value": "0"}, {"value": {"x": None}}:
        with pytest.raises(InvalidArgument):
            Pad(**settings)
    with pytest.raises(InvalidArgument, match="x_lengths"):
        table.put({"x": ramps((1,)), "x_lengths": [7]}).get(pad=Pad())


class Marked(torch.Tensor):
    pass


@pytest.mark.parametrize(
    ("columns", "error", "message"),
    [
        ({"a": [1], "b": [1, 2]}, InvalidArgument, "'b' has 2 rows.*'a' has 1"),
        ({1: [1]}, InvalidType, "name must be a string"),
        ({"\ud800": [1]}, InvalidType, "Unicode"),
        ([1], InvalidType, "dict or a TensorDict"),
        ({"a": torch.tensor(1)}, InvalidArgument, "'a'.*0-d"),
        ({"a": np.array("s")}, InvalidArgument, "'a'.*0-d"),
        ({"a": "text"}, InvalidType, "'a'.*str"),
        ({"a": 3}, InvalidType, "'a'.*int"),
        ({"a": {"b": [1]}}, InvalidType, "'a'.*dict"),
        ({"a": [1, (n for n in ())]}, InvalidType, "'a': row 1"),
        ({"a": [torch.ones(1), torch.ones(1).int()]}, InvalidType, "'a': row 1 has dtype int32"),
        ({"a": torch.eye(2).to_sparse()}, InvalidType, "'a'.*sparse"),
        ({"a": torch.ones(2, device="meta")}, InvalidType, "'a'.*meta"),
        ({"a": torch.ones(2).as_subclass(Marked)}, InvalidType, "'a'.*Marked"),
    ],
)
def test_bad_columns_are_named(columns, error, message):
    with pytest.raises(error, match=message):
        encode(columns)


def test_unusual_tensors_survive_as_cells(through):
    quantized = torch.quantize_per_tensor(torch.ones(2), 0.5, 0, torch.qint8)
    sent = [torch.eye(2).to_sparse(), quantized, torch.ones(2).as_subclass(Marked), torch.nn.Parameter(torch.ones(1))]
    for got, cell in zip(through(sent), sent, strict=True):
        assert (type(got), repr(got)) == (type(cell), repr(cell))


def test_jagged_fields_of_equal_lengths_share_nothing_but_their_offsets(table, route):
    rows = [torch.arange(1, 3), torch.arange(1, 4)]
    got = table.put({"ids": rows, "scores": [row / 2 for row in rows], "mask": [row > 1 for row in rows]}).get()
    assert [column.dtype for column in got.values()] == [torch.int64, torch.float32, torch.bool]
    weight = torch.ones((), requires_grad=True)
    (got["scores"] * got["mask"] * weight).values().sum().backward()
    assert weight.grad == 3.5
    got["scores"].mul_(0)
    assert got["ids"].to_padded_tensor(0).tolist() == [[1, 2, 0], [1, 2, 3]]
    assert got["mask"].to_padded_tensor(False).shape == got["scores"].to_padded_tensor(0).shape == (2, 3)

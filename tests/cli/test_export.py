import json
from fractions import Fraction

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import headrace
from headrace.cli import parquet, sources


@pytest.fixture
def export(cli, tmp_path):
    def run(*arguments):
        cli("export", *arguments, "-o", tmp_path / "out.parquet")
        return pq.read_table(tmp_path / "out.parquet")

    return run


@pytest.fixture(params=["one step", "a step a row"])
def _steps(request, monkeypatch):
    if request.param == "a step a row":
        monkeypatch.setattr(parquet, "STEP_BYTES", 1)


def lists(kind, depth=1):
    return lists(pa.list_(kind), depth - 1) if depth else kind


JSON = pa.string()
COLUMNS = {  # what is put, the column's type, and its values
    "scalar": (torch.tensor([1, 2]), pa.int64(), [1, 2]),
    "mask": (torch.tensor([[True], [False]]), lists(pa.bool_()), [[True], [False]]),
    "dense": (torch.arange(4).int().view(2, 1, 2), lists(pa.int32(), 2), [[[0, 1]], [[2, 3]]]),
    "jagged": ([torch.arange(0), torch.arange(3)], lists(pa.int64()), [[], [0, 1, 2]]),
    "image": ([torch.ones(1, 2), torch.ones(2, 1)], lists(pa.float32(), 2), [[[1, 1]], [[1], [1]]]),
    "bf16": (torch.tensor([1.5, -(2.0**100)], dtype=torch.bfloat16), pa.float32(), [1.5, -(2.0**100)]),
    "half": (torch.tensor([0.5, 2]).half(), pa.float32(), [0.5, 2]),
    "complex": (torch.tensor([1 + 2j, 3j]), lists(pa.float32()), [[1, 2], [0, 3]]),
    "big-endian": (np.array([1, 2], ">i2"), pa.int16(), [1, 2]),
    "text": (["é\n", None], pa.string(), ["é\n", None]),
    "bytes": ([b"\xff", b""], pa.binary(), [b"\xff", b""]),
    "numbers": ([1, 0.5], pa.float64(), [1, 0.5]),
    "tokens": ([[], [1, 2]], lists(pa.int64()), [[], [1, 2]]),
    "optional": ([None, torch.ones(2)], lists(pa.float64()), [None, [1, 1]]),
    "chat": ([[{"role": "user"}], []], JSON, ['[{"role": "user"}]', "[]"]),
    "inner": ([{"a": torch.ones(1), 2: float("nan")}, None], JSON, ['{"a": [1.0], "2": "nan"}', None]),
    "text or number": (["1", 1], JSON, ['"1"', "1"]),
    "text or bytes": (["a", b"a"], JSON, ['"a"', "\"b'a'\""]),
    "list or text": ([["a"], "ab"], JSON, ['["a"]', '"ab"']),
    "number or bool": ([0.5, True], JSON, ["0.5", "true"]),
    "huge": ([2**70, 1], JSON, [str(2**70), "1"]),
    "id or number": ([2**62 + 1, 0.5], JSON, [str(2**62 + 1), "0.5"]),
    "surrogate": (["\ud800", "a"], JSON, ['"\\ud800"', '"a"']),
    "nothing": ([None, None], pa.null(), [None, None]),
}


@pytest.mark.usefixtures("_steps")
def test_types_and_values(export, client, name):
    client.partition(name).put({field: column[0] for field, column in COLUMNS.items()})
    table = export(name)
    found = {field: (table[field].type, table[field].to_pylist()) for field in COLUMNS}
    assert found == {field: column[1:] for field, column in COLUMNS.items()}
    assert table.schema.field("bf16").metadata == {b"dtype": b"bfloat16"}
    assert table.schema.field("chat").metadata == {b"encoding": b"json"}


@pytest.mark.usefixtures("_steps")
def test_a_checkpoint_exports_as_its_service_does(cli, export, serve, tmp_path):
    service = serve()
    with headrace.connect(service.address) as client:
        train = client.partition("train/1", group_size=2)
        train.put({"prompt": [np.arange(2), np.arange(3)], "_id": ["x", "y"]}, repeat=2, keys=[*"abcd"], version=4)
        train.update(["b"], {"reward": np.array([[0.5]])}, tags=[{"step": np.int64(3), "path": ["up"]}])
        train.take("rollout", [], 2, numpy=True).extend({"out": [np.arange(1), np.arange(2)]}, done=[True, False])
        client.partition("empty")
        before, live = train.status(), export("train/1", "-a", service.address)
        assert train.status() == before
        client.save(tmp_path / "saved")
    service.close()
    assert live.to_pydict() == {
        "__id": [0, 1, 2, 3],
        "prompt": [[0, 1], [0, 1], [0, 1, 2], [0, 1, 2]],
        "_id": [*"xxyy"],
        "reward": [None, [0.5], None, None],
        "out": [[0], [0, 1], None, None],
        "__key": [*"abcd"],
        "__group": [0, 0, 2, 2],
        "__version": [0, 0, 4, 4],
        "__finished": [["rollout"], [], [], []],
        "__open": [[], ["out"], [], []],
        "__tag_step": [None, 3, None, None],
        "__tag_path": [None, ["up"], None, None],
    }
    cli("export", "--checkpoint", tmp_path / "saved", "-o", tmp_path / "all")
    assert pq.read_table(tmp_path / "all" / "train%2F1.parquet") == live
    assert len(pq.read_table(tmp_path / "all" / "empty.parquet")) == 0

    pack = tmp_path / "saved" / "data-00001.bin"
    pack.write_bytes(bytes(pack.stat().st_size))
    failed = cli("export", "train/1", "--checkpoint", tmp_path / "saved", "-o", tmp_path / "out.parquet", code=1)
    assert "data-00001.bin is damaged" in failed.err
    assert pq.read_table(tmp_path / "out.parquet") == live and not list(tmp_path.glob(".*"))


def test_nothing_is_unpickled_unless_asked(cli, export, client, name, tmp_path):
    client.partition(name).put({"answer": [Fraction(1, 2), 3]}, tags=[{"odd": Fraction(1, 3)}, {}])
    assert "--unpickle" in cli("export", name, "-o", tmp_path / "first.parquet").err
    table = export(name)
    assert list(map(json.loads, table["answer"].to_pylist())) == ["<pickled: fractions.Fraction>", 3]
    assert table["_tag_odd"].to_pylist() == ["<pickled: fractions.Fraction>", None]
    assert list(map(json.loads, export(name, "--unpickle")["answer"].to_pylist())) == ["Fraction(1, 2)", 3]


def test_chosen_fields(cli, export, client, name, tmp_path):
    client.partition(name).put({"reward": np.ones(1), "text": ["a"]})
    assert [column for column in export(name, "-f", "reward").column_names if column[0] != "_"] == ["reward"]
    assert "did you mean `reward`" in cli("export", name, "-f", "rewrad", "-o", tmp_path / "x", code=1).err


def test_it_reads_in_steps_while_rows_go(cli, client, name, monkeypatch, tmp_path):
    train = client.partition(name)
    rows = train.put({"x": np.arange(6 * 1000).reshape(6, 1000)})
    monkeypatch.setattr(parquet, "STEP_BYTES", 2 * 8000)
    read, asked = sources.Live.read, []

    def read_after_a_delete(self, partition, field, some, partial):
        asked.append(len(some))
        if rows[2] in some:
            train.delete([rows[2]])
        return read(self, partition, field, some, partial)

    monkeypatch.setattr(sources.Live, "read", read_after_a_delete)
    assert "1 row went during the export" in cli("export", name, "-o", tmp_path / "out.parquet").err
    file = pq.ParquetFile(tmp_path / "out.parquet")
    assert [cell[0] for cell in file.read()["x"].to_pylist()] == [0, 1000, 3000, 4000, 5000]
    assert max(asked) == 2 and file.num_row_groups > 1


def test_a_checkpoint_that_is_saved_over_is_not_misread(serve, tmp_path):
    with headrace.connect(serve().address) as client:
        rows = client.partition("train").put({"x": np.arange(2)})
        client.save(tmp_path / "saved")
        source = sources.Checkpoint(tmp_path / "saved", unpickle=False)
        assert source.read("train", "x", rows[:1], partial=False).tolist() == [0]
        client.partition("train").update(rows, {"x": np.array([7, 8])})
        client.save(tmp_path / "saved")
    with pytest.raises(headrace.CorruptData):
        source.read("train", "x", rows[1:], partial=False)


def test_a_checkpoint_of_the_drop_in_exports(cli, tmp_path):
    import transfer_queue as tq

    tq.init()
    try:
        tq.kv_put("a", "p", {"text": "yes"})
        tq.save_checkpoint(tmp_path / "saved")
    finally:
        tq.close()
    cli("export", "p", "--checkpoint", tmp_path / "saved", "-o", tmp_path / "out.parquet")
    assert pq.read_table(tmp_path / "out.parquet")["text"].to_pylist() == ["yes"]


@pytest.fixture
def alone(cli, serve, monkeypatch):
    """A client of a service that has no other test's partitions, and that `cli` uses."""
    with headrace.connect(serve().address) as client:
        monkeypatch.setenv("HEADRACE_ADDRESS", client.address)
        yield client


def test_any_partition_name_gets_a_file_of_its_own(cli, alone, tmp_path):
    names = ["train", "../a b", "训练" * 14, "训练" * 14 + "二", "训" * 1024, "训" * 1023 + "/", "x" * 247, "x" * 248]
    for number, name in enumerate(names):
        alone.partition(name).put({"n": [number]})
    for _ in range(2):  # the second export replaces the first
        cli("export", "-o", tmp_path / "all")
    tables = {path.name: pq.read_table(path) for path in (tmp_path / "all").iterdir()}
    found = {table.schema.metadata[b"partition"].decode(): table["n"].to_pylist() for table in tables.values()}
    assert found == {name: [number] for number, name in enumerate(names)}
    assert {"train.parquet", "..%2Fa%20b.parquet", "x" * 247 + ".parquet"} < tables.keys()
    assert sum(name.startswith("训练" * 14) for name in tables) == 2


@pytest.mark.parametrize("is_parquet", [False, True])
def test_a_users_file_in_the_folder_is_not_replaced(cli, alone, tmp_path, is_parquet):
    for name in ("first", "train"):
        alone.partition(name).put({"n": [0]})
    own = tmp_path / "train.parquet"
    pq.write_table(pa.table({"prompt": ["mine"]}), own) if is_parquet else own.write_text("mine")
    before = own.read_bytes()
    assert "is not an export of `train`" in cli("export", "-o", tmp_path, code=1).err
    assert (list(tmp_path.iterdir()), own.read_bytes()) == ([own], before)

import collections
import dataclasses
import enum
import os
import subprocess
import sys
import types

import msgspec
import numpy as np
import pytest
import torch

from headrace.columns import ReadOptions, decode, encode, encode_tags, tag_hook
from headrace.errors import InvalidType, PickleRefused
from headrace.protocol.cells import Cells, Form
from headrace.protocol.tags import visible


@dataclasses.dataclass
class Turn:
    text: object


class Level(enum.IntEnum):
    HIGH = 2


PLAIN = [None, True, 2**80, -0.0, 1j, "é\ud800", b"\0", bytearray(b"a"), (1, [2]), {3}, frozenset(), {1: {(2,): ""}}]
NUMERIC = [np.float32(1.5), np.str_(""), np.bytes_(b"a"), np.datetime64("2020"), np.array(3), torch.tensor(2.0)]
FOREIGN = [Turn(torch.ones(2)), Level.HIGH, collections.OrderedDict(a=1), range(3)]


def described(values):
    return [(type(value), repr(value)) for value in values]


@pytest.mark.parametrize("allow_pickle", [True, False])
def test_plain_data_keeps_its_type(through, allow_pickle):
    for sent in PLAIN[:4], PLAIN, NUMERIC, [{"in": NUMERIC}], *([value, None] for value in PLAIN):
        assert described(through(sent, allow_pickle=allow_pickle)) == described(sent)


@pytest.mark.parametrize("value", FOREIGN)
def test_other_objects_need_pickle(through, value):
    assert described(through(["a", value])) == described(["a", value])
    with pytest.raises(PickleRefused, match="'x': row 1"):
        through(["a", [value]], allow_pickle=False)


def test_a_refusing_reader_runs_nothing(through, tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    with pytest.raises(PickleRefused):
        through([MakesFolder()], allow_pickle=False)
    assert not list(tmp_path.iterdir())


def test_lambdas_local_classes_and_cycles(through):
    class Local:
        size = 4

    loop = [torch.ones(1)]
    loop.append(loop)
    double, local, got = through([lambda n: 2 * n, Local(), loop])
    assert (double(2), local.size) == (4, 4)
    assert got[1] is got


def test_cells_stand_alone_when_rows_share_an_object(through):
    shared = {"k": ["text"]}
    assert through([shared, shared], rows=[1]) == [shared]


def test_a_class_that_the_reader_lacks_is_named(table, monkeypatch):
    module = types.ModuleType("only_at_the_writer")
    module.Thing = type("Thing", (), {"__module__": module.__name__})
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, module.__name__, module)
        table.put({"x": [module.Thing()]})
    with pytest.raises(InvalidType, match=r"'x': row 0.*only_at_the_writer"):
        table.get()


def test_stored_cells_stay_readable():
    body = b"\x80\x05}\x8c\x01t(\x8c\x06tensor\x8c\x05int16K\x02\x85K\x00tQs."
    raw = b"R" + bytes(7) + len(body).to_bytes(8, "little") + body.ljust(32, b"\0") + b"\1\0\2\0".ljust(16, b"\0")
    cells = [raw, b"", b"\x80\x05\x8c\x02hi."]
    field = Cells("x", Form("object"), [len(cell) for cell in cells])
    got = decode([field], [np.frombuffer(b"".join(cells), np.uint8).copy()], ReadOptions(allow_pickle=False))
    assert repr(got["x"]) == repr([{"t": torch.tensor([1, 2], dtype=torch.int16)}, None, "hi"])


def test_a_numpy_process_never_imports_torch():
    encoded = encode({"x": [{"pixels": torch.ones(2).bfloat16()}]})
    script = """
import sys, numpy as np
from headrace.columns import *
from headrace.protocol.cells import *
cell = np.frombuffer(sys.stdin.buffer.read(), np.uint8).copy()
fields = [Cells("x", Form("object"), [len(cell)]), Cells("y", Form(TENSOR, "uint8", (2,), True), [2])]
got = decode(fields, [cell, np.ones(2, np.uint8)], ReadOptions(numpy=True, pad=Pad()))
encode(select(got, [0, 0])), encode({"t": (1, 2)}), encode_tags({"n": np.int8(1)})
print(got["x"][0]["pixels"].tolist(), row_sums(got["y"]), {"torch", "tensordict"} & set(sys.modules))
"""
    output = subprocess.check_output([sys.executable, "-c", script], input=b"".join(encoded.parts[0]))
    assert output.decode().strip() == "[1.0, 1.0] [2.0] set()"


def carried(tags, allow_pickle=True):
    return msgspec.msgpack.decode(msgspec.msgpack.encode(encode_tags(tags)), ext_hook=tag_hook(allow_pickle))


def test_tags_keep_their_type():
    sent = [*PLAIN, *NUMERIC, *FOREIGN, 2**64 - 1, 2**64, -(2**63), -(2**63) - 1]
    assert described(carried({np.str_(key): value for key, value in enumerate(sent)}).values()) == described(sent)


def test_filters_see_plain_tags_and_scalars():
    plain = {"s": "é", "n": 2**64 - 1, "f": 0.5, "b": True, "none": None}
    assert encode_tags(plain) == plain
    assert encode_tags(plain) is not plain
    scalars = encode_tags({"a": np.float64(1.5), "b": torch.tensor(2).bfloat16(), "c": np.True_})
    assert [visible(value) for value in scalars.values()] == [1.5, 2.0, 1.0]


def test_bad_tags():
    for tags, message in ({1: 2}, "name"), ([1], "dict"), ({"g": (n for n in ())}, "tag 'g'"):
        with pytest.raises(InvalidType, match=message):
            encode_tags(tags)
    assert carried({"t": (1, np.int8(2))}, allow_pickle=False) == {"t": (1, 2)}
    with pytest.raises(PickleRefused, match="Level"):
        carried({"t": Level.HIGH}, allow_pickle=False)

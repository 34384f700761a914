"""What editors and type checkers see of `take`, `stream` and `partition`."""

import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest

import headrace

# mypy must report each error that a comment names, and no other.
PROGRAM = """
import headrace
from typing_extensions import assert_type

def blocking(client: headrace.Client) -> None:
    train = assert_type(client.partition("train", tasks=["a"], gate=headrace.Gate(4)), headrace.Partition)
    assert_type(train.take("a", ["x"], 2, pad=True, order=headrace.Order("random")), headrace.Batch | None)
    assert_type(next(train.stream(task="a", fields="x", on_stale="wait")), headrace.Batch)
    client.partition("train", groupsize=2)  # call-arg
    client.partition("train", gate=4)  # arg-type
    train.take("a", ["x"], max_stalness=1)  # call-arg
    train.take("a", ["x"], on_stale="keep")  # arg-type
    train.take("a")  # call-arg
    train.stream("a", ["x"], rank=0)  # call-arg
    train.stream("a", ["x"], "2")  # arg-type

async def with_asyncio(client: headrace.AsyncClient) -> None:
    train = assert_type(await client.partition("train", quota=2), headrace.AsyncPartition)
    assert_type(await train.take("a", ["x"], timeout=1), headrace.AsyncBatch | None)
    assert_type(await anext(train.stream("a", ["x"], ranks=headrace.Ranks(0, 2))), headrace.AsyncBatch)
    await client.partition("train", task=["a"])  # call-arg
    await client.partition("train", quota="2")  # arg-type
    await train.take("a", ["x"], time_out=1)  # call-arg
    await train.take("a", ["x"], order="random")  # arg-type
    train.stream("a", ["x"], padded=True)  # call-arg
    train.stream("a", ["x"], ranks=2)  # arg-type
"""


def test_mypy_catches_wrong_keywords_and_types(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    (tmp_path / "mypy.ini").write_text(
        f"[mypy]\nmypy_path = {Path(headrace.__file__).parents[1]}\nfollow_imports = silent\n"
        "[mypy-torch.*,tensordict.*,numpy.*,ray.*]\n"  # reading these would take most of the time
        "follow_imports = skip\nfollow_imports_for_stubs = True\n"
    )
    output = subprocess.run([sys.executable, "-m", "mypy", "program.py"], cwd=tmp_path, capture_output=True, text=True)
    found = re.findall(r"^program\.py:(\d+): error: .*\[([a-z-]+)\]$", output.stdout, re.MULTILINE)
    lines = enumerate(PROGRAM.splitlines(), 1)
    assert found == [(str(number), line.partition("# ")[2]) for number, line in lines if "# " in line], output


@pytest.mark.parametrize("prefix", ["", "Async"])
@pytest.mark.parametrize(("kind", "name"), [("Client", "partition"), ("Partition", "take"), ("Partition", "stream")])
def test_help_shows_a_type_and_a_description_for_every_parameter(prefix, kind, name):
    method = getattr(getattr(headrace, prefix + kind), name)
    _, *parameters = inspect.signature(method).parameters.values()
    described = re.findall(r"^ +(\w+): ", inspect.getdoc(method), re.MULTILINE)
    assert described == [each.name for each in parameters if each.annotation is not each.empty]
    assert len(described) == len(parameters) > 10


def test_a_stream_refuses_a_misspelt_option_when_it_is_made(part):
    with pytest.raises(headrace.InvalidType, match=r"no argument max_token=; did you mean max_tokens=\?"):
        part.stream("work", ["n"], max_token=5)

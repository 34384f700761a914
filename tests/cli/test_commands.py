"""What holds for every command."""

import socket
import threading

import numpy as np
import pytest

import headrace
from headrace.cli import app

LOOKING = [["status"], ["top"], ["why", "p", "t"], ["show", "p", "0"], ["trace"], ["export", "p", "-o", "p.parquet"]]


@pytest.fixture(autouse=True)
def _in_scratch(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


def one_line(result):
    assert result.out == ""
    [line] = result.err.splitlines()
    return line


def test_version(cli):
    assert cli("--version").out == f"headrace {headrace.__version__}\n"


@pytest.mark.parametrize("command", [each.callback for each in app.registered_commands], ids=lambda f: f.__name__)
def test_help_says_what_the_command_does(cli, command):
    assert command.__doc__.splitlines()[0] in " ".join(cli(command.__name__, "--help").out.split())


@pytest.mark.parametrize("command", LOOKING, ids=lambda command: command[0])
def test_a_wrong_address_or_secret_is_one_line(cli, command, monkeypatch, tmp_path):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unheard.getsockname()[1]}"
        assert f"cannot reach a Headrace service at {address}" in one_line(cli(*command, "--address", address, code=1))
    assert "expected HOST:PORT" in one_line(cli(*command, "--address", "nonsense", code=1))
    monkeypatch.setenv("HEADRACE_SECRET", "not-the-one")
    line = one_line(cli(*command, code=1))
    assert "secret" in line and "not-the-one" not in line
    assert not list(tmp_path.iterdir())


def test_a_server_of_another_kind_is_one_line(cli):
    with socket.create_server(("127.0.0.1", 0)) as other:

        def answer():
            with other.accept()[0] as connection:
                connection.sendall(b"HTTP/1.1 400 Bad Request\r\nConnection: close\r\n\r\n")

        threading.Thread(target=answer, daemon=True).start()
        line = one_line(cli("status", "-a", f"127.0.0.1:{other.getsockname()[1]}", code=1))
    assert line.endswith("is not a Headrace service")


@pytest.mark.parametrize("form", ["{}", "{}\n", "\ufeff{}\r\n"])
def test_a_secret_file_wins_over_the_variable(cli, shared_service, monkeypatch, tmp_path, form):
    monkeypatch.setenv("HEADRACE_SECRET", "not-the-one")
    (tmp_path / "secret").write_bytes(form.format(shared_service.secret).encode())
    assert "Headrace at" in cli("status", "--secret-file", "secret").out


def test_a_bad_secret_file_is_one_line(cli, tmp_path):
    (tmp_path / "empty").write_text("\n")
    assert "empty" in one_line(cli("status", "--secret-file", "empty", code=1))
    assert "hunter2" not in one_line(cli("status", "--secret-file", "hunter2", code=1))


def test_looking_makes_no_partition(cli, client, name):
    client.partition(name)
    before, typo = client.partitions(), name + "x"
    for command in (["why", typo], ["why", typo, "t"], ["show", typo, "0"], ["export", typo, "-o", "p.parquet"]):
        assert f"there is no partition `{typo}` (did you mean `{name}`?)" in one_line(cli(*command, code=1))
    assert client.partitions() == before


@pytest.mark.parametrize(
    ("command", "spared"),
    [
        (["status"], {"numpy", "rich.console", "pyarrow", "prometheus_client"}),
        (["show", "{}", "a"], {"pyarrow"}),
        (["export", "{}", "-o", "p.parquet"], set()),
    ],
    ids=["status", "show", "export"],
)
def test_no_heavy_imports(start, client, name, command, spared):
    client.partition(name).put({"x": np.ones((1, 3))}, keys=["a"], tags=[{"score": np.float32(1)}])
    process = start(*(word.format(name) for word in command), "-a", client.address, python=["-X", "importtime"])
    _, log = process.communicate()
    imported = {line.split("|")[-1].strip() for line in log.splitlines()}
    assert process.returncode == 0 and "typer" in imported
    assert not imported & {"torch", "tensordict", "ray", "transformers", *spared}


def test_text_is_printed_as_text(cli, serve):
    awkward = "[bold red]a[/]\x1b[2J\x9b\x7f\u202e\nb"
    with headrace.connect(serve().address) as client:
        partition = client.partition(awkward)
        partition.put({awkward: [awkward] * 2}, keys=[awkward, "other"], tags=[{awkward: awkward}, {}])
        partition.take(awkward, [awkward], rows=["other"], numpy=True).drop(awkward)
        for command, code in (
            (["status"], 0),
            (["status", "--json"], 0),
            (["why", awkward], 0),
            (["why", awkward, awkward + "x"], 1),
            (["show", awkward, awkward], 0),
            (["show", awkward, awkward, "--full"], 0),
            (["show", awkward, "1"], 0),
            (["export", awkward, "-o", "p.parquet"], 0),
        ):
            text = "".join(cli(*command, "-a", client.address, code=code)[1:])
            assert "[bold red]a[/]\\" in text, command
            assert all(line.isprintable() and not line.startswith("b") for line in text.split("\n")), command

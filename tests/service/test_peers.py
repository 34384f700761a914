"""A bad peer costs its own connection, and nothing else."""

import contextlib
import fractions
import random
import socket
import threading
from pathlib import Path

import numpy as np
import pytest

import headrace
from headrace import settings
from headrace.protocol import commands, handshake, storage
from headrace.protocol.framing import HEADER, frame
from headrace.protocol.replies import Failed, NoRoom
from headrace.settings import MIB
from tests.faults.support import Raw, contents, memory_in_use, rows
from tests.support import eventually


@pytest.fixture(scope="module")
def service():
    with headrace.serve(host_timeout=1.0) as service:
        yield service


@pytest.fixture
def bystander(service, name):
    """A client whose rows and lease must be as they were when the test ends."""
    with headrace.connect(service.address) as client:
        train = client.partition(name)
        train.put(rows([0, 1]))
        held = train.take("reward", ["n"], 2, numpy=True)
        yield client
        assert (held.commit().skipped, contents(train)) == ([], [0, 1])


@pytest.mark.parametrize("transport", ["auto", "tcp"])
def test_a_wrong_secret(service, bystander, transport):
    with pytest.raises(headrace.AuthenticationError, match="secret is wrong") as caught:
        headrace.connect(service.address, secret="hunter2", transport=transport)
    assert "hunter2" not in str(caught.value)


def test_no_secret_over_tcp(service, bystander):
    with Raw(service) as peer:
        peer.send(handshake.Hello(handshake.VERSION, b"", None))
        assert peer.reply().kind == "AuthenticationError"
        peer.wait_until_closed()


def test_a_recorded_hello_cannot_be_replayed(service, bystander):
    with Raw(service) as first, Raw(service) as second:
        second.sock.sendall(first.hello_frame())
        assert second.reply().kind == "AuthenticationError"


def test_a_client_of_another_version(service, bystander):
    with Raw(service) as peer:
        assert peer.hello(version=1) == Failed("ProtocolError", "the service speaks protocol 2, not 1")
        peer.wait_until_closed()


@pytest.mark.parametrize(
    ("greeting", "error", "words"),
    [
        (handshake.GREETING.pack(handshake.MAGIC, 3, b""), headrace.ProtocolError, "speaks protocol 3"),
        (b"HTTP/1.1 400 Bad Request\r\n\r\n", headrace.ProtocolError, "not a Headrace service"),
        (
            handshake.GREETING.pack(handshake.MAGIC, handshake.VERSION, b"") + frame(handshake.Welcome(b"a guess", 1)),
            headrace.AuthenticationError,
            "does not know the secret",
        ),
    ],
    ids=["newer", "stranger", "impostor"],
)
def test_a_server_that_is_not_ours_is_named_and_learns_no_secret(greeting, error, words):
    heard = []

    def answer():
        with server.accept()[0] as sock, contextlib.suppress(ConnectionError):
            sock.sendall(greeting)
            heard.extend(iter(lambda: sock.recv(4096), b""))

    with socket.create_server(("127.0.0.1", 0)) as server:
        (thread := threading.Thread(target=answer)).start()
        with pytest.raises(error, match=words):
            headrace.connect(f"127.0.0.1:{server.getsockname()[1]}", secret="hunter2")
        thread.join()
    assert b"hunter2" not in b"".join(heard)


def _framed(body):
    return HEADER.pack(len(body), 0, 1, 0) + body


@pytest.mark.parametrize("authenticated", [False, True])
@pytest.mark.parametrize(
    "data",
    [
        b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n",
        _framed(b"\xc1" + random.Random(0).randbytes(200)),
        HEADER.pack(settings.MAX_REQUEST_BYTES + 1, 0, 1, 0),
        _framed(b"\x81\xa1x" + b"\x91" * 4000),
        _framed(b"\x82\xa2do\xa4Read\xa5spans\xdd\xff\xff\xff\xff"),
    ],
    ids=["http", "noise", "huge frame", "deep nesting", "huge list"],
)
def test_garbage(service, bystander, authenticated, data):
    with Raw(service) as peer:
        if authenticated:
            peer.hello()
        peer.sock.sendall(data)
        peer.wait_until_closed()


def test_a_stranger_may_send_only_a_small_frame(service, bystander):
    with Raw(service) as peer:
        peer.sock.sendall(HEADER.pack(handshake.MAX_HELLO_BYTES + 1, 0, 0, 0))
        peer.sock.settimeout(handshake.HANDSHAKE_SECONDS - 1)  # or the handshake's own deadline would pass the test
        peer.wait_until_closed()


@pytest.mark.slow
def test_a_stranger_that_says_nothing_is_dropped(service, bystander):
    with Raw(service) as peer:
        peer.wait_until_closed()


def test_half_a_frame_is_dropped_with_its_memory(service, bystander):
    before = memory_in_use(bystander)
    with Raw(service) as in_body, Raw(service) as in_payload:
        in_body.hello()
        in_payload.hello()
        in_body.sock.sendall(frame(commands.Partitions())[:-3])
        in_payload.send(storage.Upload(blob=1, nbytes=MIB), bytes(100), announced=MIB)
        in_body.wait_until_closed()
        in_payload.wait_until_closed()
    assert memory_in_use(bystander) == before


def test_a_client_that_never_reads_is_dropped_with_its_memory(service, bystander):
    before = memory_in_use(bystander)
    with Raw(service) as peer:
        peer.hello()
        peer.ask(storage.Upload(blob=1, nbytes=MIB), bytes(MIB))
        peer.sock.sendall(frame(storage.Read(spans=[[1, 0, MIB]])) * 200)
        eventually(lambda: memory_in_use(bystander) == before)


def test_an_enormous_reservation_allocates_nothing(service, bystander):
    before = memory_in_use(bystander)
    with Raw(service) as peer:
        peer.hello()
        assert peer.ask(storage.Reserve(blob=1, nbytes=2**62)) == NoRoom()
        assert peer.ask(storage.Reserve(blob=1, nbytes=2**62, overdraw=True)).kind == "OutOfSpace"
        assert memory_in_use(bystander) == before


def _nested(depth):
    value = []
    for _ in range(depth):
        value = [value]
    return value


LONG = "x" * (settings.MAX_NAME_CHARS + 1)
LONG_KEY = "x" * (settings.MAX_KEY_CHARS + 1)
ONE = {"n": np.zeros(1)}
PAST_A_LIMIT = {
    "rows": lambda train: train.put({"n": np.zeros(settings.MAX_ROWS_PER_CALL + 1, np.uint8)}),
    "repeats": lambda train: train.put({"n": np.zeros(2**10)}, repeat=2**20),
    "batch": lambda train: train.take("task", ["n"], settings.MAX_ROWS_PER_CALL + 1),
    "fields": lambda train: train.put({f"f{n}": np.zeros(1) for n in range(settings.MAX_FIELDS + 1)}),
    "field name": lambda train: train.put({LONG: np.zeros(1)}),
    "task name": lambda train: train.take(LONG, ["n"], 1),
    "key": lambda train: train.put(ONE, keys=[LONG_KEY]),
    "group name": lambda train: train.put(ONE, groups=[LONG_KEY]),
    "tag name": lambda train: train.put(ONE, tags=[{LONG_KEY: 1}]),
    "tags": lambda train: train.put(ONE, tags=[{f"t{n}": 1 for n in range(settings.MAX_TAGS + 1)}]),
    "tag text": lambda train: train.put(ONE, tags=[{"t": "x" * (settings.MAX_TAG_BYTES + 1)}]),
    "tag object": lambda train: train.put(ONE, tags=[{"t": bytes(settings.MAX_TAG_BYTES + 1)}]),
    "nested value": lambda train: train.put({"n": [_nested(100_000)]}),
    "nested filter": lambda train: train.count({"t": {"in": _nested(100_000)}}),
    "ranks": lambda train: train.take("task", ["n"], 1, ranks=headrace.Ranks(0, settings.MAX_RANKS + 1)),
}


@pytest.mark.parametrize("limit", PAST_A_LIMIT)
def test_a_call_past_a_limit_is_refused(bystander, name, limit):
    train, before = bystander.partition(name + "-limits"), memory_in_use(bystander)
    with pytest.raises(headrace.InvalidArgument) as caught:
        PAST_A_LIMIT[limit](train)
    assert (train.count(), len(str(caught.value)) < 500) == (0, True)
    eventually(lambda: memory_in_use(bystander) == before)


def test_the_secret_shows_nowhere(serve, capfd, caplog, tmp_path):
    secret = "correct-horse-battery"
    service = serve(secret=secret, state_dir=tmp_path)
    with headrace.connect(service.address, secret=secret) as client, Raw(service) as peer:
        peer.hello()
        peer.sock.sendall(_framed(b"\xc1" + secret.encode()))
        peer.wait_until_closed()
        with pytest.raises(headrace.InvalidArgument) as caught:
            serve(secret=secret, listen="nowhere")
        shown = [repr(each) for each in (service, client, client.partition("train"), client.status(), caught.value)]
        shown += [Path(f"/proc/{service.pid}/{name}").read_text(errors="ignore") for name in ("cmdline", "environ")]
    log = capfd.readouterr().err
    assert "unreadable frame" in log
    assert secret not in "".join([*shown, log, caplog.text])
    assert (tmp_path / "identity.json").stat().st_mode & 0o077 == 0


def test_a_reader_can_refuse_pickles(service, name):
    with headrace.connect(service.address) as writer, headrace.connect(service.address, allow_pickle=False) as reader:
        ids = writer.partition(name).put({"plain": [{"a": 1}], "object": [fractions.Fraction(1, 3)]})
        assert reader.partition(name).get(ids, ["plain"], numpy=True) == {"plain": [{"a": 1}]}
        with pytest.raises(headrace.PickleRefused, match="object"):
            reader.partition(name).get(ids, ["object"], numpy=True)
        writer.partition(name).update(ids, tags=[{"share": fractions.Fraction(1, 3)}])
        with pytest.raises(headrace.PickleRefused):
            reader.partition(name).list()

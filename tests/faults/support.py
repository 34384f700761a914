"""Ways to hurt a service, and to see what it holds."""

import contextlib
import os
import resource
import signal
import socket
import subprocess
import sys
from pathlib import Path

import msgspec
import numpy as np

import headrace
from headrace.protocol import handshake
from headrace.protocol.framing import HEADER, frame
from headrace.protocol.replies import AnyReply, Failed, Waiting
from headrace.settings import split_address

ROOT = Path(__file__).parents[2]

# For `at_start`. The ledger raises once it has applied a change that mentions FAIL; BREAK also damages the partition.
FAULTY_LEDGER = """
    from headrace.ledger.state import State

    record = State.record

    def record_and_fail(state, fact):
        record(state, fact)
        if "BREAK" in repr(fact):
            state.partitions[fact.partition].aside.add(2**40)
        if any(word in repr(fact) for word in ("FAIL", "BREAK", "lease timed out")):
            raise KeyError("on purpose")

    State.record = record_and_fail
"""


def kill(service):
    os.kill(service.pid, signal.SIGKILL)
    service.close()


def payload(number, size):
    """Bytes that depend on a row's number and on their place in it, so that no mix-up goes unseen."""
    return (np.arange(size // 8, dtype=np.uint64) * np.uint64(2 * number + 1) + np.uint64(number)).view(np.uint8)


def rows(numbers, size=64):
    return {"n": np.array(numbers), "x": np.stack([payload(number, size) for number in numbers])}


def checked(values):
    """The numbers of some rows that were read, whose bytes must be right."""
    numbers = values["n"].tolist()
    for number, cell in zip(numbers, values["x"], strict=True):
        assert np.array_equal(cell, payload(number, len(cell))), f"row {number} has the wrong bytes"
    return numbers


def contents(partition):
    refs = list(partition.list())
    return checked(partition.get(refs, ["n", "x"], numpy=True)) if refs else []


def seen(partition):
    """What must be the same after a restart."""
    status = partition.status()
    progress = {name: (task.leased, task.finished) for name, task in status.tasks.items()}
    return contents(partition), partition.list(), status.version, status.fields, status.nbytes, progress


def memory_in_use(client):
    return sum(store.memory_bytes for store in client.status().stores)


def descriptors(pid):
    return len(os.listdir(f"/proc/{pid}/fd"))


def resident_mib(pid):
    """The process's own memory, and every page of its arena, whichever process touched it."""
    status = dict(line.split(":", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines())
    shared = 0
    for fd in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            shared += fd.stat().st_blocks * 512 if "memfd:headrace" in os.readlink(fd) else 0
    return (sum(int(status[kind].split()[0]) for kind in ("RssAnon", "RssFile")) * 1024 + shared) / 2**20


def allow_many_descriptors():
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def flip(path, at):
    data = bytearray(path.read_bytes())
    data[at] ^= 1
    path.write_bytes(data)


def tree(folder):
    """Every name under a folder, with its bytes if it is a file."""
    return {str(path.relative_to(folder)): path.read_bytes() if path.is_file() else None for path in folder.rglob("*")}


def isolated(flags, setup):
    """A command prefix for private namespaces, or None where this machine allows none."""
    prefix = ["unshare", "--map-root-user", *flags, "sh", "-c", f'{setup} && exec "$@"', "sh"]
    with contextlib.suppress(FileNotFoundError):
        if subprocess.run([*prefix, "true"], capture_output=True).returncode == 0:
            return prefix
    return None


def run_python(*arguments, prefix=()):
    """Its output; it must succeed."""
    result = subprocess.run([*prefix, sys.executable, *map(str, arguments)], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


class Raw:
    """A connection that speaks the protocol by hand, so that it can get it wrong."""

    def __init__(self, service, local=False):
        host, port = split_address(service.address)
        self.sock, self._secret, self._calls = socket.socket(socket.AF_UNIX if local else -1), service.secret, 0
        self.sock.settimeout(30)
        self.sock.connect(handshake.local_name(host, port) if local else (host, port))
        self._nonce = handshake.read_greeting(self.read(handshake.GREETING.size), service.address)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.sock.close()

    def hello_frame(self, role="guest", session=0, version=handshake.VERSION):
        proof = handshake.prove(self._secret, b"client", self._nonce, b"nonce")
        return frame(handshake.Hello(version, b"nonce", proof, role, session))

    def hello(self, *arguments, **options):
        self.sock.sendall(self.hello_frame(*arguments, **options))
        return self.reply(handshake.Welcome | Failed)

    def read(self, size):
        data = b""
        while len(data) < size:
            if not (more := self.sock.recv(size - len(data))):
                raise ConnectionResetError
            data += more
        return data

    def reply(self, kind=AnyReply):
        size, _, _, extra = HEADER.unpack(self.read(HEADER.size))
        reply = msgspec.msgpack.decode(self.read(size), type=kind)
        self.read(extra)
        return self.reply(kind) if isinstance(reply, Waiting) else reply

    def send(self, command, data=b"", announced=None):
        self._calls += 1
        self.sock.sendall(frame(command, 0, self._calls, len(data) if announced is None else announced) + data)

    def ask(self, command, data=b""):
        self.send(command, data)
        return self.reply()

    def wait_until_closed(self):
        with contextlib.suppress(ConnectionError):
            while self.sock.recv(2**20):
                pass


@contextlib.contextmanager
def connected(service, **options):
    with service, headrace.connect(service.address, **options) as client:
        yield client

"""A caller that is cheap enough to have thousands of in one process. It speaks the protocol over TCP."""

import asyncio
import itertools
import os
import secrets
import socket
from contextlib import ExitStack, closing, contextmanager

import msgspec

from benchmarks.ledger.measure import require
from headrace.protocol import commands, handshake
from headrace.protocol.cells import ARRAY, VARIES, Column, Form
from headrace.protocol.framing import HEADER, frame
from headrace.protocol.replies import AnyReply, Done, Ended, Failed, NoRoom, Waiting

TOKENS = Form(ARRAY, "int32", (VARIES,), listed=True)

_decode = msgspec.msgpack.Decoder(AnyReply).decode
_blobs = itertools.count(1)


def tokens(numbers):
    """A cell for each number, of 8 to 56 tokens. It follows from the number, so that any reader can check it."""
    return [number.to_bytes(4, "little") * (8 + number * 19 % 49) for number in numbers]


def _write(field, cells):
    sizes = [len(cell) for cell in cells]
    return commands.Write([Column(field, TOKENS, sizes, [size // 4 for size in sizes])], sum(sizes), next(_blobs))


@contextmanager
def callers(service, partition, count):
    with ExitStack() as stack:
        yield [stack.enter_context(closing(Caller(service, partition))) for _ in range(count)]


class Caller:
    """A session of its own. It calls through its anchor, where a real client opens a second connection."""

    def __init__(self, service, partition):
        host, port = service.address.rsplit(":", 1)
        self.partition, self._socket = partition, socket.create_connection((host, int(port)))
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._store = self._shake_hands(service).store
        self._calls, self._unread, self._answer = itertools.count(1), b"", None
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(self._socket, self._read)

    def _shake_hands(self, service):
        def receive(size):
            return self._socket.recv(size, socket.MSG_WAITALL)

        theirs, ours = handshake.read_greeting(receive(handshake.GREETING.size), service.address), os.urandom(16)
        proof = handshake.prove(service.secret, b"client", theirs, ours)
        self._socket.sendall(frame(handshake.Hello(handshake.VERSION, ours, proof, "anchor", secrets.randbits(62) + 1)))
        body = receive(HEADER.unpack(receive(HEADER.size))[0])
        return handshake.read_welcome(body, service.address, service.secret, theirs, ours)

    def close(self):
        self._loop.remove_reader(self._socket)
        self._socket.close()

    def _read(self):
        data = self._socket.recv(65536)
        require(data, "the service closed a connection")
        self._unread += data
        while len(self._unread) >= HEADER.size:
            body_size, _, _, payload_size = HEADER.unpack_from(self._unread)
            middle = HEADER.size + body_size
            if len(self._unread) < (end := middle + payload_size):
                return
            reply, payload = _decode(self._unread[HEADER.size : middle]), self._unread[middle:end]
            self._unread = self._unread[end:]
            if not isinstance(reply, Waiting) and not self._answer.cancelled():
                self._answer.set_result((reply, payload))

    async def call(self, command, payload=b""):
        """Returns the reply, and the bytes that came with it."""
        self._answer = self._loop.create_future()
        self._socket.sendall(frame(command, 0, next(self._calls), len(payload)) + payload)
        reply, payload = await self._answer
        if isinstance(reply, Failed):
            raise reply.error()
        return reply, payload

    async def put(self, field, cells, repeat=1):
        """Waits for room if need be, as a client does. Returns the ids."""
        rows, payload = commands.NewRows(len(cells), repeat), b"".join(cells)
        while True:
            put = commands.Put(partition=self.partition, rows=rows, write=_write(field, cells))
            reply, _ = await self.call(put, payload)
            if not isinstance(reply, NoRoom):
                return range(reply.first, reply.first + reply.count)
            size = {"rows": len(cells) * repeat, "repeat": repeat, "nbytes": len(payload)}
            await self.call(commands.ReserveSpace(partition=self.partition, stores=[self._store], **size))

    async def take(self, task, field, **terms):
        """None at the end of the stream."""
        batch, values = await self.call(commands.Take(partition=self.partition, task=task, fields=(field,), **terms))
        if isinstance(batch, Ended):
            return None
        if field == "prompt":  # written before its row had an id
            require(len(values) == sum(batch.plan.fields[0].sizes) > 0, "the size of the prompts")
        else:
            require(values == b"".join(tokens(batch.rows)), f"the values of {field}")
        return batch

    async def commit(self, batch, field=None):
        cells = tokens(batch.rows) if field else []
        write = _write(field, cells) if field else None
        commit = commands.Commit(partition=self.partition, lease=batch.lease, rows=batch.rows, write=write)
        reply, _ = await self.call(commit, b"".join(cells))
        require(isinstance(reply, Done) and not reply.rows, f"a commit was answered with {reply}")

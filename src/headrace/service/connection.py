"""Frames over one socket, on the event loop. Payloads go between the socket and their final place with no copy."""

from __future__ import annotations

import asyncio
import logging
import socket
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from headrace.protocol.framing import HEADER, MAX_BUFFERS, consume, frame
from headrace.protocol.handshake import MAX_HELLO_BYTES
from headrace.settings import KIB, MIB

log = logging.getLogger("headrace")

TURN_BYTES = 1 * MIB  # moved for one connection before the others get their turn
_FIRST_READ = 8 * KIB  # small, so that most of a payload is received in place
_scratch = memoryview(bytearray(256 * KIB))

FrameHandler = Callable[["Connection", int, int, memoryview, int], None]


class Connection:
    """A handler gets (connection, slot, call, body, payload size), and may ask for the payload; else it is skipped."""

    def __init__(self, sock: socket.socket, on_frame: FrameHandler) -> None:
        sock.setblocking(False)
        self.sock, self.on_frame = sock, on_frame
        self.local = sock.family == socket.AF_UNIX
        self.on_close: list[Callable[[Connection], None]] = []
        self.max_body = MAX_HELLO_BYTES
        self.lockstep = True  # reads nothing while a reply is unsent, so a peer that never reads costs one reply
        self.closed = False
        self.timed_out = False  # closed because its host stopped answering
        self.last_body = 0  # bytes
        self.remote_ip = _remote_ip(sock)
        self._loop = asyncio.get_running_loop()
        self._fd = sock.fileno()
        self._pending = bytearray()
        self._payload_left = 0
        self._sink: list[memoryview] | None = None
        self._on_payload: Callable[[], None] | None = None
        self._outgoing: list[memoryview] = []
        self._on_sent: list[Callable[[], None]] = []
        self._moved = True
        self._loop.add_reader(self._fd, self._readable)

    @property
    def receiving(self) -> bool:
        return bool(self._payload_left)

    def stalled(self) -> bool:
        """Whether a frame is under way, and no byte has moved since the last time this was asked."""
        moved, self._moved = self._moved, False
        return not moved and bool(self._outgoing or self._pending or self._payload_left)

    def receive_payload(self, sink: list[memoryview], then: Callable[[], None]) -> None:
        self._sink, self._on_payload = sink, then

    def skip_payload(self, then: Callable[[], None]) -> None:
        self._on_payload = then

    def _readable(self) -> None:
        self._moved = True
        try:
            if not self._payload_left:
                count = self.sock.recv_into(_scratch, len(_scratch) if self._pending else _FIRST_READ)
                if not count:
                    return self.close()
                if self._pending:
                    self._pending += _scratch[:count]
                    self._parse_pending()
                else:
                    self._pending += _scratch[self._parse(_scratch[:count]) : count]
            if self._payload_left and not self.closed:
                self._read_payload()
        except (BlockingIOError, InterruptedError):
            pass
        except OSError as error:
            self.timed_out = not isinstance(error, ConnectionError)
            self.close()
        return None

    def _parse_pending(self) -> None:
        data, self._pending = self._pending, bytearray()
        used = self._parse(memoryview(data))
        self._pending = data[used:] if used else data

    def _parse(self, data: memoryview) -> int:
        """Handles the whole frames in `data`, and returns how many bytes that took."""
        at, size = 0, len(data)
        while size - at >= HEADER.size and not self.closed and not (self._outgoing and self.lockstep):
            body_size, slot, call, payload = HEADER.unpack_from(data, at)
            if body_size > self.max_body:
                log.warning("closed a connection that announced a frame of %d bytes", body_size)
                self.close()
                break
            end = at + HEADER.size + body_size
            if end > size:
                break
            self._payload_left, self.last_body = payload, body_size
            self._guarded(self.on_frame, self, slot, call, data[at + HEADER.size : end], payload)
            at = min(end + payload, size)
            if payload and not self.closed:
                self._fill(data[end:at])
        return at

    def _guarded(self, handler: Callable[..., None], *args: Any) -> None:
        try:
            handler(*args)
        except Exception:
            log.exception("closed a connection after an internal error")
            self.close()

    def _fill(self, data: memoryview) -> None:
        rest = data
        for view in self._sink or ():
            count = min(len(view), len(rest))
            view[:count], rest = rest[:count], rest[count:]
            if not rest:
                break
        self._received(len(data))

    def _read_payload(self) -> None:
        budget = TURN_BYTES
        while self._payload_left and budget > 0 and not self.closed:
            if self._sink is None:
                count = self.sock.recv_into(_scratch, min(len(_scratch), self._payload_left))
            else:
                count = self.sock.recvmsg_into(_front(self._sink))[0]
            if not count:
                self.close()
                return
            budget -= count
            self._received(count)

    def _received(self, count: int) -> None:
        self._payload_left -= count
        if self._sink is not None:
            consume(self._sink, count)
        if not self._payload_left:
            then, self._sink, self._on_payload = self._on_payload, None, None
            if then is not None:
                self._guarded(then)

    def send(
        self,
        message: Any,
        call: int = 0,
        slot: int = 0,
        payload: list[memoryview] | None = None,
        then: Callable[[], None] | None = None,
    ) -> None:
        """`then` runs once the payload is no longer needed, whether it was sent or not."""
        if self.closed:
            return then() if then else None
        busy = bool(self._outgoing)
        self._outgoing.append(memoryview(frame(message, slot, call, sum(map(len, payload)) if payload else 0)))
        self._outgoing += payload or ()
        if then is not None:
            self._on_sent.append(then)
        if not busy and not self._flush():
            self._moved = True
            self._loop.add_writer(self._fd, self._writable)
            if self.lockstep:
                self._loop.remove_reader(self._fd)
        return None

    def _flush(self) -> bool:
        """Returns whether all is sent."""
        try:
            consume(self._outgoing, self.sock.sendmsg(_front(self._outgoing)))
        except (BlockingIOError, InterruptedError):
            return False
        except OSError:
            self._outgoing.clear()
            self._loop.call_soon(self.close)  # not now: the sender may be halfway through a step of the ledger
        if self._outgoing:
            return False
        self._sent()
        return True

    def _sent(self) -> None:
        if self._on_sent:
            callbacks, self._on_sent = self._on_sent, []
            for callback in callbacks:
                callback()

    def _writable(self) -> None:
        self._moved = True
        if self._flush():
            self._loop.remove_writer(self._fd)
            if self.lockstep:
                self._loop.add_reader(self._fd, self._readable)
                self._parse_pending()

    def close(self) -> None:
        if self.closed:
            return
        self.closed = True
        self._loop.remove_reader(self._fd)
        self._loop.remove_writer(self._fd)
        self.sock.close()
        self._outgoing, self._sink, self._on_payload = [], None, None
        self._sent()
        callbacks, self.on_close = self.on_close, []
        for callback in callbacks:
            callback(self)


def _remote_ip(sock: socket.socket) -> str | None:
    """None for a peer on this host."""
    with suppress(OSError):
        if sock.family != socket.AF_UNIX and (ip := sock.getpeername()[0]) != sock.getsockname()[0]:
            return None if ip.removeprefix("::ffff:").startswith("127.") else str(ip)
    return None


def _front(buffers: list[memoryview]) -> list[memoryview]:
    """As many as one system call takes, and one turn allows."""
    if len(buffers) == 1:
        return [buffers[0][:TURN_BYTES]]
    front, room = [], TURN_BYTES
    for buffer in buffers[:MAX_BUFFERS]:
        if len(buffer) >= room:
            front.append(buffer[:room])
            break
        front.append(buffer)
        room -= len(buffer)
    return front

"""The HTTP server for metrics. It asks for no secret, so it limits what callers can hold of the process."""

from __future__ import annotations

import logging
import socket
import threading
import time
from contextlib import suppress
from socketserver import ThreadingMixIn
from typing import Any
from wsgiref.simple_server import WSGIRequestHandler, WSGIServer

log = logging.getLogger("headrace")

MAX_CONNECTIONS = 16
SCRAPE_SECONDS = 30.0
_RETRY_SECONDS = 0.1


class _QuietHandler(WSGIRequestHandler):
    def log_message(self, format: str, *args: Any) -> None:
        pass


class ScrapeServer(ThreadingMixIn, WSGIServer):
    """A connection is closed after `SCRAPE_SECONDS`, or sooner if it is the oldest and a new one needs its place."""

    daemon_threads = True
    request_queue_size = 128

    def __init__(self, host: str, port: int) -> None:
        self.address_family = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0][0]
        super().__init__((host, port), _QuietHandler)
        self._deadlines: dict[socket.socket, float] = {}  # of the open connections, oldest first
        self._closed = threading.Condition()

    def get_request(self) -> tuple[socket.socket, Any]:
        with self._closed:
            while len(self._deadlines) >= MAX_CONNECTIONS:
                _hang_up(next(iter(self._deadlines)))
                self._closed.wait()
        try:
            sock, address = super().get_request()
        except OSError:
            time.sleep(_RETRY_SECONDS)  # with no descriptor left, the caller stays in the queue and would wake us again
            raise
        with self._closed:
            self._deadlines[sock] = time.monotonic() + SCRAPE_SECONDS
        return sock, address

    def service_actions(self) -> None:
        with self._closed:
            for sock, deadline in self._deadlines.items():
                if deadline < time.monotonic():
                    _hang_up(sock)

    def close_request(self, request: Any) -> None:
        with self._closed:
            request.close()
            self._deadlines.pop(request, None)
            self._closed.notify()

    def handle_error(self, request: Any, client_address: Any) -> None:
        log.debug("a request for metrics failed", exc_info=True)


def _hang_up(sock: socket.socket) -> None:
    """Wakes the connection's thread, which then closes it."""
    with suppress(OSError):
        sock.shutdown(socket.SHUT_RDWR)

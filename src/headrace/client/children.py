"""Helper processes that end with the process that started them, however that ends."""

from __future__ import annotations

import atexit
import os
import subprocess
import sys
from contextlib import suppress

STOP_SECONDS = 10.0
_running: set[Child] = set()


class Child:
    """Gets one message on stdin, which then stays open as a sign of life, and answers with one line."""

    def __init__(self, module: str, message: bytes) -> None:
        self._owner = os.getpid()
        # A session of its own, so that Ctrl-C reaches the owner first and lets it finish with the service.
        self.process = subprocess.Popen(
            [sys.executable, "-m", module],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(path for path in sys.path if path)},
            start_new_session=True,
        )
        _running.add(self)
        assert self.process.stdin is not None
        with suppress(BrokenPipeError):
            self.process.stdin.write(message)
            self.process.stdin.flush()

    def answer(self) -> bytes:
        """Empty if the child died first."""
        assert self.process.stdout is not None
        with self.process.stdout as pipe:
            return bytes(pipe.readline())

    def stop(self) -> None:
        if os.getpid() != self._owner:
            return
        _running.discard(self)
        for pipe in (self.process.stdin, self.process.stdout):
            with suppress(OSError):
                pipe.close() if pipe else None
        self.process.terminate()
        try:
            self.process.wait(STOP_SECONDS)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()


@atexit.register
def _stop_all() -> None:
    for child in list(_running):
        child.stop()

"""Helper processes that end with the process that started them, however that ends."""

from __future__ import annotations

import atexit
import os
import signal
import subprocess
import sys
from collections import deque
from contextlib import suppress

from headrace.errors import Unavailable
from headrace.service.parent import ANSWER_MARK

STOP_SECONDS = 10.0
_STDERR, _LAST_LINES = 2, 6
_running: set[Child] = set()


class Child:
    """Gets one message on stdin, which then stays open as a sign of life, and answers with one line."""

    def __init__(self, what: str, module: str, message: bytes, folder: str | None = None) -> None:
        self._what, self._owner = what, os.getpid()
        try:
            self.process = subprocess.Popen(
                [sys.executable, "-m", module, str(self._owner)],
                stdin=subprocess.PIPE,
                stdout=_STDERR,
                stderr=subprocess.PIPE,
                cwd=folder,
                env={**os.environ, "PYTHONPATH": os.pathsep.join(os.path.abspath(path) for path in sys.path if path)},
                start_new_session=True,  # so that Ctrl-C reaches the owner first, and lets it finish with the service
            )
        except OSError as error:
            raise Unavailable(f"{what} could not start: cannot run Python at {sys.executable!r}: {error}") from None
        _running.add(self)
        assert self.process.stdin is not None
        with suppress(BrokenPipeError):
            self.process.stdin.write(message)
            self.process.stdin.flush()

    def answer(self) -> bytes:
        """Raises `Unavailable`, with the cause, if the child dies first."""
        assert self.process.stderr is not None
        last_lines: deque[bytes] = deque(maxlen=_LAST_LINES)
        with self.process.stderr as pipe:
            for line in pipe:
                printed, marked, answer = line.partition(ANSWER_MARK)
                with suppress(OSError):
                    os.write(_STDERR, printed)
                if marked:
                    return answer.rstrip(b"\n")
                last_lines.append(printed)
        code, text = self.process.wait(), b"".join(last_lines).decode(errors="replace").rstrip()
        end = f"exited with status {code}" if code >= 0 else f"was ended by signal {-code} ({signal.strsignal(-code)})"
        raise Unavailable(f"{self._what} could not start: its process {end}" + (f". It said:\n{text}" if text else ""))

    def stop(self) -> None:
        if os.getpid() != self._owner:
            return
        _running.discard(self)
        for pipe in (self.process.stdin, self.process.stderr):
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

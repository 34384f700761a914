"""Keeps a state folder to one process, even where each host has file locks of its own.

`flock` settles it between processes in the same place. For the rest, the owner keeps an empty file named after its
place, and touches it every second. A process that finds such a file watches it. If the file changes, the process
gives up. If not, it removes the file, and an owner that was only frozen stops when it finds its file gone.
"""

from __future__ import annotations

import errno
import logging
import os
import re
import threading
import time
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path

from headrace.errors import Unavailable
from headrace.store.locks import PLACE, place, try_lock

log = logging.getLogger("headrace")

LOCK_PATIENCE_SECONDS = 1.0  # a process that has just been killed takes a moment to let go
TOUCH_SECONDS = 1.0
SURE_SECONDS = 2.0  # for how long after a touch the owner may write without asking again
SILENCE_SECONDS = 8.0
TAKEOVER_SECONDS = SILENCE_SECONDS + SURE_SECONDS
_OWNER_FILE = re.compile(f"owner-{PLACE}")


class Owner:
    """`silent` is for a caller who has done the watching, and found that these owners' files no longer change."""

    def __init__(self, folder: Path, silent: list[Path] | None = None) -> None:
        self._folder, self._file = folder, _file_for_here(folder)
        self._patient = silent is None
        self._sure_until = 0.0
        self.took_over = False
        self._released, self._touching = threading.Event(), threading.Lock()
        with ExitStack() as undo:
            self._lock = os.open(folder / "lock", os.O_RDWR | os.O_CREAT, 0o600)
            undo.callback(os.close, self._lock)
            self._take_lock()
            self._inherited = self._file.exists()  # from a process that was killed here
            if others := [file for file in silent or () if file != self._file]:
                self._succeed(min(others))
            # Ours comes first. Of two processes that start together, at least one then sees the other's.
            self._file.touch(0o600)
            undo.pop_all()
        threading.Thread(target=self._keep_touching, daemon=True).start()
        try:
            self._outlast_others(others)
        except BaseException:
            self.release(failed=True)
            raise

    def _take_lock(self) -> None:
        deadline = time.monotonic() + (LOCK_PATIENCE_SECONDS if self._patient else 0)
        while not try_lock(self._lock, self._folder):
            if time.monotonic() > deadline:
                raise Unavailable(f"another service is using the state folder {self._folder}")
            time.sleep(0.02)

    def _succeed(self, file: Path) -> None:
        """Of several processes that have watched the same file, only one can rename it."""
        try:
            file.rename(self._file)
        except FileNotFoundError:
            raise Unavailable(f"another service is using the state folder {self._folder}") from None
        self._inherited = self.took_over = True

    def _outlast_others(self, watched: list[Path]) -> None:
        silent = {file: touched for file, touched in signs(self._folder).items() if file != self._file}
        for file in silent.keys() - watched:
            if not self._patient:
                raise self._in_use(file)
            log.warning("%s was last used on %s; waiting to see whether it still is", self._folder, _host(file))
        deadline = time.monotonic() + SILENCE_SECONDS
        while silent and self._patient and time.monotonic() < deadline:
            time.sleep(TOUCH_SECONDS / 4)
            for file, before in list(silent.items()):
                if (touched := _touched_at(file)) is None:
                    del silent[file]
                elif touched != before:
                    raise self._in_use(file)
        for file in silent:
            file.unlink(missing_ok=True)
        if silent or self.took_over:
            self.took_over = True
            time.sleep(SURE_SECONDS)
        self._touch()

    def _in_use(self, file: Path) -> Unavailable:
        return Unavailable(f"another service is using the state folder {self._folder}, on {_host(file)}")

    def confirm(self) -> None:
        """Call it before each change to the folder. It ends the process if another has taken the folder over."""
        if time.monotonic() > self._sure_until:
            self._touch()

    def _keep_touching(self) -> None:
        while not self._released.wait(TOUCH_SECONDS):
            self._touch()

    def _touch(self) -> None:
        with self._touching:
            if self._released.is_set():
                return
            began = time.monotonic()
            try:
                os.utime(self._file)
                self._sure_until = began + SURE_SECONDS
            except OSError as error:  # other trouble with the disk is reported by the writes that meet it
                if error.errno in (errno.ENOENT, errno.ESTALE):
                    log.critical("%s was removed, or a service on another host took it over; stopping", self._folder)
                    os._exit(1)

    def release(self, failed: bool = False) -> None:
        """A process that failed leaves the folder as it found it."""
        with self._touching:
            if self._released.is_set():
                return
            self._released.set()
        if not (failed and self._inherited):
            self._file.unlink(missing_ok=True)
        os.close(self._lock)


def signs(folder: Path) -> dict[Path, int]:
    """The owners' files, and when each was last touched."""
    try:
        files = [folder / name for name in os.listdir(folder) if _OWNER_FILE.fullmatch(name)]
    except FileNotFoundError:
        return {}
    return {file: touched for file in files if (touched := _touched_at(file)) is not None}


def was_here(folder: Path, files: Iterable[Path]) -> bool:
    """Whether the only owner is in this place, so that the lock says whether it lives."""
    try:
        return list(files) == [_file_for_here(folder)]
    except FileNotFoundError:
        return False


def _file_for_here(folder: Path) -> Path:
    return folder / f"owner-{place(folder)}"


def _host(file: Path) -> str:
    return file.name.removeprefix("owner-").rpartition("-")[0]


def _touched_at(file: Path) -> int | None:
    try:
        with file.open("rb") as opened:  # opening makes NFS ask its server, where `stat` alone may answer from a cache
            return os.fstat(opened.fileno()).st_mtime_ns
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ESTALE):
            return None
        raise

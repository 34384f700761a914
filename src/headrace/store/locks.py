"""File locks, and how far to trust them.

On NFS with `nolock`, or Lustre with `localflock`, each host has locks of its own. A lock that is free therefore proves
only that no process on this mount of this host holds it.
"""

from __future__ import annotations

import fcntl
import hashlib
import re
import socket
from contextlib import suppress
from pathlib import Path

from headrace.errors import InvalidArgument

PLACE = r"(?P<host>[\w.-]*)-[0-9a-f]{16}"  # matches what `place` returns


def try_lock(fd: int, folder: Path) -> bool:
    """False if another process holds the lock."""
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError as error:
        raise InvalidArgument(
            f"cannot use {folder}: its file system has no `flock` ({error.strerror}). Choose a folder on a local disk, "
            "or mount this one with locks, such as `flock` or `localflock` on Lustre and `nolock` on NFS"
        ) from None
    return True


def mount_id(folder: Path) -> str:
    """The same for processes that share one kernel's locks and cache for the folder. A reboot changes it."""
    boot = socket.gethostname()
    with suppress(FileNotFoundError):  # not Linux
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()
    return hashlib.sha256(f"{boot} {folder.stat().st_dev}".encode(errors="replace")).hexdigest()[:16]


def host_name() -> str:
    """Fit to be part of a file's name."""
    return re.sub(r"[^\w.-]", "_", socket.gethostname(), flags=re.ASCII)[:64]


def place(folder: Path) -> str:
    """Where this process sees the folder from. Two processes with the same place see each other's locks."""
    return f"{host_name()}-{mount_id(folder)}"

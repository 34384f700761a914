"""Where the ledger's and the stores' folders lie in a `state_dir` that they share.

The ledger's is `state_dir` itself, or `state_dir/ledger` if Ray began it. Each store that joined has a
`state_dir/store-ID`. These form a pool: a folder belongs to no host, and any store may take one that is free.
"""

from __future__ import annotations

import os
import random
import re
import secrets
import threading
import time
from pathlib import Path

from headrace.errors import InvalidArgument, Unavailable
from headrace.service import owner
from headrace.service.folder import IDENTITY, Identity, StateFolder, read_identity

_POOLED = re.compile(r"store-[0-9a-f]{16,}")  # the first release named them after Ray's nodes


def _has_identity(folder: Path) -> bool:
    return os.path.exists(folder / IDENTITY)


def ledger_folder(state_dir: Path, on_ray: bool = False) -> Path:
    usual, other = (state_dir / "ledger", state_dir) if on_ray else (state_dir, state_dir / "ledger")
    return other if not _has_identity(usual) and _has_identity(other) and _is_ledger(other) else usual


def _is_ledger(folder: Path) -> bool:
    return read_identity(folder).role == "ledger"


def identity_in(state_dir: Path, on_ray: bool = False) -> Identity | None:
    """That of the store whose own folder this is, else that of the ledger in it."""
    return read_identity(folder) if _has_identity(folder := ledger_folder(state_dir, on_ray)) else None


def pooled_folders(state_dir: Path) -> list[Path]:
    try:
        names = os.listdir(state_dir)
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as error:
        raise InvalidArgument(f"cannot use {state_dir} as a state folder: {error.strerror}") from None
    return [state_dir / name for name in sorted(names) if _POOLED.fullmatch(name) and _has_identity(state_dir / name)]


def store_folders(state_dir: Path) -> list[Path]:
    """Every folder that may hold a store's bytes. The ledger's comes first, since its process may have a store."""
    return [ledger_folder(state_dir), *pooled_folders(state_dir)]


def folder_for_store(state_dir: Path) -> StateFolder:
    """A folder that an earlier store has left, else a new one."""
    folders = pooled_folders(state_dir)
    random.shuffle(folders)  # so that stores which start together seldom want the same
    return take_one(folders) or StateFolder(state_dir / f"store-{secrets.token_hex(8)}", "store")


def take_one(folders: list[Path], cancelled: threading.Event | None = None) -> StateFolder | None:
    """The first of these store folders to prove free. Blocks while it watches their owners for a sign of life."""
    first_seen = {folder: owner.signs(folder) for folder in folders}
    # One that was last used here comes first, so that a store which restarts keeps its address.
    folders = sorted(folders, key=lambda folder: not owner.was_here(folder, first_seen[folder]))
    deadline, cancelled = time.monotonic() + owner.SILENCE_SECONDS, cancelled or threading.Event()
    while True:
        late = time.monotonic() > deadline
        for folder in folders.copy():
            signs = owner.signs(folder)
            if not signs.items() <= first_seen[folder].items():
                folders.remove(folder)
            elif late or not signs or owner.was_here(folder, signs):
                try:
                    return StateFolder(folder, "store", silent=list(signs))
                except Unavailable:  # another store was quicker, or a process here has yet to let go
                    continue
        if late or not folders or cancelled.wait(owner.TOUCH_SECONDS * random.uniform(0.05, 0.25)):
            return None

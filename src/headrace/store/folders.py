"""Replaces a folder that an earlier save wrote, in a way that survives a crash and removes nothing of anyone else's.

The new folder is drafted inside `PATH.tmp`. Then `PATH` is renamed to `PATH.old`, where a load looks for it, the draft
is renamed to `PATH`, and `PATH.old` is removed.
"""

from __future__ import annotations

import fcntl
import os
import re
import secrets
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from headrace.errors import InvalidArgument
from headrace.store.files import sync_folder

# Returns everything in a folder, or raises `Foreign`. What proves that the folder is ours comes last, so that a
# removal that is interrupted leaves a folder that the next save still knows.
Contents = Callable[[Path], list[Path]]

_DRAFT = re.compile(r"headrace-draft-[0-9a-f]{16}")


class Foreign(InvalidArgument):
    """Something is in the way that no save wrote."""

    def __init__(self, folder: Path, entry: Path | None = None) -> None:
        self.folder, self.entry = folder, entry

    def __str__(self) -> str:
        detail = "" if self.entry is None else f": it holds {self.entry.name!r}"
        return f"{self.folder} exists and is not a checkpoint{detail}. A save will not replace it"


def beside(path: Path, suffix: str) -> Path:
    return path.with_name(f"{path.name}.{suffix}")


def entries(folder: Path) -> list[Path]:
    """Without drafts, which their names prove to be ours. A save makes no links."""
    if folder.is_symlink() or not folder.is_dir():
        raise Foreign(folder)
    found = sorted(folder.iterdir())
    for entry in found:
        if entry.is_symlink():
            raise Foreign(folder, entry)
    return [entry for entry in found if not _DRAFT.fullmatch(entry.name)]


def drafts(folder: Path) -> list[Path]:
    return [entry for entry in folder.iterdir() if _DRAFT.fullmatch(entry.name)]


def _new_draft(parent: Path) -> Path:
    return parent / f"headrace-draft-{secrets.token_hex(8)}"


def _empty(folder: Path, contents: Contents) -> None:
    listed = contents(folder)
    for draft in drafts(folder):
        # Its writer may be alive on a host whose locks we do not see. After the rename it cannot publish a part.
        shutil.rmtree(draft.rename(_new_draft(folder)))
    for entry in listed:
        if entry.is_dir():
            for draft in drafts(entry):
                shutil.rmtree(draft)
            entry.rmdir()
        else:
            entry.unlink()


def _remove(folder: Path, contents: Contents) -> None:
    if os.path.lexists(folder):
        _empty(folder, contents)
        folder.rmdir()


@contextmanager
def drafting(folder: Path, contents: Contents) -> Iterator[Path]:
    """Yields an empty folder for `swap_in`. Each save has its own, so two saves never publish a mixture."""
    parent = beside(folder, "tmp")
    for existing in (folder, parent, beside(folder, "old")):
        if os.path.lexists(existing):
            contents(existing)
    parent.mkdir(parents=True, exist_ok=True)
    fd, draft = os.open(parent, os.O_RDONLY), _new_draft(parent)
    try:
        if _is_busy(fd, parent):
            raise InvalidArgument(f"another save to {folder} is in progress")
        try:
            _empty(parent, contents)
            draft.mkdir()
            yield draft
        except FileNotFoundError:
            if draft.exists():
                raise
            raise InvalidArgument(f"another save to {folder} began, or {parent} was removed") from None
        finally:
            shutil.rmtree(draft, ignore_errors=True)
            with suppress(OSError):
                parent.rmdir()
    finally:
        os.close(fd)


def _is_busy(fd: int, parent: Path) -> bool:
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return not os.path.samestat(os.fstat(fd), parent.stat())
    except OSError as error:  # on a file system without locks, the later of two saves wins
        return isinstance(error, (BlockingIOError, FileNotFoundError))


def swap_in(draft: Path, folder: Path, contents: Contents) -> None:
    old = beside(folder, "old")
    sync_folder(draft)
    if os.path.lexists(folder):
        contents(folder)  # again, because a save can take long
        _remove(old, contents)
        folder.rename(old)
    draft.rename(folder)
    sync_folder(folder.parent)
    with suppress(OSError, Foreign):  # the save is complete, and the next one reports what is in its way
        _remove(old, contents)

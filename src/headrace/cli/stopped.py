"""The state folder of a service that has stopped, as a source. Nothing in it changes.

It holds no lock, since looking at a run must never keep it from starting again. Every read is checked, so a service
that starts meanwhile can cause an error, but no wrong value.
"""

from __future__ import annotations

import fcntl
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from headrace.cli.sources import Files
from headrace.cli.text import tell
from headrace.errors import CorruptData, Error, InvalidArgument, NotFound, Unavailable
from headrace.ledger import Ledger
from headrace.protocol.framing import triples
from headrace.service import layout, owner
from headrace.service.folder import IDENTITY, read_identity
from headrace.service.journal import Journal
from headrace.store.blobs import Store
from headrace.store.disk import Disk
from headrace.store.sharing import Sharing

LONG_AGO_SECONDS = 300  # more than two hosts' clocks differ


class Stopped(Files):
    def __init__(self, paths: Sequence[Path], unpickle: bool, history: bool = False) -> None:
        """One of the paths has the ledger's folder. Others are for stores that had a `state_dir` of their own."""
        super().__init__(unpickle, history)
        try:
            folders = _folders(paths)
            _require_stopped(folders)
            identities = {folder: read_identity(folder) for folder in folders}
            ledgers = [folder for folder, identity in identities.items() if identity.role == "ledger"]
            if len(ledgers) != 1:
                problem = "more than one has" if ledgers else "only stores' folders are there, and none has"
                raise InvalidArgument(f"--state-dir needs one service's state folder; {problem} a ledger's")
            ledger = Ledger(service=identities[ledgers[0]].service)
            Journal(ledgers[0], ledger, fsync=False, used=True, read_only=True)
            self._state = ledger.state
            self._stores = [_Stored(folder) for folder in folders if (folder / "blobs").is_dir()]
        except Error:
            raise
        except OSError as error:
            raise InvalidArgument(f"cannot read {error.filename or paths[0]}: {error.strerror}") from None

    def _read_into(self, view: memoryview, blob: int, offset: int) -> None:
        problem = "they are missing, or their store had a state folder of its own: name it with another --state-dir"
        for store in self._stores:
            if blob in store.blobs:
                try:
                    return store.read_into(view, blob, offset)
                except (CorruptData, NotFound) as error:  # another store may have a copy
                    problem = str(error)
        raise CorruptData(f"cannot read some values: {problem}")


class _Stored:
    def __init__(self, folder: Path) -> None:
        self._disk = Disk(folder / "blobs", read_only=True)
        store = Store(0, 0, self._disk)
        self.blobs, self._sharing = store.blobs, Sharing(store)

    def read_into(self, view: memoryview, blob: int, offset: int) -> None:
        for source, at, size in triples(self._sharing.translate([blob, offset, len(view)])):
            self._disk.read(source, [(at, view[:size])])
            view = view[size:]


def _folders(paths: Sequence[Path]) -> list[Path]:
    found: list[Path] = []
    for path in paths:
        own = [each for each in layout.store_folders(path.expanduser().resolve()) if (each / IDENTITY).exists()]
        if not own:
            raise NotFound(f"there is no state folder at {path}: it has no {IDENTITY}")
        found += own
    return list(dict.fromkeys(found))


def _require_stopped(folders: list[Path]) -> None:
    watched: dict[Path, dict[Path, int]] = {}
    for folder in folders:
        if _is_locked(folder):
            raise _in_use(folder)
        signs = owner.signs(folder)
        if time.time() - max(signs.values(), default=0) / 1e9 < LONG_AGO_SECONDS and not owner.was_here(folder, signs):
            watched[folder] = signs
    if watched:
        tell("another host used the folder lately; waiting to see whether it still does")
    deadline = time.monotonic() + owner.SILENCE_SECONDS
    while watched and time.monotonic() < deadline:
        time.sleep(owner.TOUCH_SECONDS / 4)
        for folder, signs in watched.items():
            if not owner.signs(folder).items() <= signs.items():
                raise _in_use(folder)


def _is_locked(folder: Path) -> bool:
    """A process that has just been killed takes a moment to let go."""
    deadline = time.monotonic() + owner.LOCK_PATIENCE_SECONDS
    with suppress(OSError), (folder / "lock").open("rb") as lock:  # a copy may have no lock, or lie where none work
        while True:
            with suppress(BlockingIOError):
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
                return False
            if time.monotonic() > deadline:
                return True
            time.sleep(0.02)
    return False


def _in_use(folder: Path) -> Unavailable:
    return Unavailable(f"a service is using the state folder {folder}; leave out --state-dir to ask the service itself")

"""Checkpoints: Headrace's own, with the sampler's state and the caller's notes beside it."""

from __future__ import annotations

import json
import os
import pickle
import tempfile
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from headrace.client import checkpoint
from headrace.client.drivers import Operation, in_thread
from headrace.client.session import Session
from headrace.compat.transfer_queue.address import Rules
from headrace.compat.transfer_queue.picking import call_hook
from headrace.errors import CorruptData, InvalidType, NoCheckpoint
from headrace.store.files import write_synced
from headrace.store.folders import Foreign, beside, drafting, entries, swap_in

METADATA, STATE, SAMPLER_STATE = "metadata.json", "headrace", "sampler_state.pkl"
_CHECKSUM_MARK = b"\nheadrace crc32 "  # follows the sampler's pickle, where `pickle.loads` does not look
PathLike = str | os.PathLike[str]


def _resolved(path: PathLike) -> Path:
    return Path(path).expanduser().resolve()


def _contents(folder: Path) -> list[Path]:
    """What `checkpoint.contents` is to Headrace's own checkpoints. Other programs write a `metadata.json` too."""
    files, inner = [], list[Path]()
    for entry in entries(folder):
        if entry.name in (STATE, f"{STATE}.tmp", f"{STATE}.old"):
            inner += [*checkpoint.contents(entry), entry]
        elif entry.name in (METADATA, SAMPLER_STATE) and entry.is_file():
            files.append(entry)
        else:
            raise Foreign(folder, entry)
    has_notes = _is_our_notes(folder / METADATA)
    has_state = any(entry.parent != folder for entry in inner)
    for file in files:
        unfinished_or_pickle = file.name == SAMPLER_STATE or not file.stat().st_size
        if not (has_notes or (has_state and unfinished_or_pickle)):
            raise Foreign(folder, file)
    return sorted(files, key=lambda file: file.name == METADATA) + inner


def _is_our_notes(file: Path) -> bool:
    start = b'{\n  "storage_saved": true,\n  "user_metadata": '
    if not file.is_file():
        return False
    with file.open("rb") as opened:
        return opened.read(len(start)) == start


def _with_checksum(pickled: bytes) -> bytes:
    return pickled + _CHECKSUM_MARK + b"%08x" % zlib.crc32(pickled)


def _sampler_state(file: Path) -> Any:
    data = file.read_bytes()
    pickled = data[: -len(_with_checksum(b""))]
    # The first release wrote no checksum.
    if data[len(pickled) :].startswith(_CHECKSUM_MARK) and data != _with_checksum(pickled):
        raise ValueError("its checksum does not match")
    return pickle.loads(data)


@in_thread
def save_state(session: Session, rules: Rules, path: PathLike) -> Operation[None]:
    folder = _resolved(path)
    file = folder / SAMPLER_STATE
    if rules.has_sampler_process and os.path.lexists(file):
        if file.is_symlink() or not any((folder / name).is_dir() for name in (STATE, f"{STATE}.old")):
            raise Foreign(file)
    yield from checkpoint.save(session, folder / STATE)
    if rules.has_sampler_process:
        state = yield from call_hook(session, "save_checkpoint")
        with checkpoint.saving_to(folder):
            write_synced(file, _with_checksum(pickle.dumps(state)))


@in_thread
def load_state(session: Session, rules: Rules, path: PathLike) -> Operation[None]:
    folder, state = _resolved(path), None
    if rules.has_sampler_process and (folder / SAMPLER_STATE).exists():
        try:
            state = _sampler_state(folder / SAMPLER_STATE)
        except Exception as error:
            raise CorruptData(f"{folder / SAMPLER_STATE} cannot be read: {error!r}") from None
    yield from checkpoint.load(session, folder / STATE)
    if rules.has_sampler_process:
        yield from call_hook(session, "load_checkpoint", {"_states": {}} if state is None else state)


@in_thread
def save(session: Session, rules: Rules, path: PathLike, metadata: Mapping[str, Any] | None) -> Operation[None]:
    folder = _resolved(path)
    try:
        notes = json.dumps({"storage_saved": True, "user_metadata": dict(metadata or {})}, indent=2)
    except (TypeError, ValueError) as error:
        raise InvalidType(f"a checkpoint's metadata must be fit for JSON: {error}") from None
    with checkpoint.saving_to(folder), drafting(folder, _contents) as draft:
        yield from save_state(session, rules, draft)
        write_synced(draft / METADATA, notes.encode())
        swap_in(draft, folder, _contents)


@in_thread
def load(session: Session, rules: Rules, path: PathLike) -> Operation[None]:
    folder = _resolved(path)
    if not folder.exists() and (beside(folder, "old") / METADATA).exists():
        folder = beside(folder, "old")  # a save was cut off between its two renames
    if not (folder / METADATA).exists():
        problem = f"it has no {METADATA}" if folder.exists() else "the directory was not found"
        raise NoCheckpoint(f"there is no checkpoint at {folder}: {problem}")
    if (folder / "controller_state.pkl").exists() and not (folder / STATE).exists():
        raise CorruptData(f"{folder} was saved by TransferQueue itself, whose format Headrace does not read")
    yield from load_state(session, rules, folder)


@in_thread
def save_file(session: Session, rules: Rules, path: PathLike) -> Operation[None]:
    file = _resolved(path)
    with checkpoint.saving_to(file):
        if file.exists() and not _is_our_archive(file):
            raise Foreign(file)
        file.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=file.parent) as scratch:
            draft, archive = Path(scratch, "state"), Path(scratch, "archive")
            yield from save_state(session, rules, draft)
            _pack(draft, archive)
            archive.replace(file)


def _is_our_archive(file: Path) -> bool:
    """An empty file will do, as from `NamedTemporaryFile`."""
    if not file.is_file():
        return False
    try:
        with zipfile.ZipFile(file) as packed:
            names = packed.namelist()
    except zipfile.BadZipFile:
        return not file.stat().st_size
    tops = {name.partition("/")[0] for name in names}
    return f"{STATE}/{checkpoint.SNAPSHOT}" in names and tops <= {STATE, SAMPLER_STATE}


def _pack(folder: Path, archive: Path) -> None:
    with archive.open("wb") as file:
        with zipfile.ZipFile(file, "w") as packed:
            for member in folder.rglob("*"):
                packed.write(member, member.relative_to(folder))
        file.flush()
        os.fsync(file.fileno())  # or a power cut could leave an empty file in place of the previous checkpoint


@in_thread
def load_file(session: Session, rules: Rules, path: PathLike) -> Operation[None]:
    file = _resolved(path)
    if not file.is_file():
        raise NoCheckpoint(f"there is no checkpoint at {file}")
    with tempfile.TemporaryDirectory() as scratch:
        try:
            with zipfile.ZipFile(file) as packed:
                packed.extractall(scratch)
        except zipfile.BadZipFile as error:
            raise CorruptData(f"{file} is damaged, or is not a checkpoint of Headrace's: {error}") from None
        yield from load_state(session, rules, scratch)

"""Checkpoints: Headrace's own, with the sampler's state and the caller's notes beside it."""

from __future__ import annotations

import json
import os
import pickle
import shutil
import tempfile
import zipfile
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from headrace.client import checkpoint
from headrace.client.drivers import Offload, Operation
from headrace.client.session import Session
from headrace.compat.transfer_queue.address import Rules
from headrace.compat.transfer_queue.picking import call_hook
from headrace.errors import CorruptData, InvalidArgument, InvalidType, NoCheckpoint
from headrace.store.disk import beside, swap_in, write_synced

METADATA, STATE, SAMPLER_STATE = "metadata.json", "headrace", "sampler_state.pkl"
PathLike = str | os.PathLike[str]


def _resolved(path: PathLike) -> Path:
    return Path(path).expanduser().resolve()


def save_state(session: Session, rules: Rules, path: PathLike) -> Operation[None]:
    folder = _resolved(path)
    yield from checkpoint.save(session, folder / STATE)
    if rules.has_sampler_process:
        write_synced(folder / SAMPLER_STATE, pickle.dumps((yield from call_hook(session, "save_checkpoint"))))


def load_state(session: Session, rules: Rules, path: PathLike) -> Operation[None]:
    folder, state = _resolved(path), None
    if rules.has_sampler_process and (folder / SAMPLER_STATE).exists():
        try:
            state = pickle.loads((folder / SAMPLER_STATE).read_bytes())
        except Exception as error:
            raise CorruptData(f"{folder / SAMPLER_STATE} cannot be read: {error!r}") from None
    yield from checkpoint.load(session, folder / STATE)
    if rules.has_sampler_process:
        yield from call_hook(session, "load_checkpoint", {"_states": {}} if state is None else state)


def save(session: Session, rules: Rules, path: PathLike, metadata: Mapping[str, Any] | None) -> Operation[None]:
    folder = _resolved(path)
    draft = beside(folder, "tmp")
    if folder.exists() and not (folder / METADATA).exists() and (folder.is_file() or any(folder.iterdir())):
        raise InvalidArgument(f"{folder} exists and is not a checkpoint, so a save will not replace it")
    try:
        notes = json.dumps({"storage_saved": True, "user_metadata": dict(metadata or {})}, indent=2)
    except (TypeError, ValueError) as error:
        raise InvalidType(f"a checkpoint's metadata must be fit for JSON: {error}") from None
    shutil.rmtree(draft, ignore_errors=True)
    try:
        yield from save_state(session, rules, draft)
        write_synced(draft / METADATA, notes.encode())
        swap_in(draft, folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def load(session: Session, rules: Rules, path: PathLike) -> Operation[None]:
    folder = _resolved(path)
    if not folder.exists() and (beside(folder, "old") / METADATA).exists():
        beside(folder, "old").rename(folder)  # a save was cut off between its two renames
    if not (folder / METADATA).exists():
        problem = f"it has no {METADATA}" if folder.exists() else "the directory was not found"
        raise NoCheckpoint(f"there is no checkpoint at {folder}: {problem}")
    if (folder / "controller_state.pkl").exists() and not (folder / STATE).exists():
        raise CorruptData(f"{folder} was saved by TransferQueue itself, whose format Headrace does not read")
    return load_state(session, rules, folder)


def save_file(session: Session, rules: Rules, path: PathLike) -> Operation[None]:
    file = _resolved(path)
    file.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=file.parent) as scratch:
        draft, archive = Path(scratch, "state"), Path(scratch, "archive")
        yield from save_state(session, rules, draft)
        yield Offload(partial(_pack, draft, archive))
        archive.replace(file)


def _pack(folder: Path, archive: Path) -> None:
    with zipfile.ZipFile(archive, "w") as packed:
        for member in folder.rglob("*"):
            packed.write(member, member.relative_to(folder))


def load_file(session: Session, rules: Rules, path: PathLike) -> Operation[None]:
    file = _resolved(path)
    if not file.is_file():
        raise NoCheckpoint(f"there is no checkpoint at {file}")
    with tempfile.TemporaryDirectory() as scratch:
        try:
            with zipfile.ZipFile(file) as packed:
                yield Offload(partial(packed.extractall, scratch))
        except zipfile.BadZipFile as error:
            raise CorruptData(f"{file} is damaged, or is not a checkpoint of Headrace's: {error}") from None
        yield from load_state(session, rules, scratch)

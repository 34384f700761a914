"""A checkpoint is a folder: `manifest.json`, `rows.msgpack` (the ledger's image) and `data-N.bin` (live cells).

The client writes and reads the files, so the path is the caller's and the service needs no shared file system.
"""

from __future__ import annotations

import errno
import fcntl
import os
import shutil
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import msgspec
from msgspec import Struct

from headrace.client.channel import Missed
from headrace.client.drivers import Offload, Operation
from headrace.client.fetching import gather
from headrace.client.sending import Staging
from headrace.client.session import Session, Ticket, expect
from headrace.errors import CorruptData, Error, InvalidArgument, NoCheckpoint, OutOfSpace
from headrace.protocol import commands
from headrace.protocol.commands import Write
from headrace.protocol.replies import Done, Gone, Saved, StoreList
from headrace.protocol.types import Positive
from headrace.store.disk import beside, swap_in, write_synced

FORMAT = 1
MANIFEST, IMAGE = "manifest.json", "rows.msgpack"


class _File(Struct, forbid_unknown_fields=True):
    name: str
    size: Positive
    crc32: int


class _Manifest(Struct, forbid_unknown_fields=True):
    format: int
    files: list[_File]  # the image, then the packs in order
    crc32: int = 0  # of this record with 0 here

    def checksum(self) -> int:
        return zlib.crc32(msgspec.json.encode(_Manifest(self.format, self.files)))


class _Format(Struct):
    format: int


def _is_ours(folder: Path) -> bool:
    """Whether replacing it would destroy nothing but a checkpoint."""
    return folder.is_dir() and all(p.name in (MANIFEST, IMAGE) or p.match("data-*.bin") for p in folder.iterdir())


@contextmanager
def _drafting(draft: Path) -> Iterator[None]:
    """Locks the draft, or two saves to one path would publish a mixture."""
    draft.mkdir(parents=True, exist_ok=True)
    fd = os.open(draft, os.O_RDONLY)
    try:
        ours = True
        with suppress(OSError):  # some network file systems have no locks
            try:
                fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
                ours = os.path.samestat(os.fstat(fd), draft.stat())
            except (BlockingIOError, FileNotFoundError):
                ours = False
        if not ours:
            raise InvalidArgument(f"another save to {draft.with_suffix('')} is in progress")
        try:
            yield
        except BaseException:
            shutil.rmtree(draft, ignore_errors=True)
            raise
    finally:
        os.close(fd)


def _write(folder: Path, name: str, data: bytes | bytearray | memoryview) -> _File:
    write_synced(folder / name, data)
    return _File(name, len(data), zlib.crc32(data))


def _publish(draft: Path, folder: Path, files: list[_File]) -> None:
    manifest = _Manifest(FORMAT, files)
    manifest.crc32 = manifest.checksum()
    _write(draft, MANIFEST, msgspec.json.encode(manifest))
    swap_in(draft, folder)


def save(session: Session, path: str | os.PathLike[str]) -> Operation[None]:
    folder = Path(path).expanduser().resolve()
    draft = beside(folder, "tmp")

    def step(ticket: Ticket) -> Operation[list[_File]]:
        for leftover in draft.iterdir():
            leftover.unlink()
        channel = yield from session.ledger.acquire()
        try:  # the stores keep the bytes of this moment for as long as the channel is open
            saved = expect((yield from session.exchange(channel, ticket, commands.Save())), Saved)
            image = bytearray(channel.payload_left)
            yield from channel.receive_payload([memoryview(image)])
            files = [(yield Offload(partial(_write, draft, IMAGE, image)))]
            for number, spans in enumerate(saved.packs, 1):
                [pack] = yield from gather(session, ticket, [spans], {blob: saved.homes[blob] for blob in spans[::3]})
                files.append((yield Offload(partial(_write, draft, f"data-{number:05}.bin", pack.data))))
            return files
        finally:
            channel.close()

    try:
        for existing in (folder, draft, beside(folder, "old")):
            if existing.exists() and not _is_ours(existing):
                raise InvalidArgument(f"{existing} exists and is not a checkpoint, so a save will not replace it")
        with _drafting(draft):
            files = yield from session.perform(step)
            yield Offload(partial(_publish, draft, folder, files))
    except OSError as error:
        if isinstance(error, Error):
            raise
        kind = OutOfSpace if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EMFILE) else InvalidArgument
        raise kind(f"cannot save to {folder}: {error.strerror}") from None


def _contents(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise CorruptData(f"{path} cannot be read: {error.strerror}") from None


def read_manifest(path: str | os.PathLike[str]) -> tuple[Path, list[_File]]:
    folder = Path(path).expanduser().resolve()
    if not folder.exists() and (beside(folder, "old") / MANIFEST).exists():
        folder = beside(folder, "old")
    if not (folder / MANIFEST).exists() and not (folder / IMAGE).exists():
        raise NoCheckpoint(f"there is no checkpoint at {folder}: it has no {MANIFEST}")
    data = _contents(folder / MANIFEST)
    try:
        if (found := msgspec.json.decode(data, type=_Format).format) != FORMAT:
            raise CorruptData(f"{folder / MANIFEST} has format {found}, and this release reads up to format {FORMAT}")
        manifest = msgspec.json.decode(data, type=_Manifest)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise CorruptData(f"{folder / MANIFEST} is damaged: {error}") from None
    expected = [IMAGE, *(f"data-{number:05}.bin" for number in range(1, len(manifest.files)))]
    if manifest.crc32 != manifest.checksum() or [file.name for file in manifest.files] != expected:
        raise CorruptData(f"{folder / MANIFEST} is damaged: its checksum does not match")
    return folder, manifest.files


def read_file(folder: Path, file: _File) -> bytes:
    data = _contents(folder / file.name)
    if len(data) != file.size or zlib.crc32(data) != file.crc32:
        problem = (
            "its checksum does not match" if len(data) == file.size else f"it has {len(data)} of {file.size} bytes"
        )
        raise CorruptData(f"{folder / file.name} is damaged: {problem}")
    return data


def load(session: Session, path: str | os.PathLike[str]) -> Operation[None]:
    """All the bytes go to the stores, beside the live ones, before the ledger swaps its state in one step."""
    folder, (image_file, *packs) = read_manifest(path)
    image = yield Offload(partial(read_file, folder, image_file))

    def step(ticket: Ticket) -> Operation[None]:
        stores = expect((yield from session.ask(session.ledger, ticket, commands.Stores())), StoreList).stores
        yield from session.targets(ticket)
        used = {store.id: store.stored_bytes for store in stores if store.up and store.id in session.stores}
        if not used:
            raise Missed("any host", "none is up")
        budgets = {store.id: store.capacity_bytes for store in stores}
        staging, writes, reply = Staging(session, ticket), [], None
        channel = yield from session.ledger.acquire()
        try:
            for file in packs:
                data = yield Offload(partial(read_file, folder, file))
                emptiest = sorted(((nbytes + file.size) / budgets[store], store) for store, nbytes in used.items())
                homes = [store for _, store in emptiest[: session.welcome.replicas]]
                used.update({store: used[store] + file.size for store in homes})
                writes.append(Write([], file.size))
                yield from staging.stage(writes[-1], [memoryview(data)], homes, overdraw=True)
                yield from staging.allow_spill(writes[-1])
            reply = yield from session.exchange(channel, ticket, commands.Load(packs=writes), [memoryview(image)])
        finally:
            staging.finish(claimed=isinstance(reply, Done))
            channel.close()
        if isinstance(reply, Gone):
            raise Missed("some host", "it lost the bytes before they were claimed")
        try:
            expect(reply, Done)
        except CorruptData as error:
            raise CorruptData(f"{folder / IMAGE} is damaged: {error}") from None

    yield from session.perform(step)

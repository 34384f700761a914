"""A state folder, and the identity that lets clients find a restarted process where they left it."""

from __future__ import annotations

import secrets
import zlib
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec import Struct, field
from msgspec.structs import replace

from headrace.errors import CorruptData, Error, InvalidArgument, OutOfSpace, Unavailable
from headrace.service.owner import Owner
from headrace.settings import FORMAT
from headrace.store.files import sync_folder, write_synced

IDENTITY = "identity.json"


def new_id() -> int:
    return secrets.randbits(62) + 1


class Identity(Struct):
    format: int = FORMAT
    role: str = "ledger"  # or "store"
    service: int = field(default_factory=new_id)
    store: int = field(default_factory=new_id)
    secret: str = field(default_factory=lambda: secrets.token_urlsafe(32))
    port: int = 0
    crc32: int = 0  # under a wrong id, a store would take all its blobs for a stranger's and delete them

    def sealed(self) -> Identity:
        known = [self.format, self.role, self.service, self.store, self.secret, self.port]
        return replace(self, crc32=zlib.crc32(msgspec.json.encode(known)))


class _Format(Struct):
    format: int


def read_identity(folder: Path) -> Identity:
    file = folder / IDENTITY
    try:
        data = file.read_bytes()
    except OSError as error:
        raise InvalidArgument(f"cannot read {file}: {error.strerror}") from None
    try:
        if not 1 <= (found := msgspec.json.decode(data, type=_Format).format) <= FORMAT:
            raise CorruptData(f"{file} has format {found}, and this release reads up to format {FORMAT}")
        identity = msgspec.json.decode(data, type=Identity)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        raise CorruptData(f"{file} is damaged") from None  # the decoder's words might quote the secret
    if identity != identity.sealed():
        raise CorruptData(f"{file} is damaged: its checksum does not match")
    return identity


class StateFolder:
    """With `silent`, which is for `Owner`, it opens only a folder that a process has used before."""

    def __init__(self, path: Path, role: str, silent: list[Path] | None = None) -> None:
        self.path, self._file = path, path / IDENTITY
        removed = Unavailable(f"{path} has been removed")
        try:
            if silent is None:
                path.mkdir(mode=0o700, parents=True, exist_ok=True)
            self.owner = Owner(path, silent)
        except Error:
            raise
        except OSError as error:
            if silent is not None and isinstance(error, FileNotFoundError):
                raise removed from None
            raise InvalidArgument(f"cannot use {path} as a state folder: {error.strerror}") from None
        try:
            self.is_new = not self._file.exists()
            if self.is_new and silent is not None:
                raise removed
            # A ledger makes its empty journal before its identity.
            files = [*path.glob("journal-*"), *path.glob("snapshot-*")]
            if self.is_new and (any(file.stat().st_size for file in files) or any(path.glob("blobs/*"))):
                raise CorruptData(f"{self._file} is missing")
            self.identity = Identity(role=role) if self.is_new else read_identity(path)
            if self.identity.role != role:
                raise InvalidArgument(f"{path} is the state folder of a {self.identity.role}, not of a {role}")
        except BaseException:
            self.owner.release(failed=True)
            raise

    def __enter__(self) -> StateFolder:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self.owner.release(failed=kind is not None)

    def remove(self) -> None:
        """For a store's folder that has no blobs left. Files that are not ours stay."""
        with suppress(OSError):
            self._file.unlink()  # first, so that nobody takes the folder from here on
            self.owner.release()
            (self.path / "lock").unlink()
            for folder in [*filter(Path.is_dir, self.path.iterdir()), self.path]:
                folder.rmdir()

    def save(self, identity: Identity) -> None:
        identity = replace(identity, format=FORMAT).sealed()  # before the first write that an older release misreads
        if identity == self.identity and not self.is_new:
            return
        draft = self.path / "identity.draft"
        try:
            write_synced(draft, msgspec.json.encode(identity), 0o600)
            draft.rename(self._file)
            sync_folder(self.path)
            with suppress(PermissionError):
                sync_folder(self.path.parent)
        except OSError as error:
            raise OutOfSpace(f"cannot write to {self.path}: {error.strerror}") from None
        self.identity, self.is_new = identity, False

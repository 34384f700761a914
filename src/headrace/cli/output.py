"""Files that commands write."""

from __future__ import annotations

import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from headrace.errors import Error, InvalidArgument


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """The file appears whole, or what was there stays."""
    target = path.expanduser().resolve()
    draft = target.parent / f".headrace-{secrets.token_hex(8)}.tmp"
    try:
        if target.exists() and not target.is_file():
            raise InvalidArgument(f"cannot write {path}: it is not a regular file")
        file = draft.open("xb")
        try:
            with file:
                yield file
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except Error:
        raise
    except OSError as error:
        raise InvalidArgument(f"cannot write {path}: {error.strerror or error}") from None

"""Where an export reads rows: a live service, or a checkpoint's files."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

import msgspec
import numpy as np

from headrace.cli import cells
from headrace.cli.observer import Observer
from headrace.client import checkpoint
from headrace.columns import ReadOptions, decode
from headrace.errors import CorruptData
from headrace.ledger.commands import read
from headrace.ledger.recovery import loading, restoring
from headrace.ledger.state import State
from headrace.ledger.table.locating import locate
from headrace.protocol import commands
from headrace.protocol.framing import triples
from headrace.protocol.replies import Table, Texts
from headrace.store.checked import Mismatch, read_checked, sums_of_file


class Source(Protocol):
    unpickle: bool

    def partitions(self) -> list[str]: ...

    def describe(self, command: commands.Describe) -> Table: ...

    def read(self, partition: str, field: str, rows: list[int], partial: bool) -> Any: ...


class Live:
    def __init__(self, observer: Observer, unpickle: bool) -> None:
        self._observer, self.unpickle = observer, unpickle

    def partitions(self) -> list[str]:
        return self._observer.look(commands.Partitions(), Texts).values

    def describe(self, command: commands.Describe) -> Table:
        return self._observer.look(command, Table)

    def read(self, partition: str, field: str, rows: list[int], partial: bool) -> Any:
        return cells.fetch(self._observer, partition, field, rows, partial, self.unpickle)


class Checkpoint:
    """Rebuilds the ledger's state in this process, and leaves the values in their files."""

    def __init__(self, path: Path, unpickle: bool) -> None:
        self.unpickle = unpickle
        inner = path / "headrace"  # where the drop-in's `save_checkpoint` puts it
        is_dropins = (path / "metadata.json").exists() and inner.is_dir()
        self._folder, self._files = checkpoint.read_manifest(inner if is_dropins else path)
        self._sums: dict[int, Sequence[int]] = {}
        self._state = State()
        restoring.restore(self._state, loading.decode(checkpoint.read_file(self._folder, self._files[0])))

    def partitions(self) -> list[str]:
        return list(self._state.partitions)

    def describe(self, command: commands.Describe) -> Table:
        # Encoded and decoded, as a reply is, because the ledger hands on tags without opening them.
        return msgspec.msgpack.decode(msgspec.msgpack.encode(read.describe(self._state, command)), type=Table)

    def read(self, partition: str, field: str, rows: list[int], partial: bool) -> Any:
        plan = locate(self._state.partitions[partition].fields, rows, [field], [field] if partial else [])
        buffer, at = np.empty(sum(plan.spans[0][2::3]), np.uint8), 0
        for pack, offset, size in triples(plan.spans[0]):
            self._read_into(buffer.data[at : at + size], pack, offset)
            at += size
        return decode(plan.fields, [buffer], ReadOptions(numpy=True, allow_pickle=self.unpickle))[field]

    def _read_into(self, view: memoryview, pack: int, offset: int) -> None:
        path = self._folder / self._files[pack].name
        try:
            with path.open("rb") as file:
                # A run that is still going may save to this folder again, and then the checksum no longer matches.
                size, checksum = self._files[pack].size, self._files[pack].crc32
                if pack not in self._sums:
                    self._sums[pack] = sums_of_file(file.fileno(), size)
                if self._sums[pack][-1] != checksum:
                    raise Mismatch("its checksum does not match")
                read_checked(file.fileno(), size, self._sums[pack], [(offset, view)])
        except Mismatch as problem:
            raise CorruptData(f"{path} is damaged: {problem}") from None
        except OSError as error:
            raise CorruptData(f"{path} cannot be read: {error.strerror}") from None

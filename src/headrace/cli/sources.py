"""Where commands read rows: a live service, or files."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from headrace.cli.observer import Observer
from headrace.client import checkpoint, fetching
from headrace.client.drivers import run
from headrace.columns import ReadOptions, decode
from headrace.errors import CorruptData
from headrace.ledger.commands import read
from headrace.ledger.recovery import loading, restoring
from headrace.ledger.state import State
from headrace.protocol import commands
from headrace.protocol.cells import Cells
from headrace.protocol.framing import triples
from headrace.protocol.replies import Events, Plan, Table, Texts
from headrace.protocol.status import Event
from headrace.store.checked import Mismatch, read_checked, sums_of_file


class Source(ABC):
    """With `history`, it also has the rows that have gone and are still kept."""

    def __init__(self, unpickle: bool, history: bool) -> None:
        self.unpickle, self.history = unpickle, history
        self._options = ReadOptions(numpy=True, allow_pickle=unpickle)

    @abstractmethod
    def partitions(self) -> list[str]: ...

    @abstractmethod
    def read(self, partition: str, field: str, rows: list[int], partial: bool) -> Any: ...

    @abstractmethod
    def _describe(self, command: commands.Describe) -> Table: ...

    @abstractmethod
    def _plan(self, command: commands.Get) -> Plan: ...

    def events(self, partition: str, row: int | str) -> list[Event] | None:
        """None if this source has no record of events."""
        return None

    def describe(
        self, partition: str, rows: Sequence[int | str] | None = None, *, missing_ok: bool = False, shapes: bool = False
    ) -> Table:
        command = commands.Describe(partition=partition, missing_ok=missing_ok, shapes=shapes, history=self.history)
        command.rows = None if rows is None else [*rows]
        return self._describe(command)

    def shapes(self, partition: str, field: str, rows: list[int], partial: bool) -> Cells:
        """From the ledger alone."""
        command = self._get(partition, field, rows, partial)
        command.plan_only = True
        return self._plan(command).fields[0]

    def _get(self, partition: str, field: str, rows: list[int], partial: bool) -> commands.Get:
        growing = (field,) if partial else ()
        return commands.Get(partition=partition, rows=[*rows], fields=(field,), partial=growing, history=self.history)


class Live(Source):
    def __init__(self, observer: Observer, unpickle: bool, history: bool = False) -> None:
        super().__init__(unpickle, history)
        self._observer = observer

    def partitions(self) -> list[str]:
        return self._observer.look(commands.Partitions(), Texts).values

    def events(self, partition: str, row: int | str) -> list[Event]:
        return self._observer.look(commands.History(partition=partition, row=row, ids=False), Events).events

    def read(self, partition: str, field: str, rows: list[int], partial: bool) -> Any:
        command = self._get(partition, field, rows, partial)
        return run(fetching.get(self._observer, command, fetching.Reading(self._options))).values[field]

    def _describe(self, command: commands.Describe) -> Table:
        return self._observer.look(command, Table)

    def _plan(self, command: commands.Get) -> Plan:
        return self._observer.look(command, Plan)


class Files(Source):
    """Has the ledger's state in this process, and leaves the values in their files."""

    _state: State

    @abstractmethod
    def _read_into(self, view: memoryview, blob: int, offset: int) -> None: ...

    def partitions(self) -> list[str]:
        return list(self._state.partitions)

    def read(self, partition: str, field: str, rows: list[int], partial: bool) -> Any:
        plan = self._plan(self._get(partition, field, rows, partial))
        buffer, at = np.empty(sum(plan.spans[0][2::3]), np.uint8), 0
        for blob, offset, size in triples(plan.spans[0]):
            self._read_into(buffer.data[at : at + size], blob, offset)
            at += size
        return decode(plan.fields, [buffer], self._options)[field]

    def _describe(self, command: commands.Describe) -> Table:
        # Encoded and decoded, as a reply is, because the ledger hands on tags without opening them.
        return msgspec.msgpack.decode(msgspec.msgpack.encode(read.describe(self._state, command)), type=Table)

    def _plan(self, command: commands.Get) -> Plan:
        return read.get(self._state, command)


class Checkpoint(Files):
    def __init__(self, path: Path, unpickle: bool, history: bool = False) -> None:
        super().__init__(unpickle, history)
        inner = path / "headrace"  # where the drop-in's `save_checkpoint` puts it
        is_dropins = (path / "metadata.json").exists() and inner.is_dir()
        self._folder, self._files = checkpoint.read_manifest(inner if is_dropins else path)
        self._sums: dict[int, Sequence[int]] = {}
        self._state = State()
        restoring.restore(self._state, loading.decode(checkpoint.read_file(self._folder, self._files[0])))
        for blob in self._state.blobs.by_id.values():
            blob.homes = [0]  # a file is no store, but a blob without a home would count as lost

    def _read_into(self, view: memoryview, blob: int, offset: int) -> None:
        pack = self._files[blob]
        path = self._folder / pack.name
        try:
            with path.open("rb") as file:
                # A run that is still going may save to this folder again, and then the checksums no longer match.
                if blob not in self._sums:  # format 1 has only the sum of the whole file
                    self._sums[blob] = pack.sums or sums_of_file(file.fileno(), pack.size)
                if self._sums[blob][-1] != pack.crc32:
                    raise Mismatch("its checksum does not match")
                read_checked(file.fileno(), pack.size, self._sums[blob], [(offset, view)])
        except Mismatch as problem:
            raise CorruptData(f"{path} is damaged: {problem}") from None
        except OSError as error:
            raise CorruptData(f"{path} cannot be read: {error.strerror}") from None

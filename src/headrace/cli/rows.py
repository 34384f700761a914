"""`headrace why` and `headrace show`."""

from __future__ import annotations

import reprlib
import time
from contextlib import suppress
from typing import Annotated, Any

import typer

from headrace.cli.observer import Address, Observer, SecretFile
from headrace.cli.text import plain, table
from headrace.errors import NotFound, StaleHandle
from headrace.protocol import commands
from headrace.protocol.cells import ARRAY, TENSOR, VARIES, Cells
from headrace.protocol.replies import Events, Report, Table, Texts
from headrace.protocol.status import Event
from headrace.settings import MIB, format_bytes, format_duration

PREVIEW_BYTES = 4 * MIB  # a larger cell is not fetched
MAX_ID_DIGITS = 18
RECENT_EVENTS = 50

PartitionName = Annotated[str, typer.Argument(metavar="PARTITION", help="The partition's name.", show_default=False)]


def why(
    partition: PartitionName,
    task: Annotated[
        str | None, typer.Argument(metavar="[TASK_OR_KEY]", help="Default: each of its tasks, or else its stuck keys.")
    ] = None,
    address: Address = None,
    secret_file: SecretFile = None,
) -> None:
    """Say in plain words what a task is waiting for, or which keys are stuck."""
    with Observer(address, secret_file) as observer:
        if task is None:
            _require_partition(observer, partition)
            report = observer.look(commands.Status(partition=partition, contents=True), Report)
            texts = [each.why for known in report.status.partitions.values() for each in known.tasks.values()]
            texts += [text for contents in report.contents.values() for text in contents.why]
        else:
            texts = observer.look(commands.Why(partition=partition, task=task), Texts).values
    print("\n".join(map(plain, texts or [f"no task has asked for rows of `{partition}`, and it holds no keys"])))


def show(
    partition: PartitionName,
    row: Annotated[str, typer.Argument(metavar="KEY_OR_ID", help="A key; else, if it is a number, an id.")],
    address: Address = None,
    secret_file: SecretFile = None,
    full: Annotated[bool, typer.Option("--full", help="Print whole values, however long.")] = False,
) -> None:
    """Show a row's fields, tags and recent history.

    A row that has gone still shows its history, if you give its id. Nothing is unpickled.
    """
    with Observer(address, secret_file) as observer:
        ref = _resolve(observer, partition, row)
        events = observer.look(commands.History(partition=partition, row=ref, ids=False), Events).events
        try:
            lines = _row(observer, partition, ref, full)
        except StaleHandle:
            if not events:
                _require_partition(observer, partition)
                raise
            lines = [plain(f"Row {ref} of {partition} has gone.")]
    recent = [event for event in events if event.what != "finished"][-RECENT_EVENTS:]  # its commit says as much
    lines += ["", *table([("WHEN", "WHAT"), *map(_event, recent)], "<<")] if recent else ["", "No recent history."]
    print("\n".join(lines))


def _require_partition(observer: Observer, partition: str) -> None:
    """The ledger's error suggests the near name."""
    observer.look(commands.Describe(partition=partition, rows=[]), Table)


def _resolve(observer: Observer, partition: str, row: str) -> int | str:
    """A key that looks like a number wins over that id."""
    if not (row.isascii() and row.isdigit() and len(row) <= MAX_ID_DIGITS):
        return row
    with suppress(NotFound):
        return observer.look(commands.Describe(partition=partition, rows=[row], shapes=False), Table).rows[0]
    return int(row)


def _row(observer: Observer, partition: str, ref: int | str, full: bool) -> list[str]:
    from headrace.cli import cells

    found = observer.look(commands.Describe(partition=partition, rows=[ref]), Table)
    ready, still_open, finished = found.states[0]
    facts = {"key": found.keys[0], "group": found.groups[0], "version": found.stamps[0]}
    stated = [f"{name} {value!r}" for name, value in facts.items() if value is not None]
    lines = [plain(", ".join([f"Row {found.rows[0]} of {partition}", *stated]))]
    if found.tasks:
        states = (f"{task} ({'finished' if at in finished else 'to do'})" for at, task in enumerate(found.tasks))
        lines.append(plain(f"Tasks: {', '.join(states)}"))
    shapes, fields = {each.name: each for each in found.shapes}, []
    for position, name in enumerate(found.fields):
        known, is_open = shapes.get(name), position in still_open
        if position not in ready and not is_open:
            fields.append((name, "-", "-", "(not written)"))
            continue
        text = "(large; --full prints it)"
        if full or known is None or known.sizes[0] <= PREVIEW_BYTES:
            [value] = cells.tolerantly(
                lambda rows: cells.fetch(observer, partition, name, rows, is_open, False),  # noqa: B023
                found.rows,
            )
            text = _preview(value, full)
        if known is None:
            fields.append((name, f"{found.fields[name].dtype} {list(getattr(value, 'shape', ()))}", "open", text))
        else:
            fields.append((name, _type(known), format_bytes(known.sizes[0]), text))
    if fields:
        lines += ["", *table([("FIELD", "TYPE", "SIZE", "VALUE"), *fields], "<<><")]
    if tags := [(name, _preview(cells.tag_value(value, False), full)) for name, value in found.tags[0].items()]:
        lines += ["", *table([("TAG", "VALUE"), *tags], "<<")]
    return lines


def _type(cells: Cells) -> str:
    form, dims = cells.forms[0] if cells.forms else cells.form, iter(cells.dims)
    if form.kind not in (TENSOR, ARRAY):
        return form.kind
    return f"{form.dtype} {[next(dims) if size == VARIES else size for size in form.shape]}"


class _Brief(reprlib.Repr):
    def __init__(self) -> None:
        super().__init__()
        self.maxstring = self.maxother = 72
        self.maxlist, self.maxlevel = 8, 3

    def repr_ndarray(self, value: Any, level: int) -> str:
        return self.repr_list(list(value[: self.maxlist + 1]), level) if value.ndim else str(value)

    def repr_instance(self, value: Any, level: int) -> str:
        return str(value) if hasattr(value, "dtype") else super().repr_instance(value, level)


def _preview(value: Any, full: bool) -> str:
    from headrace.cli import cells

    if isinstance(value, cells.Unread):
        return str(value)
    with suppress(RecursionError):
        if full:
            return repr(value if isinstance(value, bytes) else cells.jsonable(value))
    return _Brief().repr(value)


def _event(event: Event) -> tuple[str, str]:
    text = f"{event.what}: {event.detail}" if event.detail else event.what
    if event.task:
        text += f", {event.task}" + (f" by {event.worker}" if event.worker else "")
    if event.began is not None:
        text += f", after {format_duration(event.time - event.began)}"
    return time.strftime("%H:%M:%S", time.localtime(event.time)) + f".{int(event.time % 1 * 1000):03}", text

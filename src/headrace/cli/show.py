"""`headrace show`."""

from __future__ import annotations

import reprlib
import time
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

import typer

from headrace.cli.observer import Address, SecretFile
from headrace.cli.places import CheckpointDir, PartitionName, StateDir, open_source
from headrace.cli.text import many, plain, table
from headrace.cli.tokens import TextNames, Tokenizer, TokenizerName
from headrace.errors import InvalidArgument, NotFound, StaleHandle
from headrace.protocol.cells import ARRAY, TENSOR, VARIES, Cells
from headrace.protocol.replies import Table
from headrace.protocol.status import Event
from headrace.settings import MIB, format_bytes, format_duration

if TYPE_CHECKING:
    from headrace.cli.sources import Source

PREVIEW_BYTES = 4 * MIB  # a larger cell is not fetched
MAX_ID_DIGITS = 18
RECENT_EVENTS = 50


def show(
    partition: PartitionName,
    rows: Annotated[list[str], typer.Argument(metavar="KEY_OR_ID...", help="A key; else, if it is a number, an id.")],
    address: Address = None,
    secret_file: SecretFile = None,
    full: Annotated[bool, typer.Option("--full", help="Print whole values, however long.")] = False,
    tokenizer: TokenizerName = None,
    text: TextNames = None,
    checkpoint: CheckpointDir = None,
    state_dir: StateDir = None,
) -> None:
    """Show a row's fields, tags and recent events.

    A row that has gone shows what became of it, and its values for as long as they are kept. Nothing is unpickled.
    """
    decoder = Tokenizer.of(tokenizer, text)
    with open_source(address, secret_file, checkpoint, state_dir, history=True) as source:
        for number, row in enumerate(rows):
            lines = _story(source, partition, _resolve(source, partition, row), full, decoder)
            print("\n" * bool(number) + "\n".join(lines))


def _resolve(source: Source, partition: str, row: str) -> int | str:
    """A key that looks like a number wins over that id."""
    with suppress(NotFound):
        return source.describe(partition, [row]).rows[0]
    return int(row) if row.isascii() and row.isdigit() and len(row) <= MAX_ID_DIGITS else row


def _story(source: Source, partition: str, ref: int | str, full: bool, tokenizer: Tokenizer | None) -> list[str]:
    events = source.events(partition, ref)
    try:
        found = source.describe(partition, [ref], shapes=True)
        lines = _heading(partition, found) + _values(source, partition, found, full, tokenizer)
    except StaleHandle:
        if not events:
            source.describe(partition, [])  # if the partition is missing, this error suggests the near name
            raise
        lines = [plain(f"Row {ref} of {partition} has gone, and its values were not kept.")]
    if events is None:
        return lines
    recent = [event for event in events if event.what != "finished"][-RECENT_EVENTS:]  # its commit says as much
    return [*lines, "", *(table([("WHEN", "WHAT"), *map(_event, recent)], "<<") if recent else ["No recent history."])]


def _heading(partition: str, found: Table) -> list[str]:
    facts = {"key": found.keys[0], "group": found.groups[0], "version": found.stamps[0]}
    stated = [f"{name} {value!r}" for name, value in facts.items() if value is not None]
    lines = [", ".join([f"Row {found.rows[0]} of {partition}", *stated])]
    if fate := found.fates[0] if found.fates else None:
        lines.append(f"It has gone: {fate[1]}, at {time.strftime('%Y-%m-%d %H:%M:%S', time.localtime(fate[0]))}")
    finished = found.states[0][2]
    # The ledger need not remember the progress of a row that has gone.
    tasks = [(task, at in finished) for at, task in enumerate(found.tasks) if at in finished or not fate]
    if tasks:
        lines.append("Tasks: " + ", ".join(f"{task} ({'finished' if done else 'to do'})" for task, done in tasks))
    return list(map(plain, lines))


def _values(source: Source, partition: str, found: Table, full: bool, tokenizer: Tokenizer | None) -> list[str]:
    from headrace.cli import cells

    for name in tokenizer.chosen if tokenizer else ():
        if name not in found.fields:
            raise InvalidArgument(f"--text {name} is no field of `{partition}`")
    ready, still_open, _ = found.states[0]
    shapes, fields, texts = {each.name: each for each in found.shapes}, [], []
    for position, name in enumerate(found.fields):
        known, is_open = shapes.get(name), position in still_open
        if position not in ready and not is_open:
            fields.append((name, "-", "-", "(not written)"))
            continue
        text = "(large; --full prints it)"
        if full or known is None or known.sizes[0] <= PREVIEW_BYTES:
            [value] = cells.tolerantly(partial(source.read, partition, name, partial=is_open), found.rows)
            text = _preview(value, full)
            if tokenizer and tokenizer.applies_to(name) and (ids := _token_ids(value)):
                texts += ["", plain(f"{name}, {many(len(ids), 'token')}:"), *_quotation(tokenizer.decode(ids))]
        if known is None:
            fields.append((name, f"{found.fields[name].dtype} {list(getattr(value, 'shape', ()))}", "open", text))
        else:
            fields.append((name, _type(known), format_bytes(known.sizes[0]), text))
    lines = ["", *table([("FIELD", "TYPE", "SIZE", "VALUE"), *fields], "<<><")] if fields else []
    if tags := [(name, _preview(cells.tag_value(value, False), full)) for name, value in found.tags[0].items()]:
        lines += ["", *table([("TAG", "VALUE"), *tags], "<<")]
    return lines + texts


def _token_ids(value: Any) -> list[int]:
    if getattr(value, "ndim", 0) == 1:
        return list(value.tolist()) if value.dtype.kind in "iu" and value.itemsize > 1 else []
    return list(value) if isinstance(value, (list, tuple)) and set(map(type, value)) == {int} else []


def _quotation(text: str) -> list[str]:
    """Each line is marked, so that a model's text cannot pass for this command's."""
    return [f"  | {plain(line)}" for line in text.split("\n")]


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

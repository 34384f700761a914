"""`headrace status` and `headrace top`."""

from __future__ import annotations

import sys
import time
from collections import deque
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated, Any

import msgspec
import typer

from headrace.cli.activity import Activity, measure
from headrace.cli.observer import Address, Observer, SecretFile
from headrace.cli.text import duration, many, plain, table
from headrace.errors import InvalidArgument
from headrace.protocol import commands
from headrace.protocol.replies import Events, Report
from headrace.protocol.status import Event, PartitionStatus, ServiceStatus, StoreStatus
from headrace.settings import format_bytes

if TYPE_CHECKING:
    from rich.console import Console
    from rich.text import Text

MAX_EVENTS = 20_000  # kept by `top`, so that a refresh stays quick however fast the pipeline runs


def _seconds(value: float) -> float:
    if not 0.1 <= value <= 86400:
        raise typer.BadParameter("expected from 0.1 to 86400 seconds")
    return value


Window = Annotated[float, typer.Option(callback=_seconds, metavar="SECONDS", help="How far back rates look.")]


def status(
    address: Address = None,
    secret_file: SecretFile = None,
    window: Window = 60,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")] = False,
) -> None:
    """Show partitions, tasks, stores and the bottleneck.

    A task's rows are waiting (not ready for its latest take), ready, leased or finished.
    """
    with Observer(address, secret_file) as observer:
        report, activity = _Reader(observer, window).read()
    if as_json:
        import json  # its escapes leave nothing that a terminal would act on

        record: dict[str, Any] = {**msgspec.to_builtins(report), "activity": msgspec.to_builtins(activity)}
        print(json.dumps(record, indent=2).replace("\x7f", "\\u007f"))
    else:
        print("\n".join(_describe(observer.options.address, report, activity)))


def top(
    address: Address = None,
    secret_file: SecretFile = None,
    window: Window = 30,
    interval: Annotated[float, typer.Option(callback=_seconds, metavar="SECONDS", help="Time between refreshes.")] = 1,
) -> None:
    """Show the status live, until Ctrl-C."""
    from rich.console import Console
    from rich.live import Live

    with Observer(address, secret_file) as observer, suppress(KeyboardInterrupt):
        if not sys.stdout.isatty():
            raise InvalidArgument("top needs a terminal; scripts can use `headrace status --json`")
        reader, console = _Reader(observer, window), Console()
        with Live(console=console, screen=True, auto_refresh=False) as live:
            while True:
                live.update(_fit(_describe(observer.options.address, *reader.read()), console), refresh=True)
                time.sleep(interval)


def _fit(lines: list[str], console: Console) -> Text:
    """Sentences are wrapped. A table's lines are cut, since wrapping would break its columns."""
    from rich.text import Text

    screen: list[Text] = []
    for line in lines:
        body = line.lstrip()
        indent, text = Text(line[: -len(body)]), Text(body, "bold" if line.startswith(_HEADINGS) else "")
        parts = [text] if "  " in body else text.wrap(console, max(console.width - len(indent), 1))
        screen += [indent + part for part in parts]
        if len(screen) > console.height:
            screen[console.height - 1 :] = [Text("`headrace status` prints the rest", "dim")]
            break
    return Text("\n", no_wrap=True, overflow="ellipsis").join(screen)


class _Reader:
    """Asks only for the events that it has not seen."""

    def __init__(self, observer: Observer, window: float) -> None:
        self._observer, self._window = observer, window
        self._events: deque[Event] = deque(maxlen=MAX_EVENTS)
        self._end = 0

    def read(self) -> tuple[ServiceStatus, Activity]:
        history = self._observer.look(commands.History(after=self._end, ids=False, ongoing=True), Events)
        report = self._observer.look(commands.Status(), Report).status
        report.clients -= 1  # this one
        if history.missed or history.end < self._end:
            self._events.clear()
        self._events.extend(history.events)
        self._end = history.end
        return report, measure(report, self._events, history.ongoing, self._window)


_HEADINGS = ("Headrace at ", "Bottleneck: ", "STAGE ", "STORE ", "Partition ")


def _describe(address: str, report: ServiceStatus, activity: Activity) -> list[str]:
    """The whole first and the newest partition next, since `top` shows only what fits."""
    facts = [f"up {duration(report.uptime_seconds)}", many(report.clients, "client")]
    facts.append(many(len(report.partitions), "partition"))
    if report.waiting_puts:
        facts.append(f"{many(report.waiting_puts, 'put')} waiting for room")
    task, reason = activity.bottleneck.task, activity.bottleneck.reason
    lines = [
        plain(f"Headrace at {address}: {', '.join(facts)}"),
        plain(f"Bottleneck: {'no stage' if task is None else task}; {reason}"),
    ]
    if activity.stages:
        rows = [
            (name, s.workers, f"{s.to_do:,}", _rate(s.rows_per_second), f"{s.busy:.0%}" if s.workers else "-")
            for name, s in activity.stages.items()
        ]
        heading = ("STAGE", "WORKERS", "TO DO", "ROWS/S", f"BUSY, LAST {duration(activity.seconds)}")
        lines += ["", *table([heading, *rows], "<>>>>")]
    heading = ("STORE", "MEMORY", "BUDGET", "SPILLED", "")
    lines += ["", *table([heading, *map(_store, report.stores)], "<>>><")] if report.stores else ["", "No store is up."]
    for partition in reversed(report.partitions.values()):
        lines += ["", *_partition(partition, activity)]
    return lines


def _rate(rate: float) -> str:
    return f"{rate:,.0f}" if rate >= 100 or not rate else f"{rate:.1f}" if rate >= 1 else f"{rate:.2f}"


def _store(store: StoreStatus) -> tuple[str, ...]:
    spilled = format_bytes(store.spilled_bytes) if store.spills or store.spilled_bytes else "-"
    note = "down" if not store.up else "over budget" if store.memory_bytes > store.capacity_bytes else ""
    return store.address, format_bytes(store.memory_bytes), format_bytes(store.capacity_bytes), spilled, note


def _partition(partition: PartitionStatus, activity: Activity) -> list[str]:
    rates = activity.rows_per_second[partition.name]
    facts = [many(partition.rows, "row"), format_bytes(partition.nbytes), f"{_rate(rates.put)} put/s"]
    facts += [f"version {partition.version}", "sealed" if partition.sealed else "not sealed"]
    lines = []
    if partition.tasks:
        rows = [
            (
                name,
                *(f"{count:,}" for count in (task.waiting, task.ready, task.leased, task.finished)),
                _rate(rates.finished.get(name, 0.0)),
                task.max_staleness_seen,
            )
            for name, task in partition.tasks.items()
        ]
        lines += table([("TASK", "WAITING", "READY", "LEASED", "FINISHED", "ROWS/S", "STALEST"), *rows], "<>>>>>>")
    if partition.groups:
        lines.append(f"groups: {partition.complete_groups:,} of {partition.groups:,} complete")
    if gate := partition.gate:
        lines.append(f"gate: {gate.running:,} groups running, {gate.accepted:,} accepted, room for {gate.capacity:,}")
    if dropped := sorted(partition.dropped.items(), key=lambda item: -item[1]):
        lines.append("rows dropped: " + ", ".join(f"{count:,} {reason}" for reason, count in dropped))
    if partition.set_aside:
        lines.append(f"set aside after too many tries: {many(len(partition.set_aside), 'row')}")
    lines += [task.why for task in partition.tasks.values() if task.waiters]
    return [plain(f"Partition {partition.name}: {', '.join(facts)}"), *(f"  {plain(line)}" for line in lines)]

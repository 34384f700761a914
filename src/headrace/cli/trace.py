"""`headrace trace`: the history in the Trace Event format, which ui.perfetto.dev opens."""

from __future__ import annotations

import signal
import threading
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, BinaryIO

import msgspec
import typer

from headrace.cli.observer import Address, Observer, SecretFile
from headrace.cli.output import replacing
from headrace.cli.text import many, tell
from headrace.client.timeline import Span, spans
from headrace.errors import Unavailable
from headrace.protocol import commands
from headrace.protocol.replies import CallList, Events
from headrace.protocol.status import Call, Event

READ_SECONDS = 0.25  # between reads of the history
_LEDGER = 1  # its process id in the trace; 0 would be the idle task
_MOMENTS = ("advanced", "cleared", "dropped", "regenerated", "set aside")


def trace(
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="The file to write.")] = Path(
        "trace.json"
    ),
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Go on recording until Ctrl-C, SIGTERM or the service's end.")
    ] = False,
    seconds: Annotated[float | None, typer.Option(min=0, metavar="N", help="Go on recording for this long.")] = None,
    address: Address = None,
    secret_file: SecretFile = None,
) -> None:
    """Save a timeline of each worker's work, waits and calls.

    Open the file at ui.perfetto.dev. The service remembers only its latest events, so record a long run with --follow.
    """
    length = seconds if seconds is not None else float("inf") if follow else 0
    stop, deadline, recording = threading.Event(), time.monotonic() + length, length > 0
    with Observer(address, secret_file) as observer, replacing(output) as file:
        history = observer.look(commands.History(ids=False, ongoing=True), Events)
        log = observer.look(commands.Calls(), CallList)
        timeline, missed = _Timeline(file), 0
        timeline.add(history.events)
        timeline.add_calls(log.calls)
        if recording:
            for number in (signal.SIGINT, signal.SIGTERM):
                signal.signal(number, lambda *_: stop.set())
            tell("recording; Ctrl-C saves the file")
        elif forgotten := history.missed + log.missed:
            tell(f"the service has forgotten {many(forgotten, 'earlier event')}; --follow records a whole run")
        while recording:
            time.sleep(max(0, min(READ_SECONDS, deadline - time.monotonic())))
            # Decided before the read, so that the last one holds all that came before the end.
            recording = not stop.is_set() and time.monotonic() < deadline
            try:
                history = observer.look(commands.History(after=history.end, ids=False, ongoing=True), Events)
                timeline.add(history.events)
                log = observer.look(commands.Calls(after=log.end), CallList)
                timeline.add_calls(log.calls)
            except Unavailable:
                tell("the service has ended")
                break
            missed += history.missed + log.missed
        timeline.add(history.ongoing)
        timeline.finish()
    if missed:
        tell(f"{many(missed, 'event')} came too fast to record, so the timeline has gaps")
    tell(f"wrote {many(timeline.spans, 'span')} of {many(len(timeline.workers), 'worker')} to {output}")


class _Timeline:
    """Writes as it goes. A worker is a process, and its tasks and its calls are threads."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self.spans = file, 0
        self.workers: dict[str, int] = {}
        self._lanes: dict[tuple[str, str], list[int]] = {}  # the threads of each worker and task
        self._free_from: list[int] = []  # of each thread
        file.write(b'{"displayTimeUnit": "ms", "traceEvents": [\n')
        file.write(msgspec.json.encode({"ph": "M", "name": "process_name", "pid": _LEDGER, "args": {"name": "ledger"}}))

    def add(self, events: list[Event]) -> None:
        for span in spans(events):
            args = {"partition": span.partition, "rows": span.rows, "outcome": span.outcome}
            what = {"cat": span.kind, "name": span.task if span.kind == "work" else "wait", "args": args}
            self._write(self._slice(span, span.task or "other waits", what))
        self._write(
            {
                "ph": "i",
                "s": "p",
                "name": f"{event.what} {event.detail}".strip(),
                "ts": _microseconds(event.time),
                "pid": _LEDGER,
                "tid": _LEDGER,
                "args": {"partition": event.partition, "rows": event.count},
            }
            for event in events
            if event.what in _MOMENTS
        )

    def add_calls(self, calls: list[Call]) -> None:
        for call in calls:
            args = {
                "partition": call.partition,
                "rows": call.rows,
                "bytes": call.nbytes,
                "outcome": call.error or "done",
            }
            if call.key:
                args["first key"] = call.key
            self._write(self._slice(call, "calls", {"cat": "call", "name": call.kind, "args": args}))

    def finish(self) -> None:
        self._file.write(b"\n]}\n")

    def _write(self, records: Iterable[dict[str, Any]]) -> None:
        self._file.writelines(b",\n" + msgspec.json.encode(record) for record in records)

    def _slice(self, span: Span | Call, name: str, what: dict[str, Any]) -> Iterable[dict[str, Any]]:
        if span.worker not in self.workers:
            pid = self.workers[span.worker] = _LEDGER + 1 + len(self.workers)
            yield {"ph": "M", "name": "process_name", "pid": pid, "args": {"name": span.worker}}
        pid, began, ended = self.workers[span.worker], _microseconds(span.began), _microseconds(span.ended)
        # Perfetto discards slices that overlap on one thread, as those of a worker that prefetches would.
        lanes = self._lanes.setdefault((span.worker, name), [])
        lane = next((lane for lane in lanes if self._free_from[lane] <= began), None)
        if lane is None:
            lanes.append(lane := len(self._free_from))
            self._free_from.append(0)
            yield {"ph": "M", "name": "thread_name", "pid": pid, "tid": _thread(lane), "args": {"name": name}}
        self._free_from[lane] = ended
        self.spans += 1
        yield {"ph": "X", "ts": began, "dur": ended - began, "pid": pid, "tid": _thread(lane), **what}


def _thread(lane: int) -> int:
    return 1_000_000 + lane  # apart from the process ids, as on Linux


def _microseconds(seconds: float) -> int:
    return round(seconds * 1e6)

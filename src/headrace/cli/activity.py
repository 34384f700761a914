"""Rates, how busy each stage is, and which one holds the pipeline back. docs/observability.md states the rule."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from msgspec import Struct

from headrace.cli.text import many
from headrace.client.timeline import Span, spans
from headrace.protocol.status import Event, ServiceStatus

MIN_AGE_SECONDS = 1.0
STARVED_SHARE = 0.25  # of the time with every worker waiting, from which the input is what limits the pipeline


class Stage(Struct, kw_only=True):
    """A task, over all partitions."""

    to_do: int = 0
    ready: int = 0
    workers: int = 0
    rows_per_second: float = 0.0
    busy: float = 0.0  # the share of its workers' time that they did not spend waiting


class Rates(Struct, kw_only=True):
    put: float = 0.0
    finished: dict[str, float] = {}  # by task


class Bottleneck(Struct):
    task: str | None
    reason: str


class Activity(Struct, kw_only=True):
    seconds: float  # that the figures cover
    stages: dict[str, Stage]
    rows_per_second: dict[str, Rates]  # by partition
    bottleneck: Bottleneck


def measure(status: ServiceStatus, events: Sequence[Event], ongoing: Sequence[Event], window: float) -> Activity:
    """`events` are in order, and reach back past the window's start unless the history does not."""
    start = max(status.time - window, events[0].time if events else status.time - window)
    seconds = max(status.time - start, 1e-3)
    recent = [event for event in events if event.time >= start]
    stages: defaultdict[str, Stage] = defaultdict(Stage)
    for partition in status.partitions.values():
        for name, task in partition.tasks.items():
            stages[name].to_do += task.waiting + task.ready + task.leased
            stages[name].ready += task.ready
    rates = {name: Rates() for name in status.partitions}
    first_seen = {event.partition: event.time for event in reversed(events)}
    for event in recent:
        rows, known = event.count or len(event.rows), rates.get(event.partition) or Rates()
        # A partition that was made for this step is measured over its own life.
        age = min(seconds, max(status.time - first_seen[event.partition], MIN_AGE_SECONDS))
        if event.what in ("put", "emitted"):
            known.put += rows / age
        elif event.what == "finished":
            known.finished[event.task] = known.finished.get(event.task, 0.0) + rows / age
            stages[event.task].rows_per_second += rows / seconds
    clock = _Clock(spans([*recent, *ongoing]), start)
    for name, workers in clock.workers.items():
        stages[name].workers, stages[name].busy = workers, clock.busy[name] / (clock.seconds or 1)
    bottleneck = _judge(stages, clock)
    if not stages and not clock.going_on and any(partition.rows for partition in status.partitions.values()):
        bottleneck = Bottleneck(None, "no caller uses tasks")
    return Activity(seconds=seconds, stages=dict(stages), rows_per_second=rates, bottleneck=bottleneck)


def _judge(stages: dict[str, Stage], clock: _Clock) -> Bottleneck:
    unmanned = [name for name, stage in stages.items() if stage.to_do and not stage.workers]
    if backed_up := [name for name in unmanned if stages[name].ready]:
        name = max(backed_up, key=lambda name: stages[name].ready)
        return Bottleneck(name, f"it has {many(stages[name].ready, 'row')} ready and no worker")
    if not clock.going_on and not any(stage.to_do for stage in stages.values()):
        return Bottleneck(None, "there is nothing to do")
    if not clock.leased or clock.starved > STARVED_SHARE * clock.seconds:
        if unmanned:
            return Bottleneck(unmanned[0], f"it has {many(stages[unmanned[0]].to_do, 'row')} to do and no worker")
        share = clock.starved / (clock.seconds or 1)
        return Bottleneck(None, f"every worker waited for {share:.0%} of the time, so rows come too slowly or are held")
    # Within a tenth, as when one process runs the stages in turn, the longer time under lease decides.
    name = max(clock.leased, key=lambda name: (round(stages[name].busy, 1), clock.leased[name]))
    return Bottleneck(name, f"it waits least, and is busy {stages[name].busy:.0%} of the time")


@dataclass(slots=True)
class _Seat:
    """One worker of one task: how many of each kind of span it is in."""

    present: int = 0
    work: int = 0
    wait: int = 0
    blocked: int = 0

    @property
    def busy(self) -> bool:
        """Time between a commit and the next take counts. So does a prefetch's wait, while there is a batch in hand."""
        return bool(self.present and not self.blocked and (self.work or not self.wait))


class _Clock:
    """Adds up, moment by moment, how many of each task's workers had something to do."""

    def __init__(self, found: list[Span], start: float) -> None:
        self.busy: defaultdict[str, float] = defaultdict(float)
        self.leased: defaultdict[str, float] = defaultdict(float)  # seconds, for the average worker
        self.seconds = self.starved = 0.0
        self.going_on = any(span.outcome in ("holding", "waiting", "blocking") for span in found)
        seats: defaultdict[tuple[str, str], list[Span]] = defaultdict(list)
        untasked: defaultdict[str, list[Span]] = defaultdict(list)  # waits for room or for a version
        for span in found:
            (seats[span.task, span.worker] if span.task else untasked[span.worker]).append(span)
        self.workers = Counter(task for task, _ in seats)
        steps: list[tuple[float, int, str, str, _Seat]] = []
        for (task, worker), own in seats.items():
            seat, own = _Seat(), own + untasked[worker]
            stretches = [(min(span.began for span in own), max(span.ended for span in own), "present")]
            stretches += [(s.began, s.ended, "blocked" if s.outcome.startswith("block") else s.kind) for s in own]
            for began, ended, kind in stretches:
                steps += (max(began, start), 1, task, kind, seat), (ended, -1, task, kind, seat)
        self._sweep(sorted(steps, key=lambda step: step[0]))

    def _sweep(self, steps: list[tuple[float, int, str, str, _Seat]]) -> None:
        present, busy, working = Counter[str](), Counter[str](), Counter[str]()
        last = steps[0][0] if steps else 0.0
        for time, change, task, kind, seat in steps:
            elapsed, last = time - last, time
            if elapsed and (here := +present):
                self.seconds += elapsed
                self.starved += 0 if any(busy.values()) else elapsed
                for name, count in here.items():
                    self.busy[name] += elapsed * busy[name] / count
                    if working[name]:
                        self.leased[name] += elapsed * working[name] / count
            before = seat.present, seat.busy, seat.work > 0
            setattr(seat, kind, getattr(seat, kind) + change)
            for tally, was, now in zip((present, busy, working), before, (seat.present, seat.busy, seat.work > 0)):
                tally[task] += now - was

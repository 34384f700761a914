"""Chooses a batch from a view, in time proportional to the batch."""

from __future__ import annotations

import math
import random
from collections.abc import Callable
from contextlib import closing
from itertools import islice
from typing import NamedTuple

from headrace.errors import InvalidArgument
from headrace.ledger import facts, rules
from headrace.ledger.partition import Partition
from headrace.ledger.records import Row
from headrace.ledger.views import View
from headrace.protocol.commands import Take
from headrace.protocol.tags import visible
from headrace.scheduling.pools import Pool
from headrace.settings import MAX_ROWS_PER_CALL

_UNUSED = random.Random(0)  # for pools that draw in order; seeding costs more than a draw


class Choice(NamedTuple):
    units: list[list[Row]]
    full: bool  # False for the short batch at the end of a stream or step
    chances: list[float] | None = None

    @property
    def rows(self) -> list[Row]:
        return [row for unit in self.units for row in unit]


def first(pool: Pool, count: int) -> list[int]:
    with closing(pool.draw(_UNUSED)) as members:
        return list(islice(members, min(count, len(pool))))


def tidy(view: View, take: Take) -> None:
    """Applies what a take's own terms imply, before anything is chosen."""
    partition, groups = view.partition, view.partition.groups
    if view.passed:
        passed = [row for row in map(partition.rows.get, sorted(view.passed)) if row and view.passes_over(row)]
        view.passed.clear()
        if passed:
            partition.state.record(facts.Finished(partition.name, view.task.name, rules.ids(passed), "succeeded"))
            if take.writes:  # which these rows will now never get
                partition.state.record(facts.Succeeded(partition.name, rules.ids(passed), list(take.writes)))
            rules.free_finished(partition, passed)
    if view.rationed and groups.closer() == view.task.name and len(groups.candidates) and groups.free_places() > 0:
        partition.state.record(facts.StepClosed(partition.name, None))  # the stages are going round again
    while True:
        if view.rationed and len(groups.candidates) and groups.quota_left() > 0:
            partition.state.record(facts.Enrolled(partition.name, first(groups.candidates, groups.quota_left())))
        if take.max_staleness is None or take.peek:
            return
        oldest_allowed = partition.version - take.max_staleness
        stale = view.older_than(oldest_allowed)
        if not stale:
            return
        rows = [row for unit in sorted(stale) for row in view.members(unit)]
        rules.retire_stale(partition, rows, oldest_allowed, regenerate=take.on_stale == "regenerate")


def pick(view: View, take: Take, last_call: bool) -> Choice | None:
    """`last_call` allows a short batch, because nothing more can come."""
    if not view.rows or (view.rows < take.min_ready and not last_call):
        return None
    max_rows, max_units = take.batch_size or MAX_ROWS_PER_CALL, take.groups or math.inf
    sized = take.batch_size or take.groups or take.max_tokens
    enough = max(take.min_size, 1) if take.min_size is not None else math.inf if sized else 1
    might_fill = view.rows >= min(max_rows, enough) or len(view.ready) >= max_units or take.max_tokens
    if not (might_fill or last_call or view.gated or view.partition.settings.max_tries):
        return None
    if view.plain and view.query.order.by == "oldest" and not (take.max_tokens or view.settings.max_tries):
        drawn, present = first(view.pool, max_rows), view.partition.rows
        units, full = [[present[unit]] for unit in drawn], len(drawn) == max_rows
    else:
        drawn, units, full = _draw(view, take, max_rows, max_units)
    count = sum(map(len, units))
    if not count or not (full or last_call or count >= enough):
        return None
    if _ratio_forbids(view, count) or (view.watches_leases and _stragglers_first(view, take, drawn)):
        return None
    random_order = view.query.order.by in ("random", "priority")
    chances = [view.pool.chance(unit) for unit, rows in zip(drawn, units) for _ in rows] if random_order else None
    return Choice(units, full or count >= enough, chances)


def _draw(view: View, take: Take, max_rows: int, max_units: float) -> tuple[list[int], list[list[Row]], bool]:
    """Units in the view's order until a limit is reached, and whether one was."""
    partition, order = view.partition, view.query.order
    seeded = order.by in ("random", "priority")
    rng = random.Random(f"{order.seed}/{view.task.handed}") if seeded else _UNUSED
    length = measure(partition, take) if take.max_tokens else None
    credit, opened = partition.groups.capacity() if view.gated else math.inf, set[int]()
    last_try = max(partition.settings.max_tries - 1, 1) if partition.settings.max_tries and not take.ranks else 0
    drawn: list[int] = []
    units: list[list[Row]] = []
    count = tokens = 0
    with closing(view.pool.draw(rng)) as candidates:
        for unit in candidates:
            rows = view.members(unit)
            cost = sum(map(length, rows)) if length else 0
            if count + len(rows) > max_rows or (take.max_tokens and tokens + cost > take.max_tokens):
                if not units:
                    raise _too_large(take, rows, cost)
                return drawn, units, True
            # A row on its last try goes alone, so that the rows beside it are not blamed with it.
            suspect = last_try and any(row.tries >= last_try for row in rows)
            if suspect and units:
                return drawn, units, True
            if view.gated and (group := rows[0].group) and not group.started and group.id not in opened:
                if len(opened) >= credit:
                    return drawn, units, True
                opened.add(group.id)
            drawn.append(unit)
            units.append(rows)
            count, tokens = count + len(rows), tokens + cost
            if suspect or count == max_rows or len(units) == max_units or tokens == take.max_tokens:
                return drawn, units, True
    # Behind a closed gate, waiting for more would hold back the very rows that the trainer needs to open it.
    return drawn, units, len(opened) >= credit


def _too_large(take: Take, rows: list[Row], tokens: int) -> InvalidArgument:
    what = rows[0].label if len(rows) == 1 else f"the group of {rows[0].label}"
    if take.max_tokens and tokens > take.max_tokens:
        return InvalidArgument(f"{what} has {tokens} tokens, so it can never fit in max_tokens={take.max_tokens}")
    return InvalidArgument(f"{what} has {len(rows)} rows, so it can never fit in batch_size={take.batch_size}")


def _ratio_forbids(view: View, count: int) -> bool:
    partition, ratio = view.partition, view.partition.settings.ratio
    if ratio is None or ratio.task != view.task.name or partition.sealed or view.query.peek:
        return False
    partition.last_take = count
    floor = ratio.samples_per_insert * ratio.min_rows - ratio.slack
    return partition.unfinished(view.task) < ratio.min_rows or partition.owed - count < floor


def _stragglers_first(view: View, take: Take, drawn: list[int]) -> bool:
    """Under on_stale="wait": whether going ahead would let unfinished work grow too old to use."""
    edge = view.partition.version - (take.max_staleness or 0)
    stamps = [view.ready[unit][1] for unit in drawn]
    newest = max(math.inf if stamp is None else stamp for stamp in stamps)
    in_flight = {stamp: units for stamp, units in view.pending_by_stamp.items() if stamp >= edge}
    if edge in in_flight:
        return True
    left = 0
    for stamp in sorted({*in_flight, *view.ready_by_stamp}):
        left += in_flight.get(stamp, 0) + len(view.ready_by_stamp.get(stamp, ())) - stamps.count(stamp)
        # Each later version trains at least one batch like this one.
        if stamp < newest and left > (stamp - edge) * len(drawn):
            return True
    return False


def measure(partition: Partition, take: Take) -> Callable[[Row], int]:
    """How a take counts a row's tokens."""
    name = take.length
    if name is None:
        asked = [partition.field(name) for name in take.fields]
        jagged = [field.name for field in asked if field.form and field.form.is_jagged]
        sized = jagged or [field.name for field in asked if field.form and field.form.shape]
        if len(sized) != 1:
            found = f"several could be meant: {', '.join(sized)}" if sized else "none of its fields has a length"
            raise InvalidArgument(f"this take counts tokens, but {found}; name a field or tag in length=")
        name = sized[0]
    field = partition.written.get(name) if take.default_length is None else None

    def length(row: Row) -> int:
        if field is not None and (row.id in field.cells or name in take.partial):
            return field.length(row.id)
        value = visible(row.tags.get(name, 0 if name in take.partial else take.default_length))
        if not isinstance(value, (int, float)) or not 0 <= value < 2**62:
            raise InvalidArgument(f"{row.label} has no field `{name}`, nor a tag of that name that is a length")
        return int(value)

    return length

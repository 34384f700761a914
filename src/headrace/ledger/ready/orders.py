"""The orders in which ready units go. Oldest first and uniform draws need only the set; the others need a pool."""

from __future__ import annotations

import math
import random
from collections.abc import Iterator, Sequence
from typing import Any

from headrace.ledger.table.rows import Rows, RowSet
from headrace.ledger.table.table import Table
from headrace.protocol.options import Order
from headrace.protocol.tags import visible
from headrace.scheduling.pools import Ordered, Pool, Weighted, shuffled

RANDOM = ("random", "priority")
_UNUSED = random.Random(0)  # for pools that draw in order; seeding costs more than a draw


def pool_for(order: Order, keyed: bool) -> Pool | None:
    """`keyed`: whether something besides the order sorts the units."""
    if order.by in RANDOM:
        return Weighted() if order.by == "priority" else None
    return Ordered() if keyed or order.by != "oldest" else None


def numbers(table: Table, order: Order, rows: Rows) -> dict[int, float]:
    """The order's tag, for those rows on which it is a number."""
    if order.tag is None:
        return {}
    values = ((row, visible(tags.get(order.tag))) for row, tags in zip(rows, table.tags.read(rows)))
    return {row: value for row, value in values if isinstance(value, (int, float)) and not math.isnan(value)}


def key(order: Order, values: Sequence[float]) -> Any:
    """A unit's weight, or its place in the order, from its rows' numbers."""
    if order.by == "priority":
        return min(max(max(values, default=0.0), 0.0), 1e15) ** order.exponent
    return -max(values, default=-math.inf) if order.by == "highest" else min(values, default=math.inf)


def draw(order: Order, units: RowSet, pool: Pool | None, rng: random.Random | None) -> Iterator[int]:
    if pool is not None:
        return pool.draw(rng or _UNUSED)
    return shuffled(units, rng or _UNUSED) if order.by == "random" else iter(units)

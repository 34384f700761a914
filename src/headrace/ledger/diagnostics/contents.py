"""Describes a partition that has no tasks: its tags, its fields, and the keys that are stuck."""

from __future__ import annotations

import math
from bisect import bisect
from collections import Counter
from collections.abc import Generator, Iterable, Sequence
from heapq import nlargest
from itertools import accumulate, chain, islice, pairwise
from operator import itemgetter
from random import Random
from typing import Any

from headrace.ledger.commands.read import classify
from headrace.ledger.state import Partition
from headrace.ledger.table.rows import Rows, RowSet, compact
from headrace.protocol.status import Contents, FieldSet, TagSummary, TagValue
from headrace.protocol.tags import PLAIN_TYPES, Tags, visible
from headrace.settings import format_duration

# The ledger answers nobody else meanwhile, so all the work of one report has a limit.
MAX_PARTITIONS = 16
MAX_ROWS = 20_000  # over all the partitions of a report
SAMPLE_ROWS = 4000  # of a partition that has more than its share of those
TAGS_PER_ROW = 10
MAX_TAGS = 24
MAX_VALUES = 8  # a tag with more is summarised
MAX_FIELD_SETS = 8
MAX_NAMED_KEYS = 10
MAX_TEXT_CHARS = 60
STUCK_SECONDS = 60  # "a minute" in `_stuck`


def describe(partitions: Iterable[Partition]) -> Generator[None, None, dict[str, Contents]]:
    """Of the newest partitions that have rows and no tasks."""
    chosen = [partition for partition in partitions if partition.rows and not partition.tasks][-MAX_PARTITIONS:]
    described, rows_left = {}, MAX_ROWS
    for position, partition in enumerate(sorted(chosen, key=lambda each: len(each.rows))):
        if position:
            yield
        if partition.rows and not partition.cleared:
            share = rows_left // (len(chosen) - position)  # the small ones come first, and leave the rest to the large
            described[partition.name] = _contents(partition, share)
            rows_left -= min(share, len(partition.rows))
    return described


def _contents(partition: Partition, share: int) -> Contents:
    affordable = _affordable(partition, share)
    stuck, why = _stuck(partition, list(islice(partition.by_key.values(), affordable)))
    rows = _sample(partition.rows, affordable if len(partition.rows) <= share else min(affordable, SAMPLE_ROWS))
    scale, tags, fields = len(partition.rows) / len(rows), partition.tags.read(rows), partition.fields.values()
    names = Counter(chain.from_iterable(tags))
    sets = sorted(classify(RowSet(rows), [field.ready for field in fields]), key=lambda each: (-len(each), each.min()))
    return Contents(
        sampled=len(rows),
        tags={
            name: _tag([each[name] for each in tags if name in each], scale) for name, _ in names.most_common(MAX_TAGS)
        },
        other_tags=max(0, len(names) - MAX_TAGS),
        field_sets=[
            FieldSet([field.name for field in fields if each.min() in field.ready], round(len(each) * scale))
            for each in sets[:MAX_FIELD_SETS]
        ],
        other_field_sets=max(0, len(sets) - MAX_FIELD_SETS),
        field_bytes={field.name: field.nbytes for field in fields if field.cells},
        stuck=len(stuck),
        stuck_seconds={str(partition.ref(row)): _age(partition, row) for row in stuck[:MAX_NAMED_KEYS]},
        why=why,
    )


def _affordable(partition: Partition, share: int) -> int:
    """How many rows to look at. Rows with very many tags use up a share sooner."""
    some = _sample(partition.rows, 32)
    return max(1, min(share, len(some) * share * TAGS_PER_ROW // max(1, sum(map(len, partition.tags.read(some))))))


def _sample(rows: RowSet, wanted: int) -> Rows:
    """One row from each of `wanted` stretches. A fixed step could keep meeting the same member of each group."""
    if (count := len(rows)) <= wanted:
        return compact(list(rows))
    chance, edges = Random(0).random, (stretch * count // wanted for stretch in range(wanted + 1))
    return [rows[start + int(chance() * (end - start))] for start, end in pairwise(edges)]


def _tag(values: list[Any], scale: float) -> TagSummary:
    kinds = set(map(type, values))
    if not kinds <= {type(None), bool, int, str}:
        values = list(map(_shown, values))
    # True equals 1, so the bools are counted apart.
    flags = Counter([value for value in values if type(value) is bool] if bool in kinds else ())
    counts = Counter([value for value in values if type(value) is not bool] if flags else values)
    summary = TagSummary(rows=round(len(values) * scale), distinct=len(counts) + len(flags))
    if summary.distinct > MAX_VALUES and (numbers := sorted(each for each in counts if type(each) in (int, float))):
        ranks = list(accumulate(map(counts.pop, numbers)))
        summary.min, summary.median, summary.max = numbers[0], numbers[bisect(ranks, ranks[-1] // 2)], numbers[-1]
    common = nlargest(MAX_VALUES, chain(flags.items(), counts.items()), key=itemgetter(1))
    summary.values = [TagValue(_cut(value), round(count * scale)) for value, count in common]
    return summary


def _shown(value: Any) -> Any:
    """As something that JSON can hold. Only clients can open an object."""
    value = visible(value)
    if type(value) is float and not math.isfinite(value):
        return str(value)
    return value if type(value) in PLAIN_TYPES else "<object>"


def _cut(value: Any) -> Any:
    return value[: MAX_TEXT_CHARS - 3] + "..." if type(value) is str and len(value) > MAX_TEXT_CHARS else value


def _age(partition: Partition, row: int) -> int:
    return int(partition.context.now) - partition.moves.since(row)


def _stuck(partition: Partition, rows: Sequence[int]) -> tuple[list[int], list[str]]:
    """Those of these keyed rows that are stuck, the longest first, and what to say about them."""
    if not rows:
        return [], []
    moves, rows = partition.moves, sorted(rows, key=partition.moves.since)
    due = int(partition.context.now) - STUCK_SECONDS
    stuck = moves.passed(rows[: bisect(rows, due, key=moves.since)], partition.tags)
    scope = f"of the oldest {len(rows):,} keys, " if len(rows) < len(partition.by_key) else ""
    if not stuck:
        quiet = format_duration(partition.context.now - max(moves.latest, moves.since(rows[-1])))
        summary = f"{scope}no key has been stuck for a minute; a key last came, went or changed its tags {quiet} ago"
        return [], [summary, f"the longest wait: {why_key(partition, rows[0])}"]
    lines = [f"{scope}{len(stuck):,} {'key is' if len(stuck) == 1 else 'keys are'} stuck"]
    lines += [why_key(partition, row) for row in stuck[:MAX_NAMED_KEYS]]
    if len(stuck) > MAX_NAMED_KEYS:
        lines.append(f"and {len(stuck) - MAX_NAMED_KEYS:,} more")
    return stuck, lines


def why_key(partition: Partition, row: int) -> str:
    age = format_duration(seconds) if (seconds := _age(partition, row)) else "under 1 s"
    [tags], passed = partition.tags.read([row]), partition.moves.passed([row], partition.tags)
    text = f"{partition.label(row)} has had {'the same' if tags else 'no'} tags for {age}"
    text += ", while others moved on" if passed else ", and no key like it has passed it"
    return f"{text}: {_listed(tags)}" if tags else text


def _listed(tags: Tags) -> str:
    shown = [f"{name}={_cut(_shown(value))!r}" for name, value in islice(tags.items(), MAX_TAGS)]
    return ", ".join(shown) + (f" and {len(tags) - MAX_TAGS} more" if len(tags) > MAX_TAGS else "")

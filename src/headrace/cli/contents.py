"""How `status` shows a partition that has no tasks: by its tags and its fields."""

from __future__ import annotations

import textwrap

from headrace.cli.text import many, plain, table
from headrace.protocol.status import Contents, FieldSet, PartitionStatus, TagSummary
from headrace.settings import format_bytes, format_duration

LIST_CHARS = 90  # a longer list goes on in the next line
COMMON_VALUES = 3  # that are shown of a tag with many
FIELDS_IN_ONE_COLUMN = 8  # more get two: a trainer's rows have some 25 fields, and `top` has one screen


def describe_contents(partition: PartitionStatus, contents: Contents) -> list[str]:
    lines = []
    if contents.stuck:
        longest = format_duration(max(contents.stuck_seconds.values()))
        lines.append(
            f"{many(contents.stuck, 'key')} stuck for up to {longest} while others moved on; see `headrace why`"
        )
    if contents.sampled < partition.rows:
        lines.append(f"rows by tag and by set of fields are estimated from a sample of {contents.sampled:,}")
    if contents.tags:
        rows = [row for name, tag in contents.tags.items() for row in _wrapped((name, f"{tag.rows:,}"), _values(tag))]
        lines += table([("TAG", "ROWS", "VALUES (ROWS)"), *rows], "<><")
    if contents.other_tags:
        lines.append(f"and {many(contents.other_tags, 'rarer tag')}")
    if contents.field_bytes:
        lines += ["", *_field_sets(contents)] if lines else _field_sets(contents)
        lines += ["", *_fields(partition, contents)]
    return lines


def _wrapped(first: tuple[str, ...], text: str) -> list[tuple[str, ...]]:
    head, *rest = textwrap.wrap(plain(text), LIST_CHARS, break_on_hyphens=False) or [""]
    return [(*first, head), *((*[""] * len(first), line) for line in rest)]


def _value(value: object) -> str:
    return f"{value:.6g}" if type(value) is float else repr(value)


def _values(tag: TagSummary) -> str:
    if tag.min is None and len(tag.values) == tag.distinct:
        values = tag.values
        if all(type(each.value) in (int, float) for each in values):
            values = sorted(values, key=lambda each: float(each.value or 0))
        return ", ".join(f"{_value(each.value)} ({each.rows:,})" for each in values)
    common = ", ".join(f"{_value(each.value)} ({each.rows:,})" for each in tag.values[:COMMON_VALUES])
    if tag.min is None:
        return f"{tag.distinct:,} different, such as {common}"
    return f"{_value(tag.min)} to {_value(tag.max)}, median {_value(tag.median)}" + (f"; {common}" if common else "")


def _field_sets(contents: Contents) -> list[str]:
    """Stages add fields, so a set is usually the one before it and a few more."""
    rows, before = [], FieldSet([], 0)
    for each in sorted(contents.field_sets, key=lambda each: len(each.fields)):
        text = ", ".join(each.fields) or "none"
        if before.fields and (earlier := set(before.fields)) <= set(each.fields):
            text = "those above, and " + ", ".join(name for name in each.fields if name not in earlier)
        rows += _wrapped((f"{each.rows:,}",), text)
        before = each
    lines = table([("ROWS", "HAVE THESE FIELDS"), *rows], "><")
    return lines + ([f"and {many(contents.other_field_sets, 'rarer set')}"] if contents.other_field_sets else [])


def _fields(partition: PartitionStatus, contents: Contents) -> list[str]:
    largest = sorted(contents.field_bytes.items(), key=lambda item: -item[1])
    cells = [(name, f"{partition.fields.get(name, 0):,}", format_bytes(nbytes)) for name, nbytes in largest]
    height = (len(cells) + 1) // 2 if len(cells) > FIELDS_IN_ONE_COLUMN else len(cells)
    columns = [[("FIELD", "ROWS", "BYTES"), *cells[start : start + height]] for start in range(0, len(cells), height)]
    columns[-1] += [("", "", "")] * (height + 1 - len(columns[-1]))
    return table([[cell for part in row for cell in (*part, "")] for row in zip(*columns)], "<>><" * len(columns))

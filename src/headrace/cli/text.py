"""Names, tags and values come from users and from models, so none of them may act on a terminal."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from unicodedata import combining, east_asian_width

from headrace.errors import InvalidArgument


class BadQuery(InvalidArgument):
    """Its message keeps its lines, since one of them points at the mistake in another."""


def plain(text: object) -> str:
    """One line, with control, bidirectional and other unprintable characters written as Python escapes."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in str(text))


def tell(*lines: object) -> None:
    """For remarks, which stay out of the output that scripts read."""
    print("headrace: " + "\n  ".join(map(plain, lines)), file=sys.stderr, flush=True)


def many(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def rate(per_second: float) -> str:
    return f"{per_second:,.{0 if per_second >= 100 or not per_second else 1 if per_second >= 1 else 2}f}"


def _width(text: str) -> int:
    return sum(0 if combining(char) else 2 if east_asian_width(char) in "WF" else 1 for char in text)


def table(rows: Sequence[Sequence[object]], align: str) -> list[str]:
    """`align` has a < or a > for each column."""
    cells = [[plain(cell) for cell in row] for row in rows]
    widths = [max(map(_width, column)) for column in zip(*cells)]

    def padded(cell: str, width: int, side: str) -> str:
        gap = " " * (width - _width(cell))
        return cell + gap if side == "<" else gap + cell

    return ["  ".join(map(padded, row, widths, align)).rstrip() for row in cells]

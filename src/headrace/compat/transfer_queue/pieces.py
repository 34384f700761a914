"""What both metadata classes do when they are cut and joined."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from copy import deepcopy
from itertools import pairwise
from typing import Any

from headrace.compat.transfer_queue.values import same
from headrace.errors import InvalidArgument
from headrace.protocol.tags import PLAIN_TYPES


def copy_of(info: Any) -> Any:
    """A deep copy, at a tenth of the cost for the usual dict of scalars."""
    return dict(info) if type(info) is dict and PLAIN_TYPES.issuperset(map(type, info.values())) else deepcopy(info)


def chunk_ranges(count: int, chunks: int) -> list[range]:
    if chunks < 1:
        raise InvalidArgument(f"chunks must be at least 1, not {chunks}")
    each, extra = divmod(count, chunks)
    return [range(*ends) for ends in pairwise(chunk * each + min(chunk, extra) for chunk in range(chunks + 1))]


def united(infos: Iterable[Mapping[str, Any] | None]) -> dict[str, Any]:
    merged: dict[str, Any] = {}
    for info in infos:
        for key, value in (info or {}).items():
            if not same(merged.setdefault(key, value), value):
                raise InvalidArgument(f"the pieces have conflicting values for extra_info[{key!r}]")
    return merged

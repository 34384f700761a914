"""What a topic's clients share during one step. Each appends rows, so none can overwrite another's."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from headrace.client.partition import Partition


class Notes:
    def __init__(self, partition: Partition) -> None:
        self._partition = partition

    def _add(self, kind: str, **note: Any) -> int:
        return self._partition.put(None, tags=[{"kind": kind, **note}])[0]

    def _all(self, kind: str) -> dict[Any, dict[str, Any]]:
        return self._partition.list({"kind": kind})

    def clear(self) -> None:
        self._partition.clear()

    def add_metrics(self, values: Mapping[str, Any], cumulate: bool = False) -> None:
        self._add("metrics", values=dict(values), cumulate=bool(cumulate))

    def metrics(self) -> dict[str, Any]:
        metrics: dict[str, Any] = {}
        for note in self._all("metrics").values():
            for key, value in note["values"].items():
                metrics[key] = _as_list(metrics.get(key, [])) + _as_list(value) if note["cumulate"] else value
        return metrics

    def add_time(self, call: str, seconds: float) -> None:
        self._add("time", call=call, seconds=seconds)

    def timings(self) -> dict[str, float]:
        notes = self._all("time").values()
        return {call: sum((note["seconds"] for note in notes if note["call"] == call), 0.0) for call in ("put", "get")}

    def reserve(self, count: int) -> int:
        """Returns how many rows were reserved before these."""
        mine = self._add("reservation", count=count)
        return sum(note["count"] for row, note in self._all("reservation").items() if row < mine)


def _as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, (list, tuple)) else [value]

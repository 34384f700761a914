"""Rewrites the records of format 1 as those of format 2. It works on plain values, and shares no class with the rest.

Format 1 names a fact by a class of that release, and leaves out no field. Its snapshot has a record for each row.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from msgspec.msgpack import decode, encode

_MAX_RUN_ROWS = 4096
_PRESENT, _SET_ASIDE, _DROPPED, _DELETED = range(4)

_RENAMED = {
    "Configured": "configure", "CellsClosed": "close cells", "Erased": "erase", "Tagged": "tag", "Succeeded": "replace",
    "Finished": "finish", "Unfinished": "unfinish", "Removed": "remove", "Regenerated": "regenerate",
    "SetAside": "set aside", "GroupsClosed": "close groups", "GroupsForbidden": "forbid groups",
    "DeadlineSet": "deadline", "FilterEnded": "end filter", "Sealed": "seal", "Cleared": "clear", "Advanced": "advance",
    "DealingEnded": "end series", "WentOn": "skip batch", "Dissolved": "discard series", "Leased": "lease",
    "Unleased": "return", "SessionOpened": "open session", "SessionClosed": "close session",
    "StoreJoined": "join store", "BlobsLost": "lose blobs", "Copied": "copy blob", "Loaded": "load",
}  # fmt: skip
_RESHAPED: dict[str, Callable[..., list[Any]]] = {
    "Added": lambda name, first, new, write, *rest: [
        *("add", name, first, new["count"], new.get("repeat", 1), write),
        *map(new.get, ("keys", "tags", "groups", "version")),
        *rest,
    ],
    "Wrote": lambda name, rows, *rest: ["write", name, [row if row >= 0 else -2 for row in rows], *rest],
    "Evicted": lambda name, rows: ["remove", name, rows, "evicted", [], True],
    "Enrolled": lambda name, groups: ["policy", name, "quota", "enroll", groups],
    "StepClosed": lambda name, task: ["policy", name, "quota", "close", task],
    "Dealt": lambda *terms: ["reserve batch", *terms[:-1], [plan[:3] for plan in terms[-1]]],
    "Answered": lambda session, slot, call, done: ["answer", session, slot, call, done and done[1:]],
}
FACTS = frozenset({*_RENAMED, *_RESHAPED})


def is_facts(record: bytes) -> bool:
    """A record is a list of facts, each a list that begins with its name. Those of format 2 are in lower case."""
    at = {0xDC: 3, 0xDD: 5}.get(record[0], 1) + 2
    return record[at : at + 1].isupper()


def upgrade_facts(record: bytes) -> bytes:
    facts = decode(record)
    return encode([[_RENAMED[kind], *rest] if kind in _RENAMED else _RESHAPED[kind](*rest) for kind, *rest in facts])


def upgrade_snapshot(data: bytes) -> bytes:
    old = {"sessions": [], "stores": [], "loaded_at": 0} | decode(data)
    for session in old["sessions"]:
        session["last"] = {slot: (call, done and done[1:]) for slot, (call, done) in session["last"].items()}
    return encode(old | {"format": 2, "partitions": list(map(_partition, old["partitions"]))})


def _runs(entries: Iterable[tuple[Any, ...]]) -> list[list[Any]]:
    """Joins (row, *values) into [start, stop, *values]."""
    found: list[list[Any]] = []
    for row, *values in sorted(entries, key=lambda entry: entry[0]):
        if found and found[-1][1:] == [row, *values] and row - found[-1][0] < _MAX_RUN_ROWS:
            found[-1][1] += 1
        else:
            found.append([row, row + 1, *values])
    return found


_ROW = [
    "id",
    "key",
    "tags",
    "done",
    "stamp",
    "first_fields",
    "first_version",
    "first_tags",
    "emitted",
    "state",
    "heirs",
    "tries",
]
_ROW_DEFAULTS = {"first_version": None, "first_tags": None, "emitted": False, "state": _PRESENT, "heirs": 0, "tries": 0}


def _partition(old: dict[str, Any]) -> dict[str, Any]:
    rows: list[dict[str, Any]] = [_ROW_DEFAULTS | dict(zip(_ROW, row)) for row in old["rows"]]
    present = [row for row in rows if row["state"] <= _SET_ASIDE]
    sets, fields, groups = old["sets"], {field["name"]: field for field in old["fields"]}, old["groups"]
    names = [[old["fields"][at]["name"] for at in each if at < len(fields)] for each in sets]

    def where(test: Callable[[dict[str, Any]], object], among: list[dict[str, Any]] = rows) -> list[list[Any]]:
        return _runs((row["id"],) for row in among if test(row))

    def policy(name: str, state: Any, by_id: Iterable[tuple[int, int]] = ()) -> dict[str, Any]:
        return {"name": name, "state": state, "by_id": list(by_id)}

    return old | {
        "rows": where(bool, present),
        "aside": where(lambda row: row["state"] == _SET_ASIDE),
        "removed": where(lambda row: row["state"] >= _DROPPED),
        "deleted": where(lambda row: row["state"] == _DELETED),
        "emitted": where(lambda row: row["emitted"]),
        "replaced": [
            (name, row["id"], row["id"] + 1)
            for row in rows
            for name in ([None] if row["heirs"] is None else names[row["heirs"]])
        ],
        "keys": [(row["id"], row["key"]) for row in rows if row["key"] is not None],
        "origins": _runs((row["id"], names[row["first_fields"]], row["first_version"]) for row in rows),
        "stamps": _runs((row["id"], row["stamp"]) for row in rows if row["stamp"] is not None),
        "tags": [
            (row["id"], row["id"] + 1, [row["tags"]], None if row["first_tags"] is None else [row["first_tags"]])
            for row in rows
            if row["tags"] or row["first_tags"]
        ],
        "fields": [_field(fields[name]) for name in old["written"]],
        "tasks": [
            _task(task, where(lambda row: at in sets[row["done"]], present), old["filter_ended"])  # noqa: B023
            for at, task in enumerate(old["tasks"])
        ],
        "groups": [(number, name, arrived, closed) for number, name, _, arrived, closed, *_ in groups],
        "members": _runs((row, group[0]) for group in groups for row in group[2]),
        "deadlines": [(group[0], group[7]) for group in groups if group[7] is not None],
        "forbidden": [(name, rest) for name, *rest in old["forbidden"]],
        "closed_idle": False,
        "policies": [
            policy("gate", old["admitted"], ((group[0], 1) for group in groups if group[5])),
            policy("quota", (old["step"], old["closed_step"]), ((g[0], g[6]) for g in groups if g[6] is not None)),
            policy("group_timeout", None, ((group[0], 1) for group in groups if group[5])),
            policy("ratio", old["owed"]),
            policy("max_tries", None, ((r["id"], r["tries"]) for r in rows if r["tries"] and r["state"] == _PRESENT)),
        ],
    }


def _field(old: dict[str, Any]) -> dict[str, Any]:
    heads, tails = {}, []
    for row, chunk, position in zip(
        old.get("rows", ()), old.get("chunk_of", ()), old.get("position_of", ()), strict=True
    ):
        if row in heads:
            tails.append((row, chunk, position))
        else:
            heads[row] = (row, chunk, row - position, 1)
    return {
        "name": old["name"],
        "families": [old["form"]],
        "cells": _runs(heads.values()),
        "tails": tails,
        "chunks": old.get("chunks", []),
        "open": _runs((row,) for row in old.get("open", ())),
    }


def _task(old: dict[str, Any], done: list[list[Any]], filter_ended: list[str]) -> dict[str, Any]:
    def batch(index: int, peers: int, keep: bool, retired: bool, shares: list[Any]) -> list[Any]:
        shards = [(plan[:3], held, version, plan[3], had) for plan, held, version, had in shares]
        return [index, peers, keep, {}, retired, shards]

    return old | {
        "done": done,
        "uses": list(old["uses"].items()),
        "reads": [],
        "filter_ended": old["name"] in filter_ended,
        "series": [d | {"name": d["ticket"], "batches": [batch(*each) for each in d["deals"]]} for d in old["dealers"]],
        "leases": [
            each | {"terms": ["lease", *each["terms"][1:]], "fillers": each["masked"]} for each in old["leases"]
        ],
    }

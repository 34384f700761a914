"""Which release of TransferQueue the drop-in behaves like, and every way in which the releases differ here."""

from __future__ import annotations

import os
import re
from functools import cache
from importlib.metadata import distributions
from typing import NamedTuple

from headrace.errors import InvalidArgument

VARIABLE = "HEADRACE_TQ_VERSION"
OUR_MARK = "+headrace"  # the local version of our own distribution


class Release(NamedTuple):
    version: str
    dense_reads: bool = False  # rows of equal shape come back as a dense tensor, not a jagged one
    union_adds_rows: bool = False  # `BatchMeta.union` joins rows, not fields
    needs_every_key: bool = False  # if one key is missing, `kv_retrieve_meta` finds none and `kv_clear` clears none


_RELEASES = {
    (0, 1, 5): Release("0.1.5", dense_reads=True),
    (0, 1, 6): Release("0.1.6", dense_reads=True, union_adds_rows=True, needs_every_key=True),
    (0, 1, 7): Release("0.1.7", needs_every_key=True),
    (0, 1, 8): Release("0.1.8", needs_every_key=True),
    (0, 1, 9): Release("0.1.9"),
    (0, 1, 10): Release("0.1.10"),
    (0, 1, 11): Release("0.1.11"),
}
_OLDEST, _NEWEST = min(_RELEASES), max(_RELEASES)


def followed() -> Release:
    """The release that the variable names; else that of the original, if it is installed too; else the newest."""
    return _choose(os.environ.get(VARIABLE, ""))


@cache
def _choose(named: str) -> Release:
    if not named:
        return _installed()
    for release in _RELEASES.values():
        if release.version == named.strip():
            return release
    known = ", ".join(release.version for release in _RELEASES.values())
    raise InvalidArgument(f"{VARIABLE} must be one of {known}, not {named!r}")


def _installed() -> Release:
    """A build such as 0.1.10.dev0 counts as its release, and a version that we do not know as the nearest one."""
    for distribution in distributions(name="TransferQueue"):
        version = distribution.version or ""
        if not version.endswith(OUR_MARK) and (found := re.match(r"(\d+)\.(\d+)(?:\.(\d+))?", version)):
            major, minor, patch = map(int, found.groups("0"))
            return _RELEASES[min(max((major, minor, patch), _OLDEST), _NEWEST)]
    return _RELEASES[_NEWEST]

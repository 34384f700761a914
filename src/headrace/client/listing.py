"""Lists rows. A large partition that is listed again and again is mirrored, so that only its changes travel."""

from __future__ import annotations

from itertools import chain
from typing import Any

from headrace.client import lowlevel
from headrace.client.drivers import Operation
from headrace.client.session import Session
from headrace.protocol import commands
from headrace.protocol.replies import Changes, Listing
from headrace.protocol.tags import PLAIN_TYPES, Tags

MIRROR_FROM_ROWS = 2000
MAX_MIRRORS = 4


class Mirror:
    def __init__(self, keyed_only: bool) -> None:
        self._keyed_only = keyed_only
        self.cursor: lowlevel.Cursor | None = None
        self.plain = True  # else a caller could change a tag's value under us, and the mirror is given up
        self._labels: dict[int, int | str] = {}
        self._tags: dict[Any, Tags] = {}

    def follow(self, changes: Changes) -> dict[Any, Tags]:
        """Returns a listing that is the caller's own."""
        if changes.removed is None:
            self._labels, self._tags = {}, {}
        for row in changes.removed or ():
            if row in self._labels:
                del self._tags[self._labels.pop(row)]
        for row, key, tags in zip(changes.rows, changes.keys, changes.tags):
            if key is not None or not self._keyed_only:
                label = self._labels[row] = row if key is None else key
                self._tags[label] = tags
        self.cursor, listing = changes.cursor, self._tags
        if not PLAIN_TYPES.issuperset(map(type, chain.from_iterable(map(dict.values, changes.tags)))):
            self.plain, self._labels, self._tags = False, {}, {}
            return listing
        return dict(zip(listing, map(dict.copy, listing.values())))


def list_all(session: Session, partition: str, keyed_only: bool = False) -> Operation[dict[Any, Tags] | None]:
    """None if there is no such partition."""
    name = (partition, keyed_only)
    mirror: Mirror | None = session.mirrors.pop(name, None)  # so that no other thread has it meanwhile
    if mirror is not None and mirror.plain:
        changes = yield from lowlevel.changed_rows(session, partition, mirror.cursor)
        listing = None if changes.cursor is None else mirror.follow(changes)
    else:
        reply = yield from session.call(commands.List(partition=partition, keyed_only=keyed_only), Listing)
        listing = reply.partitions.get(partition)
    if listing is not None and len(listing) >= MIRROR_FROM_ROWS:
        session.mirrors[name] = mirror or Mirror(keyed_only)
        for old in list(session.mirrors)[:-MAX_MIRRORS]:
            session.mirrors.pop(old, None)
    return listing

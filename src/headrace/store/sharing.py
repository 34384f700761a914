"""Stores repeated bytes once. A blob *links* to bytes that another has, which then stay for as long as the link does.

This is a layer above the store, which knows no links: to it, linked bytes are trimmed. A link always points at real
bytes, never at another link.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from itertools import islice

import msgspec

from headrace.errors import CorruptData
from headrace.protocol.framing import pairs, triples
from headrace.protocol.replies import Outline
from headrace.settings import KIB
from headrace.store.arena import ALIGNMENT
from headrace.store.blobs import Blob, Missing, Store
from headrace.store.holds import Holds
from headrace.store.matching import Link, Matcher

# Less than both of these is not worth the pieces that every read would then have to collect.
WORTHWHILE_BYTES, WORTHWHILE_SHARE = 64 * KIB, 1 / 4
SIFTED_AT_ONCE = 32  # buffers, at about a microsecond each
_LOST = 0  # the source of a link whose bytes a restart did not find
_decode_notes = msgspec.msgpack.Decoder(tuple[list[int], list[Link]]).decode


class Sharing:
    def __init__(self, store: Store) -> None:
        self._store, self._matcher = store, Matcher(store)
        self.saved = 0  # linked bytes, less those that only links keep
        self._buffers: dict[int, list[int]] = {}  # each blob's (offset, size) pairs, as its writer gave them
        self._links: dict[int, list[Link]] = {}  # in order
        self._lent: dict[int, Holds] = {}
        self._freed: set[int] = set()  # blobs that only links keep
        self._damage: dict[int, str] = {}
        if store.backend is not None:
            self._restore(store.backend.notes())

    @property
    def lenders(self) -> Collection[int]:
        return self._lent

    @property
    def borrowers(self) -> Collection[int]:
        return self._links

    def share(self, blob: Blob, buffers: list[int]) -> Iterator[None]:
        """Long work, in slices. The blob must be complete. `buffers` are (offset, size) pairs, each within one cell."""
        if blob.id in self._buffers or self.is_gone(blob):
            return
        self._buffers[blob.id] = buffers
        remaining = _in_order(buffers, blob.size)
        while not self.is_gone(blob) and (some := list(islice(remaining, SIFTED_AT_ONCE))):
            for offset, size in self._matcher.sift(blob, some):
                with suppress(Missing):  # its row, or a source's, went meanwhile
                    links = yield from self._matcher.match(blob, offset, size)
                    same = links[-1].offset + links[-1].size - offset if links else 0
                    if same >= WORTHWHILE_BYTES or same >= WORTHWHILE_SHARE * size:
                        self._link(blob, links, same)
                yield
            yield

    def is_gone(self, blob: Blob) -> bool:
        return blob.freed or blob.id in self._freed

    def sources(self, blob: int) -> set[Blob]:
        return {self._store.blobs[link.source] for link in self._links.get(blob, ()) if link.source != _LOST}

    def translate(self, spans: list[int]) -> list[int]:
        """The same (blob, offset, size) triples, with each link followed."""
        if self._links.keys().isdisjoint(spans[::3]):
            return spans
        found: list[int] = []
        for blob, offset, size in triples(spans):
            end = offset + size
            if links := self._links.get(blob):
                index = bisect_left(links, (offset + 1,)) or 1
                while index <= len(links) and offset < end:
                    start, length, source, at = links[index - 1]
                    if start >= end:
                        break
                    if start > offset:
                        found += (blob, offset, start - offset)
                        offset = start
                    if (stop := start + length) > offset:
                        if source == _LOST:
                            raise CorruptData(self._damage[blob])
                        found += (source, at + offset - start, (stop if stop < end else end) - offset)
                        offset = stop
                    index += 1
            if offset < end:
                found += (blob, offset, end - offset)
        return found

    def outline(self, blob: Blob) -> Outline:
        """For a copy, which gets linked bytes like any others."""
        own = [(start, min(size, blob.size - start)) for start, size, _ in blob.pieces if start < blob.size]
        if (holds := self._lent.get(blob.id)) is not None:
            own = [span for each in own for span in pairs(holds.unreleased(*each))]
        live = sorted([*own, *(link[:2] for link in self._links.get(blob.id, ()))])
        return Outline(blob.id, blob.size, [number for span in live for number in span], self._buffers.get(blob.id, []))

    def trim(self, blob: int, ranges: Sequence[int]) -> None:
        if links := self._links.get(blob):
            for offset, size in pairs(ranges):
                first, last = bisect_left(links, (offset,)), bisect_left(links, (offset + size,))
                if first < last and links[last - 1].offset + links[last - 1].size > offset + size:
                    last -= 1
                ended, links[first:last] = links[first:last], []
                self._unlink(ended)
        if (holds := self._lent.get(blob)) is not None:
            self.saved += holds.kept
            ranges = [number for span in pairs(ranges) for number in holds.release(*span)]
            self.saved -= holds.kept
        self._store.trim(blob, ranges)

    def free(self, blob: int) -> None:
        self._buffers.pop(blob, None)
        self._damage.pop(blob, None)
        self._unlink(self._links.pop(blob, ()))
        if blob in self._lent:
            self._freed.add(blob)
            self.trim(blob, [0, self._store.blobs[blob].size + ALIGNMENT])
        else:
            self._freed.discard(blob)
            self._matcher.forget(blob)
            self._store.free(blob)

    def _link(self, blob: Blob, links: list[Link], size: int) -> None:
        store = self._store
        if self.is_gone(blob):
            raise Missing
        store.extents(blob, links[0].offset, size)
        store.resolve([(link.source, link.at, link.size) for link in links])
        self._links.setdefault(blob.id, []).extend(links)
        for link in links:
            self._borrow(link)
            store.touch(link.source)
        store.trim(blob.id, [links[0].offset, size])

    def _borrow(self, link: Link) -> None:
        if link.source not in self._lent:
            self._lent[link.source] = Holds()
        self._lent[link.source].hold(link.at, link.size)
        self.saved += link.size

    def _unlink(self, links: Sequence[Link]) -> None:
        for _, size, source, at in links:
            if source != _LOST:
                holds = self._lent[source]
                free = holds.unhold(at, size)
                self.saved += sum(free[1::2]) - size
                if not holds:
                    del self._lent[source]
                if not holds and source in self._freed:
                    self.free(source)
                elif free:
                    self._store.trim(source, free)

    # Through a restart

    def notes(self, blob: int) -> bytes:
        """What a backend must keep beside the blob's bytes."""
        buffers = self._buffers.get(blob)
        return msgspec.msgpack.encode((buffers, self._links.get(blob, []))) if buffers else b""

    def _restore(self, notes: dict[int, bytes | CorruptData]) -> None:
        store = self._store
        for blob, note in notes.items():
            if isinstance(note, CorruptData):
                self._links[blob], self._damage[blob] = [Link(0, store.blobs[blob].size, _LOST, 0)], str(note)
            else:
                self._buffers[blob], self._links[blob] = _decode_notes(note)
            store.trim(blob, [number for link in self._links[blob] for number in link[:2]])
        for blob, links in self._links.items():
            for at, link in enumerate(links):
                try:
                    store.resolve([(link.source, link.at, link.size)])
                except Missing:  # no loss, if the link's row has gone too
                    links[at] = link._replace(source=_LOST)
                    why = (
                        f"blob {blob:016x} shares bytes with blob {link.source:016x}, whose file is missing or damaged"
                    )
                    self._damage.setdefault(blob, why)
                else:
                    self._borrow(link)


def _in_order(buffers: list[int], limit: int) -> Iterator[tuple[int, int]]:
    """They come from a client, and are only hints. So those that overlap, or lie outside the blob, are left out."""
    end = 0
    for offset, size in pairs(buffers):
        if end <= offset < offset + size <= limit:
            yield offset, size
            end = offset + size

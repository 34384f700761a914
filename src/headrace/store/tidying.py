"""Gives back the space of deleted blobs, on a thread of its own.

An empty pack is removed. Dead records become holes where the file system has them, and a pack that is mostly waste
all the same is moved out, record by record. A record goes from its old place only once its copy is flushed.
"""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from headrace.settings import MIB
from headrace.store.catalog import Catalog, Place
from headrace.store.mapping import PAGE
from headrace.store.packs import Lane, Pack
from headrace.store.records import Record

log = logging.getLogger("headrace")

TURN_SECONDS = 0.25
QUIET_SECONDS = 0.5  # a pack in use is left alone, or a reader who keeps up would cause a file for each put
MOVE_BYTES = 16 * MIB  # between flushes
OPEN_WASTE_BYTES = MIB  # less is no reason to give up a pack that has room


class Tidier:
    def __init__(self, catalog: Catalog, lanes: list[Lane], for_moves: Lane, confirm: Callable[[], None]) -> None:
        self._catalog, self._lanes, self._for_moves, self._confirm = catalog, [*lanes, for_moves], for_moves, confirm
        self._busy, self._stopped = threading.Lock(), threading.Event()
        self._untidy: set[Pack] = set(catalog.packs)
        self._seen: set[Pack] = set(catalog.packs)

    def start(self) -> None:
        threading.Thread(target=self._run, daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()
        with self._busy:
            self._turn(urgent=True)

    def _run(self) -> None:
        while not self._stopped.wait(TURN_SECONDS):
            self.tidy(urgent=False)

    def tidy(self, urgent: bool) -> None:
        """`urgent` is for a full disk: nothing is left for later, and less waste is worth a move."""
        with self._busy:
            if not self._stopped.is_set():
                self._turn(urgent)

    def _turn(self, urgent: bool) -> None:
        quiet_since = time.monotonic() - QUIET_SECONDS
        self._note_deaths()
        for lane in self._lanes:
            if (pack := lane.pack) is None:
                continue
            spent = not pack.records or pack.waste > max(pack.live, OPEN_WASTE_BYTES)
            if (urgent and pack.waste) or self._stopped.is_set() or (spent and pack.written_at < quiet_since):
                lane.seal()
        packs = self._catalog.packs.copy()
        self._untidy |= packs if urgent else packs - self._seen
        self._seen = packs
        due = [pack for pack in self._untidy if pack.is_sealed or pack.written_at < quiet_since]
        for pack in due:
            with suppress(OSError):  # it is tried again when the disk is full, and by the next process
                self._shrink(pack)
        for pack in sorted((pack for pack in due if pack.is_sealed), key=lambda pack: pack.live):
            if urgent or pack.freed_at < quiet_since:  # otherwise the rest may be about to go too
                self._untidy.discard(pack)
                if pack.records and pack.waste > (pack.live // 8 + PAGE if urgent else pack.live):
                    try:
                        self._move_out(pack)
                    except OSError as error:
                        log.info("cannot rewrite %s: %s", pack.path, error.strerror)

    def _note_deaths(self) -> None:
        dead, now = self._catalog.dead, time.monotonic()
        for _ in range(len(dead)):
            pack, record = dead.popleft()
            pack.drop(record)
            pack.unburied.append(record)
            pack.freed_at = now
            self._untidy.add(pack)

    def _shrink(self, pack: Pack) -> None:
        self._confirm()
        if pack.is_sealed and not pack.records:
            pack.path.unlink(missing_ok=True)
            self._catalog.packs.discard(pack)
            self._untidy.discard(pack)
            return
        if pack.is_sealed:
            pack.cut_tail()
        if pack.unburied:
            pack.bury()

    def _move_out(self, pack: Pack) -> None:
        """From the end, so that the pack shrinks as the copies grow. A full disk then needs room for only one."""
        while pack.records and not self._stopped.is_set():
            copies = self._copy_last(pack)
            try:
                for _, (target, copy) in copies:
                    target.flush(copy.end)
            except OSError:
                self._catalog.dead.extend(place for _, place in copies)
                raise
            for record, place in copies:
                if self._catalog.move(record, place):
                    pack.drop(record)
            self._note_deaths()
            self._shrink(pack)

    def _copy_last(self, pack: Pack) -> list[tuple[Record, Place]]:
        """At least one record, and as many more as make a batch and fit on the disk."""
        copies: list[tuple[Record, Place]] = []
        with pack.path.open("rb", buffering=0) as file:
            for record in reversed(pack.records.values()):
                copy = replace(record, moves=record.moves + 1)
                try:
                    copies.append((record, (self._for_moves.append(copy, pack.body_of(record, file.fileno())), copy)))
                except OSError:
                    if not copies:
                        raise
                    break
                if pack.end - record.start >= MOVE_BYTES:
                    break
        return copies

"""What all the tables of one ledger share."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import deque

from headrace.ledger.table.blobs import Blobs
from headrace.ledger.table.facts import Fact
from headrace.ledger.table.past import Past
from headrace.ledger.table.timers import Timers
from headrace.ledger.table.totals import Totals
from headrace.protocol.status import Event

HISTORY_EVENTS = 20_000
HISTORY_IDS = 200_000  # so that large, scattered batches make the history shorter, not larger


class History:
    def __init__(self) -> None:
        self.events: deque[Event] = deque()
        self.noted = 0  # forgotten ones included
        self._ids = 0

    def add(self, event: Event) -> None:
        events = self.events
        events.append(event)
        self.noted += 1
        if type(event.rows) is not range:
            self._ids += len(event.rows)
        while len(events) > HISTORY_EVENTS or (self._ids > HISTORY_IDS and len(events) > 1):
            if type(rows := events.popleft().rows) is not range:
                self._ids -= len(rows)


class Context(ABC):
    def __init__(self, now: float) -> None:
        self.now = now
        self.next_row = 0
        self.blobs = Blobs()
        self.past = Past(self.blobs)
        self.timers = Timers()
        self.history = History()
        self.totals = Totals()

    @abstractmethod
    def record(self, fact: Fact) -> None:
        """Applies a fact, and keeps it for the journal."""

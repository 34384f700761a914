"""Drives a bare ledger, with a stand-in for the stores in which every byte names the cell that it belongs to."""

import itertools

import msgspec

from headrace.ledger import Caller, Ledger
from headrace.protocol.cells import MIXED, TENSOR, VARIES, Column, Form, Write
from headrace.protocol.framing import pairs, triples
from headrace.protocol.replies import AnyReply
from headrace.protocol.status import StoreStatus

TOKENS = Form(TENSOR, "uint8", (VARIES,), listed=True)


def received(effects):
    """The replies as clients would get them."""
    decode = msgspec.msgpack.Decoder(AnyReply).decode
    return [(caller, decode(msgspec.msgpack.encode(reply))) for caller, reply in effects.replies]


def store_status(number, capacity=2**40):
    return StoreStatus(id=number, address=f"host{number}:1", capacity_bytes=capacity, ceiling_bytes=2 * capacity)


class Shelves:
    def __init__(self, first_blob=1):
        self.stores = {}  # store: {blob: [value of each byte, or None once trimmed]}
        self._blobs = itertools.count(first_blob)

    def write(self, columns, stores):
        """`columns` maps each field to a tuple of values for each row."""
        described, data = [], []
        for name, cells in columns.items():
            lengths = [len(cell) for cell in cells]
            described.append(Column(name, TOKENS, lengths, lengths, len(data)))
            data += itertools.chain(*cells)
        write = Write(described, len(data))
        if data:
            write.blob, write.stores = next(self._blobs), list(stores)
            for store in stores:
                self.stores[store][write.blob] = list(data)
        return write

    def bytes_of(self, spans, homes):
        data = []
        for blob, offset, size in triples(spans):
            copies = [self.stores[store].get(blob, [])[offset : offset + size] for store in homes[blob]]
            assert copies and all(len(copy) == size and None not in copy for copy in copies), "freed bytes were read"
            data += copies[0]
        return data

    def read(self, plan):
        columns = {}
        for field, spans in zip(plan.fields, plan.spans):
            data = iter(self.bytes_of(spans, plan.homes))
            cells = [tuple(itertools.islice(data, size)) for size in field.sizes]
            assert field.dims == field.sizes or field.form.kind == MIXED
            columns[field.name] = [cells[pick] for pick in field.picks] if field.picks else cells
        return columns

    def collect(self, garbage):
        for store, order in garbage.items():
            blobs = self.stores.get(store, {})
            for blob, ranges in order.ranges.items():
                for offset, size in pairs(ranges) if blob in blobs else ():
                    blobs[blob][offset : offset + size] = [None] * size
            for blob in order.blobs:
                blobs.pop(blob, None)

    def live_bytes(self, store):
        return sum(value is not None for data in self.stores[store].values() for value in data)


class Bench:
    """One store, and calls that are answered at once or not at all."""

    def __init__(self, settings=None):
        self.ledger, self.shelves, self.now = Ledger(settings), Shelves(), 0.0
        self.shelves.stores[1] = {}
        self.ledger.store_joined(store_status(1), [], 0.0)
        self._calls = itertools.count(1)
        self.late = {}  # replies to earlier calls

    def caller(self, session):
        self.ledger.attach(session, f"worker{session}", self.now)
        call = next(self._calls)
        return Caller(session, call, call)

    def call(self, command, session=1, caller=None):
        caller = caller or self.caller(session)
        self.absorb(self.ledger.handle(caller, command, self.now))
        return self.late.pop(caller, None)

    def absorb(self, effects):
        while True:
            self.late.update(received(effects))
            self.shelves.collect(effects.garbage)
            if not self.ledger.busy:
                break
            effects = self.ledger.work(self.now)
        self.ledger.validate()

    def write(self, columns):
        return self.shelves.write(columns, [1])

"""Reads: from the reply itself, from shared memory, or from several stores at once."""

from __future__ import annotations

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from headrace import columns as codec
from headrace.client import memory, pins
from headrace.client.channel import Broken, Channel, Missed
from headrace.client.drivers import Offload, Operation, Together, importing
from headrace.client.link import Link
from headrace.client.memory import Buffer
from headrace.client.session import Session, Ticket, expect
from headrace.errors import CorruptData, StaleHandle
from headrace.protocol import commands, storage
from headrace.protocol.cells import TENSOR
from headrace.protocol.framing import triples
from headrace.protocol.replies import Delivery, Ended, Gone, Granted, Plan, Reply
from headrace.settings import KIB
from headrace.store.mapping import Mapping

ZERO_COPY_BYTES = 64 * KIB  # a smaller field is copied sooner than mapped


class Reading(NamedTuple):
    options: codec.ReadOptions
    zero_copy: bool = False


class Fetched(NamedTuple):
    plan: Plan
    values: dict[str, Any]


def get(session: Session, command: commands.Get, reading: Reading) -> Operation[Fetched]:
    def step(ticket: Ticket) -> Operation[Fetched]:
        reply, buffers = yield from _request(session, ticket, command, reading)
        return (yield from _finish(session, ticket, expect(reply, Plan), buffers, reading))

    return (yield from session.perform(step))


def take(
    session: Session, command: commands.Take, reading: Reading
) -> Operation[tuple[Granted, dict[str, Any]] | None]:
    """None at the end of the stream. If the caller never gets the rows, for whatever reason, they go back."""
    tickets: list[Ticket] = []

    def step(ticket: Ticket) -> Operation[tuple[Granted, dict[str, Any]] | None]:
        tickets[:] = [ticket]
        reply, buffers = yield from _request(session, ticket, command, reading)
        if not isinstance(reply, Granted):
            tickets.clear()
            expect(reply, Ended)
            return None
        if command.read != "values" or not reply.rows:
            return reply, {}
        plan = reply.plan
        if plan is None or not all(plan.homes.values()):
            again = commands.Get(partition=command.partition, rows=[*reply.rows], fields=command.fields)
            again.partial, again.lease = command.partial, reply.lease
            found, buffers = yield from _request(session, ticket, again, reading)
            plan = expect(found, Plan)
        return reply, (yield from _finish(session, ticket, plan, buffers, reading)).values

    while True:
        try:
            taken = yield from session.perform(step, command.timeout)
        except BaseException as error:
            for ticket in tickets:
                session.abandon(ticket, command.finish)
            # Rows that went down with their store on the way here have been dropped, so there may be others.
            if not (tickets and isinstance(error, StaleHandle)):
                raise
        else:
            if taken is not None and command.finish and taken[0].rows and not taken[0].lease:
                session.confirm(tickets[0])
            return taken


def _request(
    session: Session, ticket: Ticket, command: commands.Command, reading: Reading
) -> Operation[tuple[Reply, list[Buffer] | None]]:
    """The ledger's reply, and the bytes if it sent them along."""
    link, buffers = session.ledger, None
    channel = yield from link.acquire()
    try:
        reply = yield from session.exchange(channel, ticket, command, numpy=reading.options.numpy)
        plan = reply.plan if isinstance(reply, Granted) else reply
        if isinstance(plan, Plan) and plan.delivery is not None:
            sizes = [sum(field.sizes) for field in plan.fields]
            buffers = yield from _accept(session, ticket, link, channel, plan.delivery, sizes, reading.zero_copy)
    except BaseException:
        channel.close()
        raise
    link.release(channel)
    return reply, buffers


def _finish(
    session: Session, ticket: Ticket, plan: Plan, buffers: list[Buffer] | None, reading: Reading
) -> Operation[Fetched]:
    if buffers is None:
        buffers = yield from gather(session, ticket, plan.spans, plan.homes, reading.zero_copy)
    if not reading.options.numpy and any(cells.form.kind == TENSOR for cells in plan.fields):
        yield from importing("torch")
    decode = partial(codec.decode, plan.fields, buffers, reading.options)
    large = sum(map(len, buffers)) > memory.OFFLOAD_BYTES
    return Fetched(plan, (yield Offload(decode)) if large else decode())


def gather(
    session: Session, ticket: Ticket, spans: list[list[int]], homes: dict[int, list[int]], zero_copy: bool = False
) -> Operation[list[Buffer]]:
    """One buffer for each list of (blob, offset, size) triples."""
    sizes = [sum(each[2::3]) for each in spans]
    if not homes:
        return memory.allocate(sizes)
    own = (yield from session.targets(ticket))[0]
    sources = {blob: _source(session, stores, own, ticket.failures) for blob, stores in homes.items()}
    try:
        return (yield from _gather_from(session, ticket, spans, sizes, sources, zero_copy))
    except CorruptData as error:
        if ticket.failures + 1 >= max(map(len, homes.values())):
            raise
        raise Missed("one of the copies", str(error)) from None


def _gather_from(
    session: Session, ticket: Ticket, spans: list[list[int]], sizes: list[int], sources: dict[int, int], zero_copy: bool
) -> Operation[list[Buffer]]:
    if len(set(sources.values())) == 1:
        return (yield from _read(session, ticket, next(iter(sources.values())), spans, sizes, zero_copy))
    buffers = memory.allocate(sizes)
    wanted: dict[int, tuple[list[int], list[memoryview]]] = {}
    for each, buffer in zip(spans, buffers):
        view, at = buffer.data, 0
        for blob, offset, size in triples(each):
            asked, targets = wanted.setdefault(sources[blob], ([], []))
            asked += (blob, offset, size)
            targets.append(view[at : at + size])
            at += size
    yield Together([_read(session, ticket, store, [asked], targets) for store, (asked, targets) in wanted.items()])
    return buffers


def _source(session: Session, stores: list[int], own: int, failures: int) -> int:
    """The reader's own store if it has a copy; after a failure, each copy in turn."""
    if not failures and all(store in session.stores and session.stores[store].shared for store in (own, *stores)):
        return own  # which fetches through its backend whatever it does not hold
    up = [store for store in stores if store in session.stores and session.stores[store].up]
    if not up:
        raise Missed(
            next((session.stores[s].address for s in stores if s in session.stores), "a lost host"), "it is down"
        )
    return up[((up.index(own) if own in up else session.id) + failures) % len(up)]


def _read(
    session: Session,
    ticket: Ticket,
    store: int,
    spans: list[list[int]],
    into: list[int] | list[memoryview],
    zero_copy: bool = False,
) -> Operation[list[Buffer]]:
    link = session.link(store)
    channel = yield from link.acquire()
    try:
        reply = yield from session.exchange(channel, ticket, storage.Read(spans=spans))
        if isinstance(reply, Gone):  # overwritten or removed since the ledger answered, which will know more
            raise Missed(link.address, "it does not have the bytes")
        buffers = yield from _accept(session, ticket, link, channel, expect(reply, Delivery), into, zero_copy)
    except BaseException:
        channel.close()
        raise
    link.release(channel)
    return buffers


def _accept(
    session: Session,
    ticket: Ticket,
    link: Link,
    channel: Channel,
    delivery: Delivery,
    into: list[Any],
    zero_copy: bool,
) -> Operation[list[Buffer]]:
    """Takes a delivery into the views given, or into new buffers of the sizes given."""
    given = bool(into) and isinstance(into[0], memoryview)
    if zero_copy and delivery.extents is not None and not given:
        return (yield from _map(session, ticket, link, channel, delivery))
    buffers = [] if given else memory.allocate(into)
    targets = into if given else [buffer.data for buffer in buffers]
    if delivery.extents is None:
        yield from channel.receive_payload(targets)
        return buffers
    arena = channel.arena.mapping.view
    yield Offload(partial(memory.copy, targets, [v for each in delivery.extents for v in memory.views(arena, each)]))
    # A store that gave this reader up meanwhile has reused the pages, and has closed the channel to say so.
    if not channel.tell(storage.Unpin(pin=delivery.pin)):
        raise Broken(link.address, "it closed the connection")
    return buffers


def _map(session: Session, ticket: Ticket, link: Link, channel: Channel, delivery: Delivery) -> Operation[list[Buffer]]:
    """Copy-on-write views of the store's own pages. A field that is small, scattered or misaligned is copied."""
    pin, buffers = (yield from pins.adopt(session, link, channel, delivery.pin)), []
    for extents in delivery.extents or ():
        if len(extents) == 2 and extents[1] >= ZERO_COPY_BYTES and extents[0] % 64 == 0:
            mapping = Mapping(channel.arena.fd, extents[0], extents[1], private=True)
            mapping.memory.pin = pin  # type: ignore[attr-defined]
            buffers.append(np.frombuffer(mapping.view, np.uint8))
        else:
            buffers += memory.allocate([sum(extents[1::2])])
            copy = partial(memory.copy, [buffers[-1].data], memory.views(channel.arena.mapping.view, extents))
            if len(buffers[-1]) > memory.OFFLOAD_BYTES:
                yield Offload(copy)
            else:
                copy()
    return buffers

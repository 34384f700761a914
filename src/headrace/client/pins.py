"""Keeps a store from reusing pages while any zero-copy mapping of them lives, even after the client has closed."""

from __future__ import annotations

import os
import weakref

from headrace.client.channel import Broken, Channel
from headrace.client.drivers import Operation
from headrace.client.link import Link
from headrace.client.session import Session
from headrace.protocol import handshake, storage
from headrace.protocol.replies import Done

_pins: weakref.WeakSet[Pin] = weakref.WeakSet()


class Pin:
    """Held on a connection of its own, the keeper, which lives as long as its pins do."""

    def __init__(self, link: Link, keeper: Channel, number: int) -> None:
        self.link, self.keeper = weakref.ref(link), keeper
        weakref.finalize(self, _unpin, keeper, number).atexit = False
        _pins.add(self)


def adopt(session: Session, link: Link, channel: Channel, number: int) -> Operation[Pin]:
    """Takes over a pin from the channel that it was delivered on."""
    keeper, link.keeper = link.keeper, None
    if keeper is None or keeper.inherited or keeper.arena is not channel.arena:
        keeper = (yield from link.dial(handshake.Hello(handshake.VERSION, b"", None)))[0]
    keeper.post(storage.AdoptPin(pin=number))
    if not isinstance((yield from keeper.receive(session.decoders[0])), Done):
        raise Broken(link.address, "it has restarted")
    link.keeper = None if keeper.inherited else keeper
    return Pin(link, keeper, number)


def _unpin(keeper: Channel, number: int) -> None:
    if not keeper.inherited:
        keeper.post(storage.Unpin(pin=number))


def _share_with_child() -> None:
    """The child has the mappings too. So these pins now last until every process has closed their keeper."""
    for pin in list(_pins):
        pin.keeper.inherited = True
        if (link := pin.link()) is not None and link.keeper is pin.keeper:
            link.keeper = None


os.register_at_fork(before=_share_with_child)

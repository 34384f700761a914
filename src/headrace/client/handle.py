"""What clients, partitions and batches hold: the session closes when the last of them has gone."""

from __future__ import annotations

import weakref
from dataclasses import replace
from typing import Any

from headrace.client.session import Options, Session

MAX_SHARED = 8
_shared: dict[Options, Handle] = {}


class Handle:
    def __init__(self, options: Options) -> None:
        self.session = Session(options)
        weakref.finalize(self, self.session.close, wait=False)

    def portable_options(self) -> Options:
        """They hold the secret, so a pickled client works on any host, and is as sensitive as the secret."""
        credentials = self.session.credentials
        return replace(self.session.options, secret=credentials.secret, service=credentials.service)

    def __reduce__(self) -> tuple[Any, ...]:
        return _shared_handle, (self.portable_options(),)


def _shared_handle(options: Options) -> Handle:
    """Partitions and batches that arrive in a process share a session, which connects on first use."""
    handle = _shared.get(options)
    if handle is None or handle.session.closed:
        handle = _shared[options] = Handle(options)
        for old in list(_shared)[:-MAX_SHARED]:
            _shared.pop(old, None)
    return handle

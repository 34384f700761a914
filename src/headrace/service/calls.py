"""The latest puts, gets, lists and clears. They show what callers do who take no leases, and so have no history."""

from __future__ import annotations

from collections import deque
from itertools import islice
from typing import Any

from headrace.protocol import commands
from headrace.protocol.replies import CallList, Changes, Done, Failed, Listing, NoRoom, Opened, Plan, Reply
from headrace.protocol.status import Call

MAX_CALLS = 20_000
MAX_KEY_CHARS = 80
KINDS: dict[type, str] = {
    commands.Put: "put",
    commands.Update: "put",
    commands.Get: "get",
    commands.List: "list",
    commands.Changed: "list",
    commands.Delete: "clear",
    commands.Clear: "clear",
}


class CallLog:
    def __init__(self) -> None:
        self._calls: deque[Call] = deque(maxlen=MAX_CALLS)
        self._noted = 0
        # By session and kind. A trainer may read once in ten minutes, and its call is soon pushed out by others.
        self._latest: dict[tuple[int, str], Call] = {}

    def note(self, session: int, worker: str, command: Any, reply: Reply, began: float, ended: float) -> None:
        if type(reply) in (NoRoom, Opened):
            return  # nothing happened, and the client will send the call again
        kind = KINDS[type(command)]
        call = Call(began, ended, kind, worker, command.partition or "")
        named = getattr(command, "rows", None)
        if isinstance(named, commands.NewRows):
            named = named.keys
        if named and type(named[0]) is str:
            call.key = named[0][:MAX_KEY_CHARS]
        if type(reply) is Failed:
            call.error = reply.kind
        elif type(reply) is Plan:
            call.rows, call.nbytes = len(reply.rows), sum([sum(cells.sizes) for cells in reply.fields])
        elif type(reply) is Listing:
            call.rows = sum(map(len, reply.partitions.values()))
        elif type(reply) is Changes:
            call.rows = len(reply.rows)
        else:
            call.rows = (
                reply.count if type(reply) is Done and type(command) is not commands.Update else len(named or ())
            )
            if kind == "put" and command.write is not None:
                call.nbytes = command.write.nbytes
        self._noted += 1
        self._calls.append(call)
        self._latest[session, kind] = call

    def forget(self, session: int) -> None:
        for kind in KINDS.values():
            self._latest.pop((session, kind), None)

    def read(self, after: int) -> CallList:
        forgotten = self._noted - len(self._calls)
        after = after if after <= self._noted else 0  # a restart begins the count again
        calls = list(islice(self._calls, max(0, after - forgotten), None))
        return CallList(calls, list(self._latest.values()), self._noted, max(0, forgotten - after))

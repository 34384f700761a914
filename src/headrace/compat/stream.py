"""AReaL's push/pull stream. A message is a row, and a puller holds what it was given until it asks for more."""

from __future__ import annotations

import os
import queue
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar
from urllib.parse import quote

from headrace.client import lowlevel
from headrace.client.batch import Batch
from headrace.client.client import Client
from headrace.client.drivers import run
from headrace.client.take_request import take_request
from headrace.cluster import finding
from headrace.entry import connect
from headrace.errors import Error, InvalidArgument, LeaseLost, Timeout, Unavailable
from headrace.settings import ADDRESS_VARIABLE

__all__ = ["Empty", "EndOfStream", "Puller", "PullerStreamDataset", "Pusher"]

_TASK, _FIELD = "pull", "message"
_E = TypeVar("_E", bound="_End")


class Empty(Timeout, queue.Empty):
    """No message came in time."""


class EndOfStream(Error, EOFError):
    """The stream is finished, and no message is left for this puller."""


class _End:
    def __init__(self, experiment_name: str, trial_name: str, *, client: Client | None = None) -> None:
        for name in (experiment_name, trial_name):
            if not isinstance(name, str) or not name:
                raise InvalidArgument(f"an experiment or trial needs a name, not {name!r}")
        if client is None and not os.environ.get(ADDRESS_VARIABLE) and finding.find_default() is None:
            # `connect` would give each end a private service, and they would never meet.
            raise Unavailable(f"the stream needs a service: pass client=, set {ADDRESS_VARIABLE}, or start one on Ray")
        self._client, self._owns_client = client or connect(), client is None
        name = f"stream/{quote(experiment_name, safe='')}/{quote(trial_name, safe='')}"
        self._partition = self._client.partition(name, tasks=[_TASK])
        self._closed = False

    def _require_open(self) -> None:
        if self._closed:
            raise InvalidArgument(f"this {type(self).__name__} is closed")

    def _settle(self, failed: bool) -> None:
        """Ends whatever leases this end has."""

    def _close(self, failed: bool) -> None:
        if not self._closed:
            self._closed = True
            with suppress(Unavailable):  # without a service there is no lease
                self._settle(failed)
            if self._owns_client:
                self._client.close()

    def close(self) -> None:
        self._close(failed=False)

    def __enter__(self: _E) -> _E:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._close(failed=error is not None)


class Pusher(_End):
    """A rollout worker's end."""

    def push(self, data: Any, timeout_ms: float | None = None) -> None:
        """Returns once the service has the message, and waits while its memory is full."""
        self._require_open()
        # In a list of its own, or messages that are tensors would have to share one dtype.
        self._partition.put({_FIELD: [[data]]}, timeout=_seconds(timeout_ms))

    def finish(self) -> None:
        """Ends the stream for every pusher. Pullers still get what is in it."""
        self._require_open()
        self._partition.seal()


class _Receiver(_End):
    _given: Batch | None = None

    def _take(self, count: int | None, *, poll: bool, timeout: float | None = None) -> Batch | None:
        """A wait goes on while other pullers hold messages, as they may die. A poll ends, so all ranks see the end."""
        request = take_request(self._partition, _TASK, [_FIELD], count, min_size=1, timeout=timeout)
        return run(lowlevel.take(request, wait=not poll, wait_for_leases=not poll, survive_clear=True))

    def _acknowledge(self) -> None:
        if self._given is not None:
            with suppress(LeaseLost):  # the connection was lost meanwhile, so they will come again
                self._given.commit()
            self._given = None

    def _settle(self, failed: bool) -> None:
        if failed and self._given is not None:
            self._given.release()
        else:
            self._acknowledge()


class Puller(_Receiver):
    """A trainer rank's end, for one thread. Each message goes to one puller, whichever asks first."""

    def pull(self, timeout_ms: float | None = None) -> Any:
        """Acknowledges the last message, and waits for the next. Raises `Empty` or `EndOfStream`."""
        self._require_open()
        timeout = _seconds(timeout_ms)
        self._acknowledge()
        try:
            self._given = self._take(1, poll=False, timeout=timeout)
        except Timeout as error:
            raise Empty(str(error)) from None
        if self._given is None:
            raise EndOfStream(f"`{self._partition.name}` is finished")
        return self._given[_FIELD][0][0]


class PullerStreamDataset(_Receiver):
    """A map-style dataset whose every item is the list of samples that have arrived."""

    def __init__(
        self,
        experiment_name: str,
        trial_name: str,
        dataset_size: int,
        *,
        decode: Callable[[Any], Any] | None = None,
        max_messages: int | None = None,
        client: Client | None = None,
    ) -> None:
        if not isinstance(dataset_size, int) or dataset_size < 1:
            raise InvalidArgument(f"dataset_size counts an epoch's prompts, so it cannot be {dataset_size!r}")
        if max_messages is not None and (not isinstance(max_messages, int) or max_messages < 1):
            raise InvalidArgument(f"max_messages must be a whole number from 1, not {max_messages!r}")
        super().__init__(experiment_name, trial_name, client=client)
        self._size, self._decode, self._max_messages = dataset_size, decode, max_messages
        self._undecoded: list[Batch] = []
        self.ended = False
        """Whether indexing has found the end of the stream."""

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, index: object) -> list[Any]:
        """Acknowledges the last item, and returns what has arrived since. It never waits for a pusher."""
        self._require_open()
        if (data := sys.modules.get("torch.utils.data")) is not None and data.get_worker_info() is not None:
            raise InvalidArgument("a DataLoader's workers would acknowledge samples unseen: use num_workers=0")
        self._acknowledge()
        batch = self._take(self._max_messages, poll=True)
        self.ended = batch is None
        if not batch:
            return []
        samples: list[Any] = []
        for position, [message] in enumerate(batch[_FIELD]):
            members = message if isinstance(message, list) else [message]
            try:
                samples += members if self._decode is None else map(self._decode, members)
            except BaseException as error:
                # The bad message stays leased until `close`: it is not lost, and it does not block the others.
                bad = [position] if isinstance(error, Exception) else []
                self._undecoded.append(batch.select(bad))
                batch.select([other for other in range(len(batch)) if other not in bad]).release()
                raise
        self._given = batch
        return samples

    def _settle(self, failed: bool) -> None:
        super()._settle(failed)
        for batch in self._undecoded:
            batch.release()


def _seconds(milliseconds: float | None) -> float | None:
    if milliseconds is not None and not (isinstance(milliseconds, (int, float)) and milliseconds >= 0):
        raise InvalidArgument(f"timeout_ms must be None or at least 0, not {milliseconds!r}")
    return None if milliseconds is None else milliseconds / 1000

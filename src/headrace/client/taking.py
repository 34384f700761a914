"""The terms of a take, and the loop over takes."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from contextlib import suppress
from difflib import get_close_matches
from typing import Any, Generic, Literal, NamedTuple, TypeVar

import msgspec
from msgspec.structs import replace

from headrace.client import fetching
from headrace.client.batch import AsyncBatch, Batch, BatchOperations
from headrace.client.drivers import Operation, run, run_async
from headrace.client.fetching import Reading
from headrace.client.handle import Handle
from headrace.client.rows import Refs, conditions, listed, names
from headrace.columns import Pad, ReadOptions
from headrace.errors import Error, InvalidArgument, InvalidType, Unavailable
from headrace.protocol import commands
from headrace.protocol.options import Order, PartitionSettings, Ranks

B = TypeVar("B", bound=BatchOperations)
MAX_PAD_MULTIPLE = 2**24


def reading_for(handle: Handle, pad: Pad | bool | None, numpy: bool, zero_copy: bool) -> Reading:
    if not isinstance(pad, (Pad, bool, type(None))):
        raise InvalidType(f"pad must be True or a headrace.Pad, not {pad!r}")
    padding = Pad() if pad is True else pad or None
    if padding is not None and padding.multiple > MAX_PAD_MULTIPLE:
        raise InvalidArgument(f"a pad's multiple of {padding.multiple} is over the limit of {MAX_PAD_MULTIPLE}")
    return Reading(ReadOptions(bool(numpy), padding, handle.session.options.allow_pickle), zero_copy)


class Terms(NamedTuple):
    handle: Handle
    command: commands.Take
    settings: PartitionSettings
    reading: Reading


def terms(
    handle: Handle,
    partition: str,
    settings: PartitionSettings,
    task: str,
    fields: str | Iterable[str],
    batch_size: int | None = None,
    *,
    writes: str | Iterable[str] | None = None,
    partial: str | Iterable[str] | None = None,
    where: Mapping[str, Any] | None = None,
    whole_groups: bool = False,
    max_staleness: int | None = None,
    on_stale: Literal["drop", "regenerate", "wait"] = "drop",
    order: Order | None = None,
    rows: Refs | None = None,
    sampler: str | None = None,
    sampler_args: Mapping[str, Any] | None = None,
    groups: int | None = None,
    max_tokens: int | None = None,
    length: str | None = None,
    min_size: int | None = None,
    min_ready: int = 0,
    ranks: Ranks | None = None,
    index: int | None = None,
    micro_tokens: int | None = None,
    micro_multiple: int = 1,
    until: Literal["end", "step"] = "end",
    lease_timeout: float | None = None,
    timeout: float | None = None,
    lazy: bool = False,
    pad: Pad | bool | None = None,
    numpy: bool = False,
    zero_copy: bool = False,
    **unknown: object,
) -> Terms:
    """docs/api.md describes each argument."""
    for name in unknown:
        hint = "".join(f"; did you mean {near}=?" for near in get_close_matches(name, terms.__kwdefaults__ or (), 1))
        raise InvalidType(f"a take has no argument {name}={hint}")
    for name, value, kind in (("order", order, Order), ("ranks", ranks, Ranks)):
        if value is not None and not isinstance(value, kind):
            raise InvalidType(f"{name} must be a headrace.{kind.__name__}, not {value!r}")
    wanted, as_they_stand = names(fields, "fields"), () if partial is None else names(partial, "partial")
    try:
        args = msgspec.msgpack.encode(dict(sampler_args)) if sampler_args else b""
    except (TypeError, ValueError, OverflowError) as error:
        raise InvalidType(f"sampler_args must be a dict of plain values: {error}") from None
    command = commands.Take(
        partition=partition,
        task=task,
        fields=wanted + tuple(name for name in as_they_stand if name not in wanted),
        partial=as_they_stand,
        writes=() if writes is None else names(writes, "writes"),
        where=conditions(where),
        whole_groups=whole_groups,
        max_staleness=max_staleness,
        on_stale=on_stale,
        order=order,
        rows=None if rows is None else listed(rows, "rows"),
        sampler=sampler,
        sampler_args=args,
        batch_size=batch_size,
        groups=groups,
        max_tokens=max_tokens,
        length=length,
        min_size=min_size,
        min_ready=min_ready,
        ranks=ranks,
        index=index,
        micro_tokens=micro_tokens,
        micro_multiple=micro_multiple,
        read="nothing" if lazy else "values",
        until=until,
        lease_timeout=lease_timeout,
        timeout=timeout,
    )
    return Terms(handle, command, settings, reading_for(handle, pad, numpy, zero_copy))


def take(terms: Terms, kind: type[B]) -> Operation[B | None]:
    taken = yield from fetching.take(terms.handle.session, terms.command, terms.reading)
    if taken is None:
        return None
    granted, values = taken
    return kind(*terms, granted, values if terms.command.read == "values" and granted.rows else None)


def following(terms: Terms, batch: BatchOperations) -> Terms:
    """The terms for the batch after this one."""
    command = replace(terms.command, instance=batch._lease.instance)
    if batch.index is not None:
        command.index, command.follows = batch.index + 1, batch._lease.serial
    return terms._replace(command=command)


class StreamOperations(Generic[B]):
    def __init__(self, terms: Terms, kind: type[B]) -> None:
        self._terms, self._kind = terms, kind
        self._batch: B | None = None
        self._session = terms.handle.session.id
        self._over = False

    def _next(self) -> Operation[B | None]:
        if self._session != self._terms.handle.session.id:
            self._batch = None  # after a fork, it is the parent's to finish
        if self._batch is not None:
            yield from self._batch._move_on()  # if that fails, the batch stays for another try or for `close`
            self._batch = None
        if not self._over:
            self._batch = yield from take(self._terms._replace(command=replace(self._terms.command)), self._kind)
            if self._batch is None:
                self._over = True
            else:
                self._terms, self._session = following(self._terms, self._batch), self._terms.handle.session.id
        return self._batch

    def _close(self, error: BaseException | None = None) -> Operation[None]:
        batch, self._batch, self._over = self._batch, None, True
        # After a fork the batch is the parent's; and without a service, there is no lease to release.
        if batch is not None and self._session == self._terms.handle.session.id:
            with suppress(Unavailable):
                yield from batch._give_back(batch._left_to_stream(), failed=isinstance(error, Exception))

    def __del__(self) -> None:
        if self._batch is not None:
            with suppress(Error):
                run(self._close())


class Stream(StreamOperations[Batch]):
    """Asking for the next batch commits an unfinished one; closing the stream releases it."""

    def __iter__(self) -> Stream:
        return self

    def __next__(self) -> Batch:
        batch = run(self._next())
        if batch is None:
            raise StopIteration
        return batch

    def close(self) -> None:
        run(self._close())

    def __enter__(self) -> Stream:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        run(self._close(error))


class AsyncStream(StreamOperations[AsyncBatch]):
    """`Stream`, with `async for` and `async with`."""

    def __aiter__(self) -> AsyncStream:
        return self

    async def __anext__(self) -> AsyncBatch:
        batch = await run_async(self._next())
        if batch is None:
            raise StopAsyncIteration
        return batch

    async def close(self) -> None:
        await run_async(self._close())

    aclose = close

    async def __aenter__(self) -> AsyncStream:
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        await run_async(self._close(error))

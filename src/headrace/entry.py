"""Finds or starts a service, and connects to it."""

from __future__ import annotations

import os
import sys
from collections.abc import Generator
from dataclasses import replace
from functools import partial
from typing import Any, Literal, TypeVar

from headrace.client.client import AsyncClient, Client, ClientOperations
from headrace.client.drivers import InThread, Offload, Operation, run, run_async
from headrace.client.launch import serve
from headrace.client.session import Options
from headrace.cluster import finding
from headrace.errors import AuthenticationError
from headrace.settings import ADDRESS_VARIABLE, SECRET_VARIABLE, TRANSPORT_VARIABLE

C = TypeVar("C", bound=ClientOperations[Any])


def _open(kind: type[C], options: Options) -> Operation[C]:
    client = kind(options)
    try:
        yield from client._handle.session.open()
    except AuthenticationError:
        secret = None if options.secret else (yield Offload(partial(finding.secret_of, options.address)))
        if secret is None:
            raise
        return (yield from _open(kind, replace(options, secret=secret)))
    return client


def _connect(kind: type[C], address: str | None, secret: str | None, transport: Any, **more: Any) -> Operation[C]:
    address = (os.environ.get(ADDRESS_VARIABLE) or None) if address is None else address
    secret = (os.environ.get(SECRET_VARIABLE) or None) if secret is None else secret
    transport = transport or os.environ.get(TRANSPORT_VARIABLE) or "auto"
    if address is None and "ray" in sys.modules and (found := (yield Offload(finding.find_default))) is not None:
        address, secret = found.address, found.secret
    if address is None:
        client: C = yield InThread(_open_private(kind, secret, transport, **more))
        return client
    return (yield from _open(kind, Options(address, secret, transport, **more)))


def _open_private(kind: type[C], secret: str | None, transport: Any, **more: Any) -> Operation[C]:
    service = serve(secret=secret)
    try:
        client = yield from _open(kind, Options(service.address, service.secret, transport, **more))
    except BaseException:
        service.close()
        raise
    client._handle.session.on_close.append(service.close)
    return client


def connect(
    address: str | None = None,
    *,
    secret: str | None = None,
    transport: Literal["auto", "tcp"] | None = None,
    allow_pickle: bool = True,
    store: str | None = None,
    reconnect_timeout: float = 60.0,
) -> Client:
    """The address given, else `HEADRACE_ADDRESS`, else the current Ray cluster's service, else a private one."""
    more = {"allow_pickle": allow_pickle, "store": store, "reconnect_timeout": reconnect_timeout}
    return run(_connect(Client, address, secret, transport, **more))


class _Connecting:
    """Can be awaited, or used in `async with`."""

    def __init__(self, operation: Operation[AsyncClient]) -> None:
        self._operation = operation

    def __await__(self) -> Generator[Any, None, AsyncClient]:
        return run_async(self._operation).__await__()

    async def __aenter__(self) -> AsyncClient:
        self._client = await self
        return self._client

    async def __aexit__(self, *_: object) -> None:
        await self._client.close()


def connect_async(
    address: str | None = None,
    *,
    secret: str | None = None,
    transport: Literal["auto", "tcp"] | None = None,
    allow_pickle: bool = True,
    store: str | None = None,
    reconnect_timeout: float = 60.0,
) -> _Connecting:
    """`connect`, with `await` or `async with`."""
    more = {"allow_pickle": allow_pickle, "store": store, "reconnect_timeout": reconnect_timeout}
    return _Connecting(_connect(AsyncClient, address, secret, transport, **more))

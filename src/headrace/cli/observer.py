"""A connection that only looks. It never starts a service or opens a partition, and it needs no numpy."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any

import msgspec
import typer

from headrace.cli import discovery
from headrace.client.drivers import run
from headrace.client.session import Options, R, Session
from headrace.errors import AuthenticationError, InvalidArgument
from headrace.protocol import commands
from headrace.protocol.replies import AnyReply, Reply
from headrace.settings import ADDRESS_VARIABLE, SECRET_VARIABLE, TRANSPORT_VARIABLE

RECONNECT_SECONDS = 10.0

Address = Annotated[
    str | None,
    typer.Option(
        "--address",
        "-a",
        metavar="HOST:PORT",
        help=f"The service. Default: ${ADDRESS_VARIABLE}, else the one that you run on this host.",
    ),
]
SecretFile = Annotated[
    Path | None,
    typer.Option(metavar="FILE", help=f"A file that holds the secret. Default: ${SECRET_VARIABLE}."),
]


def read_secret(file: Path | None) -> str | None:
    if file is None:
        return os.environ.get(SECRET_VARIABLE) or None
    try:
        secret = file.expanduser().read_text("utf-8-sig").strip()
    except (OSError, UnicodeError) as error:
        # Not the path: someone may have given the secret itself in its place.
        raise InvalidArgument(f"cannot read --secret-file: {getattr(error, 'strerror', 'it is not UTF-8')}") from None
    if not secret:
        raise InvalidArgument(f"the secret file {file} is empty")
    return secret


class Observer(Session):
    def __init__(self, address: str | None, secret_file: Path | None) -> None:
        address = (os.environ.get(ADDRESS_VARIABLE) or None) if address is None else address
        transport: Any = os.environ.get(TRANSPORT_VARIABLE) or "auto"
        secret = read_secret(secret_file)
        if address is None:
            found = discovery.choose()
            address, secret = found.address, found.secret
        super().__init__(Options(address, secret, transport, allow_pickle=False, reconnect_timeout=RECONNECT_SECONDS))

    @cached_property
    def decoders(self) -> tuple[Callable[[Any], Reply], Callable[[Any], Reply]]:
        """Tags stay wrapped, so that one which cannot be read does not spoil the whole reply."""
        decode = msgspec.msgpack.Decoder(AnyReply).decode
        return decode, decode

    def look(self, command: commands.Command, expected: type[R]) -> R:
        return run(self.call(command, expected))

    def __enter__(self) -> Observer:
        try:
            run(self.open())
        except AuthenticationError as error:
            if self.credentials.secret or not (secret := discovery.secret_of(self.options.address)):
                raise AuthenticationError(f"{error} (it is read from --secret-file, else {SECRET_VARIABLE})") from None
            self.credentials.secret = secret
            run(self.open())
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

"""Blobs in Mooncake, from where any host's store can read them, over RDMA or TCP."""

from __future__ import annotations

import ctypes
import importlib.util
import ipaddress
import logging
import mmap
import os
import signal
import socket
import subprocess
import threading
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from queue import SimpleQueue

from headrace.errors import CorruptData, Error, InvalidArgument, NotFound, OutOfSpace, Unavailable
from headrace.settings import KIB, MIB, MooncakeSettings, split_address
from headrace.store.backend import Pieces
from headrace.store.extents import round_up

log = logging.getLogger("headrace")

CHUNK_BYTES = 4 * MIB  # a blob is cut into objects of this size, since each must fit Mooncake's local buffer
PAGE_BYTES = 64 * KIB  # a chunk that has lost half of its bytes is replaced by its live pages, each an object
START_SECONDS, CLOSE_SECONDS = 30.0, 2.0
_SEGMENT_UNIT = 4 * CHUNK_BYTES
_READERS = 4
_NO_SPACE, _NO_OBJECT = -200, -704
_PR_SET_PDEATHSIG = 1
_ENVIRONMENT = {
    "GLOG_minloglevel": "2",
    "MC_LOG_LEVEL": "ERROR",
    "MC_YLT_LOG_LEVEL": "error",
    "MC_RPC_TIMEOUT_MS": "10000",
}
_INSTALL = (
    "install the system's libibverbs and one build of Mooncake, 0.3.13 or newer: "
    "`pip install mooncake-transfer-engine` for CUDA, or `pip install mooncake-transfer-engine-non-cuda`"
)


def _listens(address: str) -> bool:
    with suppress(OSError), socket.create_connection(split_address(address), timeout=5):
        return True
    return False


@contextmanager
def own_master(address: str) -> Iterator[None]:
    """Runs a `mooncake_master` that ends with this process, however that ends. Call it from the main thread."""
    host, port = split_address(address)
    host = "127.0.0.1" if host == "localhost" else host
    try:
        loopback = ipaddress.ip_address(host).is_loopback
    except ValueError:
        loopback = False
    if not loopback or not port:
        raise InvalidArgument(
            f"start_master needs a loopback address with a port, not {address}: a master lets anyone in, so run one "
            "for several hosts yourself"
        )
    if _listens(address):
        raise Unavailable(f"{address} is in use; to share a master that runs there, leave out start_master")
    package = importlib.util.find_spec("mooncake")
    if package is None or package.origin is None:
        raise Unavailable(f"Mooncake is missing: {_INSTALL}")
    flags = [f"--rpc_address={host}", f"--rpc_port={port}", f"--metrics_host={host}", "--metrics_port=0"]
    master = subprocess.Popen(
        [Path(package.origin).with_name("mooncake_master"), *flags],
        stdin=subprocess.DEVNULL,
        env={**_ENVIRONMENT, **os.environ},
        preexec_fn=partial(ctypes.CDLL(None).prctl, _PR_SET_PDEATHSIG, int(signal.SIGKILL)),
    )
    try:
        deadline = time.monotonic() + START_SECONDS
        while not _listens(address):  # it has no way to say that it is ready
            if master.poll() is not None or time.monotonic() > deadline:
                raise Unavailable(f"mooncake_master did not start at {address}; its stderr says why")
            time.sleep(0.02)
        yield
    finally:
        master.kill()
        master.wait()


def _by_chunk(pieces: Pieces, size: int = CHUNK_BYTES) -> dict[int, list[tuple[int, memoryview]]]:
    """The pieces cut where chunks end, each with its offset in its chunk."""
    chunks: dict[int, list[tuple[int, memoryview]]] = {}
    for offset, view in pieces:
        while view:
            number, at = divmod(offset, size)
            part, view = view[: size - at], view[size - at :]
            chunks.setdefault(number, []).append((at, part))
            offset += len(part)
    return chunks


@dataclass
class _Objects:
    """What Mooncake has of one blob."""

    chunks: dict[int, int] = field(default_factory=dict)  # the size of each, by its number
    pages: set[tuple[int, int]] = field(default_factory=set)  # the chunk's number, and the page's within it


class Mooncake:
    """Lends Mooncake segments of this host's memory. Objects are hard-pinned: a full Mooncake refuses, not evicts."""

    shared = True

    def __init__(self, settings: MooncakeSettings, service: int, host: str, ceiling: int, spare: int = 0) -> None:
        """With `settings.grow`, it lends more segments as they are needed, up to `spare` bytes in all."""
        for name, value in _ENVIRONMENT.items():
            os.environ.setdefault(name, value)
        try:
            from mooncake.store import MooncakeDistributedStore, ReplicateConfig
        except ImportError as error:
            raise Unavailable(f"Mooncake cannot be imported ({error}): {_INSTALL}") from None
        if not hasattr(MooncakeDistributedStore, "allocate_and_mount_segment"):  # users choose the build and version
            raise Unavailable(f"the installed Mooncake is too old: {_INSTALL}")
        self._master, self._prefix = settings.master, f"headrace/{service:x}"
        if not _listens(settings.master):  # Mooncake itself would keep trying for minutes
            raise Unavailable(f"cannot reach a Mooncake master at {settings.master}")
        self._segment_bytes = self._lent = round_up(settings.segment_bytes or ceiling, _SEGMENT_UNIT)
        self._most_lent = spare // _SEGMENT_UNIT * _SEGMENT_UNIT if settings.grow else 0
        self._protocol, self._growing = settings.protocol, threading.Lock()
        self._store = MooncakeDistributedStore()
        code = self._store.setup(
            settings.hostname or host,
            settings.metadata_server,
            self._segment_bytes,
            settings.buffer_bytes,
            settings.protocol,
            settings.devices,
            settings.master,
        )
        self._check(code, "join")
        self._config = ReplicateConfig()
        self._config.with_hard_pin, self._config.preferred_segment = True, self._store.get_hostname()
        # Transfers land only in registered memory, and registering costs more than a copy.
        self._landings: SimpleQueue[tuple[int, memoryview]] = SimpleQueue()
        for _ in range(_READERS):
            landing = mmap.mmap(-1, CHUNK_BYTES, mmap.MAP_PRIVATE)
            address = ctypes.addressof(ctypes.c_char.from_buffer(landing))
            self._check(self._store.register_buffer(address, CHUNK_BYTES), "register a buffer")
            self._landings.put((address, memoryview(landing)))
        self._writers = threading.Semaphore(settings.buffer_bytes // (2 * CHUNK_BYTES))
        self._objects: dict[int, _Objects] = {}  # of this store's blobs
        self._trims: dict[int, list[tuple[int, int]]] = {}  # the latest live ranges of blobs that are yet to shrink
        self._remover = ThreadPoolExecutor(1)  # `delete` is called on the event loop

    def _key(self, blob: int, *place: int) -> str:
        return "/".join([self._prefix, f"{blob:x}", *map(str, place)])

    def _check(self, code: int, doing: str) -> None:
        if code == _NO_SPACE:
            advice = "this host has no more memory to lend it" if self._most_lent else "raise segment_bytes"
            raise OutOfSpace(f"Mooncake at {self._master} is full: {advice}")
        if code < 0:
            kind = NotFound if code == _NO_OBJECT else Unavailable
            raise kind(f"Mooncake at {self._master} failed to {doing}, with code {code}")

    def write(self, blob: int, size: int, pieces: Pieces, notes: bytes = b"") -> None:
        objects = _Objects()
        for number, own in _by_chunk(pieces).items():
            parts: list[bytes | memoryview] = []
            end = 0
            for at, view in sorted(own, key=lambda piece: piece[0]):
                parts += (bytes(at - end), view) if at > end else (view,)
                end = at + len(view)
            objects.chunks[number] = end
            try:
                self._put(self._key(blob, number), parts)
            except Error:
                self._remover.submit(self._remove_all, blob, objects).result()
                raise
        self._objects[blob] = objects

    def _put(self, key: str, parts: list[bytes | memoryview]) -> None:
        put = partial(self._store.put_parts, key, *parts, config=self._config)
        with self._writers:
            if (code := put()) == _NO_SPACE:
                self._remover.submit(lambda: None).result()  # room may be on its way
                with self._growing:  # so that writers who wait for the same segment add only one
                    while (code := put()) == _NO_SPACE and self._lent < self._most_lent:
                        self._lend_more()
        self._check(code, f"write {key}")

    def _lend_more(self) -> None:
        size = min(self._segment_bytes, self._most_lent - self._lent)
        self._check(self._store.allocate_and_mount_segment(size, self._protocol)["ret"], "add a segment")
        self._lent += size

    def read(self, blob: int, pieces: Pieces) -> None:
        for number, parts in _by_chunk(pieces).items():
            try:
                self._get(self._key(blob, number), parts)
            except NotFound:
                for page, own in _by_chunk(parts, PAGE_BYTES).items():
                    self._get(self._key(blob, number, page), own)

    def _get(self, key: str, parts: list[tuple[int, memoryview]]) -> None:
        address, landing = self._landings.get()
        try:
            ranges = _merged(parts)
            starts, sizes = list(ranges), list(ranges.values())
            [[results]] = self._store.get_into_ranges([address], [[key]], [[starts]], [[starts]], [[sizes]])
            self._check(min(results), f"read {key}")
            if results != sizes:
                raise Unavailable(f"Mooncake at {self._master} gave {sum(results)} of {sum(sizes)} bytes of {key}")
            # Removal is forced, so the memory might have been reused meanwhile; but a key never is.
            self._check(self._store.is_exist(key) or _NO_OBJECT, f"read {key}")
            for at, view in parts:
                view[:] = landing[at : at + len(view)]
        finally:
            self._landings.put((address, landing))

    def trim(self, blob: int, live: Iterable[tuple[int, int]]) -> None:
        self._trims[blob] = list(live)
        self._remover.submit(self._shrink, blob)

    def _shrink(self, blob: int) -> None:
        live, objects = self._trims.pop(blob, None), self._objects.get(blob)
        if live is None or objects is None:
            return
        wanted: dict[int, set[int]] = {}
        for offset, size in live:
            for page in range(offset // PAGE_BYTES, -(-(offset + size) // PAGE_BYTES)):
                number, own = divmod(page, CHUNK_BYTES // PAGE_BYTES)
                wanted.setdefault(number, set()).add(own)
        for place in [(number, page) for number, page in objects.pages if page not in wanted.get(number, ())]:
            objects.pages.remove(place)
            self._remove(self._key(blob, *place))
        for number, size in list(objects.chunks.items()):
            if 2 * len(pages := wanted.get(number, set())) * PAGE_BYTES <= size or not pages:
                with suppress(Error):  # the chunk stays, and the next trim tries again
                    self._split(blob, objects, number, pages)

    def _split(self, blob: int, objects: _Objects, number: int, pages: set[int]) -> None:
        """The pages are written first, so that a reader always finds them or their chunk."""
        size = objects.chunks[number]
        starts = [page * PAGE_BYTES for page in pages if (number, page) not in objects.pages]
        parts = [(at, memoryview(bytearray(min(PAGE_BYTES, size - at)))) for at in starts if at < size]
        if parts:
            self._get(self._key(blob, number), parts)
        for at, view in parts:
            key = self._key(blob, number, at // PAGE_BYTES)
            self._check(self._store.put_parts(key, view, config=self._config), f"write {key}")
            objects.pages.add((number, at // PAGE_BYTES))
        del objects.chunks[number]
        self._remove(self._key(blob, number))

    def delete(self, blob: int) -> None:
        if (objects := self._objects.pop(blob, None)) is not None:
            self._remover.submit(self._remove_all, blob, objects)

    def _remove_all(self, blob: int, objects: _Objects) -> None:
        for place in (*zip(objects.chunks), *objects.pages):
            self._remove(self._key(blob, *place))

    def _remove(self, key: str) -> None:
        if (code := self._store.remove(key, True)) not in (0, _NO_OBJECT):
            log.warning("Mooncake at %s failed to remove %s, with code %d", self._master, key, code)

    def reclaim(self) -> None:
        pass  # a delete starts at once

    def inventory(self) -> dict[int, int]:
        return {}  # a segment goes with its process

    def notes(self) -> dict[int, bytes | CorruptData]:
        return {}

    def close(self) -> None:
        def leave() -> None:
            for blob in list(self._objects):
                self.delete(blob)  # some may lie in other stores' segments
            self._remover.shutdown()
            if code := self._store.close():
                log.warning("Mooncake at %s failed to close, with code %d", self._master, code)

        leaving = threading.Thread(target=leave, daemon=True)  # without its master, Mooncake takes long to give up
        leaving.start()
        leaving.join(CLOSE_SECONDS)


def _merged(parts: list[tuple[int, memoryview]]) -> dict[int, int]:
    """The size of each stretch that the parts cover, by its start. Each costs a transfer."""
    ranges: dict[int, int] = {}
    start = end = -1
    for at, size in sorted((at, len(view)) for at, view in parts):
        if at > end:
            start = at
        end = max(end, at + size)
        ranges[start] = end - start
    return ranges

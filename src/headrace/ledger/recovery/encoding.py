"""Writes MessagePack a little at a time, and never copies the whole of it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import msgspec

from headrace.ledger.recovery.snapshot import SavedChunk, Section, Snapshot
from headrace.ledger.table.tags import list_header

SLICE_BYTES, SLICE_ITEMS = 32 * 1024, 256

encoder = msgspec.msgpack.Encoder(enc_hook=list)  # for ranges of rows


def with_chunks(image: bytes, change: Callable[[str, SavedChunk], SavedChunk]) -> bytes:
    """A mark's image whose bytes have moved. `change` gets each chunk with the name of its field."""
    snapshot = msgspec.msgpack.decode(image, type=Snapshot)
    for field in (field for partition in snapshot.partitions for field in partition.fields):
        field.chunks = [change(field.name, chunk) for chunk in field.chunks]
    return encoder.encode(snapshot)


def encode_in_slices(value: Any, pieces: list[bytes | bytearray]) -> Iterator[None]:
    """Appends to `pieces`. Where a `Section` has an iterator, that is written as a list."""
    if isinstance(value, Section):
        count = len(value.__struct_fields__)
        pieces.append(bytes([0x80 | count]) if count < 16 else b"\xdf" + count.to_bytes(4, "big"))  # a map's header
        for name in value.__struct_fields__:
            pieces.append(encoder.encode(name))
            yield from encode_in_slices(getattr(value, name), pieces)
    elif isinstance(value, Iterator):
        header_at, count = len(pieces), 0
        pieces += b"", (piece := bytearray())
        for count, item in enumerate(value, 1):
            if isinstance(item, Section):
                yield from encode_in_slices(item, pieces)
                continue
            encoder.encode_into(item, piece, -1)
            if len(piece) > SLICE_BYTES:
                pieces.append(piece := bytearray())
            if not piece or not count % SLICE_ITEMS:
                yield
        pieces[header_at] = list_header(count)
        yield
    else:
        pieces.append(encoder.encode(value))

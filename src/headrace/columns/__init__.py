"""Values to bytes and back. Client side only; torch and tensordict are imported only where a value needs them."""

from headrace.columns.decoding import decode
from headrace.columns.encoding import Encoded, encode
from headrace.columns.options import Pack, Pad, ReadOptions
from headrace.columns.results import align, row_sums, select, to_tensordict
from headrace.columns.tags import encode_tags, tag_hook

__all__ = [
    "Encoded",
    "Pack",
    "Pad",
    "ReadOptions",
    "align",
    "decode",
    "encode",
    "encode_tags",
    "row_sums",
    "select",
    "tag_hook",
    "to_tensordict",
]

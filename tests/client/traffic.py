"""Counts real bytes, as the kernel saw them."""

import socket
import struct
from pathlib import Path

from headrace.client import channel

_BYTES_RECEIVED_AT = 128  # in Linux's struct tcp_info


def _received():
    sockets = [each.sock for each in list(channel._open) if each.sock.fileno() >= 0]
    infos = {
        each: each.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 256)
        for each in sockets
        if each.family != socket.AF_UNIX
    }
    return {each: struct.unpack_from("Q", info, _BYTES_RECEIVED_AT)[0] for each, info in infos.items()}


def over_tcp(call):
    """The call's result, and the bytes that this process's clients received meanwhile."""
    before = _received()
    result = call()
    return result, sum(count - before.get(each, 0) for each, count in _received().items())


def read_from_files(pid):
    return int(Path(f"/proc/{pid}/io").read_text().split()[1])

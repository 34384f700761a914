"""Shared memory through the C library.

`mmap` cannot align a mapping for huge pages, and holds a file descriptor for each. Pythons that were built for old
systems, as conda's and uv's are, also lack `os.memfd_create` and the constants that go with it.
"""

from __future__ import annotations

import ctypes
import fcntl
import mmap
import os
import weakref
from functools import partial

from headrace.errors import OutOfSpace, Unavailable
from headrace.settings import MIB
from headrace.store.extents import round_up

PAGE = mmap.PAGESIZE
HUGE_PAGE = 2 * MIB
MADV_FREE, MADV_REMOVE, MADV_HUGEPAGE, MADV_DONTDUMP, MADV_POPULATE_WRITE, MADV_COLLAPSE = 8, 9, 14, 16, 23, 25
_MAP_FIXED, _MAP_NORESERVE, _PROT_NONE = 0x10, 0x4000, 0
_MFD_CLOEXEC, _MFD_ALLOW_SEALING = 1, 2
_F_ADD_SEALS, _F_SEAL_SEAL, _F_SEAL_SHRINK, _F_SEAL_GROW = 1033, 1, 2, 4
_MEMFD_SYSCALLS = {"x86_64": 319, "aarch64": 279}  # for glibc before 2.27, which has no function for it

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
_libc.memcmp.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t]
memcmp = _libc.memcmp  # a memoryview compares item by item, a hundred times slower


def memory_file(size: int) -> int:
    """The descriptor of a sparse file in memory. Nobody can shrink the file, so no mapping of it can raise SIGBUS."""
    create = getattr(_libc, "memfd_create", None) or partial(_libc.syscall, _MEMFD_SYSCALLS[os.uname().machine])
    fd: int = create(b"headrace", _MFD_CLOEXEC | _MFD_ALLOW_SEALING)
    if fd < 0:
        raise Unavailable(f"the kernel refused to make shared memory (memfd_create): {os.strerror(ctypes.get_errno())}")
    os.ftruncate(fd, size)
    fcntl.fcntl(fd, _F_ADD_SEALS, _F_SEAL_SHRINK | _F_SEAL_GROW | _F_SEAL_SEAL)
    return fd


def _map(address: int | None, size: int, protection: int, flags: int, fd: int, offset: int) -> int:
    result = _libc.mmap(address, size, protection, flags, fd, offset)
    if result == ctypes.c_void_p(-1).value:
        raise OutOfSpace(f"cannot map {size} bytes of shared memory: {os.strerror(ctypes.get_errno())}")
    return int(result)


class Mapping:
    """Part of a file, on Linux. It stays mapped for as long as `view`, or any slice of it, lives."""

    def __init__(self, fd: int, offset: int, size: int, private: bool = False) -> None:
        skipped = offset % PAGE
        length = round_up(skipped + size, PAGE)
        reserved = length + HUGE_PAGE
        base = _map(None, reserved, _PROT_NONE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE, -1, 0)
        # Huge pages need the address and the file offset to agree, modulo their size.
        start = base + (offset - skipped - base) % HUGE_PAGE
        memory = (ctypes.c_char * size).from_address(start + skipped)
        weakref.finalize(memory, _libc.munmap, base, reserved).atexit = False
        sharing = mmap.MAP_PRIVATE | _MAP_NORESERVE if private else mmap.MAP_SHARED
        _map(start, length, mmap.PROT_READ | mmap.PROT_WRITE, sharing | _MAP_FIXED, fd, offset - skipped)
        _libc.madvise(start, length, MADV_DONTDUMP)  # a core dump would fault in every page
        self.address = start + skipped
        self.memory = memory
        self.view = memoryview(memory).cast("B")

    def advise(self, offset: int, size: int, advice: int) -> bool:
        """Returns whether the kernel knew the advice and took it."""
        skipped = (self.address + offset) % PAGE
        return bool(_libc.madvise(self.address + offset - skipped, size + skipped, advice) == 0)

    def prepare(self, offset: int, size: int) -> None:
        """Gives pages to a range that has none and that the caller owns, several times faster than faulting them in."""
        first, end = round_up(offset, HUGE_PAGE), (offset + size) // HUGE_PAGE * HUGE_PAGE
        for huge in range(first, end, HUGE_PAGE):
            self.view[huge] = 0  # the kernel collapses no range that is wholly absent
        if first >= end or not self.advise(first, end - first, MADV_COLLAPSE):
            self.advise(offset, size, MADV_POPULATE_WRITE)

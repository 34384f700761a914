"""What every backend promises. Mooncake's turn comes in test_mooncake.py, which has a network of its own."""

import itertools
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

import headrace
from headrace.settings import MIB
from headrace.store.disk import Disk, ScratchDisk
from tests.support import eventually

_ids = itertools.count(100, 100)


def write(backend, blob, data):
    backend.write(blob, len(data), [(0, memoryview(bytearray(data)))])


def read(backend, blob, *ranges):
    pieces = [(offset, memoryview(bytearray(size))) for offset, size in ranges]
    backend.read(blob, pieces)
    return [bytes(view) for _, view in pieces]


def lacks(backend, blob):
    try:
        read(backend, blob, (0, 1))
    except headrace.NotFound:
        return True
    return False


class Contract:
    @pytest.fixture
    def blob(self):
        """An id that, like the 99 after it, no other test uses."""
        return next(_ids)

    @pytest.mark.parametrize("size", [1, 4097, 4 * MIB, 9 * MIB + 1])
    def test_bytes_come_back(self, backend, blob, size):
        write(backend, blob, data := random.Random(size).randbytes(size))
        assert read(backend, blob, (0, size)) == [data]

    def test_ranges_come_in_any_order_and_may_overlap(self, backend, blob):
        chance = random.Random(0)
        write(backend, blob, data := chance.randbytes(9 * MIB))
        ranges = [(chance.randrange(8 * MIB), chance.choice([1, 1000, MIB])) for _ in range(30)] + [(4 * MIB - 1, 2)]
        assert read(backend, blob, *ranges) == [data[offset : offset + size] for offset, size in ranges]

    def test_a_blob_may_have_gaps(self, backend, blob):
        pieces = [(5, memoryview(b"abc")), (8, memoryview(b"de")), (20, memoryview(b"f")), (9 * MIB, memoryview(b"g"))]
        backend.write(blob, 10 * MIB, pieces)
        assert read(backend, blob, (5, 5), (20, 1), (9 * MIB, 1)) == [b"abcde", b"f", b"g"]

    def test_a_delete_takes_one_blob_and_can_be_repeated(self, backend, blob):
        write(backend, blob, b"one")
        write(backend, 2**62, b"two")
        for each in (blob, blob, blob + 1):
            backend.delete(each)
        eventually(lambda: lacks(backend, blob))
        assert (lacks(backend, blob + 1), read(backend, 2**62, (0, 3))) == (True, [b"two"])

    def test_threads_work_on_different_blobs(self, backend, blob):
        def round_trip(blob):
            write(backend, blob, data := random.Random(blob).randbytes(MIB // 2))
            return read(backend, blob, (0, len(data))) == [data]

        with ThreadPoolExecutor(8) as pool:
            assert all(pool.map(round_trip, range(blob, blob + 24)))

    def test_reclaiming_space_leaves_live_blobs(self, backend, blob):
        for each in range(blob, blob + 4):
            write(backend, each, bytes([each % 4]) * 3000)
        for each in range(blob, blob + 3):
            backend.delete(each)
        backend.reclaim()
        assert read(backend, blob + 3, (0, 3000)) == [b"\3" * 3000]

    def test_no_earlier_process_left_anything(self, backend):
        assert backend.inventory() == {}


class TestDisk(Contract):
    @pytest.fixture(params=[Disk, ScratchDisk])
    def backend(self, request, tmp_path):
        backend = request.param(tmp_path)
        yield backend
        backend.close()

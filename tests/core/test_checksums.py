import random
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ckpt.core.errors import DamagedError
from ckpt.core.reading.blobs import MemoryBlob, Payload
from ckpt.core.reading.checksums import Ledger, combine
from ckpt.core.reading.reader import Reader

DATA = random.Random(0).randbytes(100)
RANGES = st.lists(st.tuples(st.integers(0, 100), st.integers(0, 100)).map(sorted), min_size=1, max_size=8)


def payload_of(data):
    return Payload(MemoryBlob(data, "file"), 0, len(data), zlib.crc32(DATA), "key")


def read_and_settle(payload, ranges):
    with Reader() as reader:
        for start, stop in ranges:
            reader.read_payload(payload, start, np.empty(stop - start, np.uint8))
        reader.settle()
    return reader.ledger.checked


def test_combine():
    assert combine((zlib.crc32(part), len(part)) for part in (DATA[:7], b"", DATA[7:])) == zlib.crc32(DATA)


@given(RANGES, st.integers(0, 99))
def test_reads_in_any_order_pass_sound_bytes_and_find_any_damage(ranges, position):
    sound = payload_of(DATA)
    assert read_and_settle(sound, ranges) == {sound}
    damaged = bytearray(DATA)
    damaged[position] ^= 1
    with pytest.raises(DamagedError, match="CRC"):
        read_and_settle(payload_of(bytes(damaged)), ranges)


def test_only_what_no_worker_has_read_is_read_again():
    payload = payload_of(DATA)
    total = Ledger()
    for start, stop in ((60, 100), (0, 40)):
        worker = Ledger()
        worker.record(payload, start, np.frombuffer(DATA[start:stop], np.uint8))
        total.absorb(payload, worker.unsettled()[payload])
    gaps = []

    def crc_of(start, stop):
        gaps.append((start, stop))
        return zlib.crc32(DATA[start:stop])

    total.settle(payload, crc_of)
    assert gaps == [(40, 60)]
    assert total.checked == {payload}

import zlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ckpt.core.boxes import Box
from ckpt.core.reading import strided
from ckpt.core.reading.blobs import Extent, MemoryBlob, Payload
from ckpt.core.reading.context import Context
from ckpt.core.reading.reader import Reader
from ckpt.core.tensors.stored import Chunk, Elements, StoredTensor

STORAGE = np.arange(1000, dtype=np.int32)
PAYLOAD = Payload(MemoryBlob(STORAGE.tobytes(), "file"), 0, STORAGE.nbytes, zlib.crc32(STORAGE), "key")


@settings(max_examples=300)
@given(st.lists(st.tuples(st.integers(1, 6), st.integers(0, 45)), min_size=1, max_size=4), st.data())
def test_any_box_of_any_strided_view(dims, data):
    shape, strides = zip(*dims)
    offset = data.draw(st.integers(0, 50))
    view = np.lib.stride_tricks.as_strided(STORAGE[offset:], shape, [4 * stride for stride in strides])
    whole = Box.whole(shape)
    chunk = Chunk(whole, 0, Extent(PAYLOAD.blob, 0, PAYLOAD.size), Elements(PAYLOAD, strides, offset))
    box = whole
    for dim, size in enumerate(shape):
        start = data.draw(st.integers(0, size - 1))
        box = box.along(dim, start, data.draw(st.integers(start + 1, size)))

    with pytest.MonkeyPatch.context() as patch, Context(Reader(data.draw(st.sampled_from([16, 200, 9999])))) as context:
        gap = data.draw(st.sampled_from([0, 40, 9999]))
        patch.setattr(strided, "_WORTH_SKIPPING", gap)
        patch.setattr(strided, "_WORTH_SKIPPING_IF_PERMUTED", gap)
        values = StoredTensor("key", STORAGE.dtype, shape, [chunk]).numpy(context, box)
        context.reader.settle()
    assert np.array_equal(values, view[box.within(whole)])
    assert context.reader.ledger.checked == {PAYLOAD}

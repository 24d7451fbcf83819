"""Formats in which each rank writes for itself store replicated entries many times. This checks that they agree."""

from ckpt.core.arrays import raw_bytes
from ckpt.core.catalog import Value
from ckpt.core.checksums import crc32
from ckpt.core.context import Context
from ckpt.core.notes import Note
from ckpt.core.stored import Chunk, StoredTensor
from ckpt.formats.source import Source

_MESSAGE = "it differs between ranks, and the lowest rank's is used"


def divergence(source: Source, keys: list[str]) -> list[Note]:
    notes = []
    with Context() as context:
        for key in keys:
            entry, copies = source.catalog.entries[key], source.value_replicas.get(key, [])
            if isinstance(entry, StoredTensor):
                agree = all(_same(entry, first, other, context) for first, other in entry.replicas)
            else:
                agree = len(copies) < 2 or len({_bytes(copy, context) for copy in copies}) == 1
            notes += [] if agree else [Note("diverged", key, _MESSAGE)]
    return notes


def _bytes(value: Value, context: Context) -> bytes:
    return value.encoded().numpy(context).tobytes()


def _same(tensor: StoredTensor, first: Chunk, other: Chunk, context: Context) -> bool:
    a, b = first.elements(tensor, context.reader), other.elements(tensor, context.reader)
    if a.payload.crc is not None and (a.payload.crc, a[1:]) == (b.payload.crc, b[1:]):
        return True  # without reading either
    return _crc(tensor, first, context) == _crc(tensor, other, context)


def _crc(tensor: StoredTensor, chunk: Chunk, context: Context) -> int:
    crc = 0
    for box in chunk.box.blocks(context.block_bytes // tensor.dtype.itemsize):
        with context.buffers.borrow(box.sizes, tensor.dtype) as values:
            tensor.read_chunk(chunk, box, values, context)
            crc = crc32(raw_bytes(values).data, crc)
    return crc

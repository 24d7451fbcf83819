"""Formats in which each rank writes for itself store replicated entries many times. This checks that they agree."""

from ckpt.core.arrays import raw_bytes
from ckpt.core.catalog import Value
from ckpt.core.checksums import crc32
from ckpt.core.notes import Note
from ckpt.core.reader import Reader
from ckpt.core.stored import Chunk, StoredTensor
from ckpt.formats.source import Source

_MESSAGE = "it differs between ranks, and the lowest rank's is used"


def divergence(source: Source, keys: list[str]) -> list[Note]:
    notes = []
    with Reader() as reader:
        for key in keys:
            entry, copies = source.catalog.entries[key], source.value_replicas.get(key, [])
            if isinstance(entry, StoredTensor):
                agree = all(_same(entry, first, other, reader) for first, other in entry.replicas)
            else:
                agree = len(copies) < 2 or len({_bytes(copy, reader) for copy in copies}) == 1
            notes += [] if agree else [Note("diverged", key, _MESSAGE)]
    return notes


def _bytes(value: Value, reader: Reader) -> bytes:
    return value.encoded().numpy(reader).tobytes()


def _same(tensor: StoredTensor, first: Chunk, other: Chunk, reader: Reader) -> bool:
    a, b = first.elements(tensor, reader), other.elements(tensor, reader)
    if a.payload.crc is not None and (a.payload.crc, a[1:]) == (b.payload.crc, b[1:]):
        return True  # without reading either
    return _crc(tensor, first, reader) == _crc(tensor, other, reader)


def _crc(tensor: StoredTensor, chunk: Chunk, reader: Reader) -> int:
    crc = 0
    for box in chunk.box.blocks(reader.block_bytes // tensor.dtype.itemsize):
        with reader.buffer(box.sizes, tensor.dtype) as values:
            tensor.read_chunk(chunk, box, values, reader)
            crc = crc32(raw_bytes(values).data, crc)
    return crc

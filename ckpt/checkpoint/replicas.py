"""Formats in which each rank writes for itself store replicated entries many times. This checks that they agree."""

from ckpt.core.arrays import raw_bytes
from ckpt.core.notes import Note
from ckpt.core.reading.checksums import crc32
from ckpt.core.reading.context import Context
from ckpt.core.tensors.catalog import Value
from ckpt.core.tensors.stored import Chunk, StoredTensor
from ckpt.formats.source import Source

_MESSAGE = "it differs between ranks, and the lowest rank's is used"


def divergence(source: Source, keys: list[str]) -> list[Note]:
    """Returns a note for each of the keys that several ranks have stored with different values."""
    notes = []
    with Context() as context:
        for key in keys:
            entry = source.catalog.entries[key]
            if isinstance(entry, StoredTensor):
                agree = all(_same_chunks(entry, first, other, context) for first, other in entry.replicas)
            else:
                agree = _same_values(source.value_replicas.get(key, []), context)
            if not agree:
                notes.append(Note("diverged", key, _MESSAGE))
    return notes


def _same_values(copies: list[Value], context: Context) -> bool:
    if len(copies) < 2:
        return True
    return len({copy.encoded().numpy(context).tobytes() for copy in copies}) == 1


def _same_chunks(tensor: StoredTensor, first: Chunk, other: Chunk, context: Context) -> bool:
    first_payload, *first_layout = first.elements(tensor, context.reader)
    other_payload, *other_layout = other.elements(tensor, context.reader)
    if first_payload.crc is not None and first_payload.crc == other_payload.crc and first_layout == other_layout:
        return True  # without reading either
    return _crc(tensor, first, context) == _crc(tensor, other, context)


def _crc(tensor: StoredTensor, chunk: Chunk, context: Context) -> int:
    crc = 0
    for box in chunk.box.blocks(context.block_bytes // tensor.dtype.itemsize):
        with context.buffers.borrow(box.sizes, tensor.dtype) as values:
            tensor.read_chunk(chunk, box, values, context)
            crc = crc32(raw_bytes(values).data, crc)
    return crc

"""Names a checkpoint by its content, in a way that survives a move or a copy."""

from ckpt.core.reader import Reader
from ckpt.core.stored import Chunk, StoredTensor
from ckpt.engine.resources import Resources
from ckpt.formats.digest import digest_of
from ckpt.formats.source import Source


def content_id(source: Source) -> str:
    """Returns its save id if that vouches for its tensors, and otherwise a digest of their checksums.

    Stock writers reuse their own ids, and those who edit a safetensors file keep our manifest in it. So only a DCP
    save of ours goes by its id. Of any other, this reads the headers, and the chunks that have no checksum.
    """
    if has_own_id(source):
        assert source.manifest
        return source.manifest.save_id
    tensors = sorted(source.keyed_tensors(), key=lambda item: item[0])
    chunks = [(tensor, chunk) for _, tensor in tensors for chunk in tensor.chunks]
    with Resources().between(source.folder).context() as context:
        reader = context.reader
        crcs = [_crc(tensor, chunk, reader) for tensor, chunk in reader.ahead(chunks, lambda item: item[1].framing())]
    outline = [(key, tensor.shape, tensor.dtype.name) for key, tensor in tensors]
    boxes = [tuple(map(tuple, chunk.box)) for _, chunk in chunks]
    return digest_of([outline, boxes, crcs, [parent.record.id for parent in source.parents]])


def has_own_id(source: Source) -> bool:
    """Whether one job of ours has written all of it, as DCP."""
    manifest = source.manifest
    return source.format == "dcp" and manifest is not None and set(source.parts) <= set(manifest.parts)


def _crc(tensor: StoredTensor, chunk: Chunk, reader: Reader) -> int:
    payload = tensor.payload(chunk, reader)
    if payload.crc is not None:
        return payload.crc
    return reader.crc(payload.blob, payload.start, payload.start + payload.size)

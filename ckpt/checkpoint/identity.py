"""Names a checkpoint by its content, in a way that survives a move or a copy."""

from ckpt.core.boxes import Shape
from ckpt.core.reading.reader import Reader
from ckpt.core.tensors.stored import Chunk, StoredTensor
from ckpt.engine.resources import Resources
from ckpt.formats.digest import digest_of
from ckpt.formats.source import Source


def content_id(source: Source) -> str:
    """Returns its save id if that vouches for its tensors, and otherwise a digest of their checksums.

    Stock writers reuse their own ids, and those who edit a safetensors file keep our manifest in it. So only a DCP
    save of ours goes by its id. Of any other, this reads the headers, and the chunks that have no checksum.
    """
    if _has_own_id(source):
        assert source.manifest
        return source.manifest.save_id
    tensors = sorted(source.keyed_tensors(), key=lambda item: item[0])
    chunks = [(tensor, chunk) for _, tensor in tensors for chunk in tensor.chunks]
    with Resources().between(source.folder).context() as context:
        reader = context.reader
        with_headers = reader.ahead(chunks, lambda item: item[1].framing())
        contents = [_content(tensor, chunk, reader) for tensor, chunk in with_headers]
    outline = [(key, tensor.shape, tensor.dtype.name) for key, tensor in tensors]
    boxes = [tuple(map(tuple, chunk.box)) for _, chunk in chunks]
    return digest_of([outline, boxes, contents, [parent.record.id for parent in source.parents]])


def has_id(source: Source, wanted: str) -> bool:
    """Whether it is the checkpoint of that id. Older deltas of a trainer's step build on its DCP folders alone."""
    if content_id(source) == wanted:
        return True
    dcp_alone = source.trainer_step.dcp_alone if source.trainer_step else None
    return dcp_alone is not None and content_id(dcp_alone) == wanted


def _has_own_id(source: Source) -> bool:
    """Whether it is all that one job of ours has written, as DCP. The folders of one job share their save id."""
    manifest = source.manifest
    is_dcp = source.format == "dcp" and source.trainer_step is None
    return is_dcp and manifest is not None and set(source.parts) == set(manifest.parts)


def _content(tensor: StoredTensor, chunk: Chunk, reader: Reader) -> tuple[int, Shape, int, bool, bool]:
    """Returns the CRC of a chunk's storage, and which view of that storage the chunk is."""
    elements = chunk.elements(tensor, reader)
    payload = elements.payload
    crc = payload.crc
    if crc is None:
        crc = reader.crc(payload.blob, payload.start, payload.start + payload.size)
    return crc, tuple(elements.strides), elements.offset, elements.conjugated, elements.negated

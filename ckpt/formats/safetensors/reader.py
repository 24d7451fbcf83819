"""Reads safetensors: one file, shards behind an index, and the files that DCP writes for each rank."""

import json
import re
from collections.abc import Mapping, Sequence

from ckpt.core.boxes import Box, row_major
from ckpt.core.errors import DamagedError, IncompleteError, parsing, some
from ckpt.core.notes import Note
from ckpt.core.reading.blobs import Payload
from ckpt.core.reading.checksums import combine, mismatch
from ckpt.core.reading.reader import Reader
from ckpt.core.tensors.catalog import Catalog, Entry, KeyPath
from ckpt.core.tensors.file_layout import FileRecord
from ckpt.core.tensors.stored import Chunk, Elements, StoredTensor
from ckpt.core.text import counted
from ckpt.formats.codecs.standins import checked_shape
from ckpt.formats.codecs.unsupported import UnsupportedValue, unsupported_notes
from ckpt.formats.manifest import MANIFEST_ATTRIBUTE, parse_manifest
from ckpt.formats.merging import Merger
from ckpt.formats.safetensors.header import Header, TensorInfo, read_header
from ckpt.formats.source import Source
from ckpt.storage.location import Location

RANK_FILE = re.compile(r"shard-(\d{1,5})-model-\d+-of-\d+\.safetensors")
_SHARDING = "DCP_SHARDING_INFO"


def is_safetensors(head: bytes) -> bool:
    """Returns whether a file starts with the size of a header, and then with JSON."""
    return head[5:8] == b"\0\0\0" and head[8:].lstrip().startswith(b"{")


def header_of(file: Location) -> Header:
    with Reader() as reader:
        return read_header(file, 0, reader)


def is_rank_file(header: Header) -> bool:
    """Returns whether DCP wrote the file as one rank's part of a checkpoint."""
    return _SHARDING in header.metadata


def _chunk(key: str, info: TensorInfo, box: Box, rank: int, crc: int | None = None) -> Chunk:
    blob, start, stop = info.extent
    return Chunk.plain(box, rank, Payload(blob, start, stop - start, crc, key))


def _chunk_within(whole_file: Payload, info: TensorInfo) -> Chunk:
    offset, rest = divmod(info.extent.start, info.dtype.itemsize)
    if rest:
        raise mismatch(whole_file)  # we align every tensor
    return Chunk(Box.whole(info.shape), 0, info.extent, Elements(whole_file, row_major(info.shape), offset))


def read_our_shard(file: Location, header: Header, size: int, record: FileRecord, crcs: Sequence[int]) -> Source:
    """Returns a shard with the checksums that its index has: the file's `record`, and the `crcs` of its tensors.

    With the header's, those add up to the file's. Otherwise the header is damaged, or an earlier release has recorded
    none for the tensors. Then each tensor is checked with the whole file.
    """
    sizes = [info.extent.stop - info.extent.start for info in header.tensors.values()]
    if len(crcs) == len(sizes) and combine([(header.crc, 0), *zip(crcs, sizes)]) == record.crc32:
        return read_safetensors(file, header._replace(tensor_crcs=dict(zip(header.tensors, crcs))), size)
    whole_file = Payload(file, 0, header.stop, record.crc32, next(iter(header.tensors), ""), is_shared=True)
    return read_safetensors(file, header, size, whole_file)


def read_safetensors(file: Location, header: Header, size: int, whole_file: Payload | None = None) -> Source:
    """Returns one file as a checkpoint. `whole_file` is given if one checksum covers all its tensors."""
    if size > header.stop:
        raise DamagedError(
            f"{file} has {size - header.stop:,} bytes after its last tensor. Restore it from another copy."
        )
    tensors = dict(header.tensors)
    metadata = {}
    manifest = None
    for name, text in header.metadata.items():
        if name == MANIFEST_ATTRIBUTE:
            manifest = parse_manifest(text, file)
        elif name == "format" or name.startswith("DCP_"):
            continue
        elif text in header.tensors and name not in header.tensors:
            # `save_model` stores tied weights once, and lists the other names in the metadata.
            tensors[name] = header.tensors[text]
        else:
            metadata[name] = text
    leaves: list[tuple[KeyPath, Entry]] = []
    for key, info in tensors.items():
        if whole_file:
            chunk = _chunk_within(whole_file, info)
        else:
            chunk = _chunk(key, info, Box.whole(info.shape), 0, header.tensor_crcs.get(key))
        leaves.append(((key,), StoredTensor(key, info.dtype, info.shape, [chunk])))
    for key, content in header.unsupported.items():
        leaves.append(((key,), UnsupportedValue(key, file, content)))
    catalog = Catalog.of(leaves)
    return Source(
        "safetensors",
        file.parent,
        catalog,
        markers=[file.name],
        data_files={file.name: header.stop},
        manifest=manifest,
        metadata=metadata,
        notes=unsupported_notes(catalog),
    )


def read_rank_files(folder: Location, headers: Mapping[str, Header]) -> Source:
    """Returns the files of all ranks, given with their headers, as one checkpoint."""
    ranks = {name: _rank_of(name) for name in headers}
    merger = Merger(folder)
    for name in sorted(headers, key=ranks.__getitem__):
        header = headers[name]
        with parsing(folder / name):
            sharding = json.loads(header.metadata[_SHARDING])
            for key, info in header.tensors.items():
                box = Box(checked_shape(sharding[key]["saved_offsets"]), info.shape)
                merger.add_shards((key,), info.dtype, None, [_chunk(key, info, box, ranks[name])])
        for key, content in header.unsupported.items():
            merger.add_unsupported((key,), content)
    with parsing(folder):
        catalog = merger.catalog()
    world_size = max(ranks.values()) + 1
    found = counted(world_size, "rank")
    message = f"this format records no full shapes, so a missing last rank would not show. Found: {found}."
    absent = [f"shard-{rank + 1:05d}-*" for rank in sorted(set(range(world_size)) - set(ranks.values()))]
    if absent:
        _check_nothing_is_missing(folder, catalog, absent)
        message += f" There is no {some(absent)}."
    sizes = {name: header.stop for name, header in headers.items()}
    notes = [Note("unchecked", "", message), *unsupported_notes(catalog)]
    return Source("safetensors", folder, catalog, list(headers), sizes, world_size, notes=notes, variant="from DCP")


def _rank_of(name: str) -> int:
    """Returns the rank that wrote a file. The names count from 1."""
    match = RANK_FILE.fullmatch(name)
    return max(0, int(match[1]) - 1) if match else 0


def _check_nothing_is_missing(folder: Location, catalog: Catalog, absent: list[str]) -> None:
    """A rank with nothing to write leaves no file, so only a hole in a tensor proves that one is missing."""
    try:
        for tensor in catalog.entries.values():
            if isinstance(tensor, StoredTensor):
                tensor.check_coverage()
    except DamagedError as error:
        raise IncompleteError(f"{folder} is incomplete: it lacks {some(absent)}. {error}") from error

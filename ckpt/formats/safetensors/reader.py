"""Reads safetensors: one file, shards behind an index, and the files that DCP writes for each rank."""

import json
import re
from collections.abc import Mapping

from ckpt.core.blobs import Payload
from ckpt.core.boxes import Box
from ckpt.core.catalog import Catalog
from ckpt.core.errors import DamagedError, IncompleteError, parsing, some
from ckpt.core.notes import Note
from ckpt.core.reader import Reader
from ckpt.core.stored import Chunk, StoredTensor
from ckpt.formats.codecs.standins import checked_shape
from ckpt.formats.manifest import MANIFEST_ATTRIBUTE, parse_manifest
from ckpt.formats.merging import Merger
from ckpt.formats.safetensors.header import Described, Header, read_header
from ckpt.formats.source import Source
from ckpt.storage.location import Location

RANK_FILE = re.compile(r"shard-(\d{1,5})-model-\d+-of-\d+\.safetensors")
_SHARDING = "DCP_SHARDING_INFO"


def is_safetensors(head: bytes) -> bool:
    return head[8:9] == b"{" and head[5:8] == b"\0\0\0"


def header_of(file: Location) -> Header:
    with Reader() as reader:
        return read_header(file, 0, reader)


def is_rank_file(header: Header) -> bool:
    return _SHARDING in header.metadata


def _chunk(key: str, described: Described, box: Box, rank: int) -> Chunk:
    blob, start, stop = described.extent
    return Chunk.plain(box, rank, Payload(blob, start, stop - start, None, key))


def read_safetensors(file: Location, header: Header, size: int) -> Source:
    if size > header.stop:
        raise DamagedError(
            f"{file} has {size - header.stop:,} bytes after its last tensor. Restore it from another copy."
        )
    leaves, metadata = [], dict(header.metadata)
    # `save_model` stores tied weights once, and lists the other names in the metadata.
    aliases = {
        name: metadata.pop(name)
        for name in list(metadata)
        if metadata[name] in header.tensors and name not in header.tensors and name != "format"
    }
    for key in (*header.tensors, *aliases):
        described = header.tensors[aliases.get(key, key)]
        chunk = _chunk(key, described, Box.whole(described.shape), 0)
        leaves.append(((key,), StoredTensor(key, described.dtype, described.shape, [chunk])))
    catalog = Catalog.of(leaves)
    manifest = parse_manifest(text, file) if (text := metadata.pop(MANIFEST_ATTRIBUTE, None)) else None
    metadata = {name: text for name, text in metadata.items() if name != "format" and not name.startswith("DCP_")}
    return Source(
        "safetensors", file.parent, catalog, [file.name], {file.name: header.stop}, 1, manifest, metadata=metadata
    )


def read_rank_files(folder: Location, headers: Mapping[str, Header]) -> Source:
    ranks = {name: int(match[1]) - 1 if (match := RANK_FILE.fullmatch(name)) else 0 for name in headers}
    merger = Merger(folder)
    for name in sorted(headers, key=ranks.__getitem__):
        with parsing(folder / name):
            sharding = json.loads(headers[name].metadata[_SHARDING])
            for key, described in headers[name].tensors.items():
                box = Box(checked_shape(sharding[key]["saved_offsets"]), described.shape)
                merger.add_shards((key,), described.dtype, None, [_chunk(key, described, box, max(0, ranks[name]))])
    with parsing(folder):
        catalog, world_size = merger.catalog(), max(0, *ranks.values()) + 1
    sizes = {name: header.stop for name, header in headers.items()}
    source = Source("safetensors, from DCP", folder, catalog, list(headers), sizes, world_size)
    absent = [f"shard-{rank + 1:05d}-*" for rank in sorted(set(range(world_size)) - set(ranks.values()))]
    try:  # a rank with nothing to write leaves no file, so a gap alone proves nothing
        for tensor in source.stored_tensors() if absent else ():
            tensor.check_coverage()
    except DamagedError as error:
        raise IncompleteError(f"{folder} is incomplete: it lacks {some(absent)}. {error}") from error
    gaps = f" There is no {some(absent)}." if absent else ""
    note = Note(
        "unchecked",
        "",
        f"this format records no full shapes, so a missing last rank would not show. Found: {world_size} ranks.{gaps}",
    )
    source.notes.append(note)
    return source

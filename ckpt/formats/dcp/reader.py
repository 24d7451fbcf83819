"""Reads a `torch.distributed.checkpoint` folder."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

from ckpt.core.arrays import DType
from ckpt.core.boxes import Box, Shape
from ckpt.core.errors import CheckpointError, IncompleteError, UnsupportedError, check_limit, parsing, some
from ckpt.core.reading.blobs import Extent
from ckpt.core.tensors.catalog import Catalog, Entry, Globals, KeyPath, Value, key_of
from ckpt.core.tensors.stored import Chunk, StoredTensor
from ckpt.core.topology import MAX_WORLD_SIZE
from ckpt.formats.codecs.standins import check_tensor_limits, checked_shape
from ckpt.formats.codecs.streams import Decompressed, zstd
from ckpt.formats.codecs.trees import MAX_DEPTH, with_int_keys
from ckpt.formats.codecs.unpickle import paused_gc
from ckpt.formats.codecs.unsupported import Unsupported, UnsupportedValue, unsupported_notes
from ckpt.formats.codecs.values import PickledValue
from ckpt.formats.dcp.items import CompressedItem, ItemCache, StoredItem
from ckpt.formats.dcp.metadata import METADATA, read_metadata
from ckpt.formats.manifest import MANIFEST_ATTRIBUTE, Manifest, parse_manifest
from ckpt.formats.source import Source
from ckpt.storage.location import Location

DATA_FILE = re.compile(r"__(\d{1,6})_\d+\.distcp")
RANK_METADATA = re.compile(r"__(\d{1,6})\.metadata")
_ZSTD = "stream.zstd/1"
_MAX_OFFSET = 1 << 62

StorageInfos = Mapping[tuple[str, Shape | None], Any]  # DCP's `_StorageInfo` by key and offsets


def writer_of(name: str) -> int | None:
    """Returns the rank in a data file's name. It is only a hint, since ranks get new numbers after a restart."""
    match = DATA_FILE.fullmatch(name)
    return int(match[1]) if match else None


def is_dcp(names: Collection[str]) -> bool:
    """Returns whether these are the files of a DCP folder, complete or not."""
    return METADATA in names or any(DATA_FILE.fullmatch(name) or RANK_METADATA.fullmatch(name) for name in names)


def read_dcp(folder: Location, names: Collection[str], allow: Globals) -> Source:
    """Returns the checkpoint in a folder that has these files. It reads the metadata only."""
    markers = markers_of(folder, names)
    builder = _Builder(folder, allow)
    with paused_gc():
        for marker in markers:
            file = folder / marker
            with parsing(file):
                builder.add(read_metadata(file, allow), file)
        catalog = builder.catalog()
    if builder.manifest:
        world_size = builder.manifest.topology.world_size
    else:
        world_size = max(_ranks(DATA_FILE, [*names, *builder.sizes]), default=0) + 1
    check_limit(folder, "ranks", world_size, MAX_WORLD_SIZE)
    return Source(
        "dcp",
        folder,
        catalog,
        markers,
        builder.sizes,
        world_size,
        builder.manifest,
        value_replicas=builder.values,
        notes=unsupported_notes(catalog),
    )


def _ranks(pattern: re.Pattern[str], names: Iterable[str]) -> set[int]:
    """Returns the ranks in the names that match a pattern."""
    return {int(match[1]) for match in map(pattern.fullmatch, names) if match}


def markers_of(folder: Location, names: Collection[str]) -> list[str]:
    """Returns the metadata files. `use_collectives=False` writes one for each rank, and all of them are needed."""
    if METADATA in names:
        return [METADATA]
    described = _ranks(RANK_METADATA, names)
    if not described:
        raise IncompleteError(
            f"{folder} is incomplete: it has data files but no {METADATA}, which is written last. "
            "The save did not finish, or a copy left out dotfiles. Finish it, or use an earlier checkpoint."
        )
    world_size = max(described | _ranks(DATA_FILE, names)) + 1
    missing = [f"__{rank}.metadata" for rank in range(world_size) if rank not in described]
    if missing:
        raise IncompleteError(f"{folder} is incomplete: it lacks {some(missing)}. Use an earlier checkpoint.")
    return [f"__{rank}.metadata" for rank in range(world_size)]


class _Tensor(NamedTuple):
    dtype: DType
    shape: Shape
    chunks: list[Chunk]


class _Builder:
    """Collects the entries of one or more metadata files.

    Attributes:
        sizes: The least size of each data file.
        values: Each rank's copy of each plain value.
    """

    def __init__(self, folder: Location, allow: Globals) -> None:
        self.sizes: dict[str, int] = {}
        self.values: dict[str, list[Value]] = {}
        self.manifest: Manifest | None = None
        self._folder = folder
        self._cache = ItemCache(allow)
        self._files: dict[str, tuple[Location, int]] = {}  # each data file and its rank, by name
        self._paths: dict[str, KeyPath] = {}
        self._tensors: dict[str, _Tensor] = {}

    def add(self, metadata: Any, file: Location) -> None:
        attributes = vars(metadata)
        if attributes.get(MANIFEST_ATTRIBUTE):
            self.manifest = parse_manifest(attributes[MANIFEST_ATTRIBUTE], file)
        if not isinstance(metadata.storage_data, dict):
            raise UnsupportedError(
                f"{file} was written by a storage writer other than DCP's FileSystemWriter. "
                "Load it with the reader that belongs to that writer, and save it again."
            )
        infos = {(index.fqn, index.__dict__.get("offset")): info for index, info in metadata.storage_data.items()}
        paths = metadata.planner_data if isinstance(metadata.planner_data, dict) else {}
        int_keys = self.manifest.int_keys if self.manifest else {}
        for key, entry in metadata.state_dict_metadata.items():
            path = _checked_path(key, paths.get(key))
            self._paths[key] = with_int_keys(path, int_keys[key]) if key in int_keys else path
            if "chunks" not in vars(entry):
                self.values.setdefault(key, []).append(self._value(key, infos[key, None]))
            elif entry.properties.dtype.is_supported:
                self._add_tensor(key, entry, infos, file)
            else:
                self._add_unsupported(key, entry, infos)

    def catalog(self) -> Catalog:
        entries: dict[str, Entry] = {}
        for key in self._paths:
            if key in self._tensors:
                entries[key] = StoredTensor(key, *self._tensors[key], banded=self.manifest is not None)
            else:
                entries[key] = self.values[key][0]
        return Catalog(entries, self._paths)

    def _add_tensor(self, key: str, entry: Any, infos: StorageInfos, file: Location) -> None:
        dtype = entry.properties.dtype.numpy
        shape = checked_shape(entry.size)
        check_tensor_limits(key, file, shape)
        tensor = self._tensors.setdefault(key, _Tensor(dtype, shape, []))
        if (tensor.dtype, tensor.shape) != (dtype, shape):
            raise CheckpointError(
                f"{file} disagrees with another rank about the shape or dtype of {key!r}. "
                "Give each rank's own tensor a key of its own, and save again."
            )
        for chunk in entry.chunks:
            box = Box(chunk.offsets, chunk.sizes)
            info = infos.get((key, box.offsets))
            if info is not None and len(box.offsets) == len(box.sizes) == len(shape):
                tensor.chunks.append(self._chunk(box, info))
            elif 0 not in box.sizes:
                raise ValueError(f"a chunk of {key!r} has no place in any file")
        _check_numbers(key, tensor.chunks)

    def _add_unsupported(self, key: str, entry: Any, infos: StorageInfos) -> None:
        self.values[key] = [UnsupportedValue(key, self._folder, Unsupported.dtype(entry.properties.dtype.name))]
        for chunk in entry.chunks:
            if (key, chunk.offsets) in infos:
                self._extent(infos[key, chunk.offsets])  # its files are still part of the checkpoint

    def _extent(self, info: Any) -> tuple[Extent, int]:
        """Returns where an item lies and the rank that wrote it, and records how long its file must be."""
        name = info.relative_path
        start = info.offset
        stop = start + info.length
        if name not in self._files:
            match = DATA_FILE.fullmatch(name)
            self._files[name] = (self._folder / name, int(match[1]) if match else 0)
            self.sizes[name] = 0
        if type(stop) is not int or not 0 <= start <= stop < _MAX_OFFSET:
            raise ValueError(f"an item of {name} has an impossible place")
        if stop > self.sizes[name]:
            self.sizes[name] = stop
        file, rank = self._files[name]
        return Extent(file, start, stop), rank

    def _chunk(self, box: Box, info: Any) -> Chunk:
        extent, rank = self._extent(info)
        kind = CompressedItem if _is_compressed(info, extent) else StoredItem
        item = kind(box, rank, extent)
        item.cache = self._cache
        return item

    def _value(self, key: str, info: Any) -> PickledValue:
        extent, _ = self._extent(info)
        return PickledValue(key, extent, Decompressed(extent, zstd) if _is_compressed(info, extent) else None)


def _check_numbers(key: str, chunks: list[Chunk]) -> None:
    numbers: set[int] = set()
    for chunk in chunks:
        numbers.update(*chunk.box)
    if any(type(number) is not int or not 0 <= number < _MAX_OFFSET for number in numbers):
        raise ValueError(f"a chunk of {key!r} has an impossible size or offset")


def _checked_path(key: str, path: Any) -> KeyPath:
    """Returns the path that the planner recorded for a key. Planners may record anything, so it may be the key."""
    if type(key) is not str:
        raise ValueError("a key is not text")
    if not isinstance(path, tuple) or len(path) > MAX_DEPTH or not all(type(step) in (str, int) for step in path):
        return (key,)
    return path if path and key_of(path) == key else (key,)


def _is_compressed(info: Any, extent: Extent) -> bool:
    transforms = info.__dict__.get("transform_descriptors")
    if not transforms:
        return False
    if list(transforms) != [_ZSTD]:
        raise UnsupportedError(
            f"{extent.blob} was written through {some(transforms)}, and only zstd can be read. "
            "Load it with those extensions, and save it without."
        )
    return True

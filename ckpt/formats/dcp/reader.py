"""Reads a `torch.distributed.checkpoint` folder."""

from __future__ import annotations

import functools
import re
from collections.abc import Collection
from typing import Any

from ckpt.core.arrays import DType
from ckpt.core.blobs import Blob, Extent, Payload
from ckpt.core.boxes import Box, Shape, row_major
from ckpt.core.catalog import Catalog, Entry, Globals, KeyPath, Value, key_of
from ckpt.core.errors import CheckpointError, DamagedError, IncompleteError, parsing, some
from ckpt.core.reader import Reader
from ckpt.core.stored import Chunk, Elements, StoredTensor
from ckpt.core.text import KiB, format_shape
from ckpt.core.topology import MAX_WORLD_SIZE
from ckpt.formats.codecs import zstd
from ckpt.formats.codecs.standins import VALUE_GLOBALS, Storage, View, checked_shape
from ckpt.formats.codecs.trees import MAX_DEPTH, with_int_keys
from ckpt.formats.codecs.unpickle import check_limit, paused_gc, unpickle
from ckpt.formats.codecs.zip_reader import Archive
from ckpt.formats.dcp.metadata import METADATA, read_metadata
from ckpt.formats.manifest import MANIFEST_ATTRIBUTE, parse_manifest
from ckpt.formats.safetensors.header import MAX_HEADER_BYTES, Header, read_header
from ckpt.formats.source import Source
from ckpt.formats.torch_save.values import PickledValue, elements_of
from ckpt.storage.location import Location

DATA_FILE = re.compile(r"__(\d{1,6})_\d+\.distcp")
RANK_METADATA = re.compile(r"__(\d{1,6})\.metadata")
MAX_CHUNKS = 20_000_000
_TINY_ITEM = 16 * KiB


def is_dcp(names: Collection[str]) -> bool:
    """Also true of one that is incomplete."""
    return METADATA in names or any(DATA_FILE.fullmatch(name) or RANK_METADATA.fullmatch(name) for name in names)


def read_dcp(folder: Location, names: Collection[str], allow: Globals) -> Source:
    markers = _markers(folder, names)
    builder = _Builder(folder)
    with paused_gc():
        for marker in markers:
            with parsing(folder / marker):
                builder.add(read_metadata(folder / marker), folder / marker)
        catalog = builder.catalog()
    ranks = [int(match[1]) for name in (*names, *builder.sizes) if (match := DATA_FILE.fullmatch(name))]
    world_size = builder.manifest.topology.world_size if builder.manifest else max(ranks, default=0) + 1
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
        stock_save_id=builder.save_id,
    )


def _markers(folder: Location, names: Collection[str]) -> list[str]:
    """`use_collectives=False` writes one metadata file for each rank. Only all of them together are a checkpoint."""
    if METADATA in names:
        return [METADATA]
    described = {int(match[1]) for name in names if (match := RANK_METADATA.fullmatch(name))}
    if not described:
        raise IncompleteError(
            f"{folder} is incomplete: it has data files but no {METADATA}, which is written last. "
            "The save did not finish, or a copy left out dotfiles. Finish it, or use an earlier checkpoint."
        )
    ranks = described | {int(match[1]) for name in names if (match := DATA_FILE.fullmatch(name))}
    if missing := [f"__{rank}.metadata" for rank in range(max(ranks) + 1) if rank not in described]:
        raise IncompleteError(f"{folder} is incomplete: it lacks {some(missing)}. Use an earlier checkpoint.")
    return [f"__{rank}.metadata" for rank in sorted(described)]


class _Builder:
    """Collects the entries of one or more metadata files."""

    def __init__(self, folder: Location) -> None:
        self.sizes: dict[str, int] = {}
        self.manifest: Any = None
        self.save_id = ""
        self._folder = folder
        self._files: dict[str, tuple[Location, int]] = {}
        self._paths: dict[str, KeyPath] = {}
        self._tensors: dict[str, tuple[DType, Shape, list[Chunk]]] = {}
        self.values: dict[str, list[Value]] = {}

    def add(self, metadata: Any, file: Location) -> None:
        if text := vars(metadata).get(MANIFEST_ATTRIBUTE):
            self.manifest = parse_manifest(text, file)
        self.save_id += str(getattr(vars(metadata).get("storage_meta"), "save_id", None) or "")
        stored = {(i.fqn, i.__dict__.get("offset")): info for i, info in metadata.storage_data.items()}
        paths = metadata.planner_data if isinstance(metadata.planner_data, dict) else {}
        count = 0
        for key, entry in metadata.state_dict_metadata.items():
            self._paths[key] = _checked_path(key, paths.get(key))
            if steps := self.manifest and self.manifest.int_keys.get(key):
                self._paths[key] = with_int_keys(self._paths[key], steps)
            if "chunks" not in vars(entry):
                self.values.setdefault(key, []).append(self._value(key, stored[key, None]))
                continue
            check_limit(file, "chunks", count := count + len(entry.chunks), MAX_CHUNKS)
            dtype, shape = entry.properties.dtype, checked_shape(entry.size)
            if self._tensors.setdefault(key, (dtype, shape, []))[:2] != (dtype, shape):
                raise DamagedError(f"{file} disagrees with another rank about the shape or dtype of {key!r}.")
            chunks = self._tensors[key][2]
            for chunk in entry.chunks:
                box = Box(chunk.offsets, chunk.sizes)
                if len(box.offsets) == len(box.sizes) == len(shape) and (key, box.offsets) in stored:
                    chunks.append(self._chunk(box, stored[key, box.offsets]))
                elif 0 not in box.sizes:
                    raise ValueError(f"a chunk of {key!r} has no place in any file")
            _check_numbers(key, chunks)

    def catalog(self) -> Catalog:
        entries: dict[str, Entry] = {}
        for key in self._paths:
            if key in self._tensors:
                entries[key] = StoredTensor(key, *self._tensors[key], banded=self.manifest is not None)
            else:
                entries[key] = self.values[key][0]
        return Catalog(entries, self._paths)

    def _extent(self, info: Any) -> tuple[Extent, int]:
        name, start, stop = info.relative_path, info.offset, info.offset + info.length
        if name not in self._files:
            match = DATA_FILE.fullmatch(name)
            self._files[name], self.sizes[name] = (self._folder / name, int(match[1]) if match else 0), 0
        if type(stop) is not int or not 0 <= start <= stop < 1 << 62:
            raise ValueError(f"an item of {name} has an impossible place")
        if stop > self.sizes[name]:
            self.sizes[name] = stop
        file, rank = self._files[name]
        return Extent(file, start, stop), rank

    def _chunk(self, box: Box, info: Any) -> Chunk:
        extent, rank = self._extent(info)
        return (_CompressedItem if _is_compressed(info, extent) else ZipItem)(box, rank, extent)

    def _value(self, key: str, info: Any) -> PickledValue:
        extent, _ = self._extent(info)
        return PickledValue(key, extent, zstd.Decompressed(extent) if _is_compressed(info, extent) else None)


def _check_numbers(key: str, chunks: list[Chunk]) -> None:
    numbers = {number for chunk in chunks for part in chunk.box for number in part}
    if any(type(number) is not int or not 0 <= number < 1 << 62 for number in numbers):
        raise ValueError(f"a chunk of {key!r} has an impossible size or offset")


def _checked_path(key: str, path: Any) -> KeyPath:
    if type(key) is not str:
        raise ValueError("a key is not text")
    if not isinstance(path, tuple) or len(path) > MAX_DEPTH or not all(type(step) in (str, int) for step in path):
        return (key,)
    return path if path and key_of(path) == key else (key,)


def _is_compressed(info: Any, extent: Extent) -> bool:
    transforms = info.__dict__.get("transform_descriptors")
    if transforms and list(transforms) != [zstd.DESCRIPTOR]:
        raise CheckpointError(f"{extent.blob} was written through {some(transforms)}. Only zstd can be read.")
    return bool(transforms)


class ZipItem(Chunk):
    __slots__ = ()

    def _parse(self, tensor: StoredTensor, reader: Reader) -> Elements:
        blob, start, stop = self.extent
        with parsing(f"The item of {tensor.key!r} in {blob}"):
            # Nothing marks SerializationFormat.SAFETENSORS, but a zip is always longer than its payload.
            if stop - start == self.box.numel * tensor.dtype.itemsize:
                dtype, shape, (_, start, stop) = _safetensors_header(blob, start, reader).tensors[tensor.key]
                self._check(tensor, dtype, shape)
                return Elements(Payload(blob, start, stop - start, None, tensor.key), row_major(shape))
            if stop - start <= _TINY_ITEM:
                reader.hold(self.extent)
            return self._parse_zip(self.extent, tensor, reader)

    def _parse_zip(self, extent: Extent, tensor: StoredTensor, reader: Reader) -> Elements:
        archive = Archive(extent, tensor.key, reader)
        view = _view(archive.read("data.pkl", 64 * KiB))
        archive.check_byte_order()
        if self.box.numel:
            self._check(tensor, view.dtype, view.shape)
        return elements_of(view, archive.payload(f"data/{view.storage.name}"))

    def _check(self, tensor: StoredTensor, dtype: DType, shape: Shape) -> None:
        if (dtype, shape) != (tensor.dtype, self.box.sizes):
            wanted = f"{format_shape(self.box.sizes)} {tensor.dtype}"
            raise ValueError(f"it holds {format_shape(shape)} {dtype}, where the metadata says {wanted}")


class _CompressedItem(ZipItem):
    __slots__ = ()

    def _parse(self, tensor: StoredTensor, reader: Reader) -> Elements:
        with parsing(f"The item of {tensor.key!r} in {self.extent.blob}"):
            return self._parse_zip(zstd.Decompressed(self.extent).extent, tensor, reader)


@functools.lru_cache(maxsize=1024)
def _view(pickled: bytes) -> View:
    """Chunks of equal shape have equal pickles."""
    view = unpickle(pickled, "A tensor's pickle", VALUE_GLOBALS, Storage.from_id)
    if not isinstance(view, View):
        raise ValueError("it is not a tensor")
    return view


def _safetensors_header(blob: Blob, start: int, reader: Reader) -> Header:
    """All items of a file share one header. The cache goes by its bytes, since a file may be written again."""
    size = int.from_bytes(reader.read(blob, start, 8), "little")
    return _parsed_header(blob, start, reader.read(blob, start + 8, min(size, MAX_HEADER_BYTES)))  # type: ignore[arg-type]


@functools.lru_cache(maxsize=16)
def _parsed_header(blob: Blob, start: int, text: bytes) -> Header:
    with Reader() as reader:
        return read_header(blob, start, reader)

"""Reads a TorchSnapshot folder."""

import base64
import collections
import json
import struct
from collections.abc import Callable, Mapping
from typing import Any
from urllib.parse import unquote

import msgspec

from ckpt.core.boxes import Box
from ckpt.core.errors import UnsupportedError, check_limit, parsing
from ckpt.core.reading.blobs import Extent, Payload
from ckpt.core.tensors.catalog import Globals, IntKey, KeyPath, key_of
from ckpt.core.tensors.records import ContainerRecord
from ckpt.core.tensors.stored import Chunk
from ckpt.core.text import GiB
from ckpt.core.topology import MAX_WORLD_SIZE
from ckpt.formats.codecs.objects import ObjectValue
from ckpt.formats.codecs.standins import TorchDType, checked_shape
from ckpt.formats.codecs.trees import MAX_DEPTH, too_deep
from ckpt.formats.codecs.unsupported import Unsupported, unsupported_notes
from ckpt.formats.codecs.values import PickledValue
from ckpt.formats.dcp.items import ItemCache, StoredItem
from ckpt.formats.merging import Merger
from ckpt.formats.source import Source
from ckpt.formats.structure import Structure
from ckpt.storage.location import Location

SNAPSHOT_METADATA = ".snapshot_metadata"
_YAML_STARTS = (b"version:", b"world_size:", b"manifest:", b"---")
_CONTAINERS = {"dict": dict, "OrderedDict": collections.OrderedDict, "list": list}
_PRIMITIVES: dict[str, Callable[[str], Any]] = {
    "int": int,
    "str": str,
    "bool": {"True": True, "False": False}.__getitem__,
    "bytes": base64.b64decode,
    "float": lambda text: struct.unpack("<d", base64.b64decode(text))[0],
}

Fields = Mapping[str, Any]  # one entry of TorchSnapshot's manifest


def read_snapshot(folder: Location, allow: Globals | None = None) -> Source:
    """Returns the snapshot in a folder. It reads the metadata only."""
    file = folder / SNAPSHOT_METADATA
    with parsing(file):
        metadata = _read_metadata(file)
        world_size = max(1, int(metadata["world_size"]))
        check_limit(file, "ranks", world_size, MAX_WORLD_SIZE)
        builder = _SnapshotBuilder(folder, metadata["manifest"], allow or {})
        for name in sorted(metadata["manifest"], key=_rank_of):
            builder.add(name)
        catalog = builder.merger.catalog()
    return Source(
        "torchsnapshot",
        folder,
        catalog,
        [SNAPSHOT_METADATA],
        builder.sizes,
        world_size,
        value_replicas=builder.merger.replicas,
        notes=[*builder.merger.notes, *unsupported_notes(catalog)],
        structure=Structure(builder.containers),
    )


def _read_metadata(file: Location) -> Any:
    """Returns the metadata, which is JSON, or YAML if an early version wrote it."""
    data = file.read_bytes(2 * GiB)
    if not data.startswith(_YAML_STARTS):
        return json.loads(data)
    try:
        return msgspec.yaml.decode(data)
    except ImportError:
        raise UnsupportedError(f"{file} is YAML. Install PyYAML to read it.") from None


def _rank_of(name: str) -> int:
    return int(name.partition("/")[0])


def _dtype(tensor: Fields) -> TorchDType:
    return TorchDType(tensor["dtype"].removeprefix("torch."))


class _SnapshotBuilder:
    """Collects the entries of a manifest, whose names are `{rank}/{path}`."""

    def __init__(self, folder: Location, manifest: Mapping[str, Fields], allow: Globals) -> None:
        self.merger = Merger(folder)
        self.sizes: dict[str, int] = {}
        self.containers: dict[str, ContainerRecord] = {}
        self._folder = folder
        self._manifest = manifest
        self._cache = ItemCache(allow)
        self._listing = folder.walk()
        self._children: dict[str, list[str]] = {}
        self._int_keys: set[str] = set()
        for name, entry in manifest.items():
            self._children.setdefault(name.rpartition("/")[0], []).append(name)
            self._int_keys.update(f"{name}/{key}" for key in entry.get("keys", ()) if type(key) is int)
        self._plain_lists = {name for name in manifest if self._is_plain_list(name)}

    def add(self, name: str) -> None:
        if name.rpartition("/")[0] in self._plain_lists:
            return
        entry = self._manifest[name]
        kind = entry["type"]
        rank = _rank_of(name)
        path = self._path(name)
        if kind in _PRIMITIVES or name in self._plain_lists:
            self.merger.add_value(path, ObjectValue(self._plain_value(name)))
        elif kind == "object":
            self.merger.add_value(path, PickledValue(key_of(path), self._extent(entry)))
        elif kind == "Tensor":
            self._add_tensor(path, rank, [{"offsets": [0] * len(entry["shape"]), "tensor": entry}], entry)
        elif kind == "ChunkedTensor":
            self._add_tensor(path, rank, entry["chunks"], entry)
        elif kind in ("ShardedTensor", "DTensor"):
            for shard in entry["shards"]:
                self._add_tensor(path, rank, [shard], None)
        elif kind not in _CONTAINERS:
            self.merger.add_unsupported(path, Unsupported(f"TorchSnapshot's {kind}"))
        elif entry.get("keys") == [] and len(path) > 1:
            self.merger.add_value(path, ObjectValue(_CONTAINERS[kind]()))
        elif kind == "OrderedDict":
            self.containers[key_of(path)] = ContainerRecord("collections.OrderedDict")

    def _add_tensor(self, path: KeyPath, rank: int, parts: list[Fields], whole: Fields | None) -> None:
        """Adds the chunks of a whole tensor, or one shard of a tensor if `whole` is None."""
        dtype = _dtype(whole or parts[0]["tensor"])
        serializers = {part["tensor"]["serializer"] for part in parts} - {"torch_save", "buffer_protocol"}
        if not dtype.is_supported or serializers:
            for part in parts:
                self._extent(part["tensor"])  # its files are still part of the checkpoint
            if dtype.is_supported:
                self.merger.add_unsupported(path, Unsupported(f"a tensor that {min(serializers)} wrote"))
            else:
                self.merger.add_unsupported(path, Unsupported.dtype(dtype.name))
            return
        chunks = [self._chunk(key_of(path), part, rank) for part in parts]
        if whole is None:
            self.merger.add_shards(path, dtype.numpy, None, chunks)
        else:
            self.merger.add_whole(path, rank, dtype.numpy, checked_shape(whole["shape"]), chunks)

    def _path(self, name: str) -> KeyPath:
        parent, *segments = name.split("/")
        if not segments:
            raise ValueError(f"{name!r} is not the name of an entry")
        if len(segments) > MAX_DEPTH:
            raise too_deep(self._folder)
        path: list[str | int] = []
        for segment in segments:
            child = f"{parent}/{segment}"
            if self._manifest.get(parent, {}).get("type") == "list":
                path.append(int(segment))
            elif child in self._int_keys:
                path.append(IntKey(segment))
            else:
                path.append(unquote(segment))
            parent = child
        return tuple(path)

    def _is_plain_list(self, name: str) -> bool:
        """Returns whether an entry is a list without tensors or dicts, which DCP's rule keeps whole."""
        if self._manifest[name].get("type") != "list":
            return False
        children = self._children.get(name)
        if not children:  # on other ranks, a list also looks empty if all its items are replicated
            return name.startswith("0/")
        return all(self._manifest[child]["type"] in _PRIMITIVES for child in children)

    def _plain_value(self, name: str) -> Any:
        entry = self._manifest[name]
        if entry["type"] == "list":
            return [self._plain_value(f"{name}/{index}") for index in range(len(self._children.get(name, ())))]
        return _PRIMITIVES[entry["type"]](entry["serialized_value"])

    def _extent(self, entry: Fields, size: int | None = None) -> Extent:
        """Returns where an entry lies, and records how long its file must be. `size` is what its shape implies."""
        name = entry["location"]
        if entry.get("byte_range"):
            start, stop = checked_shape(entry["byte_range"])
        else:
            info = self._listing.get(name)
            file_size = info.size if info else 0
            start = 0
            stop = file_size if size is None else size
        if start > stop or size not in (None, stop - start):
            raise ValueError(f"an entry of {name} does not have the size of its shape")
        self.sizes[name] = max(self.sizes.get(name, 0), stop)
        return Extent(self._folder / name, start, stop)

    def _chunk(self, key: str, part: Fields, rank: int) -> Chunk:
        tensor = part["tensor"]
        box = Box(checked_shape(part["offsets"]), checked_shape(tensor["shape"]))
        if tensor["serializer"] == "torch_save":
            item = StoredItem(box, rank, self._extent(tensor))
            item.cache = self._cache
            return item
        blob, start, stop = self._extent(tensor, box.numel * _dtype(tensor).numpy.itemsize)
        return Chunk.plain(box, rank, Payload(blob, start, stop - start, None, key))

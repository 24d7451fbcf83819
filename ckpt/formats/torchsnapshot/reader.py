"""Reads a TorchSnapshot folder."""

import base64
import json
import struct
from collections.abc import Callable, Mapping
from typing import Any
from urllib.parse import unquote

from ckpt.core.arrays import DTYPE_NAMES, DType, dtype_named
from ckpt.core.blobs import Extent, Payload
from ckpt.core.boxes import Box
from ckpt.core.catalog import KeyPath, key_of
from ckpt.core.errors import CheckpointError, parsing
from ckpt.core.stored import Chunk
from ckpt.core.text import GiB
from ckpt.core.topology import MAX_WORLD_SIZE
from ckpt.formats.codecs.standins import checked_shape
from ckpt.formats.codecs.trees import MAX_DEPTH, IntKey
from ckpt.formats.codecs.unpickle import check_limit
from ckpt.formats.dcp.reader import ZipItem
from ckpt.formats.merging import Merger
from ckpt.formats.source import Source
from ckpt.formats.torch_save.objects import ObjectValue
from ckpt.formats.torch_save.values import PickledValue
from ckpt.storage.location import Location

SNAPSHOT_METADATA = ".snapshot_metadata"
_CONTAINERS = ("dict", "OrderedDict", "list")
_INLINE: dict[str, Callable[[str], Any]] = {
    "int": int,
    "str": str,
    "bool": {"True": True, "False": False}.__getitem__,
    "bytes": base64.b64decode,
    "float": lambda text: struct.unpack("<d", base64.b64decode(text))[0],
}
Tree = Mapping[str, Any]


def read_snapshot(folder: Location) -> Source:
    file = folder / SNAPSHOT_METADATA
    with parsing(file):
        tree = json.loads(file.read_bytes(2 * GiB))
        world_size = max(1, int(tree["world_size"]))
        check_limit(file, "ranks", world_size, MAX_WORLD_SIZE)
        builder = _Builder(folder, tree["manifest"])
        for name in sorted(tree["manifest"], key=lambda name: int(name.partition("/")[0])):
            builder.add(name)
        catalog, replicas = builder.merger.catalog(), builder.merger.replicas
    return Source(
        "torchsnapshot",
        folder,
        catalog,
        [SNAPSHOT_METADATA],
        builder.sizes,
        world_size,
        value_replicas=replicas,
        notes=builder.merger.notes,
    )


class _Builder:
    def __init__(self, folder: Location, manifest: Tree) -> None:
        self.merger, self._folder, self._manifest = Merger(folder), folder, manifest
        self.sizes: dict[str, int] = {}
        self._listing = folder.walk()
        self._children: dict[str, list[str]] = {}
        for name in manifest:
            self._children.setdefault(name.rpartition("/")[0], []).append(name)
        self._plain_lists = {name for name in manifest if self._is_plain_list(name)}

    def add(self, name: str) -> None:
        entry, rank, path = self._manifest[name], int(name.partition("/")[0]), self._path(name)
        kind, key = entry["type"], key_of(path)
        if any(name.rsplit("/", depth)[0] in self._plain_lists for depth in range(1, len(path))):
            return
        if kind in _INLINE or name in self._plain_lists:
            self.merger.add_value(path, ObjectValue(self._inline(name)))
        elif kind == "object":
            self.merger.add_value(path, PickledValue(key, self._extent(entry)))
        elif kind in ("Tensor", "ChunkedTensor"):
            shape = checked_shape(entry["shape"])
            parts = entry.get("chunks", [{"offsets": [0] * len(shape), "tensor": entry}])
            self.merger.add_whole(path, rank, _dtype(entry), shape, [self._chunk(key, part, rank) for part in parts])
        elif kind in ("ShardedTensor", "DTensor"):
            for part in entry["shards"]:
                self.merger.add_shards(path, _dtype(part["tensor"]), None, [self._chunk(key, part, rank)])
        elif kind not in _CONTAINERS:
            raise CheckpointError(f"{key!r} in {self._folder} is a {kind}, which is not supported.")

    def _path(self, name: str) -> KeyPath:
        segments, path = name.split("/"), list[str | int]()
        if not 1 < len(segments) <= MAX_DEPTH:
            raise ValueError(f"{name!r} is not the name of an entry")
        for depth, segment in enumerate(map(unquote, segments[1:]), 1):
            parent = self._manifest.get("/".join(segments[:depth]), {})
            is_number = segment.isdecimal() and int(segment) in parent.get("keys", ())
            path.append(int(segment) if parent.get("type") == "list" else IntKey(segment) if is_number else segment)
        return tuple(path)

    def _is_plain_list(self, name: str) -> bool:
        """DCP's rule keeps a list whole if it has no tensor or dict."""
        if self._manifest[name].get("type") != "list":
            return False
        if not (children := self._children.get(name)):
            return name.startswith("0/")
        return all(self._manifest[child]["type"] in _INLINE for child in children)

    def _inline(self, name: str) -> Any:
        entry = self._manifest[name]
        if entry["type"] == "list":
            return [self._inline(f"{name}/{index}") for index in range(len(self._children.get(name, ())))]
        return _INLINE[entry["type"]](entry["serialized_value"])

    def _extent(self, entry: Tree, size: int | None = None) -> Extent:
        name, info = entry["location"], self._listing.get(entry["location"])
        whole = (info.size if info else 0) if size is None else size
        start, stop = checked_shape(entry.get("byte_range") or (0, whole))
        if start > stop or size not in (None, stop - start):
            raise ValueError(f"an entry of {name} does not have the size of its shape")
        self.sizes[name] = max(self.sizes.get(name, 0), stop)
        return Extent(self._folder / name, start, stop)

    def _chunk(self, key: str, part: Tree, rank: int) -> Chunk:
        entry = part["tensor"]
        box = Box(checked_shape(part["offsets"]), checked_shape(entry["shape"]))
        if entry["serializer"] == "torch_save":
            return ZipItem(box, rank, self._extent(entry))
        if entry["serializer"] != "buffer_protocol":
            raise CheckpointError(
                f"{key!r} in {self._folder} was written by {entry['serializer']}, which is not supported."
            )
        blob, start, stop = self._extent(entry, box.numel * _dtype(entry).itemsize)
        return Chunk.plain(box, rank, Payload(blob, start, stop - start, None, key))


def _dtype(entry: Tree) -> DType:
    if (name := entry["dtype"].removeprefix("torch.")) not in DTYPE_NAMES:
        raise ValueError(f"the dtype {name} is not supported")
    return dtype_named(name)

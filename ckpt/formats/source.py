"""What a format's reader returns."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Protocol

from ckpt.core.notes import Note
from ckpt.core.reading.blobs import Blob, Extent, Payload
from ckpt.core.tensors.catalog import Catalog, Value
from ckpt.core.tensors.stored import Chunk, StoredTensor
from ckpt.deltas.patched import Patched
from ckpt.deltas.records import ParentRecord
from ckpt.formats.codecs.objects import ObjectValue
from ckpt.formats.codecs.trees import map_leaves
from ckpt.formats.codecs.values import PickledValue
from ckpt.formats.manifest import Manifest
from ckpt.formats.structure import Structure
from ckpt.storage.location import Location
from ckpt.storage.store import Info


class Parent(Protocol):
    """The checkpoint that a delta builds on.

    Attributes:
        child: The delta's folder.
        record: How the delta names it.
        location: Where that name leads.
    """

    child: Location
    record: ParentRecord
    location: Location

    @property
    def source(self) -> Source:
        """The parent itself, which is opened when it is first needed."""

    def for_copy_at(self, child: Location) -> Parent:
        """Returns the parent that a copy of the delta in this folder would have."""

    def named_in_errors(self) -> AbstractContextManager[None]:
        """Turns a parent that is missing or damaged into a child that is incomplete."""


class TrainerLayout(Protocol):
    """What a reader has found out about a step folder that one trainer has laid out in its own way.

    Attributes:
        format: The format of the files that hold its sharded tables.
        whole_keys: The tensors that the trainer stores whole. A table among them is data-parallel.
        dcp_alone: The step without its `torch.save` file, if it has DCP folders too.
    """

    format: str
    whole_keys: frozenset[str]
    dcp_alone: Source | None


@dataclass
class Source:
    """A stored checkpoint. File names are relative to `folder`.

    Attributes:
        format: The name of its `Format`.
        markers: The files whose presence makes it complete.
        data_files: For each file, the least size that holds what the metadata says.
        owns_folder: False for one file among unrelated others.
        parts: For each subfolder, what its paths got in front.
        value_replicas: Each rank's copy of each plain value.
        metadata: The user's own strings in a safetensors header.
        notes: What its reader had to assume, or cannot read.
        structure: The containers of the state dict, where the format records them.
        parents: That of a delta, or of each part that is one.
        sharded_keys: The entries of `torch.save` files that were sharded tensors.
        uneven_keys: The tensors whose shape differs between ranks, so that each rank's is under `KEY.rank_N`.
        trainer_step: Set if the folder is laid out in one trainer's own way.
        variant: What reports add to the format's name, such as "from DCP".
        listing: All files in its folder, if opening it has just shown them.
    """

    format: str
    folder: Location
    catalog: Catalog
    markers: list[str]
    data_files: dict[str, int]
    world_size: int = 1
    manifest: Manifest | None = None
    owns_folder: bool = True
    parts: dict[str, tuple[str, ...]] = field(default_factory=dict)
    value_replicas: Mapping[str, list[Value]] = field(default_factory=dict)
    metadata: dict[str, str] = field(default_factory=dict)
    marker_infos: Mapping[str, Info | None] = field(default_factory=dict)  # as they were before they were read
    notes: list[Note] = field(default_factory=list)
    structure: Structure = field(default_factory=Structure)
    parents: list[Parent] = field(default_factory=list)
    sharded_keys: frozenset[str] = frozenset()
    uneven_keys: frozenset[str] = frozenset()
    trainer_step: TrainerLayout | None = None
    variant: str = ""
    listing: dict[str, Info] | None = None

    @property
    def shown_format(self) -> str:
        """The format as reports name it."""
        return f"{self.format}, {self.variant}" if self.variant else self.format

    @property
    def arrangement(self) -> dict[str, tuple[str, ...]]:
        """Its `parts`, or for a delta those of the checkpoint that it was made from."""
        delta = self.manifest.delta if self.manifest else None
        return delta.parts if delta else self.parts

    def ancestors(self) -> Iterator[Parent]:
        """Yields its parents, then theirs, and so on. Each is opened once the one after it is asked for."""
        waiting = list(self.parents)
        while waiting:
            parent = waiting.pop()
            yield parent
            waiting += parent.source.parents

    @functools.cached_property
    def items_by_file(self) -> dict[Blob, list[tuple[StoredTensor, Chunk]]]:
        """Every chunk, and every value that is stored apart, in the order of its file."""
        values = (value.encoded() for _, value in self.pickled_values())
        items: dict[Blob, list[tuple[StoredTensor, Chunk]]] = {}
        for tensor in (*(tensor for _, tensor in self.keyed_tensors()), *values):
            for chunk in tensor.all_chunks():
                items.setdefault(chunk.extent.blob, []).append((tensor, chunk))
        return {blob: sorted(own, key=lambda item: item[1].extent.start) for blob, own in items.items()}

    @functools.cached_property
    def side_payloads(self) -> dict[str, Payload]:
        """The side files with a checksum, as they were written. Those of a part opened by itself start with `../`."""
        if self.manifest is None or not self.owns_folder:
            return {}
        is_part = bool(self.manifest.parts and not self.parts)
        folder = self.folder.parent if is_part else self.folder
        payloads = {}
        for name, record in self.manifest.side_file_records.items():
            path = f"../{name}" if is_part else name
            payloads[path] = Payload(folder / name, 0, record.size, record.crc32, name)
        return payloads

    def stored_tensors(self) -> Iterator[StoredTensor]:
        """Yields all that reading it may touch: its side files, the tensors of `keyed_tensors`, and its ancestors'."""
        for payload in self.side_payloads.values():
            yield StoredTensor.of_payloads(payload.key, [payload])
        for source in (self, *(parent.source for parent in self.ancestors())):
            for _, tensor in source.keyed_tensors():
                yield tensor

    def keyed_tensors(self) -> list[tuple[str, StoredTensor]]:
        """Returns each tensor in its own files with its key, including those inside a value that came decoded."""
        found = []
        ids: dict[StoredTensor, str] = {}
        for key, entry in self.catalog.entries.items():
            if isinstance(entry, StoredTensor):
                found.append((key, entry))
            elif isinstance(entry, Patched):
                found.append((key, entry.layer.values))
                ids.setdefault(entry.layer.ids, key)
        found += [(key, tensor) for tensor, key in ids.items()]
        for key, value in self._all_values():
            if isinstance(value, ObjectValue):
                leaves: list[object] = []
                map_leaves(value.tree, leaves.append)
                found += [(key, leaf) for leaf in leaves if isinstance(leaf, StoredTensor)]
        return found

    def pickled_values(self) -> list[tuple[str, PickledValue]]:
        """Returns each rank's copy of the values that are stored apart, with their keys."""
        return [(key, value) for key, value in self._all_values() if isinstance(value, PickledValue)]

    def extents(self) -> Iterator[tuple[str, Extent]]:
        """Yields where each key's bytes are."""
        for key, tensor in self.keyed_tensors():
            for chunk in tensor.all_chunks():
                yield key, chunk.extent
        for key, value in self.pickled_values():
            yield key, value.stored

    def _all_values(self) -> Iterator[tuple[str, Value]]:
        for key, value in self.catalog.values().items():
            for replica in self.value_replicas.get(key, [value]):
                yield key, replica

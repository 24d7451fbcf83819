"""Puts together the entries of a checkpoint that each rank wrote for itself."""

from typing import NamedTuple

from ckpt.core.arrays import DType
from ckpt.core.boxes import Box, Shape
from ckpt.core.catalog import Catalog, Entry, KeyPath, Value, key_of
from ckpt.core.errors import CheckpointError, DamagedError
from ckpt.core.notes import Note
from ckpt.core.stored import Chunk, StoredTensor


class _Held(NamedTuple):
    rank: int
    dtype: DType
    shape: Shape | None
    chunks: list[Chunk]
    is_sharded: bool


class Merger:
    """Add the ranks in order: of what several hold, the lowest one's is used."""

    def __init__(self, where: object) -> None:
        self.replicas: dict[str, list[Value]] = {}
        self.notes: list[Note] = []
        self._where = where
        self._paths: dict[str, KeyPath] = {}
        self._tensors: dict[str, list[_Held]] = {}

    def add_value(self, path: KeyPath, value: Value) -> None:
        self.replicas.setdefault(self._key(path), []).append(value)

    def add_whole(self, path: KeyPath, rank: int, dtype: DType, shape: Shape, chunks: list[Chunk]) -> None:
        self._tensors.setdefault(self._key(path), []).append(_Held(rank, dtype, shape, chunks, False))

    def add_shards(self, path: KeyPath, dtype: DType, shape: Shape | None, chunks: list[Chunk]) -> None:
        """Without a shape, the tensor reaches as far as its shards do."""
        self._tensors.setdefault(self._key(path), []).append(_Held(0, dtype, shape, chunks, True))

    def _key(self, path: KeyPath) -> str:
        key = key_of(path)
        if self._paths.setdefault(key, path) != path or (key in self.replicas and key in self._tensors):
            raise CheckpointError(
                f"Two different entries of {self._where} have the key {key!r}. Rename one and save again."
            )
        return key

    def catalog(self) -> Catalog:
        leaves: dict[KeyPath, Entry] = {}
        for path in self._paths.values():
            if (key := self._key(path)) in self.replicas:
                leaves[path] = self.replicas[key][0]
            else:
                self._add_tensor(leaves, path, self._tensors[key])
        return Catalog.of(leaves.items())

    def _add_tensor(self, leaves: dict[KeyPath, Entry], path: KeyPath, held: list[_Held]) -> None:
        key = key_of(path)
        held = [part for part in held if part.chunks] or held[:1]  # TorchRec misdescribes a table that it lacks
        chunks = [chunk for part in held for chunk in part.chunks]
        if len({(part.dtype, part.shape) for part in held}) == 1:
            shape = held[0].shape if held[0].shape is not None else Box.around([c.box for c in chunks]).stops
            if any(len(sizes) != len(shape) for chunk in chunks for sizes in chunk.box):
                raise DamagedError(f"A shard of {key!r} in {self._where} has other dimensions than the tensor.")
            leaves[path] = StoredTensor(key, held[0].dtype, shape, chunks)
        elif any(part.is_sharded for part in held):
            raise DamagedError(
                f"The ranks of {self._where} disagree about the shape or dtype of {key!r}. "
                "Their files come from different saves."
            )
        else:
            self.notes.append(
                Note("changed", key, "its shape differs between ranks, so each rank's is kept under rank_N")
            )
            for part in held:
                leaves[(*path, f"rank_{part.rank}")] = StoredTensor(key, part.dtype, part.shape or (), part.chunks)

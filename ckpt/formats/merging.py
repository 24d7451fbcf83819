"""Puts together the entries of a checkpoint that each rank wrote for itself."""

from typing import NamedTuple

from ckpt.core.arrays import DType
from ckpt.core.boxes import Box, Shape
from ckpt.core.errors import CheckpointError, DamagedError
from ckpt.core.notes import Note
from ckpt.core.tensors.catalog import Catalog, Entry, KeyPath, Value, key_of
from ckpt.core.tensors.stored import Chunk, StoredTensor
from ckpt.formats.codecs.standins import check_tensor_limits
from ckpt.formats.codecs.unsupported import Unsupported, UnsupportedValue


class _RankPart(NamedTuple):
    """What one rank stored of a tensor."""

    rank: int
    dtype: DType
    shape: Shape | None
    chunks: list[Chunk]
    is_sharded: bool


class Merger:
    """Collects entries rank by rank. Add the ranks in order, since of several copies the first is used.

    Attributes:
        replicas: Each rank's copy of each plain value, by key.
        notes: What `catalog` had to change.
        uneven_keys: The tensors that `catalog` has found in different shapes.
    """

    def __init__(self, where: object) -> None:
        self.replicas: dict[str, list[Value]] = {}
        self.notes: list[Note] = []
        self.uneven_keys: set[str] = set()
        self._where = where
        self._paths: dict[str, KeyPath] = {}
        self._tensors: dict[str, list[_RankPart]] = {}

    def add_value(self, path: KeyPath, value: Value) -> None:
        self.replicas.setdefault(self._key(path), []).append(value)

    def add_unsupported(self, path: KeyPath, content: Unsupported) -> None:
        """Adds an entry that cannot be read, and whose copies therefore cannot be compared."""
        key = self._key(path)
        self.replicas[key] = [UnsupportedValue(key, self._where, content)]

    def add_whole(self, path: KeyPath, rank: int, dtype: DType, shape: Shape, chunks: list[Chunk]) -> None:
        """Adds a tensor of which this rank has a whole copy."""
        self._tensors.setdefault(self._key(path), []).append(_RankPart(rank, dtype, shape, chunks, False))

    def add_shards(self, path: KeyPath, dtype: DType, shape: Shape | None, chunks: list[Chunk]) -> None:
        """Adds shards of a tensor. Without a shape, the tensor reaches as far as its shards do."""
        self._tensors.setdefault(self._key(path), []).append(_RankPart(0, dtype, shape, chunks, True))

    def catalog(self) -> Catalog:
        leaves: list[tuple[KeyPath, Entry]] = []
        for key, path in self._paths.items():
            if key not in self.replicas:
                leaves += self._merged(key, path)
            elif key in self._tensors:
                raise self._collision(key)
            else:
                leaves.append((path, self.replicas[key][0]))
        return Catalog.of(leaves)

    def _key(self, path: KeyPath) -> str:
        key = key_of(path)
        if self._paths.setdefault(key, path) != path:
            raise self._collision(key)
        return key

    def _collision(self, key: str) -> CheckpointError:
        return CheckpointError(
            f"Two different entries of {self._where} have the key {key!r}. Rename one and save again."
        )

    def _merged(self, key: str, path: KeyPath) -> list[tuple[KeyPath, StoredTensor]]:
        """Returns the tensor that the ranks stored under a key, or one for each rank if their shapes differ."""
        # TorchRec misdescribes a table on a rank that has no shard of it.
        parts = [part for part in self._tensors[key] if part.chunks] or self._tensors[key][:1]
        if len({(part.dtype, part.shape) for part in parts}) == 1:
            chunks = [chunk for part in parts for chunk in part.chunks]
            return [(path, self._tensor(key, parts[0], chunks))]
        if any(part.is_sharded for part in parts):
            raise CheckpointError(
                f"The ranks of {self._where} disagree about the shape or dtype of {key!r}. "
                "Their files come from different saves."
            )
        self.uneven_keys.add(key)
        self.notes.append(Note("changed", key, "its shape differs between ranks, so each rank's is kept under rank_N"))
        return [((*path, f"rank_{part.rank}"), self._tensor(key, part, part.chunks)) for part in parts]

    def _tensor(self, key: str, part: _RankPart, chunks: list[Chunk]) -> StoredTensor:
        shape = part.shape
        if shape is None:
            shape = Box.around([chunk.box for chunk in chunks]).stops
        check_tensor_limits(key, self._where, shape)
        for chunk in chunks:
            if not len(chunk.box.offsets) == len(chunk.box.sizes) == len(shape):
                raise DamagedError(f"A shard of {key!r} in {self._where} has other dimensions than the tensor.")
        return StoredTensor(key, part.dtype, shape, chunks)

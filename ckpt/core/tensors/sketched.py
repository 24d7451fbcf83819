"""A stored tensor on a rank that has not read the metadata: a sketch, and the chunks that it has asked for."""

from __future__ import annotations

import functools
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ckpt.core.arrays import dtype_named
from ckpt.core.box_index import BoxIndex, Intervals
from ckpt.core.boxes import Box, Shape, Shard
from ckpt.core.tensors.lazy import LazyTensor
from ckpt.core.tensors.stored import Chunk, StoredTensor


class PackedShards(Sequence[Shard]):
    """Shards that are unpacked only if somebody looks at one. A thousand regular ones take some hundred bytes."""

    def __init__(self, shards: Sequence[Shard]) -> None:
        self._count = len(shards)
        rows = np.array([(*box.offsets, *box.sizes, rank) for box, rank in shards], np.int64)
        self._packed = zlib.compress(np.diff(rows, axis=0, prepend=0).tobytes(), level=1)

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: Any) -> Any:
        return self._unpacked[index]

    def __iter__(self) -> Iterator[Shard]:
        return iter(self._unpacked)

    @functools.cached_property
    def _unpacked(self) -> list[Shard]:
        rows = np.frombuffer(zlib.decompress(self._packed), np.int64).reshape(self._count, -1).cumsum(axis=0)
        dims = rows.shape[1] // 2
        return [Shard(Box(tuple(row[:dims]), tuple(row[dims:-1])), row[-1]) for row in rows.tolist()]


def name_of(tensor: StoredTensor) -> str:
    """Names a stored tensor in the same way on all ranks. Its key alone may be a parent's or another part's too."""
    return f"{tensor.chunks[0].extent.blob}\0{tensor.key}"


class TensorSketch(NamedTuple):
    """All that plans ask of a stored tensor whose chunks hold each element once.

    Attributes:
        columns: the different ranges of columns that its chunks have.
    """

    key: str
    name: str
    dtype: str
    shape: Shape
    shards: PackedShards
    columns: list[range]

    @staticmethod
    def of(tensor: StoredTensor) -> TensorSketch:
        places = {(chunk.box.offsets[1:2], chunk.box.sizes[1:2]) for chunk in tensor.chunks}
        columns = [range(offsets[0], offsets[0] + sizes[0]) for offsets, sizes in places if sizes]
        shards = PackedShards(tensor.shards)
        return TensorSketch(tensor.key, name_of(tensor), tensor.dtype.name, tensor.shape, shards, columns)


class SketchedTensor(StoredTensor):
    """Reads the chunks that it was given. For any other it reads the metadata after all, which is only slower.

    Args:
        chunk_of: makes a chunk from the record that another rank has sent.
        read_whole: returns the tensor with all its chunks.
    """

    def __init__(
        self, sketch: TensorSketch, chunk_of: Callable[[Any], Chunk], read_whole: Callable[[], StoredTensor]
    ) -> None:
        LazyTensor.__init__(self, dtype_named(sketch.dtype), sketch.shape)
        self.key = sketch.key
        self.replicas = []
        self.sketch = sketch
        self._chunk_of = chunk_of
        self._read_whole = read_whole
        self._given: list[Chunk] = []
        self._given_index = BoxIndex([])

    def give(self, records: Iterable[Any]) -> None:
        """Adds chunks. No thread may be reading the tensor."""
        by_box = {chunk.box: chunk for chunk in (*map(self._chunk_of, records), *self._given)}
        boxes = sorted(by_box)
        self._given = [by_box[box] for box in boxes]
        self._given_index = BoxIndex(boxes)

    @functools.cached_property
    def chunks(self) -> list[Chunk]:  # type: ignore[override]
        return self._read_whole().chunks

    def all_chunks(self) -> list[Chunk]:
        return self._read_whole().all_chunks()

    @functools.cached_property
    def shards(self) -> Sequence[Shard]:
        return self.sketch.shards

    def check_coverage(self) -> None:
        """Only a tensor that has passed this check gets a sketch."""

    def _chunk_at(self, box: Box) -> Chunk | None:
        return None  # the given ones are few

    def overlapping(self, box: Box) -> Iterator[tuple[Chunk, Box]]:
        near = [self._given[index] for index in self._given_index.near(box)]
        parts = [(chunk, part) for chunk in near if (part := chunk.box.intersect(box))]
        if sum(part.numel for _, part in parts) == box.numel:
            return iter(parts)
        return self._read_whole().overlapping(box)

    def has_seam(self, column: int) -> bool:
        return not self._columns.near(column, column)

    @functools.cached_property
    def _columns(self) -> Intervals:
        return Intervals(self.sketch.columns)

    @property
    def column_blocks(self) -> int:
        return len(self.sketch.columns) or 1

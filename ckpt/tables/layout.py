"""What a checkpoint is to be adapted to: keys, shapes, dtypes and shardings, but no data."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from ckpt.core.arrays import DType
from ckpt.core.boxes import Box, Shape
from ckpt.core.tensors.catalog import KeyPath
from ckpt.tables.keys import KeyPairs
from ckpt.tables.table import Table


class TensorSpec(NamedTuple):
    """A tensor that is to be filled.

    Attributes:
        shape: Its global shape.
        dtype: The type of its elements.
        boxes: The parts that this process will read, or None for all of it.
    """

    shape: Shape
    dtype: DType
    boxes: tuple[Box, ...] | None = None

    @property
    def own_boxes(self) -> set[Box]:
        """The parts that this process will read, without the empty ones."""
        boxes = (Box.whole(self.shape),) if self.boxes is None else self.boxes
        return {box for box in boxes if box.numel}

    @property
    def is_whole(self) -> bool:
        """Whether this process reads it in one piece."""
        return self.own_boxes == {Box.whole(self.shape)}


@dataclass(frozen=True, kw_only=True)
class TargetLayout:
    """The tensors and tables of a live job, of a served model, or of a checkpoint that is to be written.

    Attributes:
        tensors: The keys whose shape is fixed. A rank leaves out the optimizer state of which it has no shard.
        paths: Where each key sits in the nested state dict.
        pairs: The source's key for each of the target's, if the caller has paired more than `tensors`.
        tables: The tables by the key of their weight, with their optimizer state under this layout's keys. An
            optimizer without its model has its tables under the keys below which their state lies.
        optional: The keys of `tensors` that are not missing if the source has nothing for them, such as the state
            that a fresh Adam would make.
        buckets: The number of buckets of each live HashZch module, by the key of its table's weight.
        by_position: The keys that are read row by row, although they may seem to follow an id map.
        is_planned: Whether the tables and their state come from a plan, with no optimizer to hold the checkpoint
            against. State without a counterpart then starts at zero or is dropped, and is not missing or unused.
        moved: The keys of the live tables that were saved under the other kind of optimizer, fused or dense. Their
            state is treated as that of a planned table.
        can_resize: Whether the call has the option `resize`, so that an error may advise it.
    """

    tensors: Mapping[str, TensorSpec] = field(default_factory=dict)
    paths: Mapping[str, KeyPath] = field(default_factory=dict)
    pairs: KeyPairs | None = None
    tables: Mapping[str, Table] = field(default_factory=dict)
    optional: Collection[str] = frozenset()
    buckets: Mapping[str, int] = field(default_factory=dict)
    by_position: Collection[str] = frozenset()
    is_planned: bool = False
    moved: Collection[str] = frozenset()
    can_resize: bool = False

"""`load(resize=True)`: a table of another height takes the saved rows that fit, and keeps its own others."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from msgspec import structs

from ckpt.core.notes import Note
from ckpt.core.reading.context import Context
from ckpt.core.tensors.catalog import Value
from ckpt.core.tensors.lazy import LazyTensor
from ckpt.live.tables import LocalShard
from ckpt.live.tensors import LiveTensor, torch_dtype
from ckpt.tables.kinds.managed_collision import id_map_of
from ckpt.tables.layout import TargetLayout
from ckpt.tables.parameters import StateOwners
from ckpt.tables.table import COUNTERS, Table, TableCatalog
from ckpt.training.capture.live_state import LiveState
from ckpt.training.capture.nodes import TensorLeaf
from ckpt.training.capture.parameters import embedding_keys, tied_keys
from ckpt.transforms.adapt.moving import IdRouting
from ckpt.transforms.adapt.pairing import Pairing
from ckpt.transforms.edits import TableEdit, apply_edits
from ckpt.transforms.gather import zeros
from ckpt.transforms.rows.resize import Resized, leading_rows, resize_note, resized_table
from ckpt.transforms.rows.sparse_state import as_sparse, with_moved_rows

_FILLED = "keep their own values"


class Heights(NamedTuple):
    """A table's rows in the checkpoint, and in the job."""

    saved: int
    live: int

    def fitted(self, source: LazyTensor) -> LazyTensor:
        """Returns saved values with the job's rows. New ones are zero, as in a fresh optimizer."""
        return Resized(source, self.saved, self.live, zeros)

    def saved_part(self, tensor: LiveTensor) -> LiveTensor:
        """Returns the parts of a live tensor that the saved rows go to. Row-wise state has them for each block."""
        shards = []
        for box, values in tensor.local:
            for block in range(box.rows.start // self.live, (box.rows.stop - 1) // self.live + 1):
                start = block * self.live
                part = box.intersect(box.along(0, start, start + min(self.saved, self.live)))
                if part:
                    shards.append(LocalShard(part, values[part.within(box)]))
        return LiveTensor(torch_dtype(tensor.dtype), tensor.shape, shards)


class Resizer:
    """Gives the saved tables the heights that the job has.

    Attributes:
        heights: by the live key of each weight and optimizer state of which only the saved rows
            are to be filled.
    """

    def __init__(self, live: LiveState, layout: TargetLayout, drop_overflow: bool) -> None:
        self.heights: dict[str, Heights] = {}
        self._live = live
        self._layout = layout
        self._drop_overflow = drop_overflow

    def resize(self, source: TableCatalog, context: Context) -> tuple[TableCatalog, list[Note]]:
        pairing = Pairing(source, self._layout)
        edits = []
        by_row: dict[str, Heights] = {}  # by the saved key
        for key, new in pairing.tables.items():
            old = source.tables[key]
            if old.rows != new.rows and old.dim == new.dim:
                edit_of = self._by_id if id_map_of(old) else self._by_row
                edits.append(edit_of(source, old, new, context))
                if not id_map_of(old):
                    by_row[key] = Heights(old.rows, new.rows)
        source, notes = apply_edits(source, edits)

        entries = dict(source.entries)
        for key in self._other_matrices():
            saved_key = pairing.saved_keys.get(key, "")
            saved = entries.get(saved_key)
            shape = self._layout.tensors[key].shape
            if isinstance(saved, LazyTensor) and saved.shape != shape and saved.shape[1:] == shape[1:]:
                heights = Heights(saved.shape[0], shape[0])
                self.heights[key] = heights
                entries[saved_key] = heights.fitted(saved)
                notes.append(resize_note(saved_key, *heights, f"those that were not saved {_FILLED}"))
                by_row[saved_key] = heights
        entries.update(_sparse_states(source, by_row, context))
        return replace(source, entries=entries), notes

    def _by_row(self, source: TableCatalog, old: Table, new: Table, context: Context) -> TableEdit:
        for key in (new.key, *(state.key for state in new.states if state.form not in COUNTERS)):
            self.heights[key] = Heights(old.rows, new.rows)
        if not new.states:  # a plain optimizer's state is fitted as it is filled, once its parameter is known
            old = replace(old, states=tuple(state for state in old.states if not state.is_positional))
        # It keeps its column blocks, from which `adapt` converts its state.
        target = replace(old, sharding=structs.replace(old.sharding, shape=new.sharding.shape, row_blocks=()))
        return resized_table(source, old, target, zeros, _FILLED, IdRouting(), context)

    def _by_id(self, source: TableCatalog, old: Table, new: Table, context: Context) -> TableEdit:
        """The saved ids end up anywhere in their shard, so the rows between them are read back from the table."""
        leaf = self._live.leaves.get(new.key)
        fill = leaf.tensor.read if isinstance(leaf, TensorLeaf) else zeros
        size = new.record.input_hash_size
        routing = IdRouting({} if size is None else {old.key: size}, self._drop_overflow)
        target = replace(old, sharding=new.sharding, topology=new.topology)
        return resized_table(source, old, target, fill, _FILLED, routing, context)

    def _other_matrices(self) -> list[str]:
        """Returns torch's own embeddings, and the heads that are tied to a table. Their keys do not show that."""
        tables = self._layout.tables
        keys = dict.fromkeys(embedding_keys(self._live))
        for group in tied_keys(self._live):
            if any(key in keys or (key in tables and not id_map_of(tables[key])) for key in group):
                keys.update(dict.fromkeys(group))
        return [key for key in keys if key in self._layout.tensors and key not in tables]


def _sparse_states(source: TableCatalog, heights: Mapping[str, Heights], context: Context) -> dict[str, Value]:
    """Returns the sparse optimizer state of these saved weights, with the job's rows."""
    resized = {}
    for state, weights in StateOwners(source).parameters.items() if heights else ():
        own = next((heights[key] for key in weights if key in heights), None)
        for key in source.with_copies(state) if own else ():
            sparse = as_sparse(source.entries[key], context)
            if own and sparse and sparse.shape[:1] == (own.saved,):
                resized[key] = with_moved_rows(sparse, own.live, leading_rows(own.live), context)
    return resized

"""The part of `adapt` that keeps each id with its vector, for tables in which an id is not the number of its row."""

from ckpt.core.boxes import boundaries
from ckpt.core.errors import CheckpointError
from ckpt.core.notes import Note
from ckpt.core.reading.context import Context
from ckpt.core.tensors.lazy import LazyTensor
from ckpt.tables.classify import follows_ids
from ckpt.tables.kinds.managed_collision import id_map_of
from ckpt.tables.layout import TargetLayout, TensorSpec
from ckpt.tables.table import COUNTERS, Table, TableCatalog, refuse
from ckpt.transforms.adapt.pairing import Pairing
from ckpt.transforms.edits import TableEdit
from ckpt.transforms.id_maps.collisions import IdMove, move_ids


class RowAdapter:
    """Asks each saved table's kind whether, and how, its rows get to the target's shards."""

    def __init__(
        self, source: TableCatalog, target: TargetLayout, pairing: Pairing, context: Context, drop_overflow: bool
    ) -> None:
        self._source = source
        self._target = target
        self._pairing = pairing
        self._context = context
        self._drop_overflow = drop_overflow
        self._judged: set[str] = set()  # the source keys for which a kind has answered

    def edit(self, old: Table) -> TableEdit | None:
        """Returns the edit that puts the table's rows in the order of the target, or None if they are in it.

        Raises:
            CheckpointError: If the table cannot go to the target's shards.
        """
        if old.refusal:
            self._judged.update(self._source.keys_of(old))
            return self._stay(old)
        if not id_map_of(old):
            return None
        new = self._pairing.tables.get(old.key)
        if new is None:
            weight = self._spec(old.key)
            if weight is None or not weight.is_whole:
                return None
            new = old.unsharded()
        self._judged.update(self._source.keys_of(old))
        if new.rows != old.rows:
            return None  # the shape check reports it
        return self._move_by_id(old, new)

    def stray_keys(self) -> list[str]:
        """Returns the target keys that follow an id map and change their shards, but that no table has taken along."""
        strays = []
        for key, saved in self._pairing.saved_keys.items():
            if saved in self._judged or key in self._target.by_position or not follows_ids(key):
                continue
            tensor = self._source.entries[saved]
            spec = self._target.tensors[key]
            if isinstance(tensor, LazyTensor) and tensor.shape == spec.shape and not _has_same_shards(tensor, spec):
                strays.append(key)
        return strays

    def _spec(self, saved: str) -> TensorSpec | None:
        key = self._pairing.target_keys.get(saved)
        return None if key is None else self._target.tensors[key]

    def _move_by_id(self, old: Table, new: Table) -> TableEdit:
        move = IdMove(
            new.heights,
            input_hash_size=new.record.input_hash_size,
            drop_overflow=self._drop_overflow,
            shards=self._own_shards(old, new),
            buckets=self._target.buckets.get(new.key),
        )
        if new.record.input_hash_size is not None:  # otherwise the target's record only holds defaults
            old = old.with_record(decay_exponent=new.record.decay_exponent)
        return move_ids(self._source, old, move, self._context)

    def _own_shards(self, old: Table, new: Table) -> list[int] | None:
        """Returns the target's row shards of which this process reads something, or None for all."""
        id_map = id_map_of(old)
        assert id_map
        specs = [self._spec(key) for key in (old.key, *id_map.per_slot.values())]
        specs += [self._target.tensors.get(state.key) for state in new.states if state.form not in COUNTERS]
        rows: set[range] = set()
        for spec in filter(None, specs):
            if spec.boxes is None or not spec.shape:
                return None
            rows.update(box.rows for box in spec.own_boxes)
        edges = boundaries(new.heights)
        shards = []
        for shard, (start, stop) in enumerate(zip(edges, edges[1:])):
            if any(own.start < stop and start < own.stop for own in rows):
                shards.append(shard)
        return shards

    def _stay(self, old: Table) -> TableEdit | None:
        """Lets a table that cannot be sliced freely be loaded under its saved shards, or where its kind allows."""
        new = self._pairing.tables.get(old.key)
        if self._changes_shards(old, new):
            if new is None:
                refuse(old, old.refusal)
            else:
                old.move(new)
        missing = old.kind.missing_rows()
        if missing and old.key in self._pairing.target_keys:
            return TableEdit(old, notes=[Note("dropped", old.full_name, f"{missing}; load them with its own library")])
        return None

    def _changes_shards(self, old: Table, new: Table | None) -> bool:
        keys = [old.key, *old.kind.buffers.values(), *old.unclaimed]
        if new is not None and old.key not in self._pairing.target_keys and new.heights != old.heights:
            return True
        if new is None and old.kind.buffers:
            keys += self._source.row_keys(old)
        for key in keys:
            spec = self._spec(key)
            if spec is not None and not _has_same_shards(self._source.tensor(key), spec):
                return True
        return False


def stray_error(key: str) -> CheckpointError:
    return CheckpointError(
        f"{key!r} cannot be moved to other shards: it belongs to a managed-collision or pruned table, whose ids and "
        "rows are not both here."
    )


def _has_same_shards(source: LazyTensor, spec: TensorSpec) -> bool:
    return source.shape == spec.shape and spec.own_boxes <= {shard.box for shard in source.shards}

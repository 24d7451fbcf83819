"""`adapt`: a saved catalog as a layout wants it. Loading, resharding and serving all come here."""

import shlex
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace

from ckpt.core.errors import CheckpointError
from ckpt.core.notes import Note
from ckpt.core.reading.context import Context
from ckpt.core.tensors.catalog import Entry, KeyPath
from ckpt.core.tensors.lazy import LazyTensor
from ckpt.core.text import format_shape
from ckpt.tables.layout import TargetLayout
from ckpt.tables.table import Table, TableCatalog
from ckpt.transforms.adapt.ids import RowAdapter, stray_error
from ckpt.transforms.adapt.pairing import Pairing
from ckpt.transforms.adapt.state import StateAdapter, is_row_wise_state
from ckpt.transforms.dtypes import with_dtype
from ckpt.transforms.edits import apply_edits


@dataclass(frozen=True)
class Adapted:
    """What `adapt` returns. The catalog is to be trusted only if there are no problems.

    Attributes:
        catalog: The tensors that the target wants, under its keys and with its shapes and dtypes, and all the unused
            entries under their own keys. The order is the source's, and invented tensors come last.
        notes: Each step that is not exact, or that had to be assumed.
        missing: The target's keys that have no source, without the optional ones.
        unused: The source's keys that no tensor of the target is made from, and that no conversion has dropped.
        problems: Why the source does not fit, as clauses without a full stop.
        origins: The source key that each of the target's keys comes from. An invented tensor has none.
        errors: The problems as exceptions, for a caller that raises the first.
    """

    catalog: TableCatalog
    notes: list[Note]
    missing: list[str]
    unused: list[str]
    problems: list[str]
    origins: Mapping[str, str]
    errors: list[CheckpointError] = field(default_factory=list)


def adapt(source: TableCatalog, target: TargetLayout, context: Context, *, drop_overflow: bool = False) -> Adapted:
    """Returns the source's tensors as the target wants them. What does not fit is listed, and not raised.

    Ids go to the target's shards with their rows, optimizer state is converted to its column blocks and optimizers,
    and each tensor gets its key and dtype. The tensors are lazy: only id maps and small tensors are read here.

    Args:
        source: The checkpoint's catalog.
        target: What is to be filled or written.
        context: For reading id maps and small tensors.
        drop_overflow: Whether a managed-collision table may lose the ids that do not fit their new shard.
    """
    return _Adapter(source, target, context).run(drop_overflow)


class _Adapter:
    """One call of `adapt`."""

    def __init__(self, source: TableCatalog, target: TargetLayout, context: Context) -> None:
        self._source = source
        self._target = target
        self._context = context
        self._pairing = Pairing(source, target)
        self._notes: list[Note] = []
        self._errors = list(self._pairing.collisions.values())
        self._tensors: dict[str, LazyTensor] = {}
        self._origins: dict[str, str] = {}
        self._missing: list[str] = []

    def run(self, drop_overflow: bool) -> Adapted:
        self._move_rows(drop_overflow)
        states = self._convert_states()
        for key in self._target.tensors:
            try:
                self._match(key, states)
            except CheckpointError as error:
                self._errors.append(error)
        consumed = {*self._origins.values(), *states.dropped}
        return Adapted(
            catalog=self._catalog(consumed),
            notes=self._notes,
            missing=self._missing,
            unused=[key for key in self._source.entries if key not in consumed],
            problems=list(dict.fromkeys(str(error).rstrip(".") for error in self._errors)),
            origins=self._origins,
            errors=self._errors,
        )

    def _move_rows(self, drop_overflow: bool) -> None:
        rows = RowAdapter(self._source, self._target, self._pairing, self._context, drop_overflow)
        edits = []
        for table in self._source.tables.values():
            try:
                edit = rows.edit(table)
            except CheckpointError as error:
                self._errors.append(error)
                continue
            if edit is not None:
                edits.append(edit)
        self._errors += [stray_error(key) for key in rows.stray_keys()]
        self._source, notes = apply_edits(self._source, edits)
        self._notes += notes

    def _convert_states(self) -> StateAdapter:
        states = StateAdapter(self._source, self._target, self._pairing)
        for table in self._target.tables.values():
            try:
                states.convert(table)
            except CheckpointError as error:
                self._errors.append(error)
        self._origins.update(states.origins)
        self._notes += states.notes
        return states

    def _match(self, key: str, states: StateAdapter) -> None:
        """Finds the tensor for one of the target's keys: converted state, or else what was saved under that key."""
        if key in states.tensors:
            self._tensors[key] = self._fitted(key, states.tensors[key])
        elif key in self._pairing.saved_keys:
            saved = self._pairing.saved_keys[key]
            self._origins[key] = saved
            self._tensors[key] = self._fitted(key, self._source.entries[saved])
            note = states.unchecked_blocks(key, saved)
            if note is not None:
                self._notes.append(note)
        elif key not in self._target.optional and key not in self._pairing.collisions:
            self._missing.append(key)

    def _fitted(self, key: str, entry: Entry) -> LazyTensor:
        """Returns the entry with the shape and dtype that the target has for this key, or raises why it cannot."""
        spec = self._target.tensors[key]
        if not isinstance(entry, LazyTensor):
            raise CheckpointError(f"{key!r} is a tensor here, and a plain value in the checkpoint.")
        if entry.shape != spec.shape:
            shapes = f"{format_shape(entry.shape)} in the checkpoint and {format_shape(spec.shape)} here"
            raise CheckpointError(f"{key!r} is {shapes}{self._shape_hint(key, entry)}.")
        if entry.dtype == spec.dtype:
            return entry
        is_table = key in self._target.tables or self._origins.get(key) in self._source.tables
        tensor, note = with_dtype(key, entry, spec.dtype, self._context, is_table=is_table)
        if spec.boxes is None or spec.boxes:
            self._notes.append(note)
        return tensor

    def _shape_hint(self, key: str, source: LazyTensor) -> str:
        shape = self._target.tensors[key].shape
        if key.endswith(".weight") and len(shape) == 2 and source.shape[1:] == shape[1:]:
            name = self._source.shortest_name(self._pairing.saved_keys.get(key, key))
            size = shlex.quote(f"{name}={shape[0]}")
            if self._target.can_resize:
                return f" (resize=True and `ckpt convert --resize {size}` change a table's rows)"
            return f" (`ckpt convert --resize {size}` changes a table's rows)"
        if is_row_wise_state(key, shape) and len(source.shape) == 1:
            return " (row-wise state goes to other column blocks only if its table is saved and loaded with it)"
        return ""

    def _catalog(self, consumed: Collection[str]) -> TableCatalog:
        successors: dict[str, list[str]] = {}
        for key, saved in self._origins.items():
            if key in self._tensors:
                successors.setdefault(saved, []).append(key)
        entries: dict[str, Entry] = {}
        for saved, entry in self._source.entries.items():
            if saved not in consumed:
                entries[saved] = entry
            for key in successors.get(saved, ()):
                entries[key] = self._tensors[key]
        entries.update(self._tensors)
        paths = {key: self._path(key) for key in entries}
        return replace(self._source, entries=entries, paths=paths, tables=self._tables(entries))

    def _path(self, key: str) -> KeyPath:
        if key in self._tensors and key in self._target.paths:
            return self._target.paths[key]
        return self._source.paths.get(key, (key,))

    def _tables(self, keys: Collection[str]) -> dict[str, Table]:
        """Returns the target's tables in place of those that they are made from, and the source's other tables."""
        tables = {}
        for saved, old in self._source.tables.items():
            table = self._target.tables.get(self._pairing.target_keys.get(saved, ""), old)
            if table.key not in keys:
                continue
            states = tuple(state for state in table.states if state.key in keys)
            tables[table.key] = table if len(states) == len(table.states) else replace(table, states=states)
        return tables

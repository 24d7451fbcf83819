"""Chooses the rows for `--since` and `--trained-only`. An export with both is the difference of two trained ones."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace

import numpy as np

from ckpt.core.arrays import ID, Array, DType
from ckpt.core.boxes import Box
from ckpt.core.errors import DamagedError, UsageError
from ckpt.core.notes import Note
from ckpt.core.reading.context import Context
from ckpt.core.text import counted
from ckpt.deltas.hashing import HASH, hash_rows
from ckpt.deltas.patched import Layer
from ckpt.dynamic.sorting import KeySorter, repeated
from ckpt.engine.pool import Progress
from ckpt.engine.resources import Resources
from ckpt.transforms.rows.vectors import Vectors
from converters.exports.chain import ChainedPart, ComparedPart, PartChanges, rows_differ
from converters.exports.spilled import SpilledRows
from converters.exports.table_rows import Listed, TableRows

_WINDOWS_IN_BUDGET = 32  # both tables' rows are held several times while they are compared

# The words of a digest, after its id.
_ROW = 1
_HASH = 2
_OF_OLD = -1  # in place of the row


class Selector:
    """Reads tables, and keeps what it chooses in temporary files.

    Args:
        files: Closes those, once the chosen vectors have been written.
    """

    def __init__(self, resources: Resources, context: Context, progress: Progress | None, files: ExitStack) -> None:
        self.notes: list[Note] = []
        self._resources = resources
        self._context = context
        self._progress = progress
        self._files = files
        self._window_bytes = resources.memory // _WINDOWS_IN_BUDGET

    def listed(self, table: TableRows) -> Vectors:
        """Returns the vectors that a table lists."""
        chosen = self._spill(table)
        for window in self._windows(table):
            _, ids, embeddings = table.read(window, self._context)
            chosen.append(ids, embeddings)
        return chosen.table.vectors

    def changed(self, new: TableRows, old: TableRows, layers: Sequence[Sequence[Layer]]) -> Vectors:
        """Returns the vectors that `old` does not list as they are, and the ids that only `old` lists.

        Args:
            layers: For each of the new table's parts, those that make it from the old one, if any do.
        """
        if new.dim != old.dim and new.height and old.height:  # a dump without keys has no width
            raise UsageError(
                f"Table {new.name!r} has {new.dim} columns, and had {old.dim} in the earlier checkpoint, so no vector "
                "can stay. Export it without --since."
            )
        chosen = self._spill(new if new.height else old)
        is_alike = _outline(new) == _outline(old)
        if is_alike and new.ids is None and old.ids is None:
            for new_rows, old_rows in self._touched(new, old, layers):
                _compare_in_place(new_rows, old_rows, chosen)
        elif is_alike and layers[0]:
            # An id that is in none of these rows has kept its slot and its vector.
            new_touched = self._spill(new)
            old_touched = self._spill(old)
            for new_rows, old_rows in self._touched(new, old, layers):
                new_touched.append(new_rows.ids, new_rows.embeddings)
                old_touched.append(old_rows.ids, old_rows.embeddings)
            self._compare_by_id(new_touched.table, old_touched.table, chosen)
        else:
            self._compare_by_id(new, old, chosen)
        return replace(chosen.table.vectors, removed=chosen.removed)

    def _spill(self, table: TableRows) -> SpilledRows:
        return self._files.enter_context(closing(SpilledRows(table)))

    def _windows(self, table: TableRows) -> Iterator[range]:
        row_bytes = table.dim * table.dtype.itemsize
        for window in table.windows(self._window_bytes):
            yield window
            if self._progress:
                self._progress(window.stop * row_bytes, table.height * row_bytes)

    def _touched(
        self, new: TableRows, old: TableRows, layers: Sequence[Sequence[Layer]]
    ) -> Iterator[tuple[Listed, Listed]]:
        """Yields what both tables list of the rows in which anything may have changed."""
        context = self._context
        with replace(self._resources, fetches_gaps=False).context() as unchecked:
            if any(layers):
                context.reader.holds_tiny_chunks = False
                unchecked.reader.holds_tiny_chunks = False
            parts: list[PartChanges] = [
                ChainedPart(old_part, own, context, unchecked) if own else ComparedPart(new_part, old_part, context)
                for new_part, old_part, own in zip(new.parts, old.parts, layers, strict=True)
            ]
            for window in self._windows(new):
                new_ids, is_used = new.slots(window, context)
                old_ids, was_used = old.slots(window, context)
                is_touched = (new_ids != old_ids) | (is_used != was_used)
                for part in parts:
                    is_touched |= part.enter(window)
                positions = np.flatnonzero(is_touched)
                if len(positions):
                    new_values, old_values = zip(*(part.at(positions) for part in parts))
                    new_rows = new.listed(window, positions, new_values, context)
                    old_rows = old.listed(window, positions, old_values, context)
                    yield new_rows, old_rows
        count = max(part.unchecked_rows if isinstance(part, ChainedPart) else 0 for part in parts[: len(new.weight)])
        if count:
            message = (
                f"the deltas do not store {counted(count, 'row')} whole. The rest is from the earlier checkpoint, "
                "whose CRCs do not cover single rows; `ckpt verify` checks it"
            )
            self.notes.append(Note("unchecked", new.name, message))

    def _compare_by_id(self, new: TableRows, old: TableRows, chosen: SpilledRows) -> None:
        """Sorts a hash of each vector by id, as `diff` does with dumps, and then reads the changed rows again."""
        memory = self._resources.memory // 4
        dtype = _common_dtype(new.dtype, old.dtype)
        with KeySorter(memory, width=3, copies=2) as digests, KeySorter(memory, width=1, copies=1) as changed_rows:
            for window in self._windows(old):
                digests.add(_digests(old.read(window, self._context), dtype, is_old=True))
            for window in self._windows(new):
                digests.add(_digests(new.read(window, self._context), dtype, is_old=False))
            for block in digests.merged():
                is_old = block[:, _ROW] == _OF_OLD
                seconds = np.flatnonzero(repeated(block[:, 0]))
                digests.surplus.add(block[seconds[is_old[seconds] == is_old[seconds - 1]], 0])
                is_in_both = np.zeros(len(block), bool)
                is_in_both[seconds] = is_in_both[seconds - 1] = True
                is_kept = np.zeros(len(block), bool)
                is_kept[seconds] = is_kept[seconds - 1] = block[seconds, _HASH] == block[seconds - 1, _HASH]
                chosen.removed.append(block[is_old & ~is_in_both, 0])
                changed_rows.add(block[~is_old & ~is_kept, _ROW].reshape(-1, 1))
            if digests.surplus.count:
                raise DamagedError(
                    f"One of the checkpoints has several rows for the id {digests.surplus.example} of table "
                    f"{new.name!r}, so the two cannot be compared. `ckpt verify` names the file."
                )
            for block in changed_rows.merged():
                self._take(new, block.reshape(-1), chosen)

    def _take(self, table: TableRows, rows: Array, chosen: SpilledRows) -> None:
        """Adds these rows of a table, which ascend, and all have an id."""
        floats = table.floats
        step = max(1, self._window_bytes // (table.dim * table.dtype.itemsize))
        for start in range(0, len(rows), step):
            some = rows[start : start + step]
            embeddings = np.empty((len(some), table.dim), table.dtype)
            floats.take(Box.whole(floats.shape), some, embeddings, self._context)
            chosen.append(table.ids_at(some, self._context), embeddings)


def _outline(table: TableRows) -> list[object]:
    """Two tables with equal outlines can be compared part by part."""
    parts = [(part.tensor.shape, part.tensor.dtype, part.first) for part in table.parts]
    return [table.bits, *parts]


def _compare_in_place(new: Listed, old: Listed, chosen: SpilledRows) -> None:
    """For rows whose ids are their numbers, so that an id which is not here is nowhere else."""
    was_listed = np.isin(new.ids, old.ids, assume_unique=True)
    is_still_listed = np.isin(old.ids, new.ids, assume_unique=True)
    is_changed = ~was_listed
    is_changed[was_listed] = rows_differ(new.embeddings[was_listed], old.embeddings[is_still_listed])
    chosen.append(new.ids[is_changed], new.embeddings[is_changed])
    chosen.removed.append(old.ids[~is_still_listed])


def _common_dtype(new: DType, old: DType) -> DType:
    """Returns one that holds every value of both."""
    return np.dtype(np.float64 if max(new.itemsize, old.itemsize) > 4 else np.float32)


def _digests(listed: Listed, dtype: DType, *, is_old: bool) -> Array:
    digests = np.empty((len(listed.ids), 3), ID)
    if len(digests):
        embeddings = listed.embeddings.astype(dtype, copy=False)
        words = embeddings[0].nbytes // 4
        keys = np.random.default_rng(0).integers(1 << 64, size=words, dtype=HASH) | HASH.type(1)
        digests[:, 0] = listed.ids
        digests[:, _ROW] = _OF_OLD if is_old else listed.rows
        digests[:, _HASH] = hash_rows(embeddings, keys).view(ID)
    return digests

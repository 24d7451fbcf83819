"""Rank 0's part of a save: whether replicas agree, and who writes which piece."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from ckpt.core.arrays import dtype_named, is_float
from ckpt.core.boxes import Box, tiles_exactly
from ckpt.core.catalog import Entry, KeyPath
from ckpt.core.errors import CheckpointError, UsageError, some
from ckpt.core.notes import Note
from ckpt.core.records import RANK_COPIES, RankRecord, rank_copy_key
from ckpt.core.topology import Topology
from ckpt.tables.classify import follows_ids, is_fused_state
from ckpt.tables.kinds.key_value import KeyValue
from ckpt.tables.table import Table, TableCatalog
from ckpt.training.capture.job_layout import JobLayout
from ckpt.training.per_rank import rank_step
from ckpt.training.saving.placement import placed
from ckpt.training.saving.report_of_rank import SaveReport, WhenDifferent

POLICIES = ("mean", "first", "raise")
_MESSAGES = {
    "mean": "the 2D replicas differ, so their mean is stored, as sync() would give; the live model is unchanged",
    "first": "the 2D replicas differ, so replica 0 is stored",
    "whole": "the 2D replicas differ, and managed-collision tables, pruned tables and integer state cannot be "
    "averaged, so they come whole from replica 0",
}
_LOWEST_RANK = (
    "the ranks hold different values, and the lowest rank's are stored; use ckpt.PerRank for state that is meant to "
    "differ"
)
_KEPT = (
    "the ranks hold different values, and each rank's are kept for a load under this world size; any other reader "
    "gets the lowest rank's"
)


class Piece(NamedTuple):
    """A box of one of a rank's tensors, or with no box one of its plain values."""

    key: str
    box: Box | None


class Mean(NamedTuple):
    """A piece that `writer` stores as the mean of all `ranks`."""

    key: str
    box: Box
    ranks: list[int]
    writer: int


@dataclass
class Assignment:
    """One rank's share of a save.

    Attributes:
        writes: the key under which it stores each piece.
        means: those that it takes part in, in the same order on all ranks.
    """

    writes: dict[Piece, str] = field(default_factory=dict)
    means: list[Mean] = field(default_factory=list)


Checksums = Mapping[Piece, int]


class SavePlanner:
    """Attributes:
    catalog: what is stored, without data. It is complete once `assign` has run.
    notes: for the manifest and the user.
    """

    def __init__(self, reports: Sequence[SaveReport], policy: str) -> None:
        self._reports = reports
        self._policy = policy
        self._layout = JobLayout(reports)
        self._rules = {key: rule for report in reports for key, rule in report.rules.items()}
        self._check_entries()
        self.catalog, self.notes = self._recognize()
        self._tables = {key: table for table in self.catalog.tables.values() for key in self.catalog.keys_of(table)}
        self._assignments = [Assignment() for _ in reports]
        self._loads = [0] * len(reports)

    def _check_entries(self) -> None:
        layout = self._layout
        for key, first in layout.entries.items():
            may_differ = self._rules.get(key) in (WhenDifferent.KEEP, WhenDifferent.KEEP_AND_WARN)
            for rank in layout.holders[key]:
                held = self._reports[rank].entries[key]
                has_values = held.boxes or not held.is_sharded
                is_alike = (held.dtype, held.shape, held.is_sharded) == (first.dtype, first.shape, first.is_sharded)
                if has_values and not is_alike and (held.is_sharded or first.is_sharded or not may_differ):
                    raise UsageError(
                        f"{key!r} has another shape, dtype or type on rank {rank}. Wrap it in ckpt.PerRank."
                    )
        for key, replicas in layout.replicas.items():
            if not tiles_exactly([box for box in replicas if box.numel], layout.entries[key].shape):
                raise CheckpointError(f"The ranks' shards do not add up to {key!r}. Every rank must save it.")

    def _recognize(self) -> tuple[TableCatalog, list[Note]]:
        layout = self._layout
        size = len(self._reports)
        fitted = (placed(table, layout.replicas.get(key, {}), size) for key, table in layout.described_tables().items())
        known = {table.key: table for table in fitted if table}
        topology = next((table.topology for table in known.values()), Topology(size))
        catalog, notes = layout.catalog(known, topology)
        for table in catalog.tables.values():
            if table.kind.missing_rows():
                notes.append(
                    Note("dropped", table.full_name, f"{table.kind.missing_rows()}; save them with its library")
                )
            elif isinstance(table.kind, KeyValue):
                raise CheckpointError(f"Table {table.full_name!r} cannot be resumed: {table.refusal}. Leave it out.")
        containers = {key: record for report in reversed(self._reports) for key, record in report.containers.items()}
        return replace(catalog, settings=self._settings(), containers=containers), notes

    def _settings(self) -> dict[str, dict[str, dict[str, Any]]]:
        """Merges the ranks' settings, and adds where each named parameter is in the state dicts of which ranks."""
        settings: dict[str, dict[str, dict[str, Any]]] = {}
        for report in reversed(self._reports):
            for key, by_name in report.settings.items():
                settings.setdefault(key, {}).update(by_name)
        ranks_by_id: dict[tuple[str, str], dict[int | str, list[int]]] = {}
        for rank, report in enumerate(self._reports):
            for key, positions in report.positions.items():
                for name, own_id in positions.items():
                    ranks_by_id.setdefault((key, name), {}).setdefault(own_id, []).append(rank)
        for (key, name), by_id in ranks_by_id.items():
            places = [[own_id, None if len(ranks) == len(self._reports) else ranks] for own_id, ranks in by_id.items()]
            settings.setdefault(key, {}).setdefault(name, {})["positions"] = places
        return settings

    def replicated_pieces(self) -> list[list[Piece]]:
        """Returns for each rank the pieces that some other rank holds too, and that are to be compared."""
        pieces: list[list[Piece]] = [[] for _ in self._reports]
        for key, holders in self._layout.holders.items():
            if key in self._layout.replicas:
                for box, ranks in self._layout.replicas[key].items():
                    for rank in ranks if len(ranks) > 1 else ():
                        pieces[rank].append(Piece(key, box))
            elif len(holders) > 1 and self._rules.get(key) is not WhenDifferent.IGNORE:
                for rank in holders:
                    pieces[rank].append(self._whole_piece(key, rank))
        return pieces

    def _whole_piece(self, key: str, rank: int) -> Piece:
        held = self._reports[rank].entries[key]
        return Piece(key, Box.whole(held.shape) if held.dtype else None)

    def assign(self, checksums: Sequence[Checksums]) -> list[Assignment]:
        """Returns each rank's share. Replicas that agree share the writing."""
        layout = self._layout
        outcomes = self._outcomes(checksums)
        shards = [(key, box, ranks) for key, by_box in layout.replicas.items() for box, ranks in by_box.items()]
        for key, box, ranks in sorted(shards, key=lambda shard: len(shard[2])):  # those without a choice first
            piece = Piece(key, box)
            outcome = outcomes[key] if _differ(piece, ranks, checksums) else ""
            writer = self._give(piece, key, ranks if outcome in ("", "mean") else ranks[:1])
            for rank in ranks if outcome == "mean" else ():
                self._assignments[rank].means.append(Mean(key, box, ranks, writer))
        entries = dict(self.catalog.entries)
        paths = dict(self.catalog.paths)
        records = {}
        for key in layout.entries:
            if key not in layout.replicas:
                groups = self._assign_whole(key, checksums, key in outcomes, entries, paths)
                is_everywhere = len(groups[0]) == len(self._reports)
                if not is_everywhere and self._rules.get(key) is not WhenDifferent.IGNORE:
                    records[key] = RankRecord(len(self._reports), tuple(map(tuple, groups)))
        self.catalog = replace(self.catalog, entries=entries, paths=paths, ranks=records)
        return self._assignments

    def _give(self, piece: Piece, stored_key: str, candidates: list[int]) -> int:
        """Gives a piece to the candidate with the least to write, and returns that rank."""
        writer = min(candidates, key=self._loads.__getitem__) if piece.box else candidates[0]
        if piece.box:
            dtype = self._reports[writer].entries[piece.key].dtype
            self._loads[writer] += piece.box.numel * dtype_named(dtype).itemsize
        self._assignments[writer].writes[piece] = stored_key
        return writer

    def _outcomes(self, checksums: Sequence[Checksums]) -> dict[str, str]:
        """Returns what is stored of each key whose 2D replicas differ: their "mean", the "first", or that "whole"."""
        layout = self._layout
        outcomes = {}
        for key, held in layout.entries.items():
            table = self._tables.get(key)
            if key in layout.replicas:
                if any(_differ(Piece(key, box), ranks, checksums) for box, ranks in layout.replicas[key].items()):
                    outcomes[key] = self._outcome(key, held.dtype, table)
            elif table and key in table.kind.buffers.values() and self._has_replicas(table):
                holders = layout.holders[key]
                if _differ(self._whole_piece(key, holders[0]), holders, checksums):
                    outcomes[key] = "whole"
        if outcomes and self._policy == "raise":
            raise CheckpointError(f"The 2D replicas differ in {some(outcomes)}. Call sync() before saving.")
        self.notes += [Note("diverged", key, _MESSAGES[outcome]) for key, outcome in outcomes.items()]
        return outcomes

    def _outcome(self, key: str, dtype: str, table: Table | None) -> str:
        if not is_float(dtype_named(dtype)) or follows_ids(table.key if table else key):
            return "whole"
        if table:
            return self._policy if table.kind.can_average else "whole"
        return self._policy if is_fused_state(key) else "first"  # sync() leaves all else alone

    def _has_replicas(self, table: Table) -> bool:
        return any(box.numel and len(ranks) > 1 for box, ranks in self._layout.replicas.get(table.key, {}).items())

    def _assign_whole(
        self,
        key: str,
        checksums: Sequence[Checksums],
        follows_replica_0: bool,
        entries: dict[str, Entry],
        paths: dict[str, KeyPath],
    ) -> list[list[int]]:
        """Assigns an entry that is not sharded, and returns its holders in groups that get the same value back."""
        holders = self._layout.holders[key]
        rule = self._rules.get(key, WhenDifferent.LOWEST_RANK)
        by_content: dict[object, list[int]] = {}
        for rank in holders:
            piece = self._whole_piece(key, rank)
            content = (self._reports[rank].entries[key].dtype, piece, checksums[rank].get(piece))
            by_content.setdefault(content, []).append(rank)
        first, *others = by_content.values()
        self._give(self._whole_piece(key, first[0]), key, first[:1] if rule is WhenDifferent.IGNORE else first)
        if not others or follows_replica_0 or rule is WhenDifferent.IGNORE:
            return [holders]
        if rule is WhenDifferent.LOWEST_RANK:
            self.notes.append(Note("diverged", key, _LOWEST_RANK))
            return [holders]
        for group in others:
            held = self._reports[group[0]].entries[key]
            copy_key = rank_copy_key(key, tuple(group))
            entries[copy_key] = self._layout.placeholder(copy_key, held)
            paths[copy_key] = (RANK_COPIES, rank_step(group[0]), *held.path)
            self._give(self._whole_piece(key, group[0]), copy_key, group)
        if rule is WhenDifferent.KEEP_AND_WARN:
            self.notes.append(Note("diverged", key, _KEPT))
        return [first, *others]


def _differ(piece: Piece, ranks: list[int], checksums: Sequence[Checksums]) -> bool:
    return len({checksums[rank].get(piece) for rank in ranks}) > 1

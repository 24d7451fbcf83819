"""Rank 0's part of a save: whether replicas agree, and who writes which piece."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from msgspec import structs

from ckpt.checkpoint.dump_folder import neighbouring_dump_files
from ckpt.core.arrays import dtype_named, is_float
from ckpt.core.boxes import Box
from ckpt.core.errors import CheckpointError, some
from ckpt.core.notes import Note
from ckpt.core.tensors.records import RANK_COPIES, RankRecord, rank_copy_key
from ckpt.core.topology import Topology
from ckpt.storage.location import Location
from ckpt.tables.classify import follows_ids, is_fused_state
from ckpt.tables.kinds.dynamic import dump_of
from ckpt.tables.kinds.key_value import KeyValue
from ckpt.tables.parameter_record import ParameterRecord
from ckpt.tables.table import Table, TableCatalog
from ckpt.training.capture.job_layout import JobLayout, placeholder
from ckpt.training.capture.settings import merged_settings
from ckpt.training.per_rank import rank_step
from ckpt.training.saving.placement import placed
from ckpt.training.saving.replicas.averaging import Mean
from ckpt.training.saving.replicas.copies import Checksums, Copy, HeldPiece, copies_of, distinct_copies, joined
from ckpt.training.saving.report_of_rank import SaveReport, WhenDifferent

POLICIES = ("mean", "first", "raise")
_MESSAGES = {
    "mean": "the 2D replicas differ, so their mean is stored, as sync() would give; the live model is unchanged",
    "first": "the 2D replicas differ, so replica 0 is stored",
    "whole": "the 2D replicas differ, and managed-collision tables, pruned tables and integer state cannot be "
    "averaged, so they come whole from replica 0",
}
_LOWEST_RANK = "the ranks hold different values, and the lowest rank's are stored"
_KEPT = (
    "the ranks hold different values, and each rank's are kept for a load under this world size; any other reader "
    "refuses weights, and gets the lowest rank's of the rest"
)
_KEPT_PLAIN = f"{_KEPT}; use ckpt.PerRank for state that is meant to differ"


@dataclass
class Assignment:
    """One rank's share of a save.

    Attributes:
        writes: the key under which it stores each piece.
        means: those that it takes part in, in the same order on all ranks.
    """

    writes: dict[HeldPiece, str] = field(default_factory=dict)
    means: list[Mean] = field(default_factory=list)


class SavePlanner:
    """Plans one save from the reports of all ranks. Only rank 0 has one.

    Attributes:
        catalog: what is stored, without data. It is complete once `assign` has run.
        notes: for the manifest and the user.
        layout_name: how the tables appear in a state dict, for the manifest.
    """

    def __init__(self, reports: Sequence[SaveReport], policy: str, folder: Location) -> None:
        self._reports = reports
        self._policy = policy
        self.layout_name = reports[0].layout
        self._layout = JobLayout(reports)
        self._rules = {key: rule for report in reports for key, rule in report.rules.items()}
        self._copies = {key: copies_of(self._layout, key, self._may_differ(key)) for key in self._layout.entries}
        self.catalog, self.notes = self._recognize(folder)
        self.notes += dict.fromkeys(note for report in reports for note in report.notes)
        self._tables = {key: table for table in self.catalog.tables.values() for key in self.catalog.keys_of(table)}
        self._assignments = [Assignment() for _ in reports]
        self._loads = [0] * len(reports)
        self._checksums: Sequence[Checksums] = ()

    def _rule(self, key: str) -> WhenDifferent:
        return self._rules.get(key, WhenDifferent.PLAIN)

    def _may_differ(self, key: str) -> bool:
        return self._rule(key) in (WhenDifferent.KEEP, WhenDifferent.KEEP_AND_WARN)

    def _is_compared(self, key: str) -> bool:
        return key in self._layout.replicas or self._rule(key) is not WhenDifferent.IGNORE

    def _recognize(self, folder: Location) -> tuple[TableCatalog, list[Note]]:
        layout = self._layout
        size = len(self._reports)
        known = {}
        for key, described in layout.described_tables().items():
            fitted = placed(described, layout.replicas.get(key, {}), size)
            if fitted:
                known[key] = fitted
        topology = next((table.topology for table in known.values()), Topology(size))
        catalog, notes = layout.catalog(known, topology)
        if any(table.kind.missing_rows() for table in catalog.tables.values()):
            catalog, notes = layout.catalog(known, topology, list(neighbouring_dump_files(folder)))
        for table in catalog.tables.values():
            if dump_of(table):
                continue
            if table.kind.missing_rows():
                raise CheckpointError(
                    f"Table {table.full_name!r} cannot be saved: {table.kind.missing_rows()}. First dump it with "
                    "dynamicemb to STEP/dynamicemb and then save to STEP/model, or save a state dict without the key "
                    f"{table.key!r}."
                )
            if isinstance(table.kind, KeyValue):
                raise CheckpointError(f"Table {table.full_name!r} cannot be resumed: {table.refusal}. Leave it out.")
        containers = {key: record for report in reversed(self._reports) for key, record in report.containers.items()}
        parameters = ParameterRecord.joined(report.parameters for report in self._reports)
        if parameters.embeddings:
            embeddings = tuple(key for key in parameters.embeddings if key not in catalog.tables)
            parameters = structs.replace(parameters, embeddings=embeddings)
        return replace(catalog, settings=self._settings(), containers=containers, parameters=parameters), notes

    def _settings(self) -> dict[str, dict[str, dict[str, Any]]]:
        """Merges the ranks' settings, and adds where each named parameter is in the state dicts of which ranks."""
        keys = dict.fromkeys(key for report in reversed(self._reports) for key in report.settings)
        settings = {key: merged_settings([report.settings.get(key, {}) for report in self._reports]) for key in keys}
        ranks_by_id: dict[tuple[str, str], dict[int | str, list[int]]] = {}
        for rank, report in enumerate(self._reports):
            for key, positions in report.positions.items():
                for name, own_id in positions.items():
                    ranks_by_id.setdefault((key, name), {}).setdefault(own_id, []).append(rank)
        for (key, name), by_id in ranks_by_id.items():
            places = [[own_id, None if len(ranks) == len(self._reports) else ranks] for own_id, ranks in by_id.items()]
            settings.setdefault(key, {}).setdefault(name, {})["positions"] = places
        return settings

    @property
    def sharded_keys(self) -> Collection[str]:
        return self._layout.replicas.keys()

    def holders_by_box(self) -> dict[str, dict[Box, tuple[int, ...]]]:
        """Returns the ranks that hold each box of each tensor, if they all take it for the same tensor."""
        holders = {}
        for key, copies in self._copies.items():
            is_one = len(copies) == 1 or (key not in self.sharded_keys and _are_alike(copies))
            if is_one and copies[0].held.dtype:
                holders[key] = {box: tuple(ranks) for (_, box), ranks in joined(copies).holders.items() if box}
        return holders

    def replicated_pieces(self) -> list[list[HeldPiece]]:
        """Returns for each rank the pieces that some other rank holds too, and that are to be compared."""
        pieces: list[list[HeldPiece]] = [[] for _ in self._reports]
        for key, copies in self._copies.items():
            if not self._is_compared(key):
                continue
            for piece, ranks in joined(copies).holders.items():
                if len(ranks) > 1:
                    for rank in ranks:
                        pieces[rank].append(piece)
        return pieces

    def assign(self, checksums: Sequence[Checksums]) -> list[Assignment]:
        """Returns each rank's share. Replicas that agree share the writing."""
        self._checksums = checksums
        distinct = {key: distinct_copies(copies, checksums) for key, copies in self._copies.items()}
        outcomes = self._outcomes(distinct)
        kept = {key: self._kept(key, copies, key in outcomes) for key, copies in distinct.items()}
        self._record(kept)
        writes = []
        for copies in kept.values():
            for stored_key, copy in copies.items():
                writes += [(piece, stored_key, ranks) for piece, ranks in copy.holders.items()]
        writes.sort(key=lambda write: len(write[2]))  # those without a choice of writer come first
        for piece, stored_key, ranks in writes:
            self._assign_piece(piece, stored_key, ranks, outcomes.get(piece.key, ""))
        return self._assignments

    def _kept(self, key: str, copies: list[Copy], follows_replica_0: bool) -> dict[str, Copy]:
        """Returns those of a key's distinct copies that are stored, by the key that each gets."""
        first, *others = copies
        if not others:
            return {key: first}
        is_sharded = key in self._layout.replicas
        rule = self._rule(key)
        keeps_each = rule not in (WhenDifferent.IGNORE, WhenDifferent.LOWEST_RANK)
        if is_sharded or (keeps_each and not follows_replica_0):
            if rule is WhenDifferent.KEEP_AND_WARN:
                self.notes.append(Note("diverged", key, _KEPT))
            elif rule is WhenDifferent.PLAIN and not is_sharded:
                self.notes.append(Note("diverged", key, _KEPT_PLAIN))
            return {key: first, **{rank_copy_key(key, tuple(copy.ranks)): copy for copy in others}}
        if rule is WhenDifferent.LOWEST_RANK and not follows_replica_0:
            self.notes.append(Note("diverged", key, _LOWEST_RANK))
        return {key: replace(first, ranks=self._layout.holders[key])}

    def _record(self, kept: Mapping[str, Mapping[str, Copy]]) -> None:
        """Adds the ranks' own copies to the catalog, and which ranks have each."""
        entries = dict(self.catalog.entries)
        paths = dict(self.catalog.paths)
        records = {}
        world_size = len(self._reports)
        for key, copies in kept.items():
            for stored_key, copy in copies.items():
                if stored_key != key:
                    entries[stored_key] = placeholder(stored_key, copy.held, copy.shards)
                    paths[stored_key] = (RANK_COPIES, rank_step(copy.ranks[0]), *copy.held.path)
            is_on_some_ranks = key not in self._layout.replicas and len(copies[key].ranks) < world_size
            if self._is_compared(key) and (len(copies) > 1 or is_on_some_ranks):
                records[key] = RankRecord(world_size, tuple(tuple(copy.ranks) for copy in copies.values()))
        self.catalog = replace(self.catalog, entries=entries, paths=paths, ranks=records)

    def _assign_piece(self, piece: HeldPiece, stored_key: str, ranks: list[int], outcome: str) -> None:
        if self._is_compared(piece.key) and not self._differ(piece, ranks):
            self._give(piece, stored_key, ranks)
        elif outcome == "mean" and piece.box:
            writer = self._give(piece, stored_key, ranks)
            for rank in ranks:
                self._assignments[rank].means.append(Mean(piece.key, piece.box, ranks, writer))
        else:
            self._give(piece, stored_key, ranks[:1])

    def _differ(self, piece: HeldPiece, ranks: list[int]) -> bool:
        return len({self._checksums[rank].get(piece) for rank in ranks}) > 1

    def _give(self, piece: HeldPiece, stored_key: str, candidates: list[int]) -> int:
        """Gives a piece to the candidate with the least to write, and returns that rank."""
        writer = min(candidates, key=self._loads.__getitem__) if piece.box else candidates[0]
        if piece.box:
            dtype = self._reports[writer].entries[piece.key].dtype
            self._loads[writer] += piece.box.numel * dtype_named(dtype).itemsize
        self._assignments[writer].writes[piece] = stored_key
        return writer

    def _outcomes(self, distinct: Mapping[str, list[Copy]]) -> dict[str, str]:
        """Returns what is stored of each key whose 2D replicas differ: their "mean", the "first", or that "whole"."""
        outcomes = {}
        for key, copies in distinct.items():
            table = self._tables.get(key)
            if key in self._layout.replicas:
                if any(self._differ(piece, ranks) for copy in copies for piece, ranks in copy.holders.items()):
                    outcomes[key] = self._outcome(key, copies[0].held.dtype, table) if len(copies) == 1 else "first"
            elif len(copies) > 1 and table and key in table.kind.buffers.values() and self._has_replicas(table):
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


def _are_alike(copies: Sequence[Copy]) -> bool:
    return len({(copy.held.dtype, copy.held.shape) for copy in copies}) == 1

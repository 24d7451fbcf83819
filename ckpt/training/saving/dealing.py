"""Rank 0's decision once the replicas are compared: which copies are stored, and who writes which piece."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from ckpt.core.arrays import dtype_named, is_float
from ckpt.core.errors import CheckpointError, some
from ckpt.core.notes import Note
from ckpt.core.tensors.records import RANK_COPIES, RankRecord, rank_copy_key
from ckpt.engine.ranks.packed import Packed
from ckpt.tables.classify import follows_ids, is_fused_state
from ckpt.tables.table import Table, TableCatalog
from ckpt.training.capture.job_layout import JobLayout, placeholder
from ckpt.training.per_rank import rank_step
from ckpt.training.saving.replicas.averaging import Mean
from ckpt.training.saving.replicas.copies import Checksums, Copy, HeldPiece, distinct_copies
from ckpt.training.saving.report_of_rank import WhenDifferent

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


@dataclass(frozen=True)
class Rules:
    """What becomes of each key if the ranks hold different values."""

    by_key: Mapping[str, WhenDifferent]
    sharded_keys: Collection[str]

    def of(self, key: str) -> WhenDifferent:
        return self.by_key.get(key, WhenDifferent.PLAIN)

    def may_differ(self, key: str) -> bool:
        return self.of(key) in (WhenDifferent.KEEP, WhenDifferent.KEEP_AND_WARN)

    def is_compared(self, key: str) -> bool:
        return key in self.sharded_keys or self.of(key) is not WhenDifferent.IGNORE


class Deal(NamedTuple):
    """What a save stores, and each rank's share of the writing.

    Attributes:
        catalog: without data, and with the copies that single ranks have of their own.
        notes: on the copies that differ.
    """

    catalog: TableCatalog
    notes: list[Note]
    assignments: list[Packed[Assignment]]


class Dealer:
    """Makes one `Deal`. Of the checksums, it only matters which are equal."""

    def __init__(
        self, layout: JobLayout, catalog: TableCatalog, rules: Rules, policy: str, checksums: Sequence[Checksums]
    ) -> None:
        self._layout = layout
        self._catalog = catalog
        self._rules = rules
        self._policy = policy
        self._checksums = checksums
        self._tables = {key: table for table in catalog.tables.values() for key in catalog.keys_of(table)}
        self._notes: list[Note] = []
        self._assignments = [Assignment() for _ in layout.ranks]
        self._loads = [0] * len(layout.ranks)

    def deal(self, copies_by_key: Mapping[str, list[Copy]]) -> Deal:
        """Gives each stored piece to one rank. Replicas that agree share the writing."""
        distinct = {key: distinct_copies(copies, self._checksums) for key, copies in copies_by_key.items()}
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
        return Deal(self._catalog, self._notes, [Packed(assignment) for assignment in self._assignments])

    def _kept(self, key: str, copies: list[Copy], follows_replica_0: bool) -> dict[str, Copy]:
        """Returns those of a key's distinct copies that are stored, by the key that each gets."""
        first, *others = copies
        if not others:
            return {key: first}
        is_sharded = key in self._layout.replicas
        rule = self._rules.of(key)
        keeps_each = rule not in (WhenDifferent.IGNORE, WhenDifferent.LOWEST_RANK)
        if is_sharded or (keeps_each and not follows_replica_0):
            if rule is WhenDifferent.KEEP_AND_WARN:
                self._notes.append(Note("diverged", key, _KEPT))
            elif rule is WhenDifferent.PLAIN and not is_sharded:
                self._notes.append(Note("diverged", key, _KEPT_PLAIN))
            return {key: first, **{rank_copy_key(key, tuple(copy.ranks)): copy for copy in others}}
        if rule is WhenDifferent.LOWEST_RANK and not follows_replica_0:
            self._notes.append(Note("diverged", key, _LOWEST_RANK))
        return {key: replace(first, ranks=self._layout.holders[key])}

    def _record(self, kept: Mapping[str, Mapping[str, Copy]]) -> None:
        """Adds the ranks' own copies to the catalog, and which ranks have each."""
        entries = dict(self._catalog.entries)
        paths = dict(self._catalog.paths)
        records = {}
        world_size = len(self._layout.ranks)
        for key, copies in kept.items():
            for stored_key, copy in copies.items():
                if stored_key != key:
                    entries[stored_key] = placeholder(stored_key, copy.held, copy.shards)
                    paths[stored_key] = (RANK_COPIES, rank_step(copy.ranks[0]), *copy.held.path)
            is_on_some_ranks = key not in self._layout.replicas and len(copies[key].ranks) < world_size
            if self._rules.is_compared(key) and (len(copies) > 1 or is_on_some_ranks):
                records[key] = RankRecord(world_size, tuple(tuple(copy.ranks) for copy in copies.values()))
        self._catalog = replace(self._catalog, entries=entries, paths=paths, ranks=records)

    def _assign_piece(self, piece: HeldPiece, stored_key: str, ranks: list[int], outcome: str) -> None:
        if self._rules.is_compared(piece.key) and not self._differ(piece, ranks):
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
            dtype = self._layout.ranks[writer].entries[piece.key].dtype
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
        self._notes += [Note("diverged", key, _MESSAGES[outcome]) for key, outcome in outcomes.items()]
        return outcomes

    def _outcome(self, key: str, dtype: str, table: Table | None) -> str:
        if not is_float(dtype_named(dtype)) or follows_ids(table.key if table else key):
            return "whole"
        if table:
            return self._policy if table.kind.can_average else "whole"
        return self._policy if is_fused_state(key) else "first"  # sync() leaves all else alone

    def _has_replicas(self, table: Table) -> bool:
        return any(box.numel and len(ranks) > 1 for box, ranks in self._layout.replicas.get(table.key, {}).items())

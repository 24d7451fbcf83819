"""Rank 0's part of a save: what the ranks hold together, and whether their replicas agree."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from msgspec import structs

from ckpt.checkpoint.dump_folder import neighbouring_dump_files
from ckpt.core.boxes import Box
from ckpt.core.errors import CheckpointError
from ckpt.core.notes import Note
from ckpt.core.topology import Topology
from ckpt.engine.ranks.packed import Packed
from ckpt.formats.codecs.unpickle import paused_gc
from ckpt.storage.location import Location
from ckpt.tables.kinds.dynamic import dump_of
from ckpt.tables.kinds.key_value import KeyValue
from ckpt.tables.parameter_record import ParameterRecord
from ckpt.tables.table import TableCatalog
from ckpt.training.capture.job_layout import JobLayout
from ckpt.training.capture.settings import Settings, merged_settings
from ckpt.training.saving.dealing import Assignment, Deal, Dealer, Rules
from ckpt.training.saving.placement import placed
from ckpt.training.saving.replicas.copies import Copy, HeldPiece, copies_of, joined
from ckpt.training.saving.report_of_rank import SaveReport

POLICIES = ("mean", "first", "raise")


class SavePlanner:
    """Plans the saves of one model from the reports of all ranks. Only rank 0 has one.

    It serves every save for which the ranks report the same, so it must know nothing that training changes.

    Attributes:
        catalog: what the ranks hold, without data and without the optimizers' settings.
        notes: for the manifest and the user.
        layout_name: how the tables appear in a state dict, for the manifest.
        replicated: for each rank, the pieces that some other rank holds too, and that are to be compared.
    """

    def __init__(self, reports: Sequence[SaveReport], policy: str, folder: Location) -> None:
        self._reports = reports
        self._policy = policy
        self.layout_name = reports[0].layout
        self._layout = JobLayout(reports)
        by_key = {key: rule for report in reports for key, rule in report.rules.items()}
        self._rules = Rules(by_key, self.sharded_keys)
        self._copies = {key: copies_of(self._layout, key, self._rules.may_differ(key)) for key in self._layout.entries}
        self._dump_files: list[str] | None = None  # None if no table needs a dump
        self.catalog, self.notes = self._recognize(folder)
        self.notes += dict.fromkeys(note for report in reports for note in report.notes)
        self._positions = self._merged_positions()
        self.replicated: list[list[HeldPiece]] = [[] for _ in reports]
        self._piece_numbers: list[list[int]] = [[] for _ in reports]  # of those, and the same on all their holders
        self._find_replicated()
        self._deal: Deal | None = None
        self._dealt_for: list[list[int]] = []

    def serves(self, policy: str, folder: Location) -> bool:
        """Whether the same reports would give the same plan for a save with these arguments."""
        has_same_dumps = self._dump_files is None or self._dump_files == list(neighbouring_dump_files(folder))
        return policy == self._policy and has_same_dumps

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
            self._dump_files = list(neighbouring_dump_files(folder))
            catalog, notes = layout.catalog(known, topology, self._dump_files)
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
        return replace(catalog, containers=containers, parameters=parameters), notes

    def _merged_positions(self) -> dict[tuple[str, str], list[list[Any]]]:
        """Returns where each optimizer's named parameters are in the state dicts of which ranks."""
        ranks_by_id: dict[tuple[str, str], dict[int | str, list[int]]] = {}
        for rank, report in enumerate(self._reports):
            for key, positions in report.positions.items():
                for name, own_id in positions.items():
                    ranks_by_id.setdefault((key, name), {}).setdefault(own_id, []).append(rank)
        merged: dict[tuple[str, str], list[list[Any]]] = {}
        for parameter, by_id in ranks_by_id.items():
            size = len(self._reports)
            merged[parameter] = [[own_id, None if len(ranks) == size else ranks] for own_id, ranks in by_id.items()]
        return merged

    def settings(self, by_rank: Sequence[Packed[dict[str, Settings]]]) -> dict[str, Settings]:
        """Merges the ranks' settings of each optimizer, and adds the positions of its parameters."""
        distinct = [packed.unpack() for packed in dict.fromkeys(by_rank)]  # most ranks send the same
        keys = dict.fromkeys(key for own in reversed(distinct) for key in own)
        settings = {key: merged_settings([own.get(key, {}) for own in distinct]) for key in keys}
        for (key, name), places in self._positions.items():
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

    def assign(self, checksums: Sequence[Sequence[int]]) -> list[Packed[Assignment]]:
        """Returns each rank's share. It deals anew only if other replicas agree than in the last save.

        Args:
            checksums: each rank's, in the order of its `replicated` pieces.
        """
        agreement = self._agreement(checksums)
        if self._deal is None or agreement != self._dealt_for:
            by_piece = [dict(zip(pieces, own)) for pieces, own in zip(self.replicated, agreement)]
            dealer = Dealer(self._layout, self.catalog, self._rules, self._policy, by_piece)
            with paused_gc():
                self._deal = dealer.deal(self._copies)
            self._dealt_for = agreement
        return self._deal.assignments

    @property
    def deal(self) -> Deal:
        """What the last `assign` has decided."""
        assert self._deal
        return self._deal

    def _agreement(self, checksums: Sequence[Sequence[int]]) -> list[list[int]]:
        """Replaces each checksum by the lowest rank that has the same for this piece. That outlasts training."""
        lowest: dict[tuple[int, int], int] = {}
        agreement = []
        for rank, (numbers, own) in enumerate(zip(self._piece_numbers, checksums, strict=True)):
            agreement.append([lowest.setdefault(content, rank) for content in zip(numbers, own, strict=True)])
        return agreement

    def _find_replicated(self) -> None:
        compared = (copies for key, copies in self._copies.items() if self._rules.is_compared(key))
        held = (item for copies in compared for item in joined(copies).holders.items())
        for number, (piece, ranks) in enumerate(held):
            if len(ranks) > 1:
                for rank in ranks:
                    self.replicated[rank].append(piece)
                    self._piece_numbers[rank].append(number)


def _are_alike(copies: Sequence[Copy]) -> bool:
    return len({(copy.held.dtype, copy.held.shape) for copy in copies}) == 1

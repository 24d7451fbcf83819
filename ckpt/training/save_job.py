"""One save: every rank streams its own shards, and rank 0 commits."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from ckpt.commit.destination import Destination
from ckpt.core import background
from ckpt.core.arrays import raw_bytes
from ckpt.core.boxes import Box, Shard
from ckpt.core.checksums import crc32
from ckpt.core.context import Context
from ckpt.core.errors import UsageError
from ckpt.core.file_layout import FileRecord
from ckpt.core.tensors import LazyTensor
from ckpt.core.topology import Topology
from ckpt.engine.cutting import Wanted
from ckpt.engine.pool import run_units
from ckpt.engine.receipts import files_of
from ckpt.engine.resources import Resources, unit_bytes
from ckpt.formats.codecs.unpickle import Allow, resolve
from ckpt.formats.dcp.format import DCP
from ckpt.formats.dcp.metadata import METADATA, Item
from ckpt.formats.dcp.output import WrittenPart, dcp_publication
from ckpt.formats.dcp.packer import DcpPacker
from ckpt.formats.names import new_save_id
from ckpt.formats.output import Footprint
from ckpt.formats.provenance import Provenance
from ckpt.formats.torch_save.values import PickledValue
from ckpt.state.values import encode
from ckpt.storage.location import StorageOptions, locate
from ckpt.training.averaging import Averager, Mean
from ckpt.training.live import LiveState, is_stateful, per_rank_key
from ckpt.training.replicas import POLICIES, Assignment, Census, Holdings, PieceId, within
from ckpt.training.report import Report, warn
from ckpt.training.staging import Staging, synchronize
from ckpt.training.team import RankTeam, team_for

Written = tuple[list[Item], dict[str, FileRecord]]


@dataclass(frozen=True)
class SaveOptions:
    overwrite: bool = False
    on_divergence: str = "mean"
    allow: Allow = ()
    memory: int | str | None = None
    workers: int | None = None
    storage_options: StorageOptions = None
    collective: bool = True


class SaveJob:
    def __init__(
        self, path: Any, state: Mapping[str, Any], options: SaveOptions, then: Callable[[], None] | None
    ) -> None:
        """The part that must happen while the job stands still."""
        self._options, self._then, self._team = options, then, team_for("save", options.collective)
        self._staging_failure: Exception | None = None
        self._save_id, self._replicated = self._team.gather_and_scatter(
            lambda: self._describe(path, state), self._begin
        )
        self._replica_groups: dict[Topology, Any] = {}  # made here, since that must not happen in the background
        for topology in dict.fromkeys(within(table.topology, self._team.size) for table in self._tables):
            if topology.replicas > 1 and isinstance(self._team, RankTeam):
                self._replica_groups[topology] = self._team.replica_group(topology)

    def _describe(self, path: Any, state: Mapping[str, Any]) -> Holdings:
        options, rank = self._options, self._team.rank
        if options.on_divergence not in POLICIES:
            raise UsageError(f"on_divergence must be one of {', '.join(POLICIES)}, not {options.on_divergence!r}.")
        self._destination = Destination(
            Footprint(locate(path, options.storage_options), DCP, [METADATA]), options.overwrite, resolve(options.allow)
        )
        self._resources = Resources.of(options.memory, options.workers).between(None, self._destination.folder)
        live = LiveState(state)
        synchronize()
        values, paths = {key: slot.value for key, slot in live.values.items()}, dict(live.paths)
        for key, item in live.per_rank.items():
            paths[per_rank_key(key, rank)] = (*paths[key], f"rank_{rank}")
            values[per_rank_key(key, rank)] = item.value.state_dict() if is_stateful(item.value) else item.value
        allow = resolve(options.allow)
        self._values = {key: encode(key, value, allow) for key, value in values.items()}
        self._tensors, self._tables, self._layout = live.tensors, list(live.tables.values()), live.layout
        tensors = {key: (tensor.dtype.name, tensor.shape, tensor.boxes) for key, tensor in live.tensors.items()}
        settings = {key: optimizer.settings() for key, optimizer in live.optimizers.items()}
        tables = live.tables if rank == 0 else {}
        return Holdings(paths, tensors, list(values), settings, tables, list(live.schedulers), live.routings)

    def _begin(self, holdings: list[Holdings]) -> list[tuple[str, list[PieceId]]]:
        self._census = Census(holdings)
        self._destination.refuse_existing(others_allowed=True)
        self._destination.begin()
        save_id = new_save_id()
        return [(save_id, pieces) for pieces in self._census.replicated()]

    def stage(self, staging: Staging) -> None:
        try:
            self._tensors = staging.copy(self._tensors)
        except Exception as error:  # the other ranks hear of it at the next exchange
            self._staging_failure = error

    def finish(self) -> Report:
        policy = self._options.on_divergence
        try:
            assignment = self._team.gather_and_scatter(self._checksums, lambda crcs: self._census.assign(crcs, policy))
            report = self._team.gather_and_broadcast(lambda: self._write(assignment), self._commit)
        except BaseException:
            if self._team.rank == 0:
                self._destination.discard(self._save_id)
            raise
        warn(report.notes)
        return report

    def _checksums(self) -> dict[PieceId, int]:
        if self._staging_failure:
            raise self._staging_failure
        return dict(
            zip(self._replicated, background.overlapped(self._checksum, self._replicated, self._resources.threads))
        )

    def _checksum(self, piece: PieceId) -> int:
        key, box = piece
        return crc32(self._values[key]) if box is None else _crc_of(self._tensors[key], box)

    def _write(self, assignment: Assignment) -> Written:
        averager = Averager(assignment.means, self._tensors, self._replica_groups.__getitem__)
        averaged = [(key, box) for key, box, _ in assignment.means]
        mine, is_averaged = set(assignment.writes), set(averaged)
        try:
            packer = self._packer(assignment.writes)
            for key, box in (piece for piece in averaged if piece in mine):
                packer.add_tensors(
                    [Wanted(key, Mean(key, self._tensors[key], averager), [Shard(box, self._team.rank)])]
                )
            in_step = packer.take_units()
            receipts = list(run_units(in_step, replace(self._resources, workers=1)).values())
        finally:
            averager.finish()
        self._pack(packer, [piece for piece in assignment.writes if piece not in is_averaged])
        receipts += run_units(packer.take_units(), self._resources).values()
        return packer.items, files_of(receipts)

    def _packer(self, pieces: list[PieceId]) -> DcpPacker:
        size = unit_bytes(sum(box.numel * self._tensors[key].dtype.itemsize for key, box in pieces if box))
        return DcpPacker(self._destination.folder, "", self._save_id, size, self._resources)

    def _pack(self, packer: DcpPacker, pieces: list[PieceId]) -> None:
        shards: dict[str, list[Shard]] = {}
        for key, box in pieces:
            if box is None:
                packer.add_value(key, PickledValue.of_bytes(key, self._values[key]), rank=self._team.rank)
            else:
                shards.setdefault(key, []).append(Shard(box, self._team.rank))
        packer.add_tensors(Wanted(key, self._tensors[key], own) for key, own in shards.items())
        if self._team.rank == self._team.size - 1:
            packer.mark_last_rank(self._team.rank)

    def _commit(self, written: list[Written]) -> Report:
        catalog = self._census.catalog
        manifest = Provenance(self._layout, notes=self._census.notes).manifest(catalog, self._save_id)
        manifest.files = {name: record for _, files in written for name, record in files.items()}
        items = _without_clashes([item for items, _ in written for item in items])
        self._destination.commit(dcp_publication([WrittenPart("", catalog, items, manifest)]))
        if self._then:
            self._then()
        return Report(str(self._destination.location), self._census.notes)


def _crc_of(tensor: LazyTensor, box: Box) -> int:
    crc = 0
    with Context() as context:
        for block in box.blocks(context.block_bytes // tensor.dtype.itemsize) if box.numel else ():
            values = tensor.view(block)
            if values is None or not values.flags.c_contiguous:
                values = tensor.numpy(context, block)
            crc = crc32(raw_bytes(values).data, crc)
    return crc


def _without_clashes(items: list[Item]) -> list[Item]:
    """DCP finds a chunk by its offsets, so an empty shard yields to another rank's shard at the same place."""
    by_size = sorted(items, key=lambda item: bool(item.box and item.box.numel))
    return list({(item.key, item.box and item.box.offsets): item for item in by_size}.values())

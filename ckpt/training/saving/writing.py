"""The part of a save in which replicas are compared, and each rank writes its share."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from ckpt.core.boxes import Shard
from ckpt.core.tensors.file_layout import FileRecord
from ckpt.core.tensors.lazy import LazyTensor
from ckpt.engine.cutting import Wanted
from ckpt.engine.pool import run_units
from ckpt.engine.ranks.packed import Packed
from ckpt.engine.ranks.rounds import RoundResult, consult_rank0
from ckpt.engine.ranks.team import Team
from ckpt.engine.receipts import Receipt, files_of
from ckpt.engine.resources import Resources
from ckpt.engine.writing import Inspect
from ckpt.formats.codecs.values import PickledValue
from ckpt.formats.dcp.metadata import Item
from ckpt.formats.dcp.packer import DcpPacker
from ckpt.training.saving.dealing import Assignment
from ckpt.training.saving.plan import SavePlan
from ckpt.training.saving.replicas.averaging import Averaged, Averager
from ckpt.training.saving.replicas.checksums import checksums_of
from ckpt.training.saving.replicas.copies import HeldPiece
from ckpt.training.saving.room import Demand, require_room_for

Sources = Mapping[str, LazyTensor]  # what is written under each key


class WrittenShards(NamedTuple):
    """What one rank has stored, and those of its weights that are not finite."""

    items: list[Item]
    files: dict[str, FileRecord]
    non_finite: set[str]


def write_shards(plan: SavePlan, team: Team) -> WrittenShards:
    """Asks rank 0 for this rank's share, and writes it. Every rank must call it, and then `commit`.

    A failure to write goes into `plan.failure`. `commit` raises it on all ranks, which spares a round.
    """
    sources: Sources = {**plan.tensors, **(plan.delta.flat if plan.delta else {})}

    def prepare() -> RoundResult[Averager, list[int]]:
        plan.failure.raise_if_any()
        return RoundResult(kept=Averager(sources, team), sent=_checksums(plan, sources))

    def assign(_: Averager, checksums: list[list[int]]) -> RoundResult[None, list[Packed[Assignment]]]:
        return RoundResult(kept=None, sent=plan.cache.planner.assign(checksums))

    assigned = consult_rank0(team, prepare, assign)
    share = assigned.answer.unpack()

    def demand() -> Demand:
        nonlocal share
        if plan.delta:
            share = plan.delta.translate(share)
        return Demand.of(plan, _bytes_of(share, sources, plan.values), team.rank)

    team.gather_and_broadcast(demand, require_room_for)
    with plan.failure.catching():
        written = _write_share(plan, sources, share, assigned.own, team)
        if plan.on_hosts:
            plan.on_hosts.send(written.files)
        return written
    return WrittenShards(items=[], files={}, non_finite=set())  # this rank has failed


def _checksums(plan: SavePlan, sources: Sources) -> list[int]:
    """Returns a checksum of each replicated piece. Those that a delta has hashed are not read again."""
    known = plan.delta.digests if plan.delta else {}
    pieces = [piece for piece in plan.replicated if piece not in known and (not piece.box or piece.box.numel)]
    checksums = {**known, **checksums_of(pieces, sources, plan.values, plan.resources)}
    return [checksums.get(piece, 0) for piece in plan.replicated]  # an empty piece has none


def _write_share(
    plan: SavePlan, sources: Sources, assignment: Assignment, averager: Averager, team: Team
) -> WrittenShards:
    with averager.averaging(assignment.means):
        packer = _new_packer(plan, sources, assignment)
        receipts = _write_means(plan, sources, assignment, averager, packer, team.rank)
    receipts += _write_own_values(plan, sources, assignment, packer, team)
    return WrittenShards(packer.items, files_of(receipts), plan.finite.non_finite)


def _bytes_of(assignment: Assignment, sources: Sources, values: Mapping[str, bytes]) -> int:
    return sum(box.numel * sources[key].dtype.itemsize if box else len(values[key]) for key, box in assignment.writes)


def _new_packer(plan: SavePlan, sources: Sources, assignment: Assignment) -> DcpPacker:
    unit_bytes = plan.resources.live_unit_bytes(_bytes_of(assignment, sources, plan.values))
    return DcpPacker(plan.own_folder, "", plan.save_id, unit_bytes, plan.resources)


def _write_means(
    plan: SavePlan, sources: Sources, assignment: Assignment, averager: Averager, packer: DcpPacker, rank: int
) -> list[Receipt]:
    """Writes the means of replicas. One worker does it, in the order in which the other replicas send their bands."""
    for mean in assignment.means:
        if mean.writer == rank:
            tensor = Averaged(mean.key, sources[mean.key], averager)
            packer.add_tensors([Wanted(mean.key, tensor, [Shard(mean.box, rank)])])
    inspectors = plan.finite.inspectors({mean.key: mean.key for mean in assignment.means})
    return _write_packed(packer, inspectors, replace(plan.resources, workers=1))


def _write_own_values(
    plan: SavePlan, sources: Sources, assignment: Assignment, packer: DcpPacker, team: Team
) -> list[Receipt]:
    """Writes the pieces that are stored as this rank has them."""
    averaged = {HeldPiece(mean.key, mean.box) for mean in assignment.means}
    wanted: dict[tuple[str, str], list[Shard]] = {}  # by the key, and the key that it is stored under
    for piece, stored_key in assignment.writes.items():
        if piece.box is not None and piece not in averaged:
            wanted.setdefault((piece.key, stored_key), []).append(Shard(piece.box, team.rank))
    packer.add_tensors(Wanted(stored_key, sources[key], shards) for (key, stored_key), shards in wanted.items())
    # Plain values come last, so that one whose length changes moves no chunk.
    for piece, stored_key in assignment.writes.items():
        if piece.box is None:
            packer.add_value(stored_key, PickledValue.of_bytes(piece.key, plan.values[piece.key]), rank=team.rank)
    if team.rank == team.size - 1:
        packer.mark_last_rank(team.rank)
    inspectors = plan.finite.inspectors({stored_key: key for key, stored_key in wanted})
    return _write_packed(packer, inspectors, plan.resources)


def _write_packed(packer: DcpPacker, inspectors: Mapping[str, Inspect], resources: Resources) -> list[Receipt]:
    units = packer.take_units()
    for unit in units.values():
        unit.inspectors = inspectors
    return list(run_units(units, resources).values())

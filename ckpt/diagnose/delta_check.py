"""Proves that the rows which a delta takes from its ancestors are the ones that it was saved with."""

import numpy as np

from ckpt.core.reading.context import Context
from ckpt.core.tensors.lazy import LazyTensor
from ckpt.deltas.bands import GroupBand, bands_of, run_on_bands
from ckpt.deltas.families import Group, GroupMember
from ckpt.deltas.hashing import RowHasher
from ckpt.deltas.patched import Patched
from ckpt.deltas.records import band_of
from ckpt.engine.receipts import Finding
from ckpt.engine.resources import Resources
from ckpt.formats.source import Source


def delta_findings(source: Source, resources: Resources) -> list[Finding]:
    """Returns a finding for each family that does not match its checks. The files must have been found sound."""
    findings = []
    for tensors in _families(source):
        if not _matches(tensors, resources):
            problem = "takes rows from its parent that are not the ones that it was saved with"
            findings.append(Finding(str(source.folder), list(tensors), problem))
    return findings


def _families(source: Source) -> list[dict[str, Patched]]:
    """Returns the tensors of each family by key, in the order of its record."""
    by_ids: dict[LazyTensor, dict[str, Patched]] = {}
    for key, tensor in source.catalog.entries.items():
        if isinstance(tensor, Patched):
            by_ids.setdefault(tensor.layer.ids, {})[key] = tensor
    return [dict(sorted(tensors.items(), key=lambda item: item[1].layer.position)) for tensors in by_ids.values()]


def _matches(tensors: dict[str, Patched], resources: Resources) -> bool:
    layer = next(iter(tensors.values())).layer
    hasher = RowHasher({key: tensor.in_parent() for key, tensor in tensors.items()}, layer.seed)
    checks: dict[Group, list[int]] = {}
    for shard in layer.record.shards:
        group = tuple(
            GroupMember(key, box, tensor.dtype.name) for (key, tensor), box in zip(tensors.items(), shard.boxes)
        )
        checks[group] = shard.checks
    wrong = []

    def check(band: GroupBand, context: Context) -> None:
        box = band_of(band.group[0].box, band.number)
        stored = [layer.rows_of(own, context) for own, _ in layer.bands_in(box)]
        changed = np.concatenate([np.empty(0, np.int64), *stored]) - box.offsets[0]
        if hasher.check(hasher.hashes(*band, context), changed) != checks[band.group][band.number]:
            wrong.append(band)

    run_on_bands(check, bands_of(checks), resources)
    return not wrong

"""Streams the saved values into the tensors of all ranks, and checks what was read."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from ckpt.checkpoint.opened import Checkpoint
from ckpt.core.notes import Note
from ckpt.core.tensors.lazy import LazyTensor
from ckpt.engine.filling import Fill, fill_units
from ckpt.engine.pool import run_units
from ckpt.engine.ranks.team import Team
from ckpt.engine.receipts import Receipt, settle, total_stats
from ckpt.engine.resources import Resources
from ckpt.live.devices import wait_for
from ckpt.live.transfers import resources_for
from ckpt.tables.table import Table, TableCatalog
from ckpt.training.loading.sharing import Content, ContentPart, Needs, Ring, Sharing
from ckpt.training.loading.targets import Targets
from ckpt.transforms.cast import Cast, overflow_notes


class _OwnShare(NamedTuple):
    """A rank that has read what no replica reads for it."""

    sharing: Sharing
    resources: Resources
    receipts: list[Receipt]


class _Filled(NamedTuple):
    """What one rank has read, and its tied keys that do not hold their saved values."""

    receipts: list[Receipt]
    notes: list[Note]


def needs_of(
    targets: Targets, catalog: TableCatalog, tables: Mapping[str, Table], team: Team, resources: Resources
) -> Needs:
    """Returns what this rank would read that others may read too."""
    saved_keys = {id(entry): key for key, entry in catalog.entries.items()}
    table_keys = {key for table in tables.values() for key in table.kind.keys(table)}
    if any(key in catalog.ranks for table in catalog.tables.values() for key in catalog.keys_of(table)):
        table_keys = set()  # the ranks have saved tables of their own

    def content_of(key: str, source: LazyTensor) -> Content | None:
        # A target's own key does not do in general: `state.0` is another parameter's on each pipeline stage.
        saved = source.source if isinstance(source, Cast) else source
        if id(saved) in saved_keys:
            return Content(saved_keys[id(saved)], False, source.dtype.name)
        if key in table_keys:
            return Content(key, True, source.dtype.name)
        return None

    targets.settle(content_of)
    parts = []
    for content, target in targets.shareable.items():
        parts += [ContentPart(content, box) for box in target.boxes if box.numel]
    return Needs.of(list(dict.fromkeys(parts)), resources.reads_remote, team)


def fill_targets(
    targets: Targets, rings: Sequence[Ring], checkpoint: Checkpoint, team: Team, resources: Resources
) -> list[Note]:
    """Fills the targets, and returns what was not exact. Every rank must call it."""
    share = team.run_on_all(lambda: _read_own_share(targets, rings, team, resources))
    return team.gather_and_broadcast(
        lambda: _complete(targets, share), lambda ranks: _check(ranks, checkpoint, resources)
    )


def _read_own_share(targets: Targets, rings: Sequence[Ring], team: Team, resources: Resources) -> _OwnShare:
    sharing = Sharing(rings, targets.shareable, team)
    resources = resources_for(targets.devices, resources)
    wait_for(targets.devices)
    return _OwnShare(sharing, resources, _run(targets.fills(sharing), resources))


def _complete(targets: Targets, share: _OwnShare) -> _Filled:
    """Takes the other replicas' shares, and compares tied targets."""
    with share.resources.context() as context:
        share.sharing.exchange(context)
    receipts = share.receipts + _run(targets.comparisons(), share.resources)
    return _Filled(receipts, targets.notes())


def _run(fills: Iterable[Fill], resources: Resources) -> list[Receipt]:
    return list(run_units(fill_units(fills, resources), resources).values())


def _check(ranks: Sequence[_Filled], checkpoint: Checkpoint, resources: Resources) -> list[Note]:
    """Runs on rank 0. Ranks that each read a part of a chunk check its CRC between them, and read nothing twice."""
    receipts = [receipt for rank in ranks for receipt in rank.receipts]
    checkpoint.files.check_unchanged()
    with resources.context() as context:
        settle(receipts, checkpoint.source.stored_tensors(), context)
    tied = dict.fromkeys(note for rank in ranks for note in rank.notes)
    return [*overflow_notes(total_stats(receipts)), *tied]

"""One load: the ranks agree on what they will do, fill their tensors, and hand the rest to its owners."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from ckpt.core.errors import CheckpointError, sentence, some, suggestion
from ckpt.core.notes import INEXACT, Note
from ckpt.core.tensors import LazyTensor
from ckpt.engine.filling import Fill, fill_units
from ckpt.engine.pool import run_units
from ckpt.engine.receipts import Receipt, settle, total_stats
from ckpt.engine.resources import Resources
from ckpt.engine.team import Team
from ckpt.formats.checkpoint import Checkpoint
from ckpt.formats.codecs.unpickle import Allow
from ckpt.formats.torch_save.objects import ObjectValue
from ckpt.state.devices import wait_for
from ckpt.state.transfers import resources_for
from ckpt.storage.location import Location, PathLike, StorageOptions, locate
from ckpt.tables.classify import is_fused_state
from ckpt.tables.keys import KeyIndex
from ckpt.training.capture.job_layout import RankState
from ckpt.training.capture.live_state import LiveState, capture
from ckpt.training.capture.nodes import (
    FlatOptimizerBranch,
    ModuleBranch,
    Node,
    OptimizerBranch,
    SchedulerBranch,
    TensorLeaf,
)
from ckpt.training.loading.flat_optimizer import restore_flat_optimizer
from ckpt.training.loading.layout import JobTables, live_layout, recognize_job, report_for_load
from ckpt.training.loading.modules import restore_module
from ckpt.training.loading.optimizers import restore_optimizer
from ckpt.training.loading.restorer import Handler, Restorer
from ckpt.training.loading.same_save import require_same_save
from ckpt.training.loading.saved_state import SavedState
from ckpt.training.loading.schedules import restore_scheduler
from ckpt.training.loading.sharing import Content, Needs, Part, Ring, Sharing, plan_rings
from ckpt.training.report import Report, warn
from ckpt.transforms.adapt import adapt
from ckpt.transforms.cast import Cast, overflow_notes

_HANDLERS: dict[type[Node], Handler] = {
    ModuleBranch: restore_module,
    OptimizerBranch: restore_optimizer,
    FlatOptimizerBranch: restore_flat_optimizer,
    SchedulerBranch: restore_scheduler,
}
_NOTHING_SAVED = "the checkpoint has nothing for it, so it is left as it is"
_PARTLY_OVERWRITTEN = "The state is partly overwritten: load another checkpoint."


@dataclass(frozen=True)
class LoadRequest:
    """The arguments of `load`."""

    path: PathLike | Location
    state: Mapping[str, Any]
    strict: bool
    drop_overflow: bool
    allow: Allow
    memory: int | str | None
    workers: int | None
    storage_options: StorageOptions


@dataclass
class RankPlan:
    """What one rank has found. `restored` says for each top-level name whether anything goes there."""

    used: set[str]
    missing: list[str]
    problems: list[str]
    notes: list[Note]
    restored: dict[str, bool]


class LoadJob:
    def __init__(self, request: LoadRequest, team: Team) -> None:
        self._request = request
        self._team = team

    def run(self) -> Report:
        team = self._team
        # The ranks agree on the checkpoint before any `state_dict()`, which may itself be collective.
        team.run_on_all(self._open)
        require_same_save(self._checkpoint, team)
        live = capture(self._request.state, team, for_save=False)
        tables = team.gather_and_broadcast(lambda: self._report(live), recognize_job)
        report = team.gather_and_broadcast(lambda: self._plan(live, tables), self._judge)
        rings = team.gather_and_scatter(lambda: self._needs(tables), plan_rings)
        try:
            team.run_on_all(lambda: self._read(rings))
            report.notes.extend(team.gather_and_broadcast(self._complete, self._check))
            missing, unused = team.gather_and_broadcast(self._hand_over, self._judge_hooks)
        except CheckpointError as error:
            raise type(error)(f"{error} {_PARTLY_OVERWRITTEN}") from error
        report.missing.extend(missing)
        report.unused.extend(unused)
        report.notes.extend(_left_by_hooks(live, set(missing)))
        warn(note for note in report.notes if note.kind in INEXACT or note.kind == "unchecked")
        return report

    def _open(self) -> None:
        request = self._request
        location = locate(request.path, request.storage_options)
        self._resources = Resources.of(request.memory, request.workers).between(location)
        self._checkpoint = Checkpoint(location, request.allow)
        self._checkpoint.files.check()

    def _report(self, live: LiveState) -> RankState:
        live.find_memory()
        return report_for_load(live, self._team)

    def _plan(self, live: LiveState, tables: JobTables) -> RankPlan:
        checkpoint = self._checkpoint
        team = self._team
        saved = SavedState(checkpoint.catalog, team.rank, team.size)
        layout = live_layout(live, tables, checkpoint.catalog)
        index = KeyIndex(checkpoint.catalog.entries, layout.tensors)
        by_rank = [key for key in checkpoint.catalog.ranks if index.wanted_as(key)]
        with self._resources.context() as context:
            adapted = adapt(saved.as_this_rank(by_rank), layout, context, drop_overflow=self._request.drop_overflow)
        restorer = Restorer(checkpoint, saved, adapted, layout.tensors, _HANDLERS, team.rank, team.size)
        for leaf in live.each(TensorLeaf):
            if leaf.key in layout.tensors:
                restorer.targets.reserve(leaf.tensor)
                if leaf.key not in tables.tables and not is_fused_state(leaf.key):
                    restorer.dense_tensors.append(leaf)
        restored = restorer.restore_root(live.root)
        self._restorer = restorer
        for tensor in checkpoint.source.stored_tensors():
            if tensor.key in restorer.used:
                tensor.check_coverage()
        notes = [*checkpoint.source.notes, *saved.notes, *restorer.notes]
        return RankPlan(restorer.used, list(restorer.missing), restorer.problems, notes, restored)

    def _judge(self, plans: list[RankPlan]) -> Report:
        """Runs on rank 0. One rank cannot tell what is unused: fused state has a key only where it has a shard."""
        checkpoint = self._checkpoint
        used = set().union(*(plan.used for plan in plans))
        missing = list(dict.fromkeys(key for plan in plans for key in plan.missing))
        problems = list(dict.fromkeys(problem for plan in plans for problem in plan.problems))
        unused = [key for key in self._restorer.saved.keys if key not in used and not self._is_empty_dict(key)]
        names = dict.fromkeys(name for plan in plans for name in plan.restored)
        if self._request.strict:
            index = KeyIndex(unused, ())
            stray = {key for name in names for key in index.below(name)}
            problems += _strict_problems(missing, [key for key in unused if key in stray], unused)
        if problems:
            raise CheckpointError(
                f"Cannot load {checkpoint.location}, and nothing was changed: {sentence(problems[:10])}"
            )
        notes = list(dict.fromkeys(note for plan in plans for note in plan.notes))
        notes += checkpoint.divergence(key for key in checkpoint.catalog.entries if key in used)
        for name in names:
            is_missing = any(key == name or key.startswith(f"{name}.") for key in missing)
            if is_missing and not any(plan.restored.get(name) for plan in plans):
                notes.append(Note("unchecked", name, _NOTHING_SAVED))
        return Report(str(checkpoint.location), notes, missing, unused)

    def _is_empty_dict(self, key: str) -> bool:
        """A `torch.save` file has an entry for these, where DCP has none."""
        entry = self._checkpoint.catalog.entries[key]
        return isinstance(entry, ObjectValue) and isinstance(entry.tree, dict) and not entry.tree

    def _needs(self, tables: JobTables) -> Needs:
        """Returns what this rank would read that others may read too."""
        catalog = self._checkpoint.catalog
        saved_keys = {id(entry): key for key, entry in catalog.entries.items()}
        table_keys = {key for table in tables.tables.values() for key in table.kind.keys(table)}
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

        self._shareable = self._restorer.targets.settle(content_of)
        parts = [Part(content, box) for content, target in self._shareable.items() for box in target.boxes if box.numel]
        return Needs.of(list(dict.fromkeys(parts)), self._resources.reads_remote, self._team)

    def _read(self, rings: list[Ring]) -> None:
        targets = self._restorer.targets
        self._sharing = Sharing(rings, self._shareable, self._team)
        self._resources = resources_for(targets.devices, self._resources)
        wait_for(targets.devices)
        self._receipts = self._run(targets.fills(self._sharing))

    def _complete(self) -> tuple[list[Receipt], list[Note]]:
        """Takes the other replicas' shares, and compares tied targets."""
        targets = self._restorer.targets
        with self._resources.context() as context:
            self._sharing.exchange(context)
        return self._receipts + self._run(targets.comparisons()), targets.notes()

    def _run(self, fills: Iterable[Fill]) -> list[Receipt]:
        return list(run_units(fill_units(fills, self._resources), self._resources).values())

    def _check(self, shares: list[tuple[list[Receipt], list[Note]]]) -> list[Note]:
        """Runs on rank 0. Ranks that each read a part of a chunk check its CRC between them, and read nothing twice."""
        receipts = [receipt for own, _ in shares for receipt in own]
        self._checkpoint.files.check_unchanged()
        with self._resources.context() as context:
            settle(receipts, self._checkpoint.source.stored_tensors(), context)
        tied = dict.fromkeys(note for _, notes in shares for note in notes)
        return [*overflow_notes(total_stats(receipts)), *tied]

    def _hand_over(self) -> tuple[list[str], list[str]]:
        """Returns the keys that modules with load hooks have found missing, and those that they did not take."""
        restorer = self._restorer
        restorer.missing.clear()
        failure = None
        for _, key, step in sorted(restorer.steps, key=lambda step: step[0]):
            try:
                step()
            except Exception as error:  # the other ranks may be waiting in a later `load_state_dict()`
                failure = failure or (key, error)
        wait_for(restorer.targets.devices)
        if failure:
            key, cause = failure
            detail = cause if isinstance(cause, CheckpointError) else f"{type(cause).__name__}: {cause}"
            raise CheckpointError(f"{key!r} did not take its saved state: {str(detail).rstrip('.')}.") from cause
        return restorer.missing, restorer.unexpected

    def _judge_hooks(self, results: list[tuple[list[str], list[str]]]) -> tuple[list[str], list[str]]:
        missing = list(dict.fromkeys(key for own, _ in results for key in own))
        unused = list(dict.fromkeys(key for _, own in results for key in own))
        if self._request.strict and (missing or unused):
            problems = _strict_problems(missing, unused, unused)
            raise CheckpointError(f"Cannot load {self._checkpoint.location}: {sentence(problems)}")
        return missing, unused


def _left_by_hooks(live: LiveState, missing: set[str]) -> list[Note]:
    """Returns a note for each top-level name whose modules' load hooks have found nothing in what was saved."""
    names = {str(leaf.path[0]) for key, leaf in live.leaves.items() if key in missing}
    names -= {str(leaf.path[0]) for key, leaf in live.leaves.items() if key not in missing}
    return [Note("unchecked", name, _NOTHING_SAVED) for name in sorted(names)]


def _strict_problems(missing: list[str], stray: list[str], unused: list[str]) -> list[str]:
    problems = []
    if missing:
        nearest = suggestion(missing[0], unused) if unused else ""
        problems.append(f"it lacks {some(missing)} (strict=False leaves them as they are).{nearest}".rstrip("."))
    if stray:
        problems.append(f"nothing here takes {some(stray)} (strict=False skips them)")
    return problems

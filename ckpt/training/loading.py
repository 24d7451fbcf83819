"""`load`: fills a live job in place, under any topology."""

from collections.abc import Mapping
from typing import Any

from ckpt.core.catalog import Entry
from ckpt.core.errors import CheckpointError, sentence, some, suggestion
from ckpt.core.notes import INEXACT
from ckpt.engine.filling import fill_units
from ckpt.engine.pool import run_units
from ckpt.engine.receipts import Receipt, settle, total_stats
from ckpt.engine.resources import Resources
from ckpt.engine.team import Team
from ckpt.formats.checkpoint import Checkpoint
from ckpt.formats.codecs.unpickle import Allow
from ckpt.formats.torch_save.objects import ObjectValue
from ckpt.storage.location import Location, PathLike, StorageOptions, locate
from ckpt.training.live import LiveState, is_stateful
from ckpt.training.matching import Matcher, Outcome
from ckpt.training.report import Report, warn
from ckpt.training.staging import synchronize
from ckpt.training.team import team_for
from ckpt.transforms.cast import overflow_notes


def load(
    path: PathLike | Location,
    state: Mapping[str, Any],
    *,
    strict: bool = True,
    drop_overflow: bool = False,
    allow: Allow = (),
    memory: int | str | None = None,
    workers: int | None = None,
    storage_options: StorageOptions = None,
    collective: bool = True,
) -> Report:
    """Fills `state` from anything that `ckpt.open` reads. Every rank must call it, and a failure is raised on all.

    Keys and shapes are checked on all ranks before anything changes. With `strict`, a missing key is an error, and so
    is an unused one under a name that `state` has; other top-level names in the checkpoint are only reported.
    `drop_overflow` lets a managed-collision table lose the ids that do not fit their new shard.
    """
    team, job = team_for("load", collective), _Load(state, strict)

    def match() -> Outcome:
        location = locate(path, storage_options)
        job.resources = Resources.of(memory, workers).between(location)
        return job.match(Checkpoint(location, allow), team, drop_overflow)

    report = team.gather_and_broadcast(match, job.judge)
    try:
        report.notes.extend(team.gather_and_broadcast(job.fill, job.check))
    except CheckpointError as error:
        raise type(error)(f"{error} The state is partly overwritten: load another checkpoint.") from error
    team.run_on_all(job.finish)
    warn(note for note in report.notes if note.kind in INEXACT or note.kind == "unchecked")
    return report


class _Load:
    resources: Resources

    def __init__(self, state: Mapping[str, Any], strict: bool) -> None:
        self._state, self._strict = state, strict

    def match(self, checkpoint: Checkpoint, team: Team, drop_overflow: bool) -> Outcome:
        if team.rank == 0:
            checkpoint.files.check()
        self._checkpoint, self._live = checkpoint, LiveState(self._state)
        self._matcher = Matcher(checkpoint, self._live, team, drop_overflow, self.resources)
        self._units = fill_units(
            (key, source, self._live.tensors[key]) for key, source in self._matcher.tensors.items()
        )
        for tensor in checkpoint.source.stored_tensors():
            if tensor.key in self._matcher.outcome.used:
                tensor.check_coverage()
        return self._matcher.outcome

    def judge(self, outcomes: list[Outcome]) -> Report:
        """On rank 0. A fused optimizer has a key only on the ranks that hold a shard, so one rank cannot tell."""
        saved, used = self._checkpoint.catalog.entries, set().union(*(outcome.used for outcome in outcomes))
        missing = list(dict.fromkeys(key for outcome in outcomes for key in outcome.missing))
        problems = list(dict.fromkeys(problem for outcome in outcomes for problem in outcome.problems))
        unused = [key for key in saved if key not in used and not _is_empty_dict(saved[key])]
        if self._strict:
            ours = {key for name in self._state for key in self._matcher.index.below(str(name))}
            if missing:
                nearest = suggestion(missing[0], unused) if unused else ""
                problems.append(
                    f"it lacks {some(missing)} (strict=False leaves them as they are).{nearest}".rstrip(".")
                )
            if stray := [key for key in unused if key in ours]:
                problems.append(f"nothing here takes {some(stray)} (strict=False skips them)")
        where = self._checkpoint.location
        if problems:
            raise CheckpointError(f"Cannot load {where}, and nothing was changed: {sentence(problems[:10])}")
        notes = list(dict.fromkeys(note for outcome in outcomes for note in outcome.notes))
        notes += self._checkpoint.divergence(key for key in saved if key in used)
        return Report(str(where), notes, missing, unused)

    def fill(self) -> list[Receipt]:
        synchronize()
        return list(run_units(self._units, self.resources).values())

    def check(self, shares: list[list[Receipt]]) -> list[Any]:
        """On rank 0. Ranks that each read a part of a chunk check its CRC between them, without reading it twice."""
        receipts = [receipt for share in shares for receipt in share]
        with self.resources.context() as context:
            settle(receipts, self._checkpoint.source.stored_tensors(), context)
        return overflow_notes(total_stats(receipts))

    def finish(self) -> None:
        for slot, value in self._matcher.values:
            slot.container[slot.name] = value
        for key, value in self._matcher.per_rank.items():
            item = self._live.per_rank[key]
            if is_stateful(item.value):
                item.value.load_state_dict(value)
            else:
                item.value = value
        self._matcher.optimizers.install()
        for step in self._live.on_loaded:
            step()
        synchronize()


def _is_empty_dict(entry: Entry) -> bool:
    """A `torch.save` file keeps these, where DCP has no key."""
    return isinstance(entry, ObjectValue) and isinstance(entry.tree, dict) and not entry.tree

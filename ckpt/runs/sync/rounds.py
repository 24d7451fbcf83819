"""Brings a second root up to date with a run. `ckpt sync` and the manager's mirror both do so in rounds."""

import enum
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, field

from ckpt.commit.job import JobOptions
from ckpt.commit.refusals import refuse_overlap
from ckpt.core.errors import CheckpointError, DamagedError, ExistsError, IncompleteError, StorageError
from ckpt.core.notes import Note
from ckpt.core.tensors.catalog import Globals
from ckpt.formats.names import REMOVING, is_leftover, is_scratch, name_before_abandoning
from ckpt.runs.keeping.holds import IDLE_SECONDS
from ckpt.runs.keeping.retention import Retention
from ckpt.runs.lines.history import History
from ckpt.runs.lines.moving import free_name
from ckpt.runs.steps.health import HealthCheck, forget_failure, record_failure
from ckpt.runs.steps.recorded_metrics import copy_metrics
from ckpt.runs.steps.records import StepRecords
from ckpt.runs.steps.run import Run, files_of, with_ancestors
from ckpt.runs.sync.choosing import choose_steps
from ckpt.runs.sync.copier import Copier
from ckpt.runs.sync.looks import Look, Looks
from ckpt.runs.sync.result import SyncResult
from ckpt.runs.sync.uploaders import Uploaders
from ckpt.storage.location import Location

_MAX_PASSES = 5  # a job that prunes faster than its steps are copied would otherwise keep a round going for ever


class _Action(enum.Enum):
    """What is to be done for one step."""

    NOTHING = enum.auto()  # neither side has changed since they were found equal
    LEAVE = enum.auto()  # the destination's step is better than ours
    PRETEND = enum.auto()  # a dry run would free its name, and copy it
    COPY = enum.auto()
    MEND = enum.auto()  # the destination has a damaged copy of the same save
    MEND_ROTTEN = enum.auto()  # likewise, and only reading shows in which file


@dataclass
class Round:
    """One round. Only `result` and `failures` are known to every worker, and the rest to rank 0.

    Attributes:
        failures: why steps have not been copied, by their names.
        chosen: the steps that the destination's retention keeps.
        needed: those with their ancestors, in the order in which they are sent.
        settled: the finished steps of the source of which the destination needs nothing more.
        abandoned: the steps of the source that are off the current line, as both roots together have it.
    """

    result: SyncResult
    failures: dict[str, CheckpointError] = field(default_factory=dict)
    chosen: list[str] = field(default_factory=list)
    needed: list[str] = field(default_factory=list)
    settled: set[str] = field(default_factory=set)
    abandoned: set[str] = field(default_factory=set)

    def raise_failures(self) -> None:
        errors = list(self.failures.values())
        if errors:
            raise type(errors[0])(" ".join(map(str, errors[:5])))


class Syncer:
    """Sends the steps that the current line lacks at the destination, newest first. Every worker makes each call.

    Args:
        is_mirror: whether both roots are one job's own, and nobody is there to answer a refusal. A failed checksum
            is then recorded in the source, and a damaged step at the destination is set aside.
        uploaders: as for `Copier`.

    Attributes:
        looks, records: what it has read of both sides, which spares the next round reading it again.
        checked: the names of the copies whose bytes have all been checked on the way.
        sending: the name of the step that is being sent, if any. Another thread may read it.
    """

    def __init__(
        self,
        source: Location,
        destination: Location,
        options: JobOptions,
        allow: Globals,
        *,
        is_mirror: bool = False,
        uploaders: Uploaders | None = None,
    ) -> None:
        self.looks = Looks(allow)
        self.checked: set[str] = set()
        self.sending = ""
        self._source = source
        self._destination = destination
        self._options = options
        self._allow = allow
        self._is_mirror = is_mirror
        self._uploaders = uploaders
        self.records = StepRecords(allow)
        self._equal: dict[str, tuple[Look, Look]] = {}  # the looks at both sides under which a step was found equal
        self._history: History | None = None
        self._doubted: set[str] = set()  # the copies that are compared by all their bytes
        self._beyond_mending: dict[str, str] = {}  # why the source of a rotten copy is no better

    def send(
        self,
        run: Run,
        retention: Retention,
        *,
        saved: Collection[str] = (),
        is_due: Callable[[str], bool] | None = None,
        is_overtaken: Callable[[], bool] | None = None,
    ) -> Round:
        """Runs a round. One step's failure holds up no other, and is returned. Nothing is pruned.

        Args:
            run: says what the steps are called. The source is listed afresh.
            retention: the destination's.
            saved: the steps that the caller has just written. They take the place of other saves in a mirror.
            is_due: as for `choose_steps`.
            is_overtaken: says whether a newer step waits for the next round. This one then ends after its next copy.
        """
        team = self._options.team
        this = Round(SyncResult(str(self._source), str(self._destination), self._options.dry_run))
        sent: set[str] = set()
        skipped: list[Note] = []
        for passes_left in reversed(range(_MAX_PASSES)):
            names, skipped = team.run_on_rank0(lambda: self._plan(run, retention, is_due, this))
            copier = Copier(self._options, self._allow, this.result, self._uploaders)
            must_choose_again = False
            for name in names:
                if name in sent or name in this.failures:
                    continue
                if is_overtaken and this.result.copied and is_overtaken():
                    must_choose_again = False
                    break
                self.sending = name
                try:
                    self._send_step(name, copier, this, saved)
                    sent.add(name)
                except CheckpointError as error:
                    must_choose_again |= self._note_failure(name, error, this, can_retry=bool(passes_left))
                finally:
                    self.sending = ""
            if not must_choose_again:
                break
        if team.rank == 0 and not self._options.dry_run:
            copyable = [name for name in this.needed if not isinstance(this.failures.get(name), DamagedError)]
            with suppress(StorageError):  # the credentials need not allow it
                self._remove_dead_copies(run.at(self._destination), copyable)
        this.result.notes += skipped
        this.settled |= sent
        this.settled -= this.failures.keys()
        return this

    def _plan(
        self, run: Run, retention: Retention, is_due: Callable[[str], bool] | None, this: Round
    ) -> tuple[list[str], list[Note]]:
        """Runs on rank 0. Returns the steps to send, and the notes on those that are left out."""
        refuse_overlap(self._source, self._destination)
        source, opened = self._look_at_source(run)
        runs = [source, run.at(self._destination)]
        history = History(runs, self._allow, is_one_run=self._is_mirror, records=self.records)
        self._history = history
        notes: list[Note] = []
        this.chosen = choose_steps(
            history,
            retention,
            self.looks,
            is_mirror=self._is_mirror,
            is_due=is_due,
            failed=this.failures,
            allow=self._allow,
            notes=notes,
        )
        this.needed = [name for name in with_ancestors(self._source, this.chosen) if not self._is_moved_copy(name)]
        needed = set(this.needed)
        this.settled = opened - needed
        this.abandoned = {step.name for step in history.abandoned(self._source)}
        self._find_rotten_copies(this.needed)
        self._equal = {name: looks for name, looks in self._equal.items() if name in needed}
        if not self._options.dry_run:
            history.write_forks(self._destination)
            copy_metrics(self._source, self._destination, also_for=this.needed)
        return this.needed, [note for note in notes if note.key not in needed]

    def _is_moved_copy(self, name: str) -> bool:
        """Whether a save that is under way has moved a step aside, which the destination has under its old name."""
        earlier = name_before_abandoning(name)
        if earlier is None:
            return False
        save_id = self.records.save_id(self._source / name)
        return bool(save_id) and save_id == self.records.save_id(self._destination / earlier)

    def _look_at_source(self, run: Run) -> tuple[Run, set[str]]:
        """Returns the source's steps, and the names of those that open.

        A step that does not may just have been pruned, for a newer one that the listing has missed.
        """
        listed = run.at(self._source)
        for _ in range(_MAX_PASSES):
            source = listed
            self.looks.refresh()
            opened = {step.name for step in source.steps if self.looks.at(step.location).contents is not None}
            if len(opened) < len(source.steps):
                listed = run.at(self._source)
            if listed.steps == source.steps:
                break
        return source, opened

    def _find_rotten_copies(self, names: list[str]) -> None:
        """A failure is recorded in the step that was read, and may lie in any of its ancestors.

        The source is read before it mends anything, since a copy that a server has made fails as its source does.
        """
        self._beyond_mending = {}
        mendable = []
        for name in names:
            theirs = self.looks.at(self._destination / name)
            if theirs.has_failed and not any(self.looks.at(parent).has_failed for parent in theirs.parents):
                problem = HealthCheck(self._allow).read(self._source / name, record=False).problem
                if problem:
                    self._beyond_mending[name] = problem
                else:
                    mendable.append(name)
        self._doubted = set(with_ancestors(self._source, mendable))

    def _send_step(self, name: str, copier: Copier, this: Round, saved: Collection[str]) -> None:
        team = self._options.team
        source = self._source / name
        target = self._destination / name
        action = team.run_on_rank0(lambda: self._prepare(name, name in saved, this.result.notes))
        if action is _Action.NOTHING:
            this.result.unchanged.append(str(target))
        if action is _Action.PRETEND:
            copier.pretend(source, target)
        if action in (_Action.NOTHING, _Action.LEAVE, _Action.PRETEND):
            return
        is_doubted = action is _Action.MEND_ROTTEN
        files_before = this.result.files
        try:
            is_checked = copier.copy(source, target, name, is_doubted=is_doubted)
        except ExistsError:
            # Replacing is the second choice, since it needs credentials that may delete.
            if action is _Action.COPY and not team.run_on_rank0(lambda: self._set_aside_damage(name)):
                raise
            is_checked = copier.copy(source, target, name, overwrite=True, is_doubted=is_doubted)
        if team.rank != 0 or self._options.dry_run:
            return
        if is_doubted:
            forget_failure(target)
        if is_checked:
            self.checked.add(name)
        elif this.result.files > files_before:
            self.checked.discard(name)
        if this.result.files == files_before:
            self._equal[name] = (self.looks.at(source), self.looks.at(target))

    def _prepare(self, name: str, is_just_saved: bool, notes: list[Note]) -> _Action:
        """Runs on rank 0. Compares the two sides, and frees the name at the destination if another save must yield."""
        assert self._history
        history = self._history
        source = self._source / name
        target = self._destination / name
        ours = self.looks.at(source)
        theirs = self.looks.at(target)
        if name not in self._doubted and self._equal.get(name) == (ours, theirs):
            return _Action.NOTHING
        is_same_save = ours.shares_a_save_with(theirs)
        if is_same_save and theirs.is_sound and not ours.is_sound:
            return _Action.LEAVE
        if ours.has_failed and not ours.parents:  # of a delta, only an ancestor may be damaged
            raise DamagedError(ours.problem)
        if name in self._beyond_mending:
            raise DamagedError(self._beyond_mending[name])
        if name in self._doubted and theirs.files and history.save_id(source) == history.save_id(target):
            return _Action.MEND_ROTTEN
        if is_same_save:
            return _Action.MEND if ours.is_sound and not theirs.is_sound else _Action.COPY

        is_abandoned = history.is_abandoned(target)
        may_be_rival = is_abandoned or (self._is_mirror and theirs.contents is not None)
        if not may_be_rival or ours.contents is None or history.save_id(source) == history.save_id(target):
            return _Action.COPY
        if not is_abandoned and theirs.is_sound and not is_just_saved:
            notes.append(Note("skipped", name, f"{self._destination} has another save of it, which stays"))
            return _Action.LEAVE
        if not is_abandoned and self._options.overwrite:
            return _Action.COPY
        if self._options.dry_run:
            notes.append(Note("changed", name, f"the abandoned step at {target} would be renamed"))
            return _Action.PRETEND
        notes.append(Note("changed", name, f"the earlier {target} is now {free_name(target, history).name}"))
        return _Action.COPY

    def _set_aside_damage(self, name: str) -> bool:
        """Runs on rank 0. Returns whether it has freed the name of a mirror's step that no longer opens."""
        assert self._history
        target = self._destination / name
        theirs = self.looks.at(target)
        if not self._is_mirror or not theirs.is_damaged or files_of(target) != theirs.files:
            return False
        free_name(target, self._history)
        return True

    def _note_failure(self, name: str, error: CheckpointError, this: Round, can_retry: bool) -> bool:
        """Counts a step as failed, unless another job has got there first. Returns whether to choose steps again."""
        team = self._options.team
        is_gone, has_changed = team.run_on_rank0(lambda: self._changes_since_look(name, error))
        if is_gone:
            this.result.notes.append(Note("skipped", name, "it was removed while it was copied"))
        if is_gone or (has_changed and can_retry):
            return True
        this.failures[name] = error
        if self._is_mirror and isinstance(error, StorageError) and not isinstance(error, ExistsError):
            raise error  # the other steps would each wait for the same store
        is_corrupt = isinstance(error, DamagedError) and not isinstance(error, IncompleteError)
        if self._is_mirror and is_corrupt and not self.looks.at(self._source / name).has_failed:
            record_failure(self._source / name, str(error), self._allow)
        return not isinstance(error, StorageError)  # an older step may have to take its place

    def _changes_since_look(self, name: str, error: CheckpointError) -> tuple[bool, bool]:
        """Runs on rank 0. Returns whether the step is gone from the source, and whether others have changed a side."""
        source = self._source / name
        target = self._destination / name
        files = files_of(source)
        if not files or REMOVING in files:
            self._remove_begun_copy(target)
            return True, True
        before = self.looks.at(source).files
        if any(files.get(file) != info for file, info in before.items() if not is_scratch(file)):
            return False, True
        was_sound = self.looks.at(target).is_sound
        return False, isinstance(error, StorageError) and not was_sound and Looks(self._allow).at(target).is_sound

    def _remove_begun_copy(self, target: Location) -> None:
        """Nothing could ever finish it."""
        if self._options.dry_run or self.looks.at(target).files:
            return
        with suppress(StorageError):
            if not Looks(self._allow).at(target).is_finished:
                target.remove_tree()

    def _remove_dead_copies(self, destination: Run, needed: list[str]) -> None:
        """Removes what killed jobs have begun to copy, before the newest step that was sent.

        Outside a mirror some other job may be writing there, so it must have been idle for long.
        """
        names = set(needed)
        newest = max((step.number for step in destination.steps if step.name in names), default=0)
        for step in destination.steps:
            folder = step.location
            if step.number >= newest or step.name in names or folder.store.is_link(folder.path):
                continue
            look = self.looks.at(folder)
            if look.contents is not None or not all(map(is_leftover, look.files)):
                continue
            is_idle = bool(look.files) and all(
                time.time() - info.modified > IDLE_SECONDS for info in look.files.values()
            )
            if (self._is_mirror or is_idle) and files_of(folder) == look.files:
                folder.remove_tree()

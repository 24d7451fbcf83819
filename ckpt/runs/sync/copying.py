"""Copies one checkpoint file by file, as a job with the usual commit."""

import functools
import posixpath
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from ckpt.checkpoint.files import StoredFiles
from ckpt.checkpoint.registry import format_of, looks_like_checkpoint
from ckpt.checkpoint.status import Committed, Incomplete
from ckpt.commit.children import refuse_replacing_a_parent
from ckpt.commit.destination import Destination
from ckpt.commit.journal import job_records
from ckpt.commit.refusals import exists_error, not_empty_error, refuse_obstacles
from ckpt.commit.survey import Survey
from ckpt.core.notes import Note
from ckpt.engine.pool import Unit
from ckpt.engine.receipts import Receipt, files_of
from ckpt.engine.resources import Resources
from ckpt.engine.writing import OutFile
from ckpt.formats.codecs.unpickle import MAX_PICKLE_BYTES
from ckpt.formats.dcp.metadata import METADATA
from ckpt.formats.manifest import READABLE_COPY
from ckpt.formats.names import FAILED, SCRATCH, has_save_id, is_leftover
from ckpt.formats.output import Attempt, Footprint, Output, Publication
from ckpt.runs.sync.copy_unit import CopyUnit
from ckpt.runs.sync.equal_files import FileMatcher
from ckpt.storage.location import Location


@dataclass(frozen=True)
class CopyPlan:
    """What a sync of one checkpoint has to do.

    Attributes:
        wanted: the files that the destination lacks, or has with another content.
        direct: those of them that go straight to their names. The others wait under scratch names for the commit.
        last: in a bucket, the one that is both data and marker. Its upload comes last, and is the commit.
        staying: the files at the destination that the source does not have, and that are not removed.
        notes: on the old files that are removed.
        needs_commit: False if the destination is as it should be.
    """

    wanted: list[str]
    direct: set[str]
    last: str | None
    staying: list[str]
    notes: list[Note]
    needs_commit: bool


def copy_footprint(files: StoredFiles, location: Location) -> Footprint:
    """Returns where a copy of the checkpoint would lie."""
    source = files.source
    if not source.owns_folder and len(files.own) == 1:
        return Footprint(location, format_of(source))
    # Where the data files are the markers, the last of them to arrive completes the checkpoint.
    markers = source.markers[-1:] if source.markers[0] in source.data_files else source.markers
    others = [name for name in (*files.own, *files.side_files) if name not in markers]
    return Footprint(location, format_of(source), markers, others)


def _targets(files: StoredFiles, footprint: Footprint) -> dict[str, str]:
    """Returns the name at the destination of each file. Only a single file may get another."""
    return dict(zip(files.own if footprint.is_file else footprint.names, footprint.names))


def plan_copy(files: StoredFiles, destination: Destination, resources: Resources, is_doubted: bool) -> CopyPlan:
    """Compares the two sides, and refuses to replace anything unasked. `is_doubted` is as for `FileMatcher`."""
    found = destination.at_start
    targets = _targets(files, destination.footprint)
    # The commit first takes back an interrupted one, so what that has touched is not here to stay.
    unsettled = {*found.undo_log.added, *found.undo_log.set_aside} if found.undo_log else set()
    present = {name: target for name, target in targets.items() if target in found.files and target not in unsettled}
    equal = FileMatcher(files, found, present, resources, is_doubted).equal_files()
    wanted = [name for name in targets if name not in equal]
    superseded = found.replaced - set(targets)
    lost = _lost_files(files, found, [present[name] for name in wanted if name in present], superseded)
    if not destination.overwrite:
        hidden = [] if destination.footprint.is_file else _other_markers(found, targets)
        if lost or hidden or found.is_between_checkpoints:
            raise exists_error(found, lost or hidden)
        # A first marker would hide the checkpoints that are there, also those that do not open.
        others = [name for name in found.staying() if looks_like_checkpoint([posixpath.basename(name)])]
        if others and wanted and not found.markers:
            raise not_empty_error(found, others)
    if lost:
        refuse_replacing_a_parent(found, copy_of=files.source)
    refuse_obstacles(found, [targets[name] for name in wanted])
    direct = {name for name in wanted if name not in unsettled and _can_go_direct(name, files, destination)}
    others = [name for name in wanted if name not in direct]
    can_end_by_upload = destination.footprint.is_file or not (lost or found.markers or found.undo_log)
    ends_by_upload = destination.location.is_remote and can_end_by_upload and len(others) == 1
    last = others[0] if ends_by_upload and others[0] in files.source.data_files else None
    has_leftovers = any(name != FAILED for name in found.scratch)
    return CopyPlan(
        wanted, direct, last, found.staying(), found.notes_on_old_state(), bool(wanted or lost or has_leftovers)
    )


def _other_markers(found: Survey, targets: dict[str, str]) -> list[str]:
    """Returns the markers of a complete checkpoint at the destination that the source does not have."""
    if not found.files or not isinstance(found.status, Committed):
        return []
    return [name for name in found.status.source.markers if name not in targets]


def _lost_files(files: StoredFiles, found: Survey, differing: list[str], superseded: set[str]) -> list[str]:
    """Returns the files that the copy would write over or remove, apart from unfinished work of ours."""
    names = [*differing, *(name for name in superseded if not is_leftover(name))]
    names = [name for name in names if posixpath.basename(name) != READABLE_COPY]
    names += superseded.intersection(found.unmarked_data)
    if not names or not isinstance(found.status, Incomplete):
        return names
    # An earlier sync has put its data files under the source's names, which need not show whose they are.
    has_begun = bool(job_records(SCRATCH, found.files)) and not found.markers and not found.unmarked_data
    if has_begun or found.status.is_ours:
        return [name for name in names if name not in found.replaced and name not in files.source.data_files]
    return names


def _can_go_direct(name: str, files: StoredFiles, destination: Destination) -> bool:
    """Whether a file can appear under its name without changing what the destination opens as."""
    found = destination.at_start
    footprint = destination.footprint
    if footprint.is_file or name in found.files or name in footprint.markers:
        return False
    is_free = not found.files or not isinstance(found.status, Committed)
    if name not in files.own:  # a side file waits for the commit, except where a move would be a second copy
        return is_free and footprint.location.is_remote
    if has_save_id(name) or is_free:
        return True
    return name.endswith(".distcp") and posixpath.join(posixpath.dirname(name), METADATA) in found.files


class CopyOutput(Output):
    """Writes the files that a plan wants, byte for byte."""

    is_resumable = False  # a later attempt compares the files instead
    writes_fixed_names = True

    def __init__(self, files: StoredFiles, footprint: Footprint, plan: CopyPlan) -> None:
        super().__init__(footprint)
        self._files = files
        self._plan = plan
        source = files.source
        # The commit writes these itself, which spares an object store the copy from a scratch name.
        small = [name for name in files.own if name in source.markers or posixpath.basename(name) == READABLE_COPY]
        self._small = [name for name in plan.wanted if name in small and name not in source.data_files]
        self._streamed = [name for name in plan.wanted if name not in self._small and name != plan.last]
        self._targets = _targets(files, footprint)
        self._is_committed = False
        self._uploaded: list[str] = []

    def leave_out(self, uploaded: list[str]) -> None:
        """Takes note of files that others have put under their names. The commit still checks that they are there."""
        self._uploaded = uploaded
        done = set(uploaded)
        self._streamed = [name for name in self._streamed if name not in done]

    def units(self, attempt: Attempt) -> Sequence[Unit]:
        units = []
        for number, name in enumerate(self._streamed):
            scratch = functools.partial(attempt.scratch_file, self.footprint, f"file-{number}")
            if name in self._plan.direct:
                own_name = OutFile(self.footprint.folder, name, exclusive=True)
                units.append(self._unit(name, own_name, instead=scratch if attempt.can_remove else None))
            else:
                units.append(self._unit(name, scratch()))
        return units

    def _unit(self, name: str, target: OutFile, instead: Callable[[], OutFile] | None = None) -> CopyUnit:
        return CopyUnit(self._files, name, target, instead)

    def last_unit(self, attempt: Attempt, receipts: Sequence[Receipt]) -> Unit | None:
        name = self._plan.last
        if name is None:
            return None
        self._is_committed = files_of(receipts).keys() <= self._plan.direct
        if not self._is_committed:  # another job has taken some names
            return self._unit(name, attempt.scratch_file(self.footprint, "last"))
        target = OutFile(self.footprint.folder, self._targets[name], exclusive=not attempt.replaces)
        return self._unit(name, replace(target, before_publish=attempt.before_publish))

    def finish(self, attempt: Attempt, receipts: Sequence[Receipt]) -> Publication | None:
        if self._is_committed:
            return None
        publication = Publication({name: self._files.listing[name].size for name in self._uploaded})
        names = self._streamed if self._plan.last is None else [*self._streamed, self._plan.last]
        for name, receipt in zip(names, receipts, strict=True):
            ((written_as, record),) = receipt.files.items()
            publication.written[written_as] = record.size
            if written_as != self._targets[name]:
                publication.moves[written_as] = self._targets[name]
        for name in self._small:
            publication.contents[name] = (self._files.source.folder / name).read_bytes(MAX_PICKLE_BYTES)
        return publication

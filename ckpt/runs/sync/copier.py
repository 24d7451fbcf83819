"""Copies one checkpoint at a time to another place."""

import logging
import posixpath
from collections.abc import Sequence
from dataclasses import replace

from ckpt.checkpoint.files import StoredFiles
from ckpt.checkpoint.outlines import using
from ckpt.checkpoint.registry import read_source
from ckpt.checkpoint.status import Lineage
from ckpt.checkpoint.trainers import hugging_face
from ckpt.commit.destination import Destination
from ckpt.commit.job import Job, JobOptions
from ckpt.commit.journal import Identity, Journal
from ckpt.commit.refusals import refuse_overlap
from ckpt.core.errors import IncompleteError, NotACheckpointError, some
from ckpt.core.notes import Note
from ckpt.core.tensors.catalog import Catalog, Globals
from ckpt.core.text import counted
from ckpt.engine.receipts import Receipt, total_stats
from ckpt.formats.output import Attempt
from ckpt.formats.source import Parent, Source
from ckpt.formats.torch_save.format import TORCH_SAVE
from ckpt.runs.steps.run import with_ancestors
from ckpt.runs.sync.copying import CopyOutput, CopyPlan, copy_footprint, plan_copy
from ckpt.runs.sync.result import SyncResult
from ckpt.runs.sync.uploaders import DataFile, Uploaders, can_be_handed_over
from ckpt.storage.location import Location

_log = logging.getLogger("ckpt")


class Copier:
    """Copies checkpoints, each after its ancestors, and adds what it does to `result`. Every worker makes each call.

    It opens each ancestor at the destination once, so make a new one to look afresh.

    Args:
        uploaders: the ranks of the job whose steps these are, which then share the copying of data files.
    """

    def __init__(
        self, options: JobOptions, allow: Globals, result: SyncResult, uploaders: Uploaders | None = None
    ) -> None:
        self._uploaders = uploaders
        self._options = options
        self._allow = allow
        self._result = result
        self._lineage = Lineage()
        self._pretended: set[Location] = set()  # what a dry run would have copied

    def copy_single(self, source: Location, target: Location) -> None:
        """Copies a checkpoint that was given by itself. If it keeps its name, its ancestors are copied beside it."""
        team = self._options.team
        team.run_on_rank0(lambda: Lineage().check(self._open(source)))
        if source.name == target.name:
            names = team.run_on_rank0(lambda: with_ancestors(source.parent, [source.name]))
            for name in names[:-1]:
                self.copy(source.parent / name, target.parent / name, name)
        self.copy(source, target, "")

    def copy(
        self, source: Location, target: Location, name: str, *, overwrite: bool = False, is_doubted: bool = False
    ) -> bool:
        """Copies the files that the target lacks. Returns, on rank 0, whether it has checked every byte of the copy.

        Args:
            name: what notes call the checkpoint.
            overwrite: whether files may be replaced, even if the options do not say so.
            is_doubted: whether the target's files may have rotted, and so are compared by all their bytes.
        """
        team = self._options.team
        result = self._result
        files, parents = team.run_on_all(lambda: self._own_files(source))
        team.run_on_rank0(lambda: self._require_parents(parents, files.source.folder, target))
        refuse_overlap(files.source.folder if files.source.owns_folder else source, target)
        overwrite = overwrite or self._options.overwrite
        destination = Destination(
            copy_footprint(files, target),
            overwrite,
            self._allow,
            self._lineage,
            source=files,
            at_least=source.parent.privacy() if name else None,
            replaces_state=self._options.overwrite,
        )
        plan = team.run_on_rank0(lambda: plan_copy(files, destination, self._options.resources, is_doubted))
        output = CopyOutput(files, destination.footprint, plan)
        unchecked = 0

        def hand_over(attempt: Attempt) -> None:
            nonlocal unchecked
            if self._uploaders:
                witness = Journal(destination.footprint, attempt.save_id).job_record if attempt.can_remove else None
                uploaded = self._uploaders.upload(name, _files_for_others(files, plan), witness=witness)
                output.leave_out(uploaded.names)
                unchecked += uploaded.unchecked

        def count_unchecked(receipts: Sequence[Receipt]) -> None:
            nonlocal unchecked
            unchecked += total_stats(receipts).unchecked

        if plan.needs_commit:
            largest = max((files.listing[file].size for file in plan.wanted), default=0)
            resources = self._options.resources.for_copies(target.store.upload_memory(largest))
            job = Job(
                output=output,
                destination=destination,
                source=files,
                identity=Identity(files.digest(), "sync"),
                options=replace(self._options, resources=resources),
                nbytes=sum(files.listing[file].size for file in plan.wanted),
                admit=lambda: None,  # the plan has
                before_units=hand_over,
                before_commit=count_unchecked,
            )
            job.run()

        if unchecked:
            count = counted(unchecked, "file has", "files have")
            message = f"{count} no checksum or never left the server; `ckpt verify` reads the copy"
            result.notes.append(Note("unchecked", name, message))
        if plan.wanted:
            result.notes += [replace(note, key=posixpath.join(name, note.key)) for note in files.unrelated_notes()]
        result.notes += [replace(note, key=name) for note in plan.notes]
        if plan.staying:
            message = f"{some(plan.staying)} at {target} is not the source's, and stays"
            result.notes.append(Note("skipped", name, message))
        (result.copied if plan.wanted else result.unchanged).append(str(target))
        result.files += len(plan.wanted)
        result.bytes += sum(files.listing[file].size for file in plan.wanted)
        if plan.wanted and result.dry_run:
            self._pretended.add(target.resolved())
        elif plan.wanted and team.rank == 0:
            _log.info("Copied %s.", target)
        return not unchecked and not result.dry_run and files.source.data_files.keys() <= set(plan.wanted)

    def pretend(self, source: Location, target: Location) -> None:
        """For a dry run: counts a whole copy, since the step that is at the target now would have been moved away."""
        files, _ = self._options.team.run_on_all(lambda: self._own_files(source))
        names = [*files.own, *files.side_files]
        self._result.copied.append(str(target))
        self._result.files += len(names)
        self._result.bytes += sum(files.listing[name].size for name in names)
        self._pretended.add(target.resolved())

    def _open(self, location: Location) -> Source:
        try:
            with using(None):  # reading the metadata is what checks it, before it is copied
                return read_source(location, self._allow)
        except NotACheckpointError:
            if not hugging_face.is_step(location.children()):
                raise
        # No format here reads its model, as under DeepSpeed. It is finished all the same, and its files can be copied.
        return Source(TORCH_SAVE.name, location, Catalog.of([]), markers=[hugging_face.TRAINER_STATE], data_files={})

    def _own_files(self, location: Location) -> tuple[StoredFiles, list[Parent]]:
        """Returns a checkpoint's own files, which are all that its copy reads, and its parents."""
        source = self._open(location)
        files = StoredFiles(replace(source, parents=[]))
        files.check()
        return files, source.parents

    def _require_parents(self, parents: list[Parent], folder: Location, target: Location) -> None:
        """Refuses to copy a delta to where it could not be read."""
        for parent in parents:
            part = posixpath.relpath(parent.child.path, folder.path)
            moved = parent.for_copy_at(target if part == "." else target / part)
            if moved.location in self._pretended or moved.location.parent in self._pretended:
                continue
            problem = self._lineage.problem(moved)
            if problem:
                raise IncompleteError(
                    f"{parent.child} is a delta, and its parent must be at {moved.location} before it is copied. Sync "
                    f"the folder that holds both, or make it whole with `ckpt convert`. As it is: {problem}"
                )


def _files_for_others(files: StoredFiles, plan: CopyPlan) -> dict[str, DataFile]:
    """Returns the wanted files that can be checked without the metadata, and that need no place in the commit."""
    manifest = files.source.manifest
    recorded = manifest.files if manifest else {}
    names = [name for name in plan.wanted if name in plan.direct and name in recorded and can_be_handed_over(name)]
    return {name: DataFile(files.listing[name].size, recorded[name].crc32) for name in names}

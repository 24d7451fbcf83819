"""`verify`: reads every byte once, and lists all the damage instead of stopping at the first."""

from dataclasses import dataclass

from ckpt.checkpoint.files import StoredFiles
from ckpt.checkpoint.opened import Checkpoint
from ckpt.core.errors import DamagedError, IncompleteError, some
from ckpt.core.notes import Note
from ckpt.core.reading.blobs import Blob, Payload
from ckpt.diagnose.delta_check import delta_findings
from ckpt.diagnose.dumps import check_dumps, missing_dump_notes
from ckpt.diagnose.file_check import ChunkItem, FileCheck, SideFileCheck, ValueItem
from ckpt.diagnose.id_maps import id_problems
from ckpt.engine.pool import Progress, Unit, run_units
from ckpt.engine.ranks.launch import team_of
from ckpt.engine.receipts import Finding, in_order, total_stats
from ckpt.engine.resources import Resources
from ckpt.formats.codecs.unpickle import Allow
from ckpt.formats.source import Source
from ckpt.storage.location import PathLike, StorageOptions, locate


@dataclass(frozen=True)
class Verification:
    """What `verify` has found."""

    path: str
    ok: bool
    files: int
    bytes: int
    problems: list[Finding]
    notes: list[Note]


def verify(
    path: PathLike,
    *,
    engine: str = "threads",
    memory: int | str | None = None,
    workers: int | None = None,
    progress: Progress | None = None,
    allow: Allow = (),
    storage_options: StorageOptions = None,
) -> Verification:
    """Reads a whole checkpoint, with a delta's ancestors, and checks its structure, coverage and checksums.

    The result lists the damage. It raises only for unreadable metadata, or one host's part of a step.

    Args:
        engine: "threads", or "torchrun" to work as one of that launcher's workers.
        memory: the budget for buffers, in bytes or as "512MiB".
        workers: the number of threads.
        progress: called with the bytes done and the bytes in all.
        allow: classes, or their dotted names, that pickles may use beyond the built-in list.
        storage_options: for fsspec, if the path is a URL.
    """
    location = locate(path, storage_options)
    resources = Resources.of(memory, workers).between(location)
    team = team_of(engine)
    checkpoint = Checkpoint(location, allow, or_dumps=True)
    chain, problems = _chain(checkpoint)
    if any(files.elsewhere for files in chain):
        raise checkpoint.files.part_error()
    checks: list[Unit] = [check for files in chain for check in _file_checks(files)]
    side_payloads = _side_payloads(checkpoint)
    checks += [SideFileCheck(payload) for payload in side_payloads.values()]
    share = {index: check for index, check in enumerate(checks) if index % team.size == team.rank}
    receipts = team.gather_and_broadcast(lambda: run_units(share, resources, progress), in_order)
    if not problems:
        team.run_on_rank0(lambda: checkpoint.files.check_unchanged(side_files=False))
    problems += [finding for files in chain for finding in _coverage_findings(files.source)]
    problems += [finding for receipt in receipts for finding in receipt.findings]
    notes = [*checkpoint.source.notes, *checkpoint.non_finite_notes]
    if not problems:  # otherwise ids and replicas may not be readable
        problems += team.run_on_rank0(lambda: _id_findings(checkpoint, resources))
        problems += team.run_on_rank0(lambda: delta_findings(checkpoint.source, resources))
        notes += checkpoint.divergence(checkpoint.source.catalog.entries)
        notes += missing_dump_notes(checkpoint.catalog)
    corrupt = {finding.file for finding in problems}
    dump_problems, dump_notes = check_dumps(checkpoint, resources, team, progress, corrupt)
    problems += dump_problems
    notes += dump_notes
    dump_files = {name for dump in checkpoint.dumps for name in dump.files}
    reported = {finding.file for finding in problems}
    for name in checkpoint.files.recorded_side_files:
        file = str(checkpoint.source.folder / name)
        if name not in checkpoint.files.listing and file not in reported:
            problems.append(Finding(file, [], "is missing, and was copied along"))
        elif file not in reported and checkpoint.files.resize_problem(name):
            problems.append(Finding(file, [], checkpoint.files.resize_problem(name)))
    unchecked = total_stats(receipts).unchecked
    if unchecked:
        message = f"{unchecked:,} stored chunks have no checksum, so for them it could check structure only"
        notes.append(Note("unchecked", "", message))
    unread = {name: size for name, size in checkpoint.files.side_files.items() if name not in side_payloads}
    side_files = [name for name in unread if name not in dump_files]
    if side_files:
        notes.append(Note("unchecked", "", f"side files without a checksum are not read: {some(side_files, 20)}"))
    sizes = [check.nbytes for check in checks]
    sizes += [size for name, size in unread.items() if name in dump_files]
    return Verification(str(location), not problems, len(sizes), sum(sizes), problems, notes)


def _side_payloads(checkpoint: Checkpoint) -> dict[str, Payload]:
    """Returns the files in and beside it that have a checksum, and still the size that they were written with."""
    recorded = checkpoint.source.side_payloads
    sizes = checkpoint.files_beside
    return {name: payload for name, payload in recorded.items() if sizes.get(name) == payload.size}


def _chain(checkpoint: Checkpoint) -> tuple[list[StoredFiles], list[Finding]]:
    """Returns the files of the checkpoint and of its ancestors, up to one that does not open, which is a finding."""
    chain = [checkpoint.files]
    for parent in checkpoint.source.ancestors():
        try:
            chain.append(StoredFiles(parent.source))
        except IncompleteError as error:
            return chain, [Finding(str(parent.location), [], str(error))]
    return chain, []


def _file_checks(files: StoredFiles) -> list[FileCheck]:
    source = files.source
    records = source.manifest.files if source.manifest else {}
    checks: dict[Blob, FileCheck] = {}
    for name in dict.fromkeys([*source.data_files, *records]):
        info = files.listing.get(name)
        checks[source.folder / name] = FileCheck(source.folder / name, info.size if info else None, records.get(name))
    for key, tensor in source.keyed_tensors():
        for chunk in tensor.all_chunks():
            checks[chunk.extent.blob].items.append(ChunkItem(key, chunk.extent, tensor, chunk))
    for key, value in source.pickled_values():
        checks[value.stored.blob].items.append(ValueItem(key, value.stored, value))
    return list(checks.values())


def _coverage_findings(source: Source) -> list[Finding]:
    findings = []
    for key, tensor in source.keyed_tensors():
        try:
            tensor.check_coverage()
        except DamagedError as error:
            findings.append(Finding(str(source.folder / source.markers[0]), [key], str(error)))
    return findings


def _id_findings(checkpoint: Checkpoint, resources: Resources) -> list[Finding]:
    with resources.context() as context:
        problems = id_problems(checkpoint.catalog, context)
        return [Finding(str(checkpoint.location), [key], problem) for key, problem in problems]

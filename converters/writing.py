"""The end that all offline jobs share: a transformed catalog goes to its destination."""

import posixpath
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace

from msgspec import structs

from ckpt.checkpoint.dump_folder import DUMP_FOLDER
from ckpt.checkpoint.opened import Checkpoint
from ckpt.checkpoint.parents import next_record
from ckpt.checkpoint.registry import FORMATS, markers_in
from ckpt.commit.destination import Destination
from ckpt.commit.job import Job, JobOptions
from ckpt.commit.journal import Identity
from ckpt.commit.refusals import refuse_overlap_with
from ckpt.commit.room import require_room
from ckpt.commit.survey import Survey
from ckpt.core.errors import UsageError, some
from ckpt.core.notes import Note
from ckpt.core.reading.stats import QuantizationError, Stats
from ckpt.core.tensors.lazy import LazyTensor
from ckpt.core.text import format_size, printable
from ckpt.engine.receipts import Receipt, total_stats
from ckpt.formats.digest import digest_of
from ckpt.formats.output import Footprint, Output, OutputRequest
from ckpt.formats.provenance import Provenance
from ckpt.formats.reuse import Reuse
from ckpt.formats.safetensors.header import METADATA
from ckpt.formats.side_files import SideFiles, WithSideFiles, copy_of, one_file
from ckpt.runs.keeping.holds import hold_parent
from ckpt.runs.steps.patterns import OTHER_TRAINERS, STEP_N
from ckpt.tables.table import Table, TableCatalog
from ckpt.transforms.cast import overflow_notes
from ckpt.transforms.rows.quantize import quantization_notes
from converters.deltas import find_delta
from converters.formats import OutputTarget
from converters.inputs import Inputs
from converters.linking import plan_links
from converters.result import Result, TableChange
from converters.trainers import rewritten_plan

_WRITERS = {**FORMATS, DUMP_FOLDER.name: DUMP_FOLDER}


def write(
    checkpoint: Checkpoint,
    catalog: TableCatalog,
    target: OutputTarget,
    options: JobOptions,
    *,
    notes: Sequence[Note],
    parts: Mapping[str, tuple[str, ...]],
    layout: str,
    origins: Mapping[str, Table],
    settings: object,
    parent: Checkpoint | None = None,
    rewritten: Sequence[SideFiles] = (),
    inputs: Inputs | None = None,
    link: bool = False,
) -> Result:
    """Writes and commits a catalog that was made from `checkpoint`.

    Args:
        notes: what the transforms have reported.
        parts: the subfolders to write, as `Source.parts` has them.
        origins: each table as it was, by its new key.
        settings: whatever else decides the output's values, so that `--resume` knows the same job again.
        parent: if it is given, a delta of it is written. That is one folder, which records its `parts`.
        rewritten: side files that are made anew, and not copied. `notes` tells of them, and `settings` has whatever
            decides their bytes beside the source and the catalog.
        inputs: what else the catalog's tensors are read from.
        link: whether files of the source are reused where that is safe.
    """
    started = time.monotonic()
    options = replace(options, resources=options.resources.between(checkpoint.source.folder, target.location))
    inputs = inputs or Inputs()
    inputs.refuse_overlap(target.location)
    options = replace(options, resources=inputs.resources_for(options.resources))
    all_read = inputs.joined_with(checkpoint)
    if inputs.settings:
        settings = [settings, inputs.settings]
    if link:
        settings = [settings, "link"]
    record = None
    if parent:
        parent.files.check()
        refuse_overlap_with(parent.files, target.location)
        record = structs.replace(next_record(target.location, parent.location, parent.source), parts=dict(parts))
        settings = [settings, record]
        parts = {}
    if target.format == "dcp":
        plan_files, plan_notes = rewritten_plan(checkpoint, catalog, origins)
        rewritten = [*rewritten, *plan_files]
        notes = [*notes, *plan_notes]
    identity = _identity(checkpoint, catalog, [target.format, layout, settings, parts])
    provenance = Provenance(layout, identity.job, checkpoint.history, [*notes, *_format_notes(checkpoint, target)])
    provenance.notes += _rank_notes(catalog)
    provenance.metrics = checkpoint.manifest.metrics if checkpoint.manifest else {}
    flat: dict[str, LazyTensor] = {}
    reuse = Reuse()
    request = OutputRequest(
        location=target.location,
        catalog=catalog,
        origin=checkpoint.source,
        allow=checkpoint.allow,
        provenance=provenance,
        parts=parts,
        shard_bytes=target.shard_bytes,
        flat=flat,
        reuse=reuse,
    )
    writer = target.trainer_step or _WRITERS[target.format]
    output = _with_side_files(writer.output(request), checkpoint, catalog, provenance, rewritten)
    _check_target(checkpoint, output.footprint, options)
    destination = Destination(
        output.footprint,
        options.overwrite,
        checkpoint.allow,
        source=checkpoint.files,
        at_least=inputs.privacy(),
        replaces_state=options.overwrite,
    )
    linking = plan_links(checkpoint.files, catalog, target, destination, options.team) if link else None
    if linking:
        reuse.items.update(linking.reuse.items)
        reuse.rest.update(linking.reuse.rest)
    stats = Stats()
    scanned = Stats()
    prepared = Stats()
    notes_on_destination: list[Note] = []

    def tensor_bytes() -> int:
        return sum(tensor.nbytes for tensor in {**catalog.tensors(), **flat}.values())

    def admit() -> None:
        destination.refuse_existing()
        notes_on_destination.extend(_notes_on_destination(destination.at_start))

    def note_stats(receipts: Sequence[Receipt]) -> None:
        stats.merge(total_stats(receipts))
        stats.overflows.update(scanned.overflows)  # writing a delta has read only some rows
        stats.quantization_errors.update(scanned.quantization_errors)
        stats.merge(prepared)
        if parent:
            if not options.dry_run:
                hold_parent(parent.location, target.location)
            parent.files.check_unchanged(side_files=False)
        provenance.notes += [*overflow_notes(stats), *quantization_notes(stats)]

    reads_first = (parent or inputs.shuffles.tensors) and not options.dry_run
    if reads_first and not options.resume and not options.team.resumes:  # that takes long, so a refusal comes first
        options.team.run_on_rank0(destination.refuse_existing)
        if not parent:
            options.team.run_on_rank0(lambda: require_room(target.location, tensor_bytes()))
    if inputs.shuffles.tensors and not options.dry_run:
        options.team.run_on_all(lambda: prepared.merge(inputs.prepare(all_read, options.resources)))
    if parent and record and not options.dry_run:
        scanning = replace(options, resources=options.resources.between(parent.location))
        delta = find_delta(catalog, all_read, parent, record, scanning)
        provenance.delta = delta.record
        flat.update(delta.flat)
        scanned.merge(delta.stats)

    carried = {*provenance.side_files, *catalog.dump_files()}
    side_bytes = sum(size for name, size in checkpoint.files.side_files.items() if name in carried)
    is_size_known = not (parent and options.dry_run)  # only a scan shows which rows a delta holds
    job = Job(
        output=output,
        destination=destination,
        source=all_read.files,
        identity=identity,
        options=options,
        nbytes=tensor_bytes() - reuse.tensor_bytes + side_bytes if is_size_known else 0,
        admit=admit,
        before_commit=note_stats,
    )
    job.run()
    return Result(
        source=str(checkpoint.location),
        destination=str(target.location),
        format=target.format,
        dry_run=options.dry_run,
        bytes=tensor_bytes(),
        seconds=round(time.monotonic() - started, 3),
        tables=[
            _table_change(origins[key], table, catalog, stats.quantization_errors.get(origins[key].key))
            for key, table in catalog.tables.items()
        ],
        notes=[*provenance.notes, *notes_on_destination, *(linking.notes(stats.uncloned_bytes) if linking else [])],
        linked_bytes=reuse.tensor_bytes - stats.uncloned_bytes if link else None,
    )


def _notes_on_destination(found: Survey) -> list[Note]:
    notes = [Note("skipped", name, "it was at the destination before, and stays") for name in found.staying()]
    return [*notes, *found.notes_on_old_state()]


def _identity(checkpoint: Checkpoint, catalog: TableCatalog, settings: object) -> Identity:
    shapes = [(key, tensor.shape, tensor.dtype.name) for key, tensor in catalog.tensors().items()]
    records = [table.record for table in catalog.tables.values()]
    options = digest_of([settings, shapes, list(catalog.entries), catalog.plan(), records])
    return Identity(checkpoint.files.digest(), options)


def _check_target(checkpoint: Checkpoint, footprint: Footprint, options: JobOptions) -> None:
    refuse_overlap_with(checkpoint.files, footprint.location)
    if options.team.size > 1 and footprint.is_file:
        raise UsageError("Several workers cannot write one file. Use --engine threads, --to dcp or --max-shard-size.")


def _rank_notes(catalog: TableCatalog) -> list[Note]:
    notes = []
    for key, record in catalog.ranks.items():
        if len(record.groups) > 1:
            message = f"the ranks held different values, which only a job of {record.world_size} ranks gets back"
            notes.append(Note("unconverted", key, message))
    return notes


def _format_notes(checkpoint: Checkpoint, target: OutputTarget) -> list[Note]:
    notes = []
    metadata = checkpoint.source.metadata
    if metadata and target.format != "safetensors":
        notes.append(Note("skipped", METADATA, f"only safetensors has a place for {some(metadata)}"))
    if target.format == "dcp" and target.has_file_suffix:
        message = "it is a DCP folder, whatever its name ends in; `ckpt convert` writes one file"
        notes.append(Note("changed", target.location.name, message))
    return notes


def _with_side_files(
    output: Output,
    checkpoint: Checkpoint,
    catalog: TableCatalog,
    provenance: Provenance,
    rewritten: Sequence[SideFiles],
) -> Output:
    """Adds the rewritten side files, and copies of the others that have a place. Notes what becomes of those."""
    footprint = output.footprint
    marked_folders = {"", *footprint.parts}
    dump_files = checkpoint.catalog.dump_files()
    left_out = dump_files - catalog.dump_files()
    replaced = {name for group in rewritten for name in group.replaces}
    side_files = list(rewritten)
    for name, size in checkpoint.files.side_files.items():
        if name in replaced:
            continue
        subfolder, basename = posixpath.split(name)
        would_be_claimed = markers_in([basename]) or footprint.format.owned_files([basename])
        if name != name.encode(errors="replace").decode():
            note = Note("skipped", printable(name), "its name is not UTF-8, so the manifest cannot list it")
        elif name in left_out:
            note = Note("skipped", name, "its dynamic table was left out")
        elif _is_in_another_step(name) and name not in dump_files:
            note = Note("skipped", name, "it belongs to another step, which no edit would reach")
        elif footprint.is_file:
            note = Note("skipped", name, "it is not part of the checkpoint, and one file has no room for it")
        elif subfolder in marked_folders and would_be_claimed:
            note = Note(
                "skipped", name, "it is not part of the checkpoint, and would be taken for a part of the new one"
            )
        else:
            note = Note("unconverted", name, f"not part of the checkpoint; copied as it is ({format_size(size)})")
            side_files.append(one_file(name, copy_of(checkpoint.files.payload(name))))
        provenance.notes.append(note)
    provenance.notes += checkpoint.files.unrelated_notes()
    provenance.side_files += [name for group in side_files for name in group.names]
    return WithSideFiles(output, side_files, provenance.side_file_records) if side_files else output


def _is_in_another_step(name: str) -> bool:
    """Whether the file lies in an inner step, as in the `checkpoint-500` of a finished model's folder."""
    folder, separator, _ = name.partition("/")
    return bool(separator) and any(pattern.position(folder) for pattern in (STEP_N, *OTHER_TRAINERS))


def _table_change(old: Table, new: Table, catalog: TableCatalog, error: QuantizationError | None) -> TableChange:
    return TableChange(
        table=new.full_name,
        shape=new.unpacked.shape,
        bytes=catalog.bytes_of(new),
        before=old.describe(),
        after=new.describe(),
        max_error=error.largest if error else None,
        rms_error=error.rms if error else None,
    )

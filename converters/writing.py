"""The end that all offline jobs share: a transformed catalog goes to its destination."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import replace

from ckpt.commit.job import Job, JobOptions
from ckpt.commit.journal import Identity
from ckpt.commit.side_files import WithSideFiles
from ckpt.core.errors import UsageError
from ckpt.core.notes import Note
from ckpt.core.stats import QuantizationError
from ckpt.core.text import format_size
from ckpt.engine.receipts import Receipt, total_stats
from ckpt.formats.checkpoint import Checkpoint
from ckpt.formats.files import digest_of
from ckpt.formats.output import Output
from ckpt.formats.provenance import Provenance
from ckpt.tables.table import Table, TableCatalog
from ckpt.transforms.cast import overflow_notes
from ckpt.transforms.quantize import quantization_notes
from converters.formats import Target, prepare
from converters.result import Result, TableChange


def write(
    checkpoint: Checkpoint,
    catalog: TableCatalog,
    target: Target,
    options: JobOptions,
    *,
    notes: Sequence[Note],
    parts: Mapping[str, tuple[str, ...]],
    layout: str,
    origins: Mapping[str, Table],
    settings: object,
) -> Result:
    """`origins` has each table as it was, by its new key. `settings` is whatever else decides the output's values."""
    format = target.format
    started, source = time.monotonic(), checkpoint.source
    shapes = [(key, tensor.shape, tensor.dtype.name) for key, tensor in catalog.tensors().items()]
    tables = [catalog.plan(), [table.record for table in catalog.tables.values()]]
    identity = Identity(
        checkpoint.files.digest(), digest_of([format, layout, settings, shapes, list(catalog.entries), tables])
    )
    provenance = Provenance(layout, identity.job, checkpoint.history, list(notes))
    make_output = prepare(format, target.shard_bytes, checkpoint, catalog, target.location, provenance.notes, parts)
    output = _with_side_files(make_output(provenance), checkpoint, catalog, provenance)
    for place in [source.folder] if source.owns_folder else [source.folder / name for name in checkpoint.files.listing]:
        output.destination.refuse_overlap(place)
    if options.team.size > 1 and not output.destination.owns_folder:
        raise UsageError("Several workers cannot write one file. Use --engine threads, --to dcp or --max-shard-size.")
    options = replace(options, resources=options.resources.between(source.folder, output.destination.folder))
    lost: dict[str, QuantizationError] = {}

    def note_tally(receipts: Sequence[Receipt]) -> None:
        stats = total_stats(receipts)
        lost.update(stats.quantization_errors)
        provenance.notes += [*overflow_notes(stats), *quantization_notes(stats)]

    Job(output, identity, source.stored_tensors, options, note_tally).run()
    return Result(
        source=str(checkpoint.location),
        destination=str(output.destination.location),
        format=format,
        dry_run=options.dry_run,
        bytes=sum(tensor.nbytes for tensor in catalog.tensors().values()),
        seconds=round(time.monotonic() - started, 3),
        tables=[
            _change(origins[key], table, catalog, lost.get(origins[key].key)) for key, table in catalog.tables.items()
        ],
        notes=provenance.notes,
    )


def _with_side_files(output: Output, checkpoint: Checkpoint, catalog: TableCatalog, provenance: Provenance) -> Output:
    files = checkpoint.files.side_files
    if not output.destination.owns_folder:
        for name in files:
            provenance.notes.append(
                Note("skipped", name, "it is not part of the checkpoint, and one file has no room for it")
            )
        return output
    for name in [name for name in files if "/" not in name and output.destination.claims(name)]:
        provenance.notes.append(
            Note("skipped", name, "it is not part of the checkpoint, and would be taken for a part of the new one")
        )
        del files[name]
    for name, size in files.items():
        provenance.notes.append(
            Note("unconverted", name, f"not part of the checkpoint; copied as it is ({format_size(size)})")
        )
    provenance.side_files = list(files)
    return WithSideFiles(output, checkpoint.source.folder, files)


def _change(old: Table, new: Table, catalog: TableCatalog, loss: QuantizationError | None) -> TableChange:
    size = catalog.bytes_of(new)
    return TableChange(
        new.full_name,
        new.sharding.shape,
        size,
        old.describe(),
        new.describe(),
        *((loss.largest, loss.rms) if loss else ()),
    )

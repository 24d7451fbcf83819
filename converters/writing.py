"""The end that all offline jobs share: a transformed catalog goes to its destination."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from ckpt.commit.job import Job, JobOptions
from ckpt.commit.journal import Identity
from ckpt.commit.side_files import WithSideFiles
from ckpt.core.errors import UsageError
from ckpt.core.text import format_size
from ckpt.engine.receipts import Receipt, total_tally
from ckpt.formats.checkpoint import Checkpoint, digest_of
from ckpt.formats.output import Output, Provenance
from ckpt.tables.table import Table, TableCatalog
from ckpt.transforms.cast import overflow_notes
from ckpt.transforms.quantize import Loss, loss_notes, losses
from converters.result import Result, TableChange


def note_inferences(catalog: TableCatalog) -> None:
    for table in catalog.tables.values():
        if table.inferred:
            catalog.note("inferred", table.full_name, f"{table.sharding.sharding_type}, from its keys and chunks")


def write(
    checkpoint: Checkpoint,
    catalog: TableCatalog,
    make_output: Callable[[Provenance], Output],
    options: JobOptions,
    *,
    format: str,
    layout: str,
    origins: Mapping[str, Table],
    settings: object,
) -> Result:
    """`origins` has each table as it was, by its new key. `settings` is whatever else decides the output's values."""
    started, source = time.monotonic(), checkpoint.source
    shapes = [(key, tensor.shape, tensor.dtype.name) for key, tensor in catalog.tensors().items()]
    tables = [catalog.plan(), [table.record for table in catalog.tables.values()]]
    identity = Identity(
        checkpoint.digest(), digest_of([format, layout, settings, shapes, list(catalog.entries), tables])
    )
    provenance = Provenance(layout, identity.job, checkpoint.history)
    output = _with_side_files(make_output(provenance), checkpoint, catalog, provenance)
    for place in [source.folder] if source.owns_folder else [source.folder / name for name in checkpoint.listing]:
        output.destination.refuse_overlap(place)
    if options.team.size > 1 and not output.destination.owns_folder:
        raise UsageError("Several workers cannot write one file. Use --engine threads, --to dcp or --max-shard-size.")
    options = replace(options, resources=options.resources.between(source.folder, output.destination.folder))
    lost: dict[str, Loss] = {}

    def note_tally(receipts: Sequence[Receipt]) -> None:
        lost.update(losses(tally := total_tally(receipts)))
        catalog.notes += [*overflow_notes(tally), *loss_notes(lost)]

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
        notes=catalog.notes,
    )


def _with_side_files(output: Output, checkpoint: Checkpoint, catalog: TableCatalog, provenance: Provenance) -> Output:
    files = checkpoint.side_files
    if not output.destination.owns_folder:
        for name in files:
            catalog.note("skipped", name, "it is not part of the checkpoint, and one file has no room for it")
        return output
    for name in [name for name in files if "/" not in name and output.destination.claims(name)]:
        catalog.note("skipped", name, "it is not part of the checkpoint, and would be taken for a part of the new one")
        del files[name]
    for name, size in files.items():
        catalog.note("unconverted", name, f"not part of the checkpoint; copied as it is ({format_size(size)})")
    provenance.side_files = list(files)
    return WithSideFiles(output, checkpoint.source.folder, files)


def _change(old: Table, new: Table, catalog: TableCatalog, loss: Loss | None) -> TableChange:
    size = catalog.bytes_of(new)
    return TableChange(new.full_name, new.sharding.shape, size, old.describe(), new.describe(), *(loss or ()))

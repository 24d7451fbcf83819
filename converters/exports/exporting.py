"""`export`: one table's vectors by id, in a file that other systems read."""

import operator
import time
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ckpt.checkpoint.opened import Checkpoint
from ckpt.commit.destination import Destination
from ckpt.commit.job import Job, JobOptions
from ckpt.commit.journal import Identity
from ckpt.commit.refusals import refuse_overlap_with, refuse_wrong_type
from ckpt.core.arrays import ID, Array
from ckpt.core.errors import UsageError
from ckpt.core.notes import Note
from ckpt.core.reading.checksums import crc32
from ckpt.core.reading.context import Context
from ckpt.core.text import format_size
from ckpt.diagnose.opened import Tensor
from ckpt.engine.pool import Progress
from ckpt.engine.resources import Resources
from ckpt.formats.codecs.unpickle import Allow
from ckpt.formats.digest import digest_of
from ckpt.formats.output import Footprint, Output
from ckpt.formats.side_files import WithSideFiles, one_file
from ckpt.storage.location import Location, PathLike, StorageOptions, locate
from ckpt.table_files.writing.base import TableFormat
from ckpt.table_files.writing.npy import NPY, npy_layout
from ckpt.tables.dumps import Dump
from ckpt.transforms.cast import Cast
from ckpt.transforms.rows.vectors import Vectors, select_ids
from converters.exports.chain import layers_of
from converters.exports.selecting import Selector
from converters.exports.table_vectors import find_table, rows_of
from converters.exports.trained import require_start_at_zero
from converters.formats import choose_table_format

_BYTES_PER_PRINTED_VALUE = 128  # as a Python float in a list, and then as text


@dataclass(frozen=True)
class Export:
    """What `export` has written or, without a destination, read.

    Attributes:
        rows: How many vectors there are, without removed ids.
        ids: Set only without a destination, like `embeddings` and `removed_ids`.
    """

    source: str
    table: str
    rows: int
    dim: int
    dtype: str
    bytes: int
    dry_run: bool
    notes: list[Note]
    seconds: float = 0
    destination: str | None = None
    format: str | None = None
    ids_file: str | None = None
    ids: list[int] | None = None
    embeddings: list[list[float]] | None = None
    removed: int | None = None
    removed_file: str | None = None
    removed_ids: list[int] | None = None


class _Request(NamedTuple):
    """Which vectors the user wants."""

    table: str
    ids: Array | None
    earlier: Checkpoint | None
    trained_only: bool
    bits: int | None


def export(
    src: PathLike,
    table: str,
    out: PathLike | None = None,
    *,
    ids: Iterable[int] | str | None = None,
    since: PathLike | None = None,
    trained_only: bool = False,
    bits: int | None = None,
    overwrite: bool = False,
    dry_run: bool = False,
    resume: bool = False,
    memory: int | str | None = None,
    workers: int | None = None,
    progress: Progress | None = None,
    allow: Allow = (),
    storage_options: StorageOptions = None,
) -> Export:
    """Writes the vectors of one table, with their ids, as Parquet or `.npy`.

    A managed-collision or dynamic table is exported by raw id, and a quantized table as float32.

    Args:
        src: A checkpoint, or a folder of dynamic tables' dumps.
        table: Its name, with its module path if that is ambiguous, or its weight's key.
        out: A `.parquet` or `.npy` file. Unless row i of `x.npy` is id i, the ids go into `x.ids.npy`. Without `out`,
            the result holds the rows.
        ids: The only ids to export, in this order: integers, or text such as "5,9".
        since: An earlier checkpoint. Only new, changed and removed ids are exported. Removed ids are marked in
            Parquet's column `removed`, or listed in `x.removed.npy`.
        trained_only: Whether to leave out the rows that optimizer state shows as never trained.
        bits: 8 or 4, for a quantized table whose checkpoint does not record it.
        overwrite: Whether a file at `out`, and its files of ids, may be replaced.
        dry_run: Whether to only work out and check the job, and write nothing.
        resume: Whether to continue the same job where it was interrupted.
        memory: The most memory to use for buffers, in bytes or as text such as "2GiB".
        workers: The number of threads.
        progress: Is called with the bytes done and the bytes in all.
        allow: Classes that a pickled value of the checkpoint may contain, besides the safe ones.
        storage_options: Passed on to fsspec, for `src`, `since` and `out`.

    Raises:
        CheckpointError: If the job is refused or fails. The message names the cause and the fix.
    """
    started = time.monotonic()
    if bits not in (None, 8, 4):
        raise UsageError(f"A quantized table has 8 or 4 bits, not {bits!r}.")
    is_selective = since is not None or trained_only
    if ids is not None and is_selective:
        raise UsageError("--ids names the rows, so --since and --trained-only cannot choose them. Give either.")
    wanted = None if ids is None else _parse_ids(ids)
    target = None if out is None else locate(out, storage_options)
    format = NPY if target is None else choose_table_format(target)
    format.check_installed()
    resources = Resources.of(memory, workers)
    checkpoint = Checkpoint(locate(src, storage_options), allow, or_dumps=True)
    earlier = None if since is None else Checkpoint(locate(since, storage_options), allow, or_dumps=True)
    job_resources = resources.between(checkpoint.location, target)
    if earlier:
        resources = resources.between(earlier.location)
    resources = resources.between(checkpoint.location)

    request = _Request(table, wanted, earlier, trained_only, bits)
    found = find_table(checkpoint, table)
    is_dump = isinstance(found, Dump)
    if target and is_selective:  # choosing the rows may take long, so these refusals come first
        for source in filter(None, (checkpoint, earlier)):
            refuse_overlap_with(source.files, target)
        Destination(Footprint(target, format), overwrite, checkpoint.allow, source=checkpoint.files).refuse_existing()

    with ExitStack() as temporary_files:
        with resources.context() as context:
            selector = Selector(resources, context, progress, temporary_files)
            vectors, notes = _chosen_vectors(checkpoint, request, selector, context)
        vectors, cast_notes = _in_dtype_of(format, vectors)
        result = Export(
            source=str(checkpoint.location),
            table=vectors.table,
            rows=vectors.count,
            dim=vectors.dim,
            dtype=vectors.embeddings.dtype.name,
            bytes=vectors.embeddings.nbytes,
            dry_run=dry_run,
            notes=[*notes, *cast_notes],
            removed=vectors.removed.shape[0] if vectors.removed else None,
        )

        if target is None:
            result = _with_rows(result, vectors, resources)
            checkpoint.files.check_unchanged(side_files=is_dump)
        else:
            output = _output(checkpoint, format, target, vectors)
            destination = Destination(output.footprint, overwrite, checkpoint.allow, source=checkpoint.files)
            settings = [
                found.folder if isinstance(found, Dump) else found.key,
                vectors.table,
                bits,
                None if wanted is None else crc32(wanted.tobytes()),
                earlier.files.digest() if earlier else None,
                trained_only,
            ]
            Job(
                output=output,
                destination=destination,
                source=checkpoint.files,
                identity=Identity(checkpoint.files.digest(), digest_of(settings)),
                options=JobOptions(overwrite, dry_run, resume, job_resources, progress),
                nbytes=vectors.embeddings.nbytes,
                admit=destination.refuse_existing,
                before_commit=lambda receipts: None,
                reads_side_files=is_dump,
            ).run()
            ids_file = format.ids_file(target) if vectors.ids else None
            removed_file = format.removed_file(target) if vectors.removed else None
            result = replace(
                result,
                destination=str(target),
                format=format.name,
                ids_file=str(ids_file) if ids_file else None,
                removed_file=str(removed_file) if removed_file else None,
            )
    return replace(result, seconds=round(time.monotonic() - started, 3))


def _chosen_vectors(
    checkpoint: Checkpoint, request: _Request, selector: Selector, context: Context
) -> tuple[Vectors, list[Note]]:
    table, ids, earlier, trained_only, bits = request
    rows, notes = rows_of(checkpoint, find_table(checkpoint, table), context, bits=bits, trained_only=trained_only)
    if ids is not None:
        return select_ids(rows.vectors, ids, context), notes
    if earlier is None and not trained_only:
        return rows.vectors, notes
    if earlier is None:
        require_start_at_zero(checkpoint, rows, context)
        vectors = selector.listed(rows)
        context.reader.settle()
        return vectors, notes

    found = find_table(earlier, table)
    old_rows, _ = rows_of(earlier, found, context, bits=bits, trained_only=trained_only)
    layers = layers_of(checkpoint, rows, earlier, old_rows)
    if trained_only and not layers[0]:  # along a chain, this would read more than the changes
        require_start_at_zero(checkpoint, rows, context)
    vectors = selector.changed(rows, old_rows, layers)
    context.reader.settle()
    earlier.files.check_unchanged(side_files=isinstance(found, Dump))
    return vectors, [*notes, *selector.notes]


def _parse_ids(ids: Iterable[int] | str) -> Array:
    """Returns the ids from integers, or from text in which commas or spaces separate them."""
    items: Iterable[int | str]
    if isinstance(ids, str):
        items = ids.strip().removeprefix("[").removesuffix("]").replace(",", " ").split()
        if not items:
            raise UsageError("--ids names no id. Write it like --ids 5,9.")
    else:
        items = ids
    numbers = []
    for item in items:
        try:
            number = int(item) if isinstance(item, str) else operator.index(item)
        except (TypeError, ValueError):
            raise UsageError(f"{item!r} is not an id. Give whole numbers, like --ids 5,9.") from None
        if not -(2**63) <= number < 2**63:
            raise UsageError(f"The id {number} does not fit an int64. Give it as the model gets it, with its sign.")
        numbers.append(number)
    return np.array(numbers, ID)


def _in_dtype_of(format: TableFormat, vectors: Vectors) -> tuple[Vectors, list[Note]]:
    dtype = vectors.embeddings.dtype
    if dtype.name in format.dtypes:
        return vectors, []
    widened = Cast(vectors.table, vectors.embeddings, np.dtype(np.float32))
    note = Note(
        "changed", vectors.table, f"from {dtype} to float32, which holds every value and which all readers know"
    )
    return replace(vectors, embeddings=widened), [note]


def _with_rows(result: Export, vectors: Vectors, resources: Resources) -> Export:
    needed = (vectors.count * vectors.dim + (result.removed or 0)) * _BYTES_PER_PRINTED_VALUE
    if needed > resources.memory:
        raise UsageError(
            f"Printing {vectors.count:,} rows of table {vectors.table!r} would take {format_size(needed)}. "
            "Name a .parquet or .npy file to write, choose rows with --ids, or raise --memory."
        )
    with resources.context() as context:
        ids = vectors.ids_of(range(vectors.count), context)
        removed_ids = vectors.removed.numpy(context).tolist() if vectors.removed else None
    embeddings = np.asarray(Tensor(vectors.embeddings, resources))
    return replace(result, ids=ids.tolist(), embeddings=embeddings.tolist(), removed_ids=removed_ids)


def _output(checkpoint: Checkpoint, format: TableFormat, target: Location, vectors: Vectors) -> Output:
    refuse_overlap_with(checkpoint.files, target)
    names = []
    side_files = []
    for file, ids in ((format.ids_file(target), vectors.ids), (format.removed_file(target), vectors.removed)):
        # The ids of an earlier export count too, since they must not stay beside other vectors.
        if file is None or not (ids or file.info()):
            continue
        refuse_overlap_with(checkpoint.files, file)
        refuse_wrong_type(Footprint(file, format))
        names.append(file.name)
        if ids:
            side_files.append(one_file(file.name, npy_layout(file.name, ids)))
    output = format.table_output(Footprint(target, format, other_files=names), vectors)
    return WithSideFiles(output, side_files) if side_files else output

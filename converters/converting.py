"""`convert`: a checkpoint in another format, edited on the way."""

from collections.abc import Iterable

from ckpt.commit.job import JobOptions
from ckpt.core.text import Overrides
from ckpt.core.topology import Topology
from ckpt.engine.launch import team_of
from ckpt.engine.pool import Progress
from ckpt.engine.resources import Resources
from ckpt.formats.checkpoint import Checkpoint
from ckpt.formats.codecs.unpickle import Allow
from ckpt.storage.location import PathLike, StorageOptions, locate
from ckpt.tables.table import TableCatalog
from ckpt.transforms import quantize as quantization
from ckpt.transforms.optimizer_state import check_movable
from ckpt.transforms.recut import recut
from converters import casting, formats, renaming, resizing
from converters.id_maps import IdMover, refuse_strays
from converters.optimizers import with_moved_state
from converters.planner import choose_plan
from converters.result import Result
from converters.selecting import select
from converters.writing import write


def convert(
    src: PathLike,
    dst: PathLike,
    *,
    to: str | None = None,
    include: Iterable[str] = (),
    exclude: Iterable[str] = (),
    rename: renaming.Renames = (),
    dtype: object = None,
    quantize: Overrides | None = None,
    resize: Overrides = (),
    seed: int = 0,
    input_hash_size: Overrides = (),
    drop_overflow: bool = False,
    max_shard_size: int | str | None = None,
    overwrite: bool = False,
    dry_run: bool = False,
    resume: bool = False,
    engine: str = "threads",
    memory: int | str | None = None,
    workers: int | None = None,
    progress: Progress | None = None,
    allow: Allow = (),
    storage_options: StorageOptions = None,
) -> Result:
    """Writes SRC as "dcp", "safetensors" or "torch"; by default as DST's suffix says.

    The edits take what the command line takes, or a mapping in place of `A=B` strings. All of them name keys and
    tables as the source does, since renaming comes last. DCP keeps the source's ranks; the others are for one process.
    """
    options = JobOptions(overwrite, dry_run, resume, Resources.of(memory, workers), progress, team_of(engine))
    location = locate(dst, storage_options)
    target = formats.choose_format(dst, location, to, max_shard_size)
    checkpoint = Checkpoint(locate(src, storage_options), allow)
    catalog = select(checkpoint.catalog, include, exclude)
    catalog.notes += checkpoint.divergence(catalog.entries)
    mover = IdMover(catalog, input_hash_size, drop_overflow, options.resources.between(checkpoint.location))
    rows = resizing.new_rows(catalog, resize)
    catalog = _as_it_is(catalog, mover) if target.format == "dcp" else _for_one_process(catalog, mover)
    bits = quantization.chosen_bits(catalog, quantize or ())
    catalog = quantization.quantize(resizing.resize(catalog, rows, seed, mover), bits)
    catalog = recut(catalog, only=[*rows, *bits])
    if dtype is not None:
        catalog = casting.cast(catalog, dtype)
    catalog, new_keys = renaming.rename(catalog, rename)
    return write(
        checkpoint,
        catalog,
        target,
        options,
        notes=catalog.notes,
        parts={},
        layout=checkpoint.manifest.layout if checkpoint.manifest else "sharded",
        origins={new_keys[key]: table for key, table in checkpoint.catalog.tables.items() if key in new_keys},
        settings=[new_keys, seed, target.shard_bytes, drop_overflow],
    )


def _as_it_is(catalog: TableCatalog, mover: IdMover) -> TableCatalog:
    """Nothing moves, but an input hash size is checked and recorded."""
    catalog.tables = mover.move_all(catalog, catalog.tables, only_named=True)
    return catalog


def _for_one_process(catalog: TableCatalog, mover: IdMover) -> TableCatalog:
    """Tables keep their type and column blocks, so a later `reshard` gives them back as they were."""
    if catalog.topology.world_size == 1:
        catalog.tables = mover.move_all(catalog, catalog.tables)
        return catalog
    for table in catalog.tables.values():
        check_movable(table)
    refuse_strays(catalog, sharded_only=True)
    tables = mover.move_all(catalog, choose_plan(catalog, Topology(1), (), None))
    catalog.topology = Topology(1)
    return with_moved_state(catalog, tables, None)

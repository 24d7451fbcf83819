"""`convert`: a checkpoint in another format, edited on the way."""

from collections.abc import Iterable
from contextlib import closing
from dataclasses import replace

from ckpt.checkpoint.opened import Checkpoint
from ckpt.checkpoint.together import open_together
from ckpt.commit.job import JobOptions
from ckpt.commit.room import require_room
from ckpt.core.errors import UsageError
from ckpt.core.notes import Note
from ckpt.core.reading.context import Context
from ckpt.core.text import Overrides, pairs
from ckpt.core.topology import Topology
from ckpt.diagnose.statistics import require_finite_dense_weights
from ckpt.engine.pool import Progress
from ckpt.engine.ranks.launch import team_of
from ckpt.engine.resources import Resources
from ckpt.formats.codecs.unpickle import Allow
from ckpt.formats.dcp.parts import parts_after_edits
from ckpt.storage.location import PathLike, StorageOptions, locate
from ckpt.tables.kinds.managed_collision import id_map_of
from ckpt.tables.parameters import with_embeddings
from ckpt.tables.table import TableCatalog
from ckpt.transforms.adapt import moving
from ckpt.transforms.cast import cast
from ckpt.transforms.keys import renaming
from ckpt.transforms.keys.selecting import select
from ckpt.transforms.recut import recut
from ckpt.transforms.rows.quantize import chosen_bits
from ckpt.transforms.rows.quantize import quantize as quantize_tables
from ckpt.transforms.rows.remap import remap as remap_tables
from ckpt.transforms.rows.resize import resize as resize_tables
from ckpt.transforms.rows.row_edits import ready_for_edits
from ckpt.transforms.rows.set_rows import set_rows
from converters import formats
from converters.inputs import Inputs, TablePaths, table_paths
from converters.options import parse_dtype, parse_routing, parse_rows, with_source_blocks
from converters.planning.planner import choose_plan
from converters.result import Result
from converters.trainers import in_trainers_layout
from converters.writing import write


def convert(
    src: PathLike,
    dst: PathLike,
    *,
    to: str | None = None,
    parent: PathLike | None = None,
    include: Iterable[str] = (),
    exclude: Iterable[str] = (),
    rename: renaming.Renames = (),
    dtype: object = None,
    quantize: Overrides | None = None,
    resize: Overrides = (),
    remap: TablePaths = (),
    set: TablePaths = (),
    id_column: Overrides = (),
    seed: int = 0,
    source_blocks: Overrides = (),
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
    """Writes a checkpoint in another format, edited on the way.

    DCP keeps the source's ranks and folders. The other formats are for one process. The edits run in this order:
    `include` and `exclude`, `remap`, `resize`, `set`, `quantize`, `dtype`, `rename`. So all use the source's names. An
    edit of a table also applies to its optimizer state and its tied keys.

    Args:
        src: The checkpoint, in any format.
        to: "dcp", "safetensors" or "torch". By default the suffix of `dst` decides, and a folder gets the layout of
            the trainer that wrote `src`.
        parent: Another checkpoint, of which the result is then a delta.
        include: The only keys to keep: each a key, its leading segments, a glob or a table's name.
        exclude: Keys to leave out, with their optimizer state. Name them as for `include`.
        rename: `OLD=NEW`. Each replaces whole dot-separated segments, in turn.
        dtype: A floating-point dtype or its name, for the weights only.
        quantize: `[TABLE=]int8` or `[TABLE=]int4`.
        resize: `TABLE=ROWS`.
        remap: `TABLE=FILE`, with a `.npy` of integers. New row i is old row `map[i]`, or a fresh one where that is -1.
        set: `TABLE=SOURCE`. The table takes its rows from `.npy`, from Parquet, or with optimizer state from the same
            table of another checkpoint.
        id_column: `[TABLE=]NAME`, where the Parquet of `set` has its ids: a column, "@index" for pandas' index, or
            "@order" for rows in the table's order.
        seed: For the rows that `resize` and `remap` add.
        source_blocks: The column blocks that a table was trained with, where the checkpoint does not record them:
            `[TABLE=]WIDTHS` strings or a mapping, with widths such as "8+24" or a count of equal blocks.
        input_hash_size: Of managed-collision tables, where it is not recorded: one number for all, `TABLE=N`
            strings, or a mapping.
        drop_overflow: Whether a managed-collision table may lose the ids that do not fit their new shard.
        max_shard_size: The largest file in a folder of safetensors, such as "5GB".
        overwrite: Whether a checkpoint at `dst` may be replaced.
        dry_run: Whether to only work out and check the job, and write nothing.
        resume: Whether to continue the same job where it was interrupted.
        engine: "threads", or "torchrun" to share the work among the ranks of a launcher.
        memory: The most memory to use for buffers, in bytes or as text such as "2GiB".
        workers: The number of threads.
        progress: Is called with the bytes done and the bytes in all.
        allow: Classes that a pickled value of the checkpoint may contain, besides the safe ones.
        storage_options: Passed on to fsspec, for every URL.

    Returns:
        What was written, with a note for each step that was not exact or had to be assumed.

    Raises:
        CheckpointError: If the job is refused or fails. The message names the cause and the fix.
    """
    resources = Resources.of(memory, workers)
    options = JobOptions(overwrite, dry_run, resume, resources, progress, team_of(engine))
    target = formats.choose_format(dst, locate(dst, storage_options), to, max_shard_size)
    is_dcp = target.format == "dcp"
    if parent is not None and not is_dcp:
        raise UsageError("A delta is a DCP folder. Name a folder as the destination, or leave out --parent.")
    source = locate(src, storage_options)
    checkpoint = open_together(lambda: Checkpoint(source, allow), options.team).with_rank_copies()
    catalog, selection_notes = select(checkpoint.catalog, include, exclude)
    catalog, notes = with_source_blocks(checkpoint, catalog, source_blocks)
    notes += selection_notes
    originals = catalog.tables
    moving.require_rows(catalog, with_side_files=is_dcp)
    checkpoint.require_all_copies(catalog.entries)

    routing = parse_routing(catalog, input_hash_size, drop_overflow)
    bits = chosen_bits(catalog, quantize or ())
    inputs = Inputs(allow, storage_options)
    with resources.between(checkpoint.location).context() as context:
        if is_dcp:
            catalog, move_notes = moving.record_input_hash_sizes(catalog, routing, context)
        else:
            catalog, move_notes = _for_one_process(catalog, routing, context)
        recorded = catalog.parameters
        patterns = [*table_paths(catalog, remap), *pairs(resize, default=""), *table_paths(catalog, set)]
        named = [table for pattern, _ in patterns for table in catalog.find(pattern, or_embeddings=True)]
        catalog, tie_notes = ready_for_edits(catalog, named, context)
        maps = inputs.open_maps(catalog, remap, context)
        catalog, remap_notes = remap_tables(catalog, maps, seed, inputs.shuffles, context)
        rows = parse_rows(catalog, resize)
        # Resizing already takes memory for each slot of an id map. No dtype has less than half a byte for a value.
        least_bytes = sum(count * catalog.tables[key].dim // 2 for key, count in rows.items())
        may_be_written = resume or options.team.resumes or parent is not None
        require_room(target.location, least_bytes, written=least_bytes if may_be_written else 0)
        catalog, resize_notes = resize_tables(catalog, rows, seed, routing, context)
        sources = inputs.open_sources(catalog, set, id_column)
        catalog, set_notes = set_rows(catalog, sources, inputs.shuffles, context)
    # Ties were looked for only among the edited tables, so what was found is no record.
    catalog = replace(catalog, parameters=recorded)
    catalog = with_embeddings(catalog, [table for key in bits for table in catalog.find(key, or_embeddings=True)])
    originals = {**{key: catalog.tables[key] for key in bits}, **originals}
    catalog, quantize_notes = quantize_tables(catalog, bits)
    inputs.keep_only(catalog.entries)
    notes += [*move_notes, *tie_notes, *remap_notes, *resize_notes, *inputs.notes, *set_notes, *quantize_notes]
    if bits:  # an export is about to be served. Its tables' rows are checked as they are quantized.
        require_finite_dense_weights(checkpoint, catalog, resources.between(checkpoint.location))
    catalog = recut(catalog, only=[*maps, *rows, *sources, *bits])
    # No plan lists torch's own embeddings, so they stay tables only if they are quantized.
    catalog = replace(catalog, tables={key: table for key, table in catalog.tables.items() if key in originals})
    if dtype is not None:
        catalog, cast_notes = cast(catalog, parse_dtype(dtype))
        notes += cast_notes
    catalog, new_keys = renaming.rename(catalog, rename)
    step = checkpoint.source.trainer_step
    if is_dcp and parent is None and step and (to is None or step.format == target.format):
        target, layout_notes = in_trainers_layout(target, checkpoint, catalog)
        notes += layout_notes
    has_parts = is_dcp and target.trainer_step is None
    parts, part_notes = parts_after_edits(catalog, checkpoint.source.arrangement if has_parts else {})
    with closing(inputs):
        return write(
            checkpoint,
            catalog,
            target,
            options,
            notes=[*notes, *part_notes],
            parts=parts,
            layout=checkpoint.manifest.layout if checkpoint.manifest else "sharded",
            origins={new_keys[key]: table for key, table in originals.items()},
            settings=[new_keys, seed, target.shard_bytes, drop_overflow],
            parent=None if parent is None else Checkpoint(locate(parent, storage_options), allow),
            inputs=inputs,
        )


def _for_one_process(
    catalog: TableCatalog, routing: moving.IdRouting, context: Context
) -> tuple[TableCatalog, list[Note]]:
    """Moves all tables to one rank. They keep their type and column blocks, so that `reshard` can give them back."""
    if catalog.topology.world_size == 1:
        # Nothing is cut, but one tensor may still hold the ids of several shards, end to end.
        by_id = {key: table for key, table in catalog.tables.items() if id_map_of(table)}
        return moving.move_tables(catalog, by_id, routing, context)
    moving.refuse_stray_ids(catalog, sharded_only=True)
    tables, plan_notes = choose_plan(catalog, Topology(1))
    catalog, move_notes = moving.move_tables(catalog, tables, routing, context)
    return replace(catalog, topology=Topology(1)), [*plan_notes, *move_notes]

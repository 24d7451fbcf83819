"""The `ckpt` command. Each subcommand parses, calls one function, and prints."""

from typing import Any

import click

import ckpt
import converters
from ckpt.command_line.options import (
    PATH,
    as_json,
    including,
    naming,
    offering,
    options,
    planning,
    reading,
    routing,
    source_blocks,
    sparing,
    spreading,
    take_topology,
    working,
    writing,
)
from ckpt.command_line.report import render, runs
from ckpt.command_line.report.statistics import statistics_lines
from ckpt.command_line.report.terminal import progress_bar, show
from ckpt.command_line.running import Commands, print_report
from ckpt.core.notes import note_lines
from ckpt.transforms.adapt.optimizer_keys import DENSE_OPTIMIZERS
from converters.exports.report import as_strict_json, export_lines
from converters.formats import FORMATS
from converters.resharding import plan_for
from converters.result import result_lines

_TASKS = {
    "Change the GPU count or the sharding": ("reshard", "plan"),
    "Make one file, edit, or get a table out": ("convert", "export"),
    "Find out what is in a checkpoint, or wrong with it": ("inspect", "verify", "stats", "diff"),
    "Look after a run, on a disk or in a bucket": ("ls", "rollback", "prune", "sync"),
}


@click.group(
    cls=Commands, tasks=_TASKS, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110}
)
@click.version_option(package_name="torchrec-ckpt")
def main() -> None:
    """Reshard, convert, sync and check TorchRec checkpoints, with no cluster.

    No table has to fit in memory. Every path may be a URL.

    \b
    Examples:
      ckpt inspect step-100
      ckpt reshard step-100 step-100-2d --world-size 16 --sharding-group-size 8
      ckpt diff step-100 step-100-2d

    Exit codes: 0 for success, 1 for failure, damage or a difference, 2 for wrong usage, 130 if interrupted.
    """


@main.command("reshard")
@options(click.argument("src", type=PATH), click.argument("dst", type=PATH), planning)
@click.option(
    "--dense-optimizer",
    metavar="NAME",
    shell_complete=offering(*DENSE_OPTIMIZERS),
    help=f"The optimizer of tables that become data-parallel: {', '.join(DENSE_OPTIMIZERS)}.",
)
@click.option("--link", is_flag=True, help="Reuse the files whose shards stay as they are, and copy only the rest.")
@options(routing, writing, reading, as_json)
def reshard_command(src: str, dst: str, as_json: bool, **args: Any) -> None:
    """Write SRC again for another number of ranks, 1D or 2D.

    Tables keep their sharding type and column blocks unless you say otherwise, so the move is exact.

    \b
    Examples:
      ckpt reshard A B --world-size 8
      ckpt reshard A B --world-size 16 --sharding-group-size 8 --sharding 'user*=column_wise:2'
      ckpt reshard A B --world-size 32 --sharding-group-size 8 --link
      ckpt reshard A B --world-size 8 --plan plan.json --dry-run
    """
    with progress_bar("resharding") as progress:
        result = converters.reshard(src, dst, take_topology(args), progress=progress, **args)
    print_report(result, result_lines(result), as_json, notes=result.notes, exact=result.exact)


@main.command("convert")
@options(click.argument("src", type=PATH), click.argument("dst", type=PATH))
@click.option(
    "--to",
    metavar="|".join(FORMATS),
    shell_complete=offering(*FORMATS),
    help="The format.  [default: by DST's suffix, else dcp, or the layout of a trainer's step]",
)
@click.option("--parent", type=PATH, metavar="BASE", help="Write a delta: only the rows that differ from BASE.")
@click.option("--max-shard-size", metavar="SIZE", help="Write a folder of safetensors shards, with an index.")
@including
@click.option("--exclude", multiple=True, metavar="GLOB", help="Leave out these keys, and a table's state with it.")
@click.option("--rename", multiple=True, metavar="OLD=NEW", help="Replace whole segments of keys. NEW may be empty.")
@click.option("--dtype", metavar="D", help="Cast floating-point weights, as to float16 or bfloat16.")
@click.option("--quantize", multiple=True, metavar="[TABLE=]int8|int4", help="Quantize tables row by row. Repeatable.")
@click.option("--resize", multiple=True, metavar="TABLE=ROWS", help="Keep the leading rows, and add random ones.")
@click.option("--remap", multiple=True, metavar="TABLE=FILE", help="New row i is old row FILE[i], or fresh for -1.")
@click.option("--set", multiple=True, metavar="TABLE=SOURCE", help="Take rows from .npy, Parquet or a checkpoint.")
@click.option("--id-column", multiple=True, metavar="[TABLE=]NAME", help="Parquet's ids: a column, @index or @order.")
@click.option("--seed", type=int, default=0, show_default=True, help="For the rows that --resize and --remap add.")
@options(source_blocks, routing, writing, reading, as_json)
def convert_command(src: str, dst: str, as_json: bool, **args: Any) -> None:
    """Write SRC in another format, with edits.

    Every edit names keys and tables as SRC does. A table's optimizer state follows it. An option that names keys
    or a table may be repeated.

    \b
    Examples:
      ckpt convert A model.safetensors --include 'model.*' --rename model=
      ckpt convert A model.pt --dtype bfloat16
      ckpt convert A B --resize user=2000000
      ckpt convert A B --remap item=old_rows.npy --set item=new_items.parquet
      ckpt convert step-200 delta-200 --parent step-100
      ckpt convert A export.safetensors --quantize int8 --quantize user=int4
    """
    with progress_bar("converting") as progress:
        result = converters.convert(src, dst, progress=progress, **args)
    print_report(result, result_lines(result), as_json, notes=result.notes, exact=result.exact)


@main.command("export")
@options(click.argument("src", type=PATH), click.argument("table"), click.argument("out", type=PATH, required=False))
@click.option("--ids", multiple=True, metavar="5,9", help="Only these ids, in this order. Repeatable.")
@click.option("--since", type=PATH, metavar="EARLIER", help="Only the ids that are new, changed or gone since then.")
@click.option("--trained-only", is_flag=True, help="Leave out the rows that training has never touched.")
@click.option("--bits", type=int, metavar="8|4", help="Of a quantized table, where SRC does not record them.")
@click.option("--dry-run", is_flag=True, help="Show what would happen, and write nothing.")
@click.option("--overwrite", is_flag=True, help="Replace OUT and its files of ids, once the new ones are whole.")
@click.option("--resume", is_flag=True, help="Go on from the finished work of the same command.")
@options(working, reading, as_json)
def export_command(src: str, table: str, out: str | None, ids: tuple[str, ...], as_json: bool, **args: Any) -> None:
    """Write one table's vectors to a .parquet or .npy file, or print them.

    A managed-collision or dynamic table is exported by raw id, and a quantized one as float32. Parquet has the columns
    id and embedding. Unless row i of x.npy is id i, the ids go into x.ids.npy. With --since, the ids that are gone
    are marked in a column removed, or go into x.removed.npy.

    \b
    Examples:
      ckpt export A user user.parquet
      ckpt export A user user.npy
      ckpt export A user --ids 5,9
      ckpt export B user changes.parquet --since A --trained-only
    """
    with progress_bar("exporting") as progress:
        result = converters.export(src, table, out, ids=",".join(ids) if ids else None, progress=progress, **args)
    print_report(as_strict_json(result) if as_json else result, export_lines(result), as_json, notes=result.notes)


@main.command("plan")
@options(click.argument("src", type=PATH), planning, reading)
@click.option("--json", is_flag=True, hidden=True, expose_value=False)
def plan_command(src: str, **args: Any) -> None:
    """Print the plan that reshard would use, as JSON to edit.

    \b
    Example:
      ckpt plan A --world-size 8 > plan.json
    """
    topology = take_topology(args)
    plan, notes = plan_for(src, topology, **args)
    show(note_lines(notes), err=True)
    click.echo(plan.to_json(), nl=False)


@main.command("inspect")
@click.argument("src", type=PATH)
@click.option("--keys", is_flag=True, help="List every key that is not a table's.")
@options(reading, as_json)
def inspect_command(src: str, keys: bool, as_json: bool, **args: Any) -> None:
    """Show tables, sharding, optimizer state and bytes per rank.

    \b
    Example:
      ckpt inspect A
    """
    report = ckpt.inspect(src, **args)
    print_report(report, render.inspection_lines(report, keys), as_json)


@main.command("verify")
@options(click.argument("src", type=PATH), spreading, working, reading, as_json)
def verify_command(src: str, as_json: bool, **args: Any) -> None:
    """Read every byte, and check structure, coverage and checksums.

    \b
    Example:
      ckpt verify A
    """
    with progress_bar("verifying") as progress:
        report = ckpt.verify(src, progress=progress, **args)
    print_report(report, render.verification_lines(report), as_json, ok=report.ok)


@main.command("diff")
@options(click.argument("a", type=PATH), click.argument("b", type=PATH), including, working, reading, as_json)
def diff_command(a: str, b: str, as_json: bool, **args: Any) -> None:
    """Compare the values of A and B, however each is sharded.

    \b
    Example:
      ckpt diff A B
    """
    with progress_bar("comparing") as progress:
        report = ckpt.diff(a, b, progress=progress, **args)
    print_report(report, render.comparison_lines(report), as_json, ok=report.equal)


@main.command("stats")
@options(click.argument("src", type=PATH), including, working, reading, as_json)
def stats_command(src: str, as_json: bool, **args: Any) -> None:
    """Find NaN, and show each table's zero and untrained rows and its row norms.

    It exits with 1 if a weight is not finite.

    \b
    Example:
      ckpt stats A --include user
    """
    with progress_bar("reading") as progress:
        report = ckpt.stats(src, progress=progress, **args)
    print_report(report, statistics_lines(report), as_json, ok=report.ok)


@main.command("sync")
@options(click.argument("src", type=PATH), click.argument("dst", type=PATH))
@click.option("--keep", type=int, metavar="N", help="Then prune DST to its newest N complete steps.")
@sparing
@click.option("--no-verify", "verify", flag_value=False, default=True, help="Prune DST without checking new copies.")
@click.option("--watch", is_flag=True, help="Follow a running job, until interrupted.")
@click.option("--interval", type=float, default=5, show_default=True, metavar="SECONDS", help="The pause of --watch.")
@options(naming, writing, reading, as_json)
def sync_command(src: str, dst: str, as_json: bool, **args: Any) -> None:
    """Copy a checkpoint, or the steps of a run, between any two stores.

    Only complete checkpoints are copied, and of them only the files that DST lacks.

    \b
    Examples:
      ckpt sync runs/dlrm/step-100 s3://bucket/dlrm/step-100
      ckpt sync runs/dlrm s3://bucket/dlrm --watch --keep 3
    """
    with progress_bar("copying") as progress:
        result = ckpt.sync(src, dst, progress=progress, **args)
    print_report(result, runs.sync_lines(result), as_json, notes=result.notes)


@main.command("ls")
@options(click.argument("root", type=PATH), naming, reading, as_json)
def ls_command(root: str, as_json: bool, **args: Any) -> None:
    """List the steps under ROOT, oldest first.

    \b
    Examples:
      ckpt ls runs/dlrm
      ckpt ls runs/other --pattern 'snapshot_{step}'
    """
    listing = ckpt.ls(root, **args)
    print_report(listing, runs.listing_lines(listing), as_json, notes=listing.notes)


@main.command("rollback")
@click.argument("root", type=PATH)
@click.option("--to", type=int, required=True, metavar="STEP", help="The step that the job is to resume from.")
@click.option("--dry-run", is_flag=True, help="Show what would be abandoned, and change nothing.")
@options(naming, reading, as_json)
def rollback_command(root: str, as_json: bool, **args: Any) -> None:
    """Abandon the steps under ROOT after one.

    ROOT is a stopped job's folder, or its mirror. Nothing is removed.

    \b
    Example:
      ckpt rollback runs/dlrm --to 1000
    """
    result = ckpt.rollback(root, **args)
    print_report(result, runs.rollback_lines(result), as_json, notes=result.notes)


@main.command("prune")
@click.argument("root", type=PATH)
@click.option("--keep", type=int, metavar="N", help="How many of the newest complete steps stay.")
@sparing
@click.option("--abandoned", is_flag=True, help="Remove the steps that the run has left behind by going back.")
@click.option("--no-verify", "verify", flag_value=False, default=True, help="Do not check the steps that stay.")
@click.option("--dry-run", is_flag=True, help="Show what would go, and remove nothing.")
@options(naming, reading, as_json)
def prune_command(root: str, as_json: bool, **args: Any) -> None:
    """Remove old steps under ROOT.

    \b
    Example:
      ckpt prune runs/dlrm --keep 3 --keep-every 1000
    """
    result = ckpt.prune(root, **args)
    print_report(result, runs.prune_lines(result), as_json, notes=result.notes)

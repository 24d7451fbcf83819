"""The `ckpt` command. Each subcommand parses, calls one function, and prints."""

import gc
import logging
import os
import signal
import sys
from collections.abc import Callable, Iterable
from typing import Any

import click

import ckpt
import converters
from ckpt.core.errors import CheckpointError, UsageError
from ckpt.core.notes import Note, note_lines
from ckpt.core.text import normal_name, parse_options
from ckpt.core.topology import Topology
from ckpt.report import render, runs
from ckpt.report.terminal import LogPrinter, progress_bar, show, show_json
from ckpt.tables.sharding import SHARDING_TYPES
from ckpt.transforms.optimizer_keys import DENSE_OPTIMIZERS
from converters.formats import FORMATS
from converters.resharding import LAYOUTS, plan_for
from converters.result import result_lines

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]
PATH = click.Path(readable=False)  # for shell completion only: URLs pass too


def options(*decorators: Decorator) -> Decorator:
    def apply(command: Callable[..., Any]) -> Callable[..., Any]:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return apply


def offering(*values: str) -> Callable[..., list[str]]:
    """For shell completion only. The library checks the value, and takes other spellings too."""
    return lambda _ctx, _param, typed: [value for value in values if value.startswith(typed)]


as_json = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
storing = click.option(
    "--storage-option",
    "storage_options",
    multiple=True,
    metavar="KEY=VALUE",
    callback=lambda _ctx, _param, texts: parse_options(texts),
    help="For fsspec, as endpoint_url=URL. Dots nest, and s3.KEY applies to one protocol. Repeatable.",
)
spreading = click.option(
    "--engine",
    default="threads",
    metavar="threads|torchrun",
    shell_complete=offering("threads", "torchrun"),
    help="torchrun: work as one of that launcher's workers.",
)
reading = options(
    storing,
    click.option("--allow", multiple=True, metavar="MODULE.NAME", help="Trust, import and call this name in pickles."),
)
working = options(
    click.option("--memory", metavar="SIZE", help="Budget for buffers, such as 512MiB.  [default: 256MiB]"),
    click.option(
        "--workers", type=int, metavar="N", help="Threads.  [default: twice the cores, at most 16; 16 for a URL]"
    ),
)
writing = options(
    click.option("--dry-run", is_flag=True, help="Show what would happen, and write nothing."),
    click.option("--overwrite", is_flag=True, help="Replace the checkpoint at DST, once the new one is whole."),
    click.option("--resume", is_flag=True, help="Go on from the finished work of the same command."),
    spreading,
    working,
)
sparing = options(
    click.option("--keep-every", type=int, metavar="K", help="Each step that is a multiple of K stays too."),
    click.option("--keep-best", metavar="max|min:METRIC", help="The step with the best saved metric stays too."),
)
source_blocks = click.option(
    "--source-blocks",
    multiple=True,
    metavar="[TABLE=]WIDTHS",
    help="The column blocks that a table was trained with, where SRC does not record them: widths (8+24), or a count "
    "of equal ones. Repeatable.",
)
planning = options(
    click.option("--world-size", type=int, required=True, metavar="N", help="Ranks in the target job."),
    click.option("--sharding-group-size", type=int, metavar="G", help="Ranks in one sharding group, for 2D."),
    click.option("--node-size", type=int, metavar="L", help="A sharding group's ranks on one host."),
    click.option("--inter-host", is_flag=True, help="2D with use_inter_host_allreduce."),
    click.option(
        "--sharding",
        multiple=True,
        metavar="[TABLE=]TYPE[:BLOCKS]",
        shell_complete=offering(*SHARDING_TYPES),
        help="A TorchRec sharding type, with a count (2) or widths (8+24) of column blocks. TABLE is a name, a name "
        "with its module path, or a glob. Repeatable; the last match wins.",
    ),
    click.option("--plan", type=PATH, metavar="FILE", help="A plan from `ckpt plan` or ckpt.save_plan."),
    source_blocks,
)
naming = click.option(
    "--pattern",
    metavar="NAME",
    help="The steps' names, as 'model.ckpt-{step}' or 'ckpt_{step:08d}.pt'; or torchtnt, or lightning.  "
    "[default: step-N, or else the names of known trainers]",
)
routing = options(
    click.option(
        "--input-hash-size",
        multiple=True,
        metavar="[TABLE=]N",
        help="Of a managed-collision module, where ckpt.save has not recorded it. Repeatable.",
    ),
    click.option("--drop-overflow", is_flag=True, help="Drop the ids that do not fit their new shard."),
)


class Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        logger = logging.getLogger("ckpt")
        printer = LogPrinter()
        logger.addHandler(printer)
        logger.setLevel(logging.INFO)
        # A scheduler's SIGTERM gets the same clean-up as Ctrl-C.
        previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
        # Metadata is millions of objects that live as long as the command. Collecting would only walk them.
        thresholds = gc.get_threshold()
        gc.set_threshold(1_000_000)
        try:
            return super().invoke(ctx)
        except CheckpointError as error:
            show([f"error: {error}"], err=True)
            sys.exit(2 if isinstance(error, UsageError) else 1)
        except KeyboardInterrupt:
            show(["interrupted: the source is unchanged, and nothing unfinished was committed."], err=True)
            sys.exit(130)
        finally:
            signal.signal(signal.SIGTERM, previous)
            gc.set_threshold(*thresholds)
            logger.removeHandler(printer)


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="torchrec-ckpt")
def main() -> None:
    """Reshard, convert, sync and check TorchRec checkpoints, with no cluster and in constant memory.

    \b
    Examples:
      ckpt inspect step-100
      ckpt reshard step-100 step-100-2d --world-size 16 --sharding-group-size 8
      ckpt diff step-100 step-100-2d

    Exit codes: 0 for success, 1 for failure, damage or a difference, 2 for wrong usage.
    """


def _topology(args: dict[str, Any]) -> Topology:
    names = ("sharding_group_size", "node_size", "inter_host")
    return Topology(args.pop("world_size"), **{name: args.pop(name) for name in names})


def _is_speaker() -> bool:
    """Under torchrun every worker has the result, and one prints it."""
    engine = click.get_current_context().params.get("engine", "")
    return normal_name(engine) != "torchrun" or os.environ.get("RANK", "0") == "0"


def _report(
    report: object, lines: Iterable[str], as_json: bool, *, ok: bool = True, notes: Iterable[Note] = (), **extra: Any
) -> None:
    if not _is_speaker():
        return
    show(note_lines(notes), err=True)
    if as_json:
        show_json(report, **extra)
    else:
        show(lines)
    if not ok:
        sys.exit(1)


@main.command("reshard")
@options(click.argument("src", type=PATH), click.argument("dst", type=PATH), planning)
@click.option(
    "--layout",
    metavar="sharded|dtensor",
    shell_complete=offering(*LAYOUTS),
    help="Recorded for the target job; either loads the result.",
)
@click.option(
    "--dense-optimizer",
    metavar="NAME",
    shell_complete=offering(*DENSE_OPTIMIZERS),
    help=f"One of {', '.join(DENSE_OPTIMIZERS)}.",
)
@options(routing, writing, reading, as_json)
def reshard_command(src: str, dst: str, as_json: bool, **args: Any) -> None:
    """Write SRC again for another number of ranks, 1D or 2D.

    Tables keep their sharding type and column blocks unless you say otherwise, so the move is exact.

    \b
    Examples:
      ckpt reshard A B --world-size 8
      ckpt reshard A B --world-size 16 --sharding-group-size 8 --sharding 'user*=column_wise:2'
      ckpt reshard A B --world-size 8 --plan plan.json --dry-run
    """
    with progress_bar("resharding") as progress:
        result = converters.reshard(src, dst, _topology(args), progress=progress, **args)
    _report(result, result_lines(result), as_json, notes=result.notes, exact=result.exact)


@main.command("convert")
@options(click.argument("src", type=PATH), click.argument("dst", type=PATH))
@click.option(
    "--to", metavar="|".join(FORMATS), shell_complete=offering(*FORMATS), help="[default: by DST's suffix, else dcp]"
)
@click.option("--parent", type=PATH, metavar="BASE", help="Write a delta: only the rows that differ from BASE.")
@click.option("--max-shard-size", metavar="SIZE", help="Write a folder of safetensors shards, with an index.")
@click.option("--include", multiple=True, metavar="GLOB", help="Keep only these keys. Repeatable.")
@click.option("--exclude", multiple=True, metavar="GLOB", help="Leave out these keys, and a table's state with it.")
@click.option("--rename", multiple=True, metavar="OLD=NEW", help="Replace whole segments of keys. NEW may be empty.")
@click.option("--dtype", metavar="D", help="Cast floating-point weights, as to float16 or bfloat16.")
@click.option("--quantize", multiple=True, metavar="[TABLE=]int8|int4", help="Quantize tables row by row. Repeatable.")
@click.option("--resize", multiple=True, metavar="TABLE=ROWS", help="Keep the leading rows, and add random ones.")
@click.option("--seed", type=int, default=0, show_default=True, help="For the rows that --resize adds.")
@options(source_blocks, routing, writing, reading, as_json)
def convert_command(src: str, dst: str, as_json: bool, **args: Any) -> None:
    """Write SRC in another format, with edits.

    Every edit names keys and tables as SRC does. A table's optimizer state follows it.

    \b
    Examples:
      ckpt convert A model.safetensors --include 'model.*' --rename model=
      ckpt convert A model.pt --dtype bfloat16
      ckpt convert A B --resize user=2000000
      ckpt convert step-200 delta-200 --parent step-100
      ckpt convert A export.safetensors --quantize int8 --quantize user=int4
    """
    with progress_bar("converting") as progress:
        result = converters.convert(src, dst, progress=progress, **args)
    _report(result, result_lines(result), as_json, notes=result.notes, exact=result.exact)


@main.command("plan")
@options(click.argument("src", type=PATH), planning, reading)
@click.option("--json", is_flag=True, hidden=True, expose_value=False)
def plan_command(src: str, **args: Any) -> None:
    """Print the plan that reshard would use, as JSON to edit.

    \b
    Example:
      ckpt plan A --world-size 8 > plan.json
    """
    topology = _topology(args)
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
    _report(report, render.inspection_lines(report, keys), as_json)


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
    _report(report, render.verification_lines(report), as_json, ok=report.ok)


@main.command("diff")
@options(click.argument("a", type=PATH), click.argument("b", type=PATH), working, reading, as_json)
def diff_command(a: str, b: str, as_json: bool, **args: Any) -> None:
    """Compare the values of A and B, however each is sharded.

    \b
    Example:
      ckpt diff A B
    """
    with progress_bar("comparing") as progress:
        report = ckpt.diff(a, b, progress=progress, **args)
    _report(report, render.comparison_lines(report), as_json, ok=report.equal)


@main.command("sync")
@options(click.argument("src", type=PATH), click.argument("dst", type=PATH))
@click.option("--keep", type=int, metavar="N", help="Then prune DST to its newest N complete steps.")
@sparing
@click.option("--watch", is_flag=True, help="Follow a running job, until interrupted.")
@click.option("--interval", type=float, default=5, show_default=True, metavar="SECONDS", help="Between two looks.")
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
    _report(result, runs.sync_lines(result), as_json, notes=result.notes)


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
    _report(listing, runs.listing_lines(listing), as_json, notes=listing.notes)


@main.command("prune")
@click.argument("root", type=PATH)
@click.option("--keep", type=int, required=True, metavar="N", help="How many of the newest complete steps stay.")
@sparing
@click.option("--dry-run", is_flag=True, help="Show what would go, and remove nothing.")
@options(naming, reading, as_json)
def prune_command(root: str, as_json: bool, **args: Any) -> None:
    """Remove old steps under ROOT.

    \b
    Example:
      ckpt prune runs/dlrm --keep 3 --keep-every 1000
    """
    result = ckpt.prune(root, **args)
    _report(result, runs.prune_lines(result), as_json, notes=result.notes)

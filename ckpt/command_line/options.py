"""The options that several commands take."""

from collections.abc import Callable
from typing import Any

import click

from ckpt.core.text import parse_options
from ckpt.core.topology import Topology
from ckpt.tables.sharding import SHARDING_TYPES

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
    click.option("--plan", type=PATH, metavar="FILE", help="A plan from `ckpt plan`, ckpt.save_plan or TorchEasyRec."),
    click.option("--device-memory", metavar="SIZE", help="Cut tables by rows until no rank holds more, as 60GiB."),
    source_blocks,
)
including = click.option("--include", multiple=True, metavar="GLOB", help="Only these keys or tables. Repeatable.")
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


def take_topology(args: dict[str, Any]) -> Topology:
    """Takes the planning options that describe the ranks out of a command's arguments."""
    names = ("sharding_group_size", "node_size", "inter_host")
    return Topology(args.pop("world_size"), **{name: args.pop(name) for name in names})

"""How a command runs, prints its result and ends."""

import gc
import logging
import os
import signal
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import click

from ckpt.command_line.report.terminal import LogPrinter, show, show_json
from ckpt.core.credentials import without_credentials
from ckpt.core.errors import CheckpointError, UsageError
from ckpt.core.notes import Note, note_lines
from ckpt.core.text import normal_name


class Commands(click.Group):
    """Lists the commands by task, and turns expected failures into a message and an exit code.

    Args:
        tasks: the names of the commands under each heading.
    """

    def __init__(self, *args: Any, tasks: Mapping[str, Sequence[str]], **options: Any) -> None:
        super().__init__(*args, **options)
        self.tasks = tasks

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        width = max(map(len, self.commands))
        for task, names in self.tasks.items():
            with formatter.section(task):
                formatter.write_dl([(name.ljust(width), self.commands[name].get_short_help_str(90)) for name in names])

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
        except click.UsageError as error:
            message = error.format_message()  # it quotes the words that it has no use for
            raise click.UsageError(without_credentials(message), error.ctx) from None
        except KeyboardInterrupt:
            show(["interrupted: the source is unchanged, and nothing unfinished was committed."], err=True)
            sys.exit(130)
        finally:
            signal.signal(signal.SIGTERM, previous)
            gc.set_threshold(*thresholds)
            logger.removeHandler(printer)


def _is_speaker() -> bool:
    """Under torchrun every worker has the result, and one prints it."""
    engine = click.get_current_context().params.get("engine", "")
    return normal_name(engine) != "torchrun" or os.environ.get("RANK", "0") == "0"


def print_report(
    report: object, lines: Iterable[str], as_json: bool, *, ok: bool = True, notes: Iterable[Note] = (), **extra: Any
) -> None:
    """Prints a command's result, and exits with 1 unless it is `ok`."""
    if not _is_speaker():
        return
    show(note_lines(notes), err=True)
    if as_json:
        show_json(report, **extra)
    else:
        show(lines)
    if not ok:
        sys.exit(1)

"""Printing: results to stdout, progress and warnings to stderr."""

import json
import logging
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import click
import msgspec

from ckpt.core.text import format_size, printable
from ckpt.engine.pool import Progress

_QUIET_SECONDS = 0.5  # before a bar appears
_LOG_SECONDS = 30  # between two lines in a log


def show(lines: Iterable[object], *, err: bool = False) -> None:
    text = "".join(f"{printable(str(line))}\n" for line in lines)
    if text:
        click.echo(text, nl=False, err=err)


def show_json(report: object, **extra: Any) -> None:
    tree = msgspec.to_builtins(report)  # json, unlike msgspec, escapes every control code
    click.echo(json.dumps({**tree, **extra} if extra else tree, indent=2))


class LogPrinter(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        show([prefix + record.getMessage()], err=True)


@contextmanager
def progress_bar(verb: str) -> Iterator[Progress]:
    """A bar on a terminal, a line now and then in a log, and nothing for quick work."""
    with ExitStack() as stack:
        yield _Display(verb, stack).update


class _Display:
    def __init__(self, verb: str, stack: ExitStack) -> None:
        self._verb = verb
        self._stack = stack
        self._on_terminal = sys.stderr.isatty()
        self._started = time.monotonic()
        self._due = self._started + (_QUIET_SECONDS if self._on_terminal else _LOG_SECONDS)
        self._bar: Any = None

    def update(self, done: int, total: int) -> None:
        now = time.monotonic()
        if now < self._due or not done:
            return
        self._due = now + (0.1 if self._on_terminal else _LOG_SECONDS)
        if self._on_terminal:
            self._bar = self._bar or self._start_bar()
            self._bar.update(self._bar.task_ids[0], completed=done, total=total)
            return
        rate = done / (now - self._started)
        amounts = f"{format_size(done)} of {format_size(total)}, {format_size(rate)}/s"
        show([f"{self._verb}: {amounts}, {(total - done) / rate:.0f} s left"], err=True)

    def _start_bar(self) -> Any:
        from rich import console, progress

        parts = progress.BarColumn(), progress.DownloadColumn(binary_units=True), progress.TransferSpeedColumn()
        terminal = console.Console(stderr=True)
        bar = progress.Progress(self._verb, *parts, progress.TimeRemainingColumn(), console=terminal, transient=True)
        bar.add_task("")
        return self._stack.enter_context(bar)

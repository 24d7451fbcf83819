"""The small files beside a run's steps that its trainer needs, such as TorchEasyRec's `pipeline.config`."""

import logging

from ckpt.commit.job import JobOptions
from ckpt.core.notes import Note
from ckpt.runs.steps.patterns import EVAL_RESULTS
from ckpt.runs.steps.run import Run
from ckpt.storage.location import Location

_log = logging.getLogger("ckpt")
_MAX_BYTES = 64 << 20  # they are configurations, and are compared in memory


def run_files(run: Run) -> list[str]:
    """Returns the names of those that the run has."""
    wanted = {name for pattern in run.patterns for name in pattern.run_files}
    return [
        name for name, info in run.others.items() if name in wanted and not info.is_folder and info.size <= _MAX_BYTES
    ]


def copy_run_files(run: Run, destination: Location, options: JobOptions, notes: list[Note]) -> list[int]:
    """Copies those that the destination lacks, and returns their sizes.

    A file of metrics that has only grown is brought up to date. Any other that differs there stays without
    `overwrite`. That is no failure, since a trainer writes them at each restart.
    """
    sizes = []
    for name in run_files(run):
        content = (run.root / name).read_bytes(_MAX_BYTES)
        target = destination / name
        found = target.info()
        may_be_its_start = found and not found.is_folder and found.size <= len(content)
        old = target.read_bytes(_MAX_BYTES) if may_be_its_start else None
        if old == content:
            continue
        has_grown = name == EVAL_RESULTS and old is not None and content.startswith(old)
        if found and (found.is_folder or not (options.overwrite or has_grown)):
            notes.append(Note("skipped", name, f"another one is at {destination}, and stays without --overwrite"))
            continue
        sizes.append(len(content))
        if not options.dry_run:
            target.write_bytes(content)
            target.restrict(run.root.privacy() | (run.root / name).privacy())
            _log.info("Copied %s.", target)
    return sizes

"""`record`: metrics for a step that has been saved earlier."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from ckpt.checkpoint.identity import content_id
from ckpt.checkpoint.registry import require_existing
from ckpt.checkpoint.status import Committed, HostPart
from ckpt.core.errors import CheckpointWarning, UsageError
from ckpt.formats.codecs.unpickle import Allow, resolve
from ckpt.runs.keeping.holds import require_unpruned
from ckpt.runs.steps.metrics import as_metrics
from ckpt.runs.steps.patterns import STEP_N
from ckpt.runs.steps.recorded_metrics import add_metrics
from ckpt.runs.steps.run import Run, may_be_step, probe_step
from ckpt.storage.location import Location, PathLike, StorageOptions, locate

# The saves that this process's followers have handed out, as pairs of a path and a save id.
_being_read: list[tuple[str, str]] = []


def record(
    path: PathLike, metrics: Mapping[str, Any], *, allow: Allow = (), storage_options: StorageOptions = None
) -> None:
    """Adds metrics to a saved step from any process, for `keep_best` and `ls`. The step's files do not change.

    A metric of the same name is replaced. Saving the step again discards them.

    Args:
        path: a step in a run, or in its mirror.
        metrics: such as `{"auc": 0.81}`.
        allow: classes, or their dotted names, that pickles may use beyond the built-in list.
        storage_options: for fsspec, if the path is a URL.
    """
    numbers = as_metrics(metrics)
    location = locate(path, storage_options)
    step = location.resolved()
    if not may_be_step(step) or _holds_steps(step):
        require_existing(location)
        raise UsageError(f"{location} is not a step of a run. Give a path such as RUN/step-100.")
    status = probe_step(step, resolve(allow))
    save_id = content_id(status.source) if isinstance(status, (Committed, HostPart)) else ""
    followed = {read_id for read_path, read_id in _being_read if read_path == _canonical(step)}
    if followed - {save_id}:
        message = f"The metrics of {step} are not recorded: it has been replaced or removed while it was read."
        warnings.warn(message, CheckpointWarning, stacklevel=2)
        return
    if not isinstance(status, (Committed, HostPart)):
        require_existing(location)
        raise status.error
    if numbers:
        add_metrics(step, save_id, numbers)
        require_unpruned(step)


@contextmanager
def being_read(step: Location, save_id: str) -> Iterator[None]:
    """Tells `record` which save the caller means by a path. After a rollback, another may take its name."""
    entry = (_canonical(step), save_id)
    _being_read.append(entry)
    try:
        yield
    finally:
        _being_read.remove(entry)


def _holds_steps(location: Location) -> bool:
    """A run's root may have a number in its name too, and with one step it opens as a checkpoint."""
    info = location.info()
    run = Run(location, [STEP_N]) if info and info.is_folder else None
    return bool(run and run.steps and not run.has_own_save())


def _canonical(step: Location) -> str:
    return step.store.canonical(step.path)

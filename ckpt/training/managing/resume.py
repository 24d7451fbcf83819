"""Loads the copies that rank 0 proposes until one is sound. Every rank must take part."""

import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from ckpt.core.errors import CheckpointError, CheckpointWarning, DamagedError, some
from ckpt.engine.ranks.team import RankLostError
from ckpt.runs.keeping.retention import top_level_name
from ckpt.runs.lines.forking import JobHistory
from ckpt.runs.resuming import COPY_FAILURES, FoundStep, StepSearch
from ckpt.storage.location import Location
from ckpt.training.loading.request import LoadRequest
from ckpt.training.managing.origins import load_and_count
from ckpt.training.report import Report
from ckpt.training.runner import Runner


class Resumed(NamedTuple):
    step: int
    name: str
    report: Report


def resume(
    runner: Runner,
    request: LoadRequest,
    roots: Sequence[Location],
    job: JobHistory,
    start_search: Callable[[], StepSearch],
) -> Resumed | None:
    """Returns what it has loaded, or None in a new run. The request's path is replaced by that of each copy."""
    searches: list[StepSearch] = []  # one on rank 0, and none elsewhere
    runner.run_on_rank0(lambda: searches.append(start_search()))

    def note_loaded() -> None:
        search = searches[0]
        assert search.found
        job.note_loaded(search.history, search.found, search.partial)

    read: Counter[str] = Counter()
    while True:
        found, messages = runner.run_on_rank0(lambda: searches[0].next())
        for message in messages:
            warnings.warn(message, CheckpointWarning, stacklevel=3)
        if found is None:
            for search in searches:
                job.note_new_run(search.history)
            return None
        copy = roots[found.root] / found.name
        try:
            report = runner.run_with_team(partial(load_and_count, request, copy, is_mirror=found.root > 0, read=read))
        except (RankLostError, Warning):
            raise
        except Exception as error:
            if not _is_failure_of_copy(runner, error):
                raise
            for search in searches:
                assert isinstance(error, CheckpointError)
                search.note_failure(error)
            continue
        _require_all_overwritten(found, request, report)
        runner.run_on_rank0(note_loaded)
        return Resumed(found.step, found.name, report)


def _is_failure_of_copy(runner: Runner, error: Exception) -> bool:
    """Ranks may have failed for different reasons. If the job does not fit on one, no other copy would help."""

    def object_unless_copy_failed() -> None:
        if not isinstance(error, COPY_FAILURES):
            raise CheckpointError("The job does not fit the checkpoint.")

    try:
        runner.run_on_all(object_unless_copy_failed)
    except CheckpointError:
        return False
    return True


def _require_all_overwritten(found: FoundStep, request: LoadRequest, report: Report) -> None:
    """Refuses a state that may still hold values from a copy that failed halfway."""
    names = {top_level_name(str(name)) for name in request.state}
    untouched = (names - set(found.names)) & set(map(top_level_name, found.lacks))
    if found.lacks and (report.missing or untouched or request.edits):
        raise DamagedError(
            f"A newer step has failed to load halfway, and step {found.step} has no {some(found.lacks, 3)} to write "
            "over what that has left. The failure is recorded, so start the job again: it will pass over that step."
        )

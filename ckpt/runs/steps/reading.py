"""Reads a step's data, to find what its metadata cannot show: wrong checksums, and NaN that no save has noted."""

from collections.abc import Sequence
from typing import NamedTuple, cast

from ckpt.checkpoint.files import StoredFiles
from ckpt.checkpoint.outlines import using
from ckpt.checkpoint.registry import read_source
from ckpt.core.errors import CheckpointError, DamagedError, StorageError
from ckpt.core.tensors.catalog import Globals
from ckpt.diagnose.statistics import stats
from ckpt.diagnose.verification import verify
from ckpt.storage.location import Location, PathLike
from ckpt.tables.classify import is_running_statistic

_STATE_SUFFIXES = (".pt", ".pth", ".ckpt", ".safetensors", ".pkl")


class StepFindings(NamedTuple):
    """`damage` is a sentence, or empty. `non_finite` names the weights that hold NaN or infinity."""

    damage: str = ""
    non_finite: Sequence[str] = ()


def is_state_file(name: str) -> bool:
    """Whether the name is that of a serialized object, such as `rng.pt`. No whole file of that kind is empty."""
    return name.endswith(_STATE_SUFFIXES)


@using(None)  # the metadata may have rotted too
def read_step(step: Location, allow: Globals, *, checksums: bool, values: bool) -> StepFindings:
    """Reads a committed step for its `checksums`, for its `values`, or for both."""
    try:
        damage = _damage(step, allow) if checksums else ""
        if values and not damage:
            damage = _damage_of_state_files(step, allow)
        if damage:
            return StepFindings(damage)
        if values:
            return StepFindings(non_finite=_non_finite(step, allow))
        # The saves of earlier releases have checked all values but these, which are few.
        keys = read_source(step, allow).catalog.tensors() if checksums else {}
        statistics = list(filter(is_running_statistic, keys))
        return StepFindings(non_finite=_non_finite(step, allow, statistics) if statistics else ())
    except DamagedError as error:
        return StepFindings(str(error))


def _as_path(step: Location) -> PathLike:
    """The public calls take an open location too, which keeps its store's credentials. Their types do not show it."""
    return cast(PathLike, step)


def _damage(step: Location, allow: Globals) -> str:
    if step.store.restore_copies(step.path) is not None:
        return ""  # each host has read its own disk, where this process would fetch the whole step from its peers
    problems = verify(_as_path(step), allow=allow.values()).problems
    return f"{problems[0].file} {problems[0].problem.rstrip('.')}." if problems else ""


def _damage_of_state_files(step: Location, allow: Globals) -> str:
    """A trainer that is killed leaves a side file such as `optimizer.pt` cut short, under its final name."""
    files = StoredFiles(read_source(step, allow))
    for name in filter(is_state_file, files.side_files):
        try:
            StoredFiles(read_source(files.source.folder / name, allow)).check_own()
        except DamagedError as error:
            return str(error)
        except StorageError:
            raise
        except CheckpointError:
            continue  # it may hold any object, and one that does not open here may well be whole
    return ""


def _non_finite(step: Location, allow: Globals, only: Sequence[str] = ()) -> list[str]:
    statistics = stats(_as_path(step), include=only, allow=allow.values())
    tables = [table.key or table.table for table in statistics.tables if table.non_finite_rows]
    return [*tables, *(tensor.key for tensor in statistics.non_finite if tensor.is_weight)]

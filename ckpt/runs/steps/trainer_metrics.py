"""The metrics that other trainers keep for their steps, each in its own place."""

import json
import math
import posixpath
from collections.abc import Iterator, Mapping
from typing import Any

from ckpt.checkpoint.registry import read_source
from ckpt.core.errors import MissingFileError, UnsupportedError
from ckpt.core.reading.context import Context
from ckpt.core.tensors.catalog import Globals
from ckpt.core.tensors.lazy import LazyTensor
from ckpt.core.text import MiB
from ckpt.formats.manifest import Metrics
from ckpt.runs.steps.patterns import EVAL_RESULTS, LIGHTNING, TORCHEASYREC, metrics_in_name
from ckpt.runs.steps.run import SavedStep
from ckpt.storage.location import Location

_MAX_RESULTS_BYTES = 64 * MiB


class TrainerMetrics:
    """Finds the metrics of complete steps. It reads each run's file of results once."""

    def __init__(self, allow: Globals) -> None:
        self._allow = allow
        self._results: dict[Location, dict[int, Metrics]] = {}

    def of(self, step: SavedStep) -> Metrics:
        """Returns what TorchEasyRec has beside the step, torchtnt in its name, or Lightning in its name or state."""
        if TORCHEASYREC.position(step.name):
            root = step.location.parent
            if root not in self._results:
                self._results[root] = _eval_results(root / EVAL_RESULTS)
            return self._results[root].get(step.number, {})
        metrics = _numbers(metrics_in_name(step.name))
        if LIGHTNING.position(step.name):
            metrics.update(_monitored_scores(step.location, self._allow))  # a name has only a few digits
        return metrics


def _numbers(values: Mapping[str, object]) -> Metrics:
    numbers = {name: value for name, value in values.items() if isinstance(value, (int, float))}
    return {name: float(value) if math.isfinite(value) else None for name, value in numbers.items()}


def _eval_results(file: Location) -> dict[int, Metrics]:
    """Each line is a JSON object with `global_step`. A step that was trained again has a later line, which counts."""
    try:
        lines = file.read_bytes(_MAX_RESULTS_BYTES).splitlines()
    except MissingFileError:
        return {}
    results = {}
    for line in lines:
        try:
            values = json.loads(line)
        except ValueError:
            continue  # the trainer is writing it, or was killed then
        if isinstance(values, dict) and isinstance(values.get("global_step"), int):
            step = values.pop("global_step")
            results[step] = _numbers(values)
    return results


def _monitored_scores(step: Location, allow: Globals) -> Metrics:
    """Returns the score that each `ModelCheckpoint` has for this very step.

    Its `current_score` would not do: in a step that another callback has saved, that is an earlier step's.
    """
    scores = {}
    with Context() as context:
        try:
            for state in _checkpoint_states(_trainer_state(step, allow, context)):
                for path, score in state["best_k_models"].items():
                    if posixpath.basename(str(path)) == step.name:
                        is_tensor = isinstance(score, LazyTensor)
                        scores[state["monitor"]] = float(score.numpy(context).item()) if is_tensor else score
        except (UnsupportedError, MissingFileError):
            return {}  # a callback has objects that are not allowed, or a dry run has not copied the step
    return _numbers(scores)


def _trainer_state(step: Location, allow: Globals, context: Context) -> dict[Any, Any]:
    """Nests the entries again that hold the callbacks. They lie at the top, or under `trainer`."""
    catalog = read_source(step, allow).catalog
    tree: dict[Any, Any] = {}
    for key, path in catalog.paths.items():
        if "callbacks" in path[:2] or tuple(path) == ("trainer",):
            branch = tree
            for name in path[:-1]:
                branch = branch.setdefault(name, {})
            entry = catalog.entries[key]
            branch[path[-1]] = entry if isinstance(entry, LazyTensor) else entry.decode(context.reader, allow)
    return tree


def _checkpoint_states(tree: object) -> Iterator[dict[Any, Any]]:
    if not isinstance(tree, dict):
        return
    if isinstance(tree.get("monitor"), str) and isinstance(tree.get("best_k_models"), dict):
        yield tree
    for branch in tree.values():
        yield from _checkpoint_states(branch)

"""The `max_counter` of counter-based row-wise Adagrad, which scales the rates of all rows in a kernel.

A kernel takes it from its own shards every so many steps. So it is saved for each shard, and follows the shards.
"""

from collections.abc import Sequence

from ckpt.core.boxes import Box
from ckpt.core.notes import Note
from ckpt.training.capture.optimizers import LiveParameter
from ckpt.training.capture.settings import MAX_COUNTERS
from ckpt.training.loading.findings import Findings
from ckpt.training.loading.optimizers.saved import SavedOptimizer

_AT_FIRST = 1.0


def saved_max_counter(saved: SavedOptimizer, parameters: Sequence[LiveParameter], findings: Findings) -> float:
    """Returns the value for the kernel that has these parameters, and notes if it is not what each had."""
    values: set[float] = set()
    for parameter in parameters:
        assert parameter.owner
        recorded = saved.settings_of(parameter)
        values |= _of_own_shards(parameter, recorded.get(MAX_COUNTERS, ()))
        step = recorded.get("kernel", {}).get("step", 0)
        if MAX_COUNTERS not in recorded and parameter.owner.has_renewed_max_counter(step):
            message = "the checkpoint has no max_counter, so the rates are off until FBGEMM next computes it"
            findings.notes.append(Note("invented", saved.key, message))
    if len(values) > 1:
        message = "shards with different max_counters now share a kernel, which takes the largest"
        findings.notes.append(Note("merged", saved.key, message))
    return max(values, default=_AT_FIRST)


def _of_own_shards(parameter: LiveParameter, records: Sequence[Sequence[float]]) -> set[float]:
    """Returns the values of the saved shards that this rank has a part of. New rows go by the whole table's."""
    boxes = parameter.local_boxes if records else []
    values = set()
    for row, column, rows, columns, value in records:
        saved_box = Box((int(row), int(column)), (int(rows), int(columns)))
        if any(saved_box.intersect(box) for box in boxes):
            values.add(value)
    if boxes and not values:
        return {max(record[-1] for record in records)}
    return values

"""The numbers that a job or an evaluator stores with a checkpoint."""

import math
from collections.abc import Mapping
from typing import Any

from ckpt.core.errors import UsageError
from ckpt.formats.manifest import Metrics, fits_json


def as_metrics(metrics: Mapping[str, Any] | None) -> Metrics:
    """Takes Python's numbers, and tensors and arrays of one element. JSON has no NaN or infinity, so those are None."""
    if metrics is not None and not isinstance(metrics, Mapping):
        raise UsageError(f"metrics is a dict such as {{'auc': 0.81}}, not {metrics!r}.")
    numbers: Metrics = {}
    for name, value in (metrics or {}).items():
        try:
            number = value.item() if hasattr(value, "item") else value
            is_finite = math.isfinite(number)
        except (TypeError, ValueError, RuntimeError, OverflowError) as error:
            raise UsageError(f"The metric {name!r} is not one number: {error}.") from error
        if not isinstance(name, str) or not fits_json(name):
            raise UsageError(f"The name of a metric is text, not {name!r}.")
        numbers[name] = float(number) if is_finite else None
    return numbers

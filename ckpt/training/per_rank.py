"""`PerRank`."""

from dataclasses import dataclass
from typing import Any


@dataclass
class PerRank:
    """State that is meant to differ between ranks, such as the data position, an RNG's state or a metric.

    A load under another world size leaves it as it is, and names it in the report.

    Attributes:
        value: anything that `save` takes as a plain value, which a load replaces; or a Stateful, which it loads.
    """

    value: Any


def rank_step(rank: int) -> str:
    """Returns the name under which one rank's value is stored."""
    return f"rank_{rank}"

"""`PerRank`."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from ckpt.core.errors import UsageError

OnResize = Callable[[list[Any]], Any]


@dataclass
class PerRank:
    """State that is meant to differ between ranks, such as an RNG's state or a metric.

    Attributes:
        value: a plain value, which a load replaces, or a Stateful, which it loads.
        on_resize: a function for a load under another world size. It gets all saved ranks' values or state dicts, in
            order, and returns this rank's. Without it, such a load keeps `value`, and warns.
    """

    value: Any
    on_resize: OnResize | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        check_on_resize(self.on_resize)


def check_on_resize(on_resize: object) -> None:
    """Refuses at once what would otherwise fail only on the day that the job is resized."""
    if on_resize is not None and not callable(on_resize):
        raise UsageError(f"on_resize is a function that takes the list of all saved values, not {on_resize!r}.")


def rank_step(rank: int) -> str:
    """Returns the name under which one rank's value is stored."""
    return f"rank_{rank}"

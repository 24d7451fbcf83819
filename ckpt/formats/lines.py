"""The line of its run on which a step was saved, as the manifest records it."""

from __future__ import annotations

import msgspec


class Fork(msgspec.Struct, frozen=True):
    """A point from which a job has gone on. Every job begins one, since it cannot see what lies on other disks.

    Attributes:
        id: random.
        after: the last step that is taken over from the line before.
        goes_back: whether it has knowingly left later steps behind.
    """

    id: str
    after: int
    goes_back: bool = False


class Line(msgspec.Struct, frozen=True):
    """One way through a run's history, from its start.

    Attributes:
        run: the run's id.
        forks: those that lead here, oldest first.
        times_back: how often the run had gone back when the line began, on this line or on others.
        serial: higher than that of any line that was known then.
    """

    run: str
    forks: tuple[Fork, ...]
    times_back: int
    serial: int

    @property
    def id(self) -> str:
        return self.forks[-1].id

    def __post_init__(self) -> None:
        if not self.forks:
            raise ValueError("a line has no fork")

    def continues(self, other: Line) -> bool:
        """Whether it is the other line, or has forked from it."""
        return self.forks[: len(other.forks)] == other.forks

    def includes(self, other: Line, step: int) -> bool:
        """Whether a step that was saved on the other line is part of this one."""
        return self.continues(other) and all(step <= fork.after for fork in self.forks[len(other.forks) :])

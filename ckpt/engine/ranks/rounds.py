"""Rounds between the ranks and rank 0, for a job that is written as a sequence of functions.

A rank that raises by itself leaves the others waiting. So all work that may fail is done inside a round, or its
failure is kept and raised inside the next one.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Generic, TypeVar

from ckpt.engine.ranks.team import Team

Kept = TypeVar("Kept")
Sent = TypeVar("Sent")
Decided = TypeVar("Decided")
Answer = TypeVar("Answer")


@dataclass(frozen=True, kw_only=True)
class RoundResult(Generic[Kept, Sent]):
    """The result of one side's work in a round: what stays in this process, and what travels to the other side."""

    kept: Kept
    sent: Sent


@dataclass(frozen=True)
class Consultation(Generic[Kept, Decided, Answer]):
    """What one rank has after a round.

    Attributes:
        own: what its own work has kept.
        decided: what rank 0's decision has kept. It is None on the other ranks.
        answer: what rank 0 has sent to this rank.
    """

    own: Kept
    decided: Decided | None
    answer: Answer


def consult_rank0(
    team: Team,
    work: Callable[[], RoundResult[Kept, Sent]],
    decide: Callable[[Kept, list[Sent]], RoundResult[Decided, list[Answer]]],
) -> Consultation[Kept, Decided, Answer]:
    """Is `team.gather_and_scatter` for steps that also keep something, such as tensors. Every rank must call it.

    Args:
        work: runs on every rank, and sends to rank 0.
        decide: runs on rank 0, with what that has kept and what all have sent. It sends an answer for each rank.
    """
    own: list[Kept] = []
    decided: list[Decided] = []

    def run_work() -> Sent:
        result = work()
        own.append(result.kept)
        return result.sent

    def run_decision(messages: list[Sent]) -> list[Answer]:
        result = decide(own[0], messages)
        decided.append(result.kept)
        return result.sent

    answer = team.gather_and_scatter(run_work, run_decision)
    return Consultation(own[0], decided[0] if decided else None, answer)


def of_rank0(value: Decided | None) -> Decided:
    """Returns a value that only rank 0 has. Only code that runs on rank 0 may call it."""
    assert value is not None
    return value


class DeferredFailure:
    """Keeps the first failure of a rank's own work, until it can be raised without leaving other ranks waiting."""

    def __init__(self) -> None:
        self._error: Exception | None = None

    @contextmanager
    def catching(self) -> Iterator[None]:
        """Keeps a failure of the block, and goes on behind it."""
        try:
            yield
        except Exception as error:
            self._error = self._error or error

    @property
    def has_failed(self) -> bool:
        return self._error is not None

    def raise_if_any(self) -> None:
        if self._error:
            raise self._error

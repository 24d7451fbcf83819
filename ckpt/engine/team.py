"""The processes that work on one job. This class is a team of one."""

from collections.abc import Callable
from typing import Any, TypeVar

from ckpt.core.errors import CheckpointError

T = TypeVar("T")
U = TypeVar("U")


class RankLostError(CheckpointError):
    """Another process has died. Trying again may work."""


class Team:
    """A subclass provides `gather` and `scatter`. Everything goes through rank 0, so traffic grows linearly."""

    rank = 0
    size = 1
    resumes = False  # whether a launcher may start it again, so that it looks for its own unfinished work
    is_restart = False

    def gather(self, item: Any) -> list[Any]:
        """Every member's item, on rank 0."""
        return [item]

    def scatter(self, items: list[Any]) -> Any:
        """This member's element of rank 0's list."""
        return items[0]

    def gather_and_scatter(self, work: Callable[[], T], decide: Callable[[list[T]], list[U]]) -> U:
        """Everybody works, and rank 0 makes an answer for each from all the results.

        A failure anywhere is raised everywhere, with its cause, so that nobody is left waiting.
        """
        own, result = _attempt(work)
        outcomes = self.gather((own and _describe(own, self.rank), result))
        failure, answers = next((failure for failure, _ in outcomes if failure), None), [None] * self.size
        if self.rank == 0 and not failure:
            own, decided = _attempt(lambda: decide([result for _, result in outcomes]))
            failure, answers = own and _describe(own, None), decided or answers
        failure, answer = self.scatter([(failure, answer) for answer in answers])
        if own:
            raise own
        if failure:
            raise failure[0](failure[1])
        return answer  # type: ignore[no-any-return]

    def gather_and_broadcast(self, work: Callable[[], T], decide: Callable[[list[T]], U]) -> U:
        """`gather_and_scatter`, with one answer for all."""
        return self.gather_and_scatter(work, lambda results: [decide(results)] * self.size)

    def run_on_all(self, work: Callable[[], T]) -> T:
        """Everybody works and keeps its own result, unless anybody has failed."""
        results: list[T] = []
        self.gather_and_broadcast(lambda: results.append(work()), lambda _: None)
        return results[0]

    def run_on_rank0(self, work: Callable[[], T]) -> T:
        """Rank 0 works, and everybody gets its result or its failure."""
        return self.gather_and_broadcast(lambda: None, lambda _: work())


def _attempt(work: Callable[[], Any]) -> tuple[Exception | None, Any]:
    try:
        return None, work()
    except Exception as error:
        return error, None


def _describe(error: Exception, rank: int | None) -> tuple[type[CheckpointError], str]:
    """Only the text travels, since other people's exceptions may not survive pickling."""
    where = "" if rank is None else f"On rank {rank}: "
    if isinstance(error, CheckpointError):
        return type(error), f"{where}{error}"
    return CheckpointError, f"{where}{type(error).__name__}: {error}"

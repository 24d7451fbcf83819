"""The processes that work on one job. This class is a team of one."""

from collections.abc import Callable
from datetime import timedelta
from typing import Any, NamedTuple, TypeVar

from ckpt.core.arrays import Array
from ckpt.core.errors import CheckpointError

T = TypeVar("T")
U = TypeVar("U")


class RankLostError(CheckpointError):
    """Another process has died. Trying again may work."""


def rank_lost(who: str, awaited: str, cause: str, timeout: timedelta) -> RankLostError:
    """Returns the error for a failed transfer. Only gloo's message tells a wait that has run out from a reset."""
    if "Timed out" in cause:
        what = f"has died, or did not {awaited} within {timeout}"
    else:
        what = "has died, or has left the job. Its own log may say why"
    return RankLostError(f"{who} {what} ({cause}). The last checkpoint is unharmed.")


class _Failure(NamedTuple):
    """An error as it travels between ranks. Other people's exceptions may not survive pickling."""

    error_type: type[CheckpointError]
    message: str


class Team:
    """The ranks of a job. A subclass provides `gather`, `scatter` and the transfers of bytes.

    Decisions go through rank 0, so traffic grows linearly with the size.

    Attributes:
        rank: this process's number.
        size: the number of processes.
        resumes: whether a launcher may start the job again, so that it looks for its own unfinished work.
        is_restart: whether the launcher has done so.
    """

    rank = 0
    size = 1
    resumes = False
    is_restart = False

    @property
    def waited_seconds(self) -> float:
        """How long this rank has waited for others, since the team was made or last forgot that."""
        return 0.0

    def gather(self, item: Any) -> list[Any]:
        """Returns every rank's item on rank 0, and an empty list on the others."""
        return [item]

    def scatter(self, items: list[Any]) -> Any:
        """Returns this rank's element of rank 0's list."""
        return items[0]

    def send(self, array: Array, rank: int) -> None:
        """Sends contiguous bytes to another rank, and returns once that has taken them."""
        raise ValueError(f"A team of one has no rank {rank}.")

    def receive(self, array: Array, rank: int) -> None:
        """Fills contiguous bytes with what another rank sends."""
        raise ValueError(f"A team of one has no rank {rank}.")

    def send_and_receive(self, sent: Array, to_rank: int, received: Array, from_rank: int) -> None:
        """Does both at once, so that ranks in a ring do not wait for each other. An empty array is not transferred."""
        raise ValueError(f"A team of one has no rank {to_rank}.")

    def gather_and_scatter(self, work: Callable[[], T], decide: Callable[[list[T]], list[U]]) -> U:
        """Runs `work` on every rank, and `decide` on rank 0, which makes an answer for each from all the results.

        A failure anywhere is raised everywhere, with its cause, so that nobody is left waiting.
        """
        own_error, result = attempt(work)
        outcomes = self.gather((describe(own_error, self.rank), result))

        failure = next((failure for failure, _ in outcomes if failure), None)
        answers = [None] * self.size
        if self.rank == 0 and failure is None:
            results = [result for _, result in outcomes]
            own_error, decided = attempt(lambda: decide(results))
            failure = describe(own_error, None)
            answers = decided or answers

        failure, answer = self.scatter([(failure, answer) for answer in answers])
        if own_error is not None:
            raise own_error
        if failure is not None:
            raise failure.error_type(failure.message)
        return answer  # type: ignore[no-any-return]

    def gather_and_broadcast(self, work: Callable[[], T], decide: Callable[[list[T]], U]) -> U:
        """Does the same as `gather_and_scatter`, with one answer for all."""
        return self.gather_and_scatter(work, lambda results: [decide(results)] * self.size)

    def run_on_all(self, work: Callable[[], T]) -> T:
        """Runs `work` on every rank. Each keeps its own result, unless any has failed."""
        results: list[T] = []
        self.gather_and_broadcast(lambda: results.append(work()), lambda _: None)
        return results[0]

    def run_on_rank0(self, work: Callable[[], T]) -> T:
        """Runs `work` on rank 0, and gives every rank its result or its failure."""
        return self.gather_and_broadcast(lambda: None, lambda _: work())


def attempt(work: Callable[[], Any]) -> tuple[Exception | None, Any]:
    """Returns the error and the result of a call, one of which is None."""
    try:
        return None, work()
    except Exception as error:
        return error, None


def describe(error: Exception | None, rank: int | None) -> _Failure | None:
    """Returns an error in the form in which it travels, with the rank that has met it."""
    if error is None:
        return None
    where = "" if rank is None else f"On rank {rank}: "
    if isinstance(error, CheckpointError):
        return _Failure(type(error), f"{where}{error}")
    return _Failure(CheckpointError, f"{where}{type(error).__name__}: {error}")

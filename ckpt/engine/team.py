"""The processes that work on one job. This class is a team of one."""

from collections.abc import Callable
from typing import Any, TypeVar

from ckpt.core.errors import CheckpointError

T = TypeVar("T")


class Team:
    rank = 0
    size = 1

    def exchange(self, item: Any) -> list[Any]:
        """Every member's item, for every member."""
        return [item]

    def together(self, work: Callable[[], T]) -> list[T]:
        """Everybody works and gets all results. A failure anywhere is raised everywhere, so that nobody waits."""
        try:
            result = work()
        except Exception as error:
            # Only the text travels: other exceptions may not survive pickling.
            expected = isinstance(error, CheckpointError)
            self.exchange((type(error), str(error)) if expected else (CheckpointError, repr(error)))
            raise
        outcomes = self.exchange((None, result))
        for rank, (failure, message) in enumerate(outcomes):
            if failure:
                raise failure(f"Rank {rank} failed: {message}")
        return [result for _, result in outcomes]

    def lead(self, work: Callable[[], T]) -> T:
        """Rank 0 works, and everybody gets its result or its failure."""
        result: Any = self.together(work if self.rank == 0 else lambda: None)[0]
        return result  # type: ignore[no-any-return]

"""Where a follower stands in a run's history, and which steps come next."""

from typing import NamedTuple

from ckpt.formats.lines import Line
from ckpt.runs.lines.history import History
from ckpt.runs.steps.run import SavedStep, files_of
from ckpt.storage.store import Info


class Cursor(NamedTuple):
    """The save that a follower has had last, its files, and the line that was current then."""

    step: SavedStep
    save_id: str
    files: dict[str, Info]
    line: Line | None

    def next_steps(self, history: History) -> list[SavedStep]:
        """Returns the steps that may come next, in the order in which to try them.

        Those are the later ones. If the run has gone back behind the cursor, they are the steps that it has saved
        since, and failing those the newest one that it has kept: a server must not stay with an abandoned model.
        """
        steps = history.steps()
        position = self.step.position
        later = [step for step in steps if step.position > position]
        here = [step for step in steps if step.position == position]
        if any(self._is_at(step, history) for step in here):
            return later
        parting = self._last_shared_step(history.line)
        if parting >= self.step.number:
            # It has been pruned, or replaced under its name.
            return [*(step for step in here if step.name == self.step.name), *later]
        saved_since = [step for step in steps if step.number > parting]
        kept = [step for step in steps if step.number <= parting]
        return [*saved_since, *reversed(kept)]

    def _is_at(self, step: SavedStep, history: History) -> bool:
        """The files come first, since the id of another writer's step may take reading it."""
        return files_of(step.location) == self.files or history.save_id(step.location) == self.save_id

    def _last_shared_step(self, line: Line | None) -> int:
        """Returns up to which number the cursor's line and the current one have the same steps."""
        if line is None:
            forks = set()
        elif self.line is None:
            forks = {fork for fork in line.forks if fork.goes_back}
        else:
            forks = set(line.forks) ^ set(self.line.forks)
        return min((fork.after for fork in forks), default=self.step.number)

"""Every rank's part in the uploads to a manager's mirror."""

import sys
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta

from ckpt.core.unheard import before_exit
from ckpt.engine.ranks.channel import Channel
from ckpt.engine.ranks.team import RankLostError
from ckpt.runs.sync.uploaders import Uploaders
from ckpt.training.managing.mirror import Mirror
from ckpt.training.runner import Runner

_AFTER_FAILURE = timedelta(seconds=30)  # a launcher restarts a job only once it has ended, and the next one catches up
_MARGIN = timedelta(seconds=10)


@dataclass(frozen=True)
class _Leaving:
    """Asks rank 0 to upload the last save. It is answered once no upload runs, or when `patience` has run out."""

    patience: timedelta


class UploadTeam:
    """Keeps a rank at hand for rank 0's `Mirror` until the job's last save is uploaded, however the job ends.

    Args:
        timeout: how long a rank that has finished waits for that.
    """

    def __init__(self, runner: Runner, mirror: Mirror, uploaders: Uploaders, timeout: timedelta) -> None:
        self._runner = runner
        self._mirror = mirror
        self._uploaders = uploaders
        self._timeout = timeout
        self._channel = Channel()

    def connect(self) -> None:
        """Comes before whatever may start an upload. Every rank must call it."""
        self._channel = self._runner.channel()
        self._uploaders.serve(self._channel)
        self._channel.serve(_Leaving, self._see_off)
        before_exit.add(self._leave_program)

    def wait(self) -> None:
        """Waits for the last save and its upload, and raises their failure. Every rank must call it."""
        try:
            self._runner.wait()
        except Exception as error:
            self.leave(error)  # the save before it is the last one, then
            raise
        before_exit.discard(self._leave_program)
        self._runner.run_on_rank0(self._mirror.wait)

    def leave(self, failure: BaseException | None) -> None:
        """Stands in for `wait` where the other ranks may not come. An upload's failure is left for the exit status."""
        before_exit.discard(self._leave_program)
        self._runner.join()
        self._mirror.send_last()
        if self._channel.size == 1 or isinstance(failure, KeyboardInterrupt):
            return  # the interpreter waits for rank 0's own threads
        has_failed = failure is not None and not isinstance(failure, SystemExit)
        patience = min(_AFTER_FAILURE, self._timeout) if has_failed else self._timeout
        with suppress(RankLostError):
            self._channel.ask(0, _Leaving(patience), timeout=patience + _MARGIN)

    def _leave_program(self) -> None:
        self.leave(getattr(sys, "last_value", None))  # the exception that has ended the program, if one has

    def _see_off(self, request: _Leaving) -> None:
        self._mirror.send_last()
        self._mirror.join(request.patience)

"""Runs independent units on threads, as many at once as the memory budget holds."""

import threading
from collections.abc import Callable, Mapping
from typing import Protocol

from ckpt.core.context import Context
from ckpt.core.errors import UsageError
from ckpt.core.text import format_size
from ckpt.engine.receipts import Receipt
from ckpt.engine.resources import Resources

Advance = Callable[[int], None]
Progress = Callable[[int, int], None]  # bytes done, bytes in all


class Unit(Protocol):
    nbytes: int
    memory: int  # what it holds beside its reader

    def run(self, context: Context, advance: Advance) -> Receipt: ...


class _Cancelled(BaseException):
    """Unwinds a worker after another has failed, or after Ctrl-C."""


def run_units(
    units: Mapping[int, Unit],
    resources: Resources,
    progress: Progress | None = None,
    on_done: Callable[[int, Receipt], None] = lambda index, receipt: None,
) -> dict[int, Receipt]:
    """Raises the first failure, once every worker has stopped and cleaned up."""
    needed = max((resources.reader_memory(unit.nbytes) + unit.memory for unit in units.values()), default=0)
    if needed > resources.memory:
        raise UsageError(f"This job needs a memory budget of about {format_size(needed * 1.4)}. Raise --memory.")
    return _Pool(units, resources, progress, on_done).run()


class _Pool:
    def __init__(
        self,
        units: Mapping[int, Unit],
        resources: Resources,
        progress: Progress | None,
        on_done: Callable[[int, Receipt], None],
    ) -> None:
        self._waiting = list(units.items())[::-1]
        self._resources, self._progress, self._on_done = resources, progress, on_done
        self._total, self._done = sum(unit.nbytes for unit in units.values()), 0
        self._free = resources.memory
        self._changed = threading.Condition()
        self._receipts: dict[int, Receipt] = {}
        self._failure: BaseException | None = None
        self._running = 0

    def run(self) -> dict[int, Receipt]:
        self._advance(0)
        try:
            for _ in range(min(self._resources.threads, len(self._waiting))):
                threading.Thread(target=self._work, name="ckpt-worker").start()
            self._wait()
        except BaseException as interrupt:
            self._fail(interrupt)
            self._wait()
        if self._failure:
            raise self._failure
        return self._receipts

    def _wait(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._running and (self._failure or not self._waiting))

    def _cost(self, unit: Unit) -> int:
        return self._resources.reader_memory(unit.nbytes) + unit.memory

    def _work(self) -> None:
        while taken := self._take():
            index, unit = taken
            try:
                with self._resources.context() as context:
                    receipt = unit.run(context, self._advance)
                    receipt.close(context)
                self._on_done(index, receipt)
                self._receipts[index] = receipt
            except BaseException as error:
                self._fail(error)
            with self._changed:
                self._free += self._cost(unit)
                self._running -= 1
                self._changed.notify_all()

    def _take(self) -> tuple[int, Unit] | None:
        with self._changed:
            while self._waiting and not self._failure:
                if (cost := self._cost(self._waiting[-1][1])) <= self._free:
                    self._free -= cost
                    self._running += 1
                    return self._waiting.pop()
                self._changed.wait()
        return None

    def _fail(self, error: BaseException) -> None:
        with self._changed:
            self._failure = self._failure or error
            self._changed.notify_all()

    def _advance(self, nbytes: int) -> None:
        if self._failure:
            raise _Cancelled
        if self._progress:
            with self._changed:
                self._done += nbytes
                self._progress(self._done, self._total)

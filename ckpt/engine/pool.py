"""Runs independent units on threads, as many at once as the memory budget holds."""

import functools
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Protocol

from ckpt.core.errors import UsageError
from ckpt.core.reading.buffers import Buffers
from ckpt.core.reading.context import Context
from ckpt.core.text import format_size
from ckpt.engine.receipts import Receipt
from ckpt.engine.resources import Resources
from ckpt.storage.remote.retries import without_retries
from ckpt.storage.store import with_new_uploads

Advance = Callable[[int], None]
Progress = Callable[[int, int], None]  # bytes done, bytes in all


class Unit(Protocol):
    """A part of a job that one thread can do without any other.

    Attributes:
        nbytes: how much it delivers, for progress.
        memory: what it holds beside its reader and buffers.
    """

    nbytes: int
    memory: int

    def run(self, context: Context, advance: Advance) -> Receipt:
        """Does the work, and tells `advance` of each block's bytes. That call raises if the job is given up."""


@dataclass
class CallUnit:
    """A unit that calls a function, and has no more for its receipt than what the context has recorded."""

    function: Callable[[Context, Advance], None]
    nbytes: int
    memory: int = 0

    def run(self, context: Context, advance: Advance) -> Receipt:
        self.function(context, advance)
        return Receipt()


class _Cancelled(BaseException):
    """Unwinds a worker after another has failed, or after Ctrl-C."""


def run_units(
    units: Mapping[int, Unit],
    resources: Resources,
    progress: Progress | None = None,
    on_done: Callable[[int, Receipt], None] = lambda index, receipt: None,
) -> dict[int, Receipt]:
    """Runs the units, and returns their receipts by number.

    The first failure is raised once every worker has stopped and cleaned up.

    Args:
        units: the work, by number. They are started in this order.
        resources: the memory and the threads that they may use.
        progress: is told the bytes done and the bytes in all.
        on_done: is called on the worker's thread for each unit that has finished.
    """
    return _Pool(units, resources, progress, on_done).run()


class _Pool:
    def __init__(
        self,
        units: Mapping[int, Unit],
        resources: Resources,
        progress: Progress | None,
        on_done: Callable[[int, Receipt], None],
    ) -> None:
        self._waiting = list(reversed(list(units.items())))  # the next one is last
        self._resources = resources
        self._progress = progress
        self._on_done = on_done
        self._total_bytes = sum(unit.nbytes for unit in units.values())
        self._done_bytes = 0
        self._free_memory = resources.memory

        needed = max((self._cost(unit) for unit in units.values()), default=0)
        if needed > resources.memory:
            raise UsageError(f"This job needs a memory budget of about {format_size(needed * 1.4)}. Raise --memory.")
        self._threads = min(resources.threads, len(units))
        # What each worker may use beyond its unit's cost, even if all of them run the most costly unit.
        self._spare_memory = max(0, resources.memory // max(1, self._threads) - needed)

        self._changed = threading.Condition()
        self._receipts: dict[int, Receipt] = {}
        self._failure: BaseException | None = None
        self._running = 0
        self._idle_buffers: list[Buffers] = []  # there are never more than units have run at once

    def run(self) -> dict[int, Receipt]:
        self._advance(0)
        try:
            for _ in range(self._threads):
                threading.Thread(target=self._work, name="ckpt-worker").start()
            self._wait()
        except BaseException as interrupt:
            self._fail(interrupt)
            with without_retries():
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
        while True:
            taken = self._take()
            if taken is None:
                return
            index, unit, buffers = taken
            try:
                receipt = with_new_uploads(functools.partial(self._run_unit, unit, buffers))
                self._on_done(index, receipt)
                self._receipts[index] = receipt
            except BaseException as error:
                self._fail(error)
            with self._changed:
                self._idle_buffers.append(buffers)
                self._free_memory += self._cost(unit)
                self._running -= 1
                self._changed.notify_all()

    def _run_unit(self, unit: Unit, buffers: Buffers) -> Receipt:
        with self._resources.context(self._spare_memory, buffers) as context:
            receipt = unit.run(context, self._advance)
            receipt.close(context)
        return receipt

    def _take(self) -> tuple[int, Unit, Buffers] | None:
        """Waits until the next unit fits the budget, and returns it with buffers. Returns None if there is none."""
        with self._changed:
            while self._waiting and not self._failure:
                index, unit = self._waiting[-1]
                cost = self._cost(unit)
                if cost <= self._free_memory:
                    self._free_memory -= cost
                    self._running += 1
                    self._waiting.pop()
                    buffers = self._idle_buffers.pop() if self._idle_buffers else Buffers(self._resources.allocate)
                    return index, unit, buffers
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
                self._done_bytes += nbytes
                self._progress(min(self._done_bytes, self._total_bytes), self._total_bytes)  # a unit may run again

"""Background work whose failure must reach somebody. If nobody has asked for it, the process ends with status 1."""

import atexit
import ctypes
import multiprocessing
import multiprocessing.util
import os
import sys
import threading
from collections.abc import Callable
from concurrent import futures
from contextlib import suppress
from typing import Any, TypeVar

from ckpt.core import background

T = TypeVar("T")
_FAILED = 1  # the exit status
_AFTER_OTHER_FINALIZERS = -1000


class WatchedFuture(futures.Future[T]):
    """A future that knows whether anybody has asked for its failure.

    Attributes:
        subject: names the work, as in "the last async_save".
    """

    def __init__(self, subject: str) -> None:
        super().__init__()
        self.subject = subject

    def result(self, timeout: float | None = None) -> T:
        self.exception(timeout)
        return super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        failure = super().exception(timeout)
        self.dismiss()
        return failure

    def set_result(self, result: T) -> None:
        self.dismiss()
        super().set_result(result)

    def dismiss(self) -> None:
        """Makes its failure count no longer, as when later work does the same again."""
        _unheard.discard(self)


_unheard: set[WatchedFuture[Any]] = set()  # work that is running, or whose failure nobody was told
_has_finalizer = threading.Event()


class _BeforeExit:
    """Calls that start the work which must not be left undone when the program ends. Each is made once."""

    def __init__(self) -> None:
        self._calls: set[Callable[[], None]] = set()
        os.register_at_fork(after_in_child=self._calls.clear)
        # Unlike `atexit`, this comes before the interpreter waits for its threads. `concurrent.futures` uses it too.
        with suppress(RuntimeError):  # this module is first imported while the program ends
            threading._register_atexit(self.run)  # type: ignore[attr-defined]

    def add(self, call: Callable[[], None]) -> None:
        _add_finalizer()
        self._calls.add(call)

    def discard(self, call: Callable[[], None]) -> None:
        self._calls.discard(call)

    def run(self) -> None:
        while self._calls:
            self._calls.pop()()


before_exit = _BeforeExit()


def start_watched(subject: str, call: Callable[..., T], *args: Any) -> WatchedFuture[T]:
    """Starts a call on a new thread, which the interpreter waits for, and returns the future of its result."""
    _add_finalizer()
    future: WatchedFuture[T] = WatchedFuture(subject)
    _unheard.add(future)
    background.start_for(future, call, *args)
    return future


def _add_finalizer() -> None:
    if multiprocessing.parent_process() and not _has_finalizer.is_set():
        _has_finalizer.set()
        multiprocessing.util.Finalize(None, _end_child, exitpriority=_AFTER_OTHER_FINALIZERS)


def _report_failures() -> bool:
    """Waits for all work, prints each failure that nobody was told, and returns whether there was one."""
    before_exit.run()
    has_failed = False
    while _unheard:  # the end of a save may start an upload
        future = _unheard.pop()
        failure = future.exception()
        if failure is not None:
            print(f"ckpt: {future.subject} has failed: {failure}", file=sys.stderr, flush=True)
            has_failed = True
    return has_failed


def _end_child() -> None:
    """A process that `multiprocessing` has forked runs no exit handlers, but it does run these finalizers."""
    if _report_failures():
        sys.stdout.flush()
        os._exit(_FAILED)


@atexit.register
def _end_interpreter() -> None:
    if not _report_failures():
        return
    # Python ignores a SystemExit here, and `os._exit` would skip the job's other exit handlers and leave its files
    # unflushed. So the C library is asked to call `_exit` once the interpreter has ended in its usual way.
    libc = ctypes.CDLL(None)
    libc["__cxa_atexit"](libc["_exit"], ctypes.c_void_p(_FAILED), None)


os.register_at_fork(after_in_child=_unheard.clear)  # a child has none of its parent's threads
os.register_at_fork(after_in_child=_has_finalizer.clear)

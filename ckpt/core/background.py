"""Overlaps calls that mostly wait, such as requests to an object store.

Each gets a thread of its own. A shared pool could deadlock when one call waits for another, and takes no more work
once the interpreter starts to exit, which is when the last background save of a job still runs.
"""

import contextvars
import threading
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future, wait
from typing import Any, TypeVar

T = TypeVar("T")
U = TypeVar("U")
MAX_REQUESTS = 32  # that one caller has under way


def start(call: Callable[..., T], *args: Any) -> Future[T]:
    """Starts a call on a new thread, and returns the future of its result."""
    future: Future[T] = Future()
    start_for(future, call, *args)
    return future


def start_for(future: Future[T], call: Callable[..., T], *args: Any) -> None:
    """Starts a call on a new thread, which gives its result to a future that the caller has made."""
    future.set_running_or_notify_cancel()
    unused = [args]  # the thread lets go of them before anybody hears of its end, since they may be large

    def run() -> None:
        try:
            future.set_result(call(*unused.pop()))
        except BaseException as error:
            future.set_exception(error)

    # The call goes on with its caller's work, so it sees the same context variables.
    threading.Thread(target=contextvars.copy_context().run, args=(run,), name="ckpt-background").start()


def overlapped(call: Callable[[T], U], items: Iterable[T], width: int = MAX_REQUESTS) -> list[U]:
    """Calls `call` for each item, up to `width` at once, and returns the results in order.

    If one call fails, its error is raised once all others have ended.
    """
    if width == 1:
        return list(map(call, items))
    running: deque[Future[U]] = deque()
    results = []
    try:
        for item in items:
            if len(running) >= width:
                results.append(running.popleft().result())
            running.append(start(call, item))
        results.extend(future.result() for future in running)
        return results
    finally:
        wait(running)

"""Keeps Python's garbage collector from walking a whole training process again and again during a job."""

import gc
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_NEVER = 2**31 - 1
_changing = threading.Lock()


@contextmanager
def without_full_collections() -> Iterator[None]:
    """Puts off the collections of the oldest generation. Young garbage, which may hold buffers, still goes.

    A plan is many small objects that live until the job ends. Each time they have grown the heap by a quarter, Python
    would walk all of it, torch's million objects included, and find nothing.
    """
    with _changing:
        young, middle, old = gc.get_threshold()
        gc.set_threshold(young, middle, _NEVER)
    try:
        yield
    finally:
        if old != _NEVER:  # or else another thread's job has put them off, and will allow them again
            with _changing:
                gc.set_threshold(*gc.get_threshold()[:2], old)

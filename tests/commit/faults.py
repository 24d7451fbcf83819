"""Makes each storage operation of a job fail in turn."""

import itertools
import os
import random
import secrets
import threading

from ckpt.core.errors import StorageError
from ckpt.storage.local import LOCAL, InPlace, LocalStore, _Handle
from ckpt.storage.location import locate
from ckpt.storage.remote.base import RemoteStore

LOCAL_OPERATIONS = [
    *((LocalStore, name) for name in ("info", "list", "create", "remove", "move", "sync_folder", "exchange")),
    (InPlace, "write"),
    (InPlace, "publish"),
    (_Handle, "read_into"),
]
LOCAL_READS = ("info", "list", "read_into")
REMOTE_READS = ("look at", "list", "read")


class Faults:
    """Fails operation number `at`: before it acts, after it has, or from then on, which is what a kill looks like.

    Attributes:
        writes: for each operation of the current run, whether it can change the store.
    """

    def __init__(self, monkeypatch, store):
        self.at = None
        self.mode = ""
        self.writes = []
        self._lock = threading.Lock()
        for owner, name in LOCAL_OPERATIONS if store is LOCAL else [(RemoteStore, "attempt")]:
            monkeypatch.setattr(owner, name, self._wrap(name, getattr(owner, name)))

    def _wrap(self, name, operation):
        def call(*args, **options):
            is_read = args[1] in REMOTE_READS if name == "attempt" else name in LOCAL_READS
            with self._lock:
                number = len(self.writes)
                self.writes.append(not is_read)
            if self.at is None or number < self.at or (number > self.at and self.mode != "for good"):
                return operation(*args, **options)
            if self.mode == "after":
                operation(*args, **options)
            raise StorageError("injected")

        return call

    def run(self, work, at, mode):
        """Returns `writes` as it was at the end of the work."""
        self.at = at
        self.mode = mode
        self.writes = []
        try:
            work()
        except StorageError as error:
            assert "injected" in str(error)
        self.at = None
        return list(self.writes)


def files_in(folder):
    """Returns the bytes of each file, in the order in which they were written."""
    files = locate(folder).walk()
    names = sorted(files, key=lambda name: files[name].modified)
    return {name: (locate(folder) / name).read_bytes(1 << 30) for name in names}


def each_fault(root, monkeypatch, prepare, work, modes=("before", "after", "for good")):
    """Yields a folder in each state that a failed run can leave. On S3, where a run is slow, only kills are tried.

    A read changes nothing. So a failure after it is a failure before it, and a kill there is a kill at the next write.
    """
    faults = Faults(monkeypatch, locate(root).store)
    monkeypatch.setattr(os, "fsync", lambda _: None)
    names = random.Random()  # every run gives its files the same names, so that equal states can be told
    monkeypatch.setattr(secrets, "randbelow", names.randrange)
    monkeypatch.setattr(secrets, "token_hex", lambda size: names.randbytes(size).hex())
    prepare(f"{root}/prepared")
    prepared = files_in(f"{root}/prepared")
    numbers = itertools.count()
    seen = set()

    def run(at, mode):
        # A job looks for deltas in the numbered folders near it. Earlier runs there would add to its operations.
        folder = f"{root}/{next(numbers)}/apart/run"
        for name, data in prepared.items():
            (locate(folder) / name).write_bytes(data)
        names.seed(0)
        return folder, faults.run(lambda: work(folder), at, mode)

    run(None, "")  # the first run may have to make the root, which no other does
    folder, writes = run(None, "")
    assert writes.count(True) > 3
    yield folder
    for mode in ["for good"] if root.startswith("s3") else modes:
        for at, is_write in enumerate(writes):
            if not is_write and mode != "before":
                continue
            folder, _ = run(at, mode)
            state = frozenset(files_in(folder).items())
            if state not in seen:
                seen.add(state)
                yield folder
    _, writes_at_last = run(None, "")
    assert len(writes_at_last) == len(writes), "the operations' numbers have shifted, so some have never failed"

"""Makes each storage operation of a job fail in turn."""

import itertools
import os
import threading

from ckpt.core.errors import StorageError
from ckpt.storage.local import LOCAL, InPlace, LocalStore, _Handle
from ckpt.storage.location import locate
from ckpt.storage.remote import RemoteStore

LOCAL_OPERATIONS = [
    *((LocalStore, name) for name in ("info", "list", "create", "remove", "move", "sync_folder", "exchange")),
    (InPlace, "write"),
    (InPlace, "publish"),
    (_Handle, "read_into"),
]


class Faults:
    """Fails operation number `at`: before it acts, after it has, or from then on, which is what a kill looks like."""

    def __init__(self, monkeypatch, store):
        self.at, self.mode, self.count, self._lock = None, "", 0, threading.Lock()
        for owner, name in LOCAL_OPERATIONS if store is LOCAL else [(RemoteStore, "attempt")]:
            monkeypatch.setattr(owner, name, self._wrap(getattr(owner, name)))

    def _wrap(self, operation):
        def call(*args, **options):
            with self._lock:
                number, self.count = self.count, self.count + 1
            if self.at is None or number < self.at or (number > self.at and self.mode != "for good"):
                return operation(*args, **options)
            if self.mode == "after":
                operation(*args, **options)
            raise StorageError("injected")

        return call


def each_fault(root, monkeypatch, prepare, work, modes=("before", "after", "for good")):
    """Yields a folder after each failed run. On S3, where a run is slow, only kills are tried."""
    faults = Faults(monkeypatch, locate(root).store)
    monkeypatch.setattr(os, "fsync", lambda _: None)
    for mode in ["for good"] if root.startswith("s3") else modes:
        for at in itertools.count():
            prepare(folder := f"{root}/{mode}-{at}")
            faults.at, faults.mode, faults.count = at, mode, 0
            try:
                work(folder)
            except StorageError as error:
                assert "injected" in str(error)
            faults.at, is_past_the_end = None, faults.count <= at
            yield folder
            locate(folder).remove_tree()
            if is_past_the_end:
                assert at > 5
                break

"""A move in a bucket that does not copy on the server, as Azure's does not."""

import pytest

from ckpt.core.errors import StorageError
from ckpt.storage.remote.buckets import BucketStore
from ckpt.storage.remote.parts import PartUpload
from ckpt.storage.store import Info


class Bucket(BucketStore):
    """Its listing says that each object has four bytes."""

    library = "none"
    needs = ()
    pages = None

    def __init__(self, objects):
        super().__init__(object, "bucket://", ())
        self.objects = objects

    def head(self, path):
        return Info(False, 4), None

    def fetch(self, path, start, stop):
        return self.objects[path][start:stop]

    def start_upload(self, path, size, exclusive, token):
        return SmallUpload(self.objects, path, size)

    def remove(self, path):
        del self.objects[path]


class SmallUpload(PartUpload):
    send_part = None
    join = None

    def __init__(self, objects, path, size):
        super().__init__(size)
        self._objects = objects
        self._path = path

    def send_whole(self, data):
        self._objects[self._path] = data.getvalue()


def test_a_move_keeps_the_bytes():
    bucket = Bucket({"b/old": b"abcd"})
    bucket.move("b/old", "b/new", exclusive=True)
    assert bucket.objects == {"b/new": b"abcd"}


def test_a_short_read_is_not_filled_up_with_zeros():
    bucket = Bucket({"b/old": b"ab"})
    with pytest.raises(StorageError, match="changed while it was moved"):
        bucket.move("b/old", "b/new", exclusive=True)
    assert bucket.objects == {"b/old": b"ab"}

"""What the local servers cannot show: a bucket that does not copy, and an object with the name of a folder."""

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


class Listed(Bucket):
    def head(self, path):
        return Info(False, len(self.objects[path])), None

    def pages(self, path, prefix, page_size=None):
        keys = [name.removeprefix("b/") for name in self.objects]
        yield {key: Info(False, 4) for key in keys if key.startswith(prefix)}


def test_an_empty_object_is_a_folder_only_if_something_lies_below_it():
    bucket = Listed({"b/step-1": b"", "b/step-1/.metadata": b"abcd", "b/step": b"", "b/x": b"ab", "b/x/y": b"abcd"})
    assert [bucket.info(f"b/{name}").is_folder for name in ("step-1", "step", "x")] == [True, False, False]

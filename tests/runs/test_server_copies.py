"""`sync` within a store that copies on the server, and reports the CRC of what it has copied."""

import uuid
import zlib

import pytest

import ckpt
from ckpt.core.errors import DamagedError, DeniedError
from ckpt.storage.location import locate
from ckpt.storage.remote.base import RemoteStore
from tests.stock import rand


@pytest.fixture
def bucket(monkeypatch):
    """Holds the checkpoint `a`, in whose data file one bit has flipped."""

    def copy(store, source, target, size, exclusive):
        store.fs.cp_file(source, target)
        return zlib.crc32(store.fs.cat_file(target))

    monkeypatch.setattr(RemoteStore, "copy", copy)
    root = f"memory://{uuid.uuid4().hex}"
    ckpt.save(f"{root}/a", {"t": rand(1000)})
    (name,) = [name for name in locate(f"{root}/a").walk() if name.endswith(".distcp")]
    file = locate(f"{root}/a") / name
    data = bytearray(file.read_bytes(1 << 20))
    data[len(data) // 2] ^= 1
    file.write_bytes(bytes(data))
    return root


def test_a_corrupt_file_is_not_committed_by_the_next_attempt(bucket):
    for _ in range(2):
        with pytest.raises(DamagedError, match="corrupt"):
            ckpt.sync(f"{bucket}/a", f"{bucket}/b")
    assert all(name.endswith("-job") for name in locate(f"{bucket}/b").walk())


def test_a_corrupt_copy_that_cannot_be_removed_is_not_committed_either(bucket, monkeypatch):
    remove = RemoteStore.remove

    def deny(store, path):
        if path.endswith(".distcp"):
            raise DeniedError("No.")
        remove(store, path)

    monkeypatch.setattr(RemoteStore, "remove", deny)
    for _ in range(2):
        with pytest.raises(DamagedError, match="corrupt"):
            ckpt.sync(f"{bucket}/a", f"{bucket}/b")
    assert ".metadata" not in locate(f"{bucket}/b").walk()


@pytest.mark.parametrize("verify", [True, False])
def test_a_copy_that_nobody_has_checked_is_read_before_it_pushes_out_another(bucket, monkeypatch, verify):
    monkeypatch.setattr(RemoteStore, "copy", lambda store, source, target, *_: store.fs.cp_file(source, target))
    ckpt.save(f"{bucket}/run/step-1", {"t": rand(1000)})
    ckpt.sync(f"{bucket}/run", f"{bucket}/backup", keep=1)
    ckpt.sync(f"{bucket}/a", f"{bucket}/run/step-2")
    result = ckpt.sync(f"{bucket}/run", f"{bucket}/backup", keep=1, verify=verify)
    assert len(result.removed) == (0 if verify else 1)
    if verify:
        with pytest.raises(DamagedError, match="step-2"):
            ckpt.sync(f"{bucket}/run", f"{bucket}/backup", keep=1)
        assert ckpt.verify(f"{bucket}/backup/step-1").ok

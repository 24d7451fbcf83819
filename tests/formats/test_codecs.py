"""Pickles and zips that no ordinary checkpoint has."""

import os
import pickle
import zipfile

import pytest
import torch

import ckpt
from ckpt.core.errors import DamagedError, LimitError, parsing
from ckpt.formats.codecs import zip_writer
from tests.stock import rand


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"\x80\x04Nr\xff\xff\xff\x7f.", "more than the pickle holds"),
        (b"\x80\x04\x8e" + (1 << 40).to_bytes(8, "little") + b".", "more than the pickle holds"),
        (b"\x80\x04})" + b"\x85" * 1_000_000 + b"Ns.", "limit of 100"),
        (b"\x80\x04})" + b"2\x86" * 80 + b"Ns.", "no opcode that a pickler writes"),
    ],
    ids=["memo", "length", "nesting", "doubling"],
)
def test_absurd_pickles_are_refused(tmp_path, data, cause):
    (tmp_path / ".metadata").write_bytes(data)
    with pytest.raises(ckpt.CheckpointError, match=cause):
        ckpt.open(tmp_path)


def test_a_zip_with_wide_records(tmp_path):
    """Past 65,535 members the directory takes the form that files over 4 GiB need."""
    layout = zip_writer.ZipLayout()
    frames = [layout.add(f"data/{n}", 0) for n in range(70000)]
    (tmp_path / "a.zip").write_bytes(b"".join(f.head + f.tail(0) for f in frames) + layout.directory([0] * 70000))
    assert len(zipfile.ZipFile(tmp_path / "a.zip").namelist()) == 70000


@pytest.mark.parametrize(("error", "cause"), [(MemoryError, "memory ran out"), (RecursionError, "stack ran out")])
def test_running_out_of_memory_is_not_damage(error, cause):
    with pytest.raises(LimitError, match=f"a.pt could not be read: .*{cause}"), parsing("a.pt"):
        raise error


def test_damage_has_a_cause_without_the_name_of_the_file(tmp_path):
    torch.save({"w": rand(2)}, tmp_path / "a (1).pt")
    os.truncate(tmp_path / "a (1).pt", 500)
    with pytest.raises(DamagedError, match=r"a \(1\).pt is damaged") as caught:
        ckpt.open(tmp_path / "a (1).pt")
    assert pickle.loads(pickle.dumps(caught.value)).cause == "ValueError: the zip has no end record"

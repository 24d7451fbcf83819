"""A delta between two quantized exports holds only the changed rows, with their scales and biases."""

import pytest
import torch

import ckpt
import converters
from tests.stock import WEIGHT, cut, rand, write_dcp

ROWS = 100_000


@pytest.mark.parametrize("bits", ["int8", "int4"])
@pytest.mark.parametrize(("dim", "sizes"), [(0, [ROWS]), (0, [70_000, 30_000]), (1, [4, 4])])
def test_a_delta_of_an_export_is_small_and_exact(tmp_path, bits, dim, sizes):
    table = rand(ROWS, 8)
    write_dcp(tmp_path / "a", {WEIGHT: cut(table, dim, sizes)})
    table[:: ROWS // 10] += torch.arange(1, 9)
    write_dcp(tmp_path / "b", {WEIGHT: cut(table, dim, sizes)})
    converters.convert(tmp_path / "a", tmp_path / "export-a", quantize=bits)
    converters.convert(tmp_path / "b", tmp_path / "export-b", quantize=bits)

    converters.convert(tmp_path / "b", tmp_path / "at-once", quantize=bits, parent=tmp_path / "export-a")
    converters.convert(tmp_path / "export-b", tmp_path / "afterwards", parent=tmp_path / "export-a")
    want = ckpt.open(tmp_path / "export-b")
    for name in ("at-once", "afterwards"):
        assert sum(file.stat().st_size for file in (tmp_path / name).iterdir()) < 30_000
        assert ckpt.verify(tmp_path / name).ok
        delta = ckpt.open(tmp_path / name)
        for key in (WEIGHT, f"{WEIGHT}_qscale", f"{WEIGHT}_qbias"):
            assert (delta[key][:] == want[key][:]).all()

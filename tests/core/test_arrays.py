"""The comparison of arrays by their bits."""

import numpy as np
import pytest

from ckpt.core.arrays import any_in_row, bits_differ, dtype_named


@pytest.mark.parametrize("name", ["bfloat16", "float32", "float64", "complex64", "complex128"])
def test_a_nan_equals_itself_and_the_two_zeros_differ(name):
    a = np.array([[np.nan, 1.0], [0.0, 1.0], [2.0, 3.0]]).astype(dtype_named(name))
    b = np.array([[np.nan, 1.0], [-0.0, 1.0], [2.0, 4.0]]).astype(dtype_named(name))
    assert any_in_row(bits_differ(a, b)).tolist() == [False, True, True]
    assert bits_differ(a[:, 0], b[:, 0]).tolist() == [False, True, False]


def test_imaginary_parts_count():
    assert bits_differ(np.array(1 + 2j), np.array(1 + 3j))

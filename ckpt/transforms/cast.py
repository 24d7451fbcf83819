"""Another dtype, rounded as torch rounds."""

from collections.abc import Mapping

import numpy as np

from ckpt.core.arrays import Array, DType, is_float
from ckpt.core.boxes import Box
from ckpt.core.notes import Note
from ckpt.core.reader import Reader
from ckpt.core.tensors import DerivedTensor, LazyTensor

OVERFLOW = "overflow"


class Cast(DerivedTensor):
    """Finite values that the new dtype cannot hold are counted in the reader's tally."""

    def __init__(self, key: str, source: LazyTensor, dtype: DType) -> None:
        super().__init__(source)
        self.dtype, self._key = dtype, key

    def read(self, box: Box, out: Array, reader: Reader) -> None:
        for part in box.blocks(reader.block_bytes // self.dtype.itemsize):  # it makes several copies
            self._read_block(part, out[part.within(box)], reader)

    def _read_block(self, box: Box, out: Array, reader: Reader) -> None:
        with reader.buffer(box.sizes, self.source.dtype) as values, np.errstate(all="ignore"):
            self.source.read(box, values, reader)
            # torch takes every narrow float by way of float32, and rounding twice can differ from rounding once.
            narrow = is_float(self.dtype) and self.dtype.itemsize < 4
            wide = values.astype(np.float32, copy=False) if narrow else values
            np.copyto(out, wide, casting="unsafe")
            if is_float(self.dtype) and not np.abs(wide).max() <= _largest(self.dtype):
                reader.tally[self._key, OVERFLOW] += int((np.isfinite(values) & ~np.isfinite(out)).sum())
                if self.dtype.name == "float8_e4m3fn":  # the one dtype for which torch saturates
                    np.copyto(out, np.clip(wide, -_largest(self.dtype), _largest(self.dtype)), casting="unsafe")


def overflow_notes(tally: Mapping[tuple[str, str], float]) -> list[Note]:
    counts = {key: count for (key, what), count in tally.items() if what == OVERFLOW and count}
    return [Note("cast", key, f"{count:,.0f} values overflow the new dtype") for key, count in counts.items()]


def _largest(dtype: DType) -> float:
    if dtype.kind == "f" and "float8" not in dtype.name:
        return float(np.finfo(dtype).max)
    import ml_dtypes

    return float(ml_dtypes.finfo(dtype).max)

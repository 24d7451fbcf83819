"""Counts that are known only once the values have been read. They come back in the workers' receipts."""

from __future__ import annotations

import math

import msgspec


class QuantizationError(msgspec.Struct, frozen=True):
    """The absolute error over some values of a quantized table."""

    count: int = 0
    sum_of_squares: float = 0.0
    largest: float = 0.0

    @property
    def rms(self) -> float:
        return math.sqrt(self.sum_of_squares / self.count)

    def __add__(self, other: QuantizationError) -> QuantizationError:
        return QuantizationError(
            self.count + other.count, self.sum_of_squares + other.sum_of_squares, max(self.largest, other.largest)
        )


class RowDifference(msgspec.Struct, frozen=True):
    """How many rows of two tensors differ, and by how much.

    Attributes:
        largest: the largest change of one value.
        squared_change, squared_size: the sums of squares of the changes, and of the first tensor's values.
    """

    rows: int = 0
    largest: float = 0.0
    squared_change: float = 0.0
    squared_size: float = 0.0

    @property
    def relative(self) -> float | None:
        """The norm of the change over that of the first tensor, if that is a number."""
        if not (0 < self.squared_size < math.inf and math.isfinite(self.squared_change)):
            return None
        return math.sqrt(self.squared_change / self.squared_size)

    def __add__(self, other: RowDifference) -> RowDifference:
        return RowDifference(
            self.rows + other.rows,
            max(self.largest, other.largest),
            self.squared_change + other.squared_change,
            self.squared_size + other.squared_size,
        )


class Stats(msgspec.Struct):
    """What one worker has counted, or several together. The dicts go by the tensor's key."""

    overflows: dict[str, int] = {}  # the values of masks that a cast has made infinite
    quantization_errors: dict[str, QuantizationError] = {}
    differences: dict[str, RowDifference] = {}
    unchecked: int = 0  # chunks or files that have no checksum
    uncloned_bytes: int = 0  # of tensors, in files that were copied because the store refused to clone them

    def add_overflows(self, key: str, count: int) -> None:
        self.overflows[key] = self.overflows.get(key, 0) + count

    def add_quantization_error(self, key: str, error: QuantizationError) -> None:
        self.quantization_errors[key] = self.quantization_errors.get(key, QuantizationError()) + error

    def add_difference(self, key: str, difference: RowDifference) -> None:
        self.differences[key] = self.differences.get(key, RowDifference()) + difference

    def merge(self, other: Stats) -> None:
        for key, count in other.overflows.items():
            self.add_overflows(key, count)
        for key, error in other.quantization_errors.items():
            self.add_quantization_error(key, error)
        for key, difference in other.differences.items():
            self.add_difference(key, difference)
        self.unchecked += other.unchecked
        self.uncloned_bytes += other.uncloned_bytes

"""Finds the boxes that overlap a given one, without looking at all of them."""

import bisect
import functools
import itertools
from collections.abc import Sequence

from ckpt.core.boxes import Box

_FEW = 8  # so many boxes are cheaper to try than to look up


class Intervals:
    """Half-open intervals, sorted by their starts."""

    def __init__(self, intervals: Sequence[range]) -> None:
        starts = [interval.start for interval in intervals]
        self._order = sorted(range(len(intervals)), key=starts.__getitem__)
        self._starts = sorted(starts)
        self._furthest_stops = list(itertools.accumulate((intervals[index].stop for index in self._order), max))

    def near(self, start: int, stop: int) -> list[int]:
        """Returns the indices of all that start before `stop` and end after `start`, and perhaps of others."""
        return self._order[self._window(start, stop)]

    def count_near(self, start: int, stop: int) -> int:
        """Returns how many indices `near` would give. It is 0 exactly when no interval overlaps."""
        window = self._window(start, stop)
        return max(0, int(window.stop - window.start))

    def _window(self, start: int, stop: int) -> slice:
        return slice(bisect.bisect_right(self._furthest_stops, start), bisect.bisect_left(self._starts, stop))


class BoxIndex:
    """Looks boxes up by their rows, or by their columns if that leaves fewer."""

    def __init__(self, boxes: Sequence[Box]) -> None:
        self._boxes = boxes

    @functools.cached_property
    def rows(self) -> Intervals:
        return Intervals([box.rows for box in self._boxes])

    @functools.cached_property
    def columns(self) -> Intervals:
        return Intervals([box.columns for box in self._boxes])

    def near(self, box: Box) -> Sequence[int]:
        """Returns the ascending indices of all boxes that overlap `box`, and perhaps of some others."""
        if len(self._boxes) <= 2:
            return range(len(self._boxes))
        rows = box.rows
        if len(box.sizes) > 1:
            by_rows = self.rows.count_near(rows.start, rows.stop)
            columns = box.columns
            if by_rows > _FEW and self.columns.count_near(columns.start, columns.stop) < by_rows:
                return sorted(self.columns.near(columns.start, columns.stop))
        return sorted(self.rows.near(rows.start, rows.stop))

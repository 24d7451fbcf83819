"""Finds the boxes that overlap a given one, without looking at all of them."""

import bisect
import functools
import itertools
from collections.abc import Sequence

from ckpt.core.boxes import Box

_FEW = 8  # so many boxes are cheaper to try than to look up


class Intervals:
    """Half-open intervals. `order` has their indices, sorted by their starts."""

    def __init__(self, intervals: Sequence[range]) -> None:
        starts = [interval.start for interval in intervals]
        self.order = sorted(range(len(intervals)), key=starts.__getitem__)
        self._starts = sorted(starts)
        self._furthest_stops = list(itertools.accumulate((intervals[index].stop for index in self.order), max))

    def near(self, start: int, stop: int) -> range:
        """Returns the places in `order` of all that start before `stop` and end after `start`.

        Others may be among them, but the result is empty if there is no such interval.
        """
        return range(bisect.bisect_right(self._furthest_stops, start), bisect.bisect_left(self._starts, stop))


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
        order = self.rows.order
        places = self.rows.near(rows.start, rows.stop)
        if len(places) > _FEW and len(box.sizes) > 1:
            columns = box.columns
            by_columns = self.columns.near(columns.start, columns.stop)
            if len(by_columns) < len(places):
                order = self.columns.order
                places = by_columns
        return sorted(order[places.start : places.stop])

"""Runs some work for each band of some groups, on the engine's threads."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from ckpt.core.arrays import dtype_named
from ckpt.core.reading.context import Context
from ckpt.deltas.families import Group
from ckpt.deltas.records import band_count, band_of
from ckpt.engine.cutting import in_units
from ckpt.engine.pool import Advance, CallUnit, Progress, run_units
from ckpt.engine.receipts import Receipt
from ckpt.engine.resources import Resources


class GroupBand(NamedTuple):
    """One band of a group."""

    group: Group
    number: int

    @property
    def nbytes(self) -> int:
        sizes = (band_of(box, self.number).numel * dtype_named(dtype).itemsize for _, box, dtype in self.group)
        return sum(sizes)


Work = Callable[[GroupBand, Context], None]


def bands_of(groups: Iterable[Group]) -> list[GroupBand]:
    return [GroupBand(group, number) for group in groups for number in range(band_count(group[0].box))]


def run_on_bands(
    work: Work, bands: list[GroupBand], resources: Resources, progress: Progress | None = None
) -> list[Receipt]:
    """Calls `work` for each band. The receipts tell what has been read, and is still to be settled."""
    size = resources.live_unit_bytes(sum(band.nbytes for band in bands))
    units = {index: _band_unit(work, own) for index, own in enumerate(in_units(bands, size))}
    return list(run_units(units, resources, progress).values())


def _band_unit(work: Work, bands: list[GroupBand]) -> CallUnit:
    def work_on_each(context: Context, advance: Advance) -> None:
        for band in bands:
            work(band, context)
            advance(band.nbytes)

    return CallUnit(work_on_each, sum(band.nbytes for band in bands))

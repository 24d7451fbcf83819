"""Works out which bytes to read for a part of a strided array, such as a column block or a transposed tensor."""

from collections.abc import Iterator
from typing import NamedTuple

from ckpt.core.boxes import Box, Shape
from ckpt.core.reading.blobs import Payload
from ckpt.core.text import KiB

_WORTH_SKIPPING = 32 * KiB  # a smaller gap is cheaper to read than to seek over
_WORTH_SKIPPING_IF_PERMUTED = 4 * KiB  # there, every block would read the same gaps again


class Elements(NamedTuple):
    """Where a chunk's elements lie in their payload. Offset and strides count elements, as in torch."""

    payload: Payload
    strides: Shape
    offset: int = 0
    conjugated: bool = False
    negated: bool = False


class Span(NamedTuple):
    """The bytes of a payload that hold one box.

    Attributes:
        box: the elements that it holds.
        start: the position of its first byte.
        stop: the position after its last byte.
        first: the position of the box's first element.
        repeated_dim: if set, the positions are those of the box's first slice along this dimension. Each further
            slice lies one stride later, and the bytes in between are not read.
    """

    box: Box
    start: int
    stop: int
    first: int
    repeated_dim: int | None = None


def permuted_dims(sizes: Shape, strides: Shape) -> list[int] | None:
    """Returns the dimensions from the smallest stride to the largest, or None if they are in row-major order."""
    dims = [dim for dim in reversed(range(len(sizes))) if sizes[dim] > 1 and strides[dim] > 0]
    by_stride = sorted(dims, key=lambda dim: strides[dim])
    return None if by_stride == dims else by_stride


def spans(whole: Box, elements: Elements, itemsize: int, part: Box, max_bytes: int) -> Iterator[Span]:
    """Cuts a part of a chunk into spans. One with gaps in it has at most about `max_bytes`.

    Args:
        whole: the box of the chunk.
        elements: how the chunk is stored.
        itemsize: the bytes of one element.
        part: the box that is wanted, which lies inside `whole`.
        max_bytes: how much scratch memory a span may need.
    """
    first = last = elements.offset
    outer_dim = outer_stride = 0
    for dim, (offset, size, base, stride) in enumerate(zip(*part, whole.offsets, elements.strides)):
        first += (offset - base) * stride
        last += (offset - base + size - 1) * stride
        if size > 1 and stride > outer_stride:
            outer_dim = dim
            outer_stride = stride
    start = first * itemsize
    stop = (last + 1) * itemsize
    wanted_bytes = part.numel * itemsize
    if stop - start <= wanted_bytes:
        yield Span(part, start, stop, start)
        return

    # There are gaps. Look at the part as slices along the dimension with the largest stride.
    slice_count = part.sizes[outer_dim]
    step = outer_stride * itemsize
    wanted_per_slice = wanted_bytes // slice_count
    worth_skipping = _worth_skipping(whole, elements)
    if step - wanted_per_slice <= worth_skipping:
        slices_per_span = max(1, max_bytes // step)
        if slice_count <= slices_per_span:
            # Whole rows are read, so that one block's bytes join up with the next one's for the checksum.
            row_start = start - (start - elements.offset * itemsize) % step
            row_stop = min(row_start + slice_count * step, elements.payload.size)
            yield Span(part, row_start, max(stop, row_stop), start)
            return
    else:
        slice_bytes = stop - start - (slice_count - 1) * step
        has_large_gaps = slice_bytes - wanted_per_slice > worth_skipping
        slices_per_span = 1 if has_large_gaps else max(1, max_bytes // slice_bytes)
        if slice_count <= slices_per_span:
            yield Span(part, start, start + slice_bytes, start, outer_dim)
            return

    low = part.offsets[outer_dim]
    high = low + slice_count
    for index in range(low, high, slices_per_span):
        slices = part.along(outer_dim, index, min(index + slices_per_span, high))
        yield from spans(whole, elements, itemsize, slices, max_bytes)


def _worth_skipping(whole: Box, elements: Elements) -> int:
    if not elements.payload.blob.is_remote and permuted_dims(whole.sizes, elements.strides):
        return _WORTH_SKIPPING_IF_PERMUTED
    return _WORTH_SKIPPING

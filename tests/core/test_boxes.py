import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ckpt.core.box_index import BoxIndex
from ckpt.core.boxes import Box, even_split, tiles_exactly

SHAPE = (5, 6, 4)


@st.composite
def boxes(draw):
    offsets = tuple(draw(st.integers(0, size - 1)) for size in SHAPE)
    sizes = tuple(draw(st.integers(1, size - offset)) for size, offset in zip(SHAPE, offsets))
    return Box(offsets, sizes)


def coverage(parts):
    counts = np.zeros(SHAPE, int)
    for part in parts:
        counts[part.within(Box.whole(SHAPE))] += 1
    return counts


@given(boxes(), st.integers(1, 50))
def test_blocks_come_in_row_major_order(box, max_numel):
    numbers = np.arange(np.prod(SHAPE)).reshape(SHAPE)
    blocks = [numbers[block.within(Box.whole(SHAPE))].ravel() for block in box.blocks(max_numel)]
    assert max(map(len, blocks)) <= max_numel
    assert np.array_equal(np.concatenate(blocks), np.flatnonzero(coverage([box])))


@given(boxes(), st.integers(1, 50), st.permutations(range(3)), st.integers(2, 3), st.data())
def test_tiles_cover_a_box_once(box, max_numel, dims, dim_count, data):
    tiles = list(box.tiles(max_numel, dims[:dim_count], data.draw(st.integers(1, max_numel))))
    assert max(tile.numel for tile in tiles) <= max_numel
    assert np.array_equal(coverage(tiles), coverage([box]))


@given(st.integers(1, 120), boxes(), st.data())
def test_tiles_exactly_agrees_with_counting(max_numel, other, data):
    parts = list(Box.whole(SHAPE).blocks(max_numel))
    assert tiles_exactly(parts, SHAPE)
    moved = data.draw(st.integers(0, len(parts) - 1))
    parts[moved] = Box(other.offsets, parts[moved].sizes)
    assert tiles_exactly(parts, SHAPE) == (coverage(parts) == 1).all()


@pytest.mark.parametrize(("size", "parts"), [(10, 4), (9, 4), (2, 5), (8, 2), (0, 3)])
def test_even_split_cuts_as_torch_does(size, parts):
    sizes = [len(chunk) for chunk in torch.arange(size).chunk(parts)]
    assert list(even_split(size, parts)) == sizes + [0] * (parts - len(sizes))


@given(st.lists(boxes(), max_size=30), boxes())
def test_the_index_misses_no_box(stored, box):
    overlapping = {index for index, other in enumerate(stored) if other.intersect(box)}
    assert overlapping <= set(BoxIndex(stored).near(box))


def test_the_index_looks_at_few_of_many_shards():
    row_shards = BoxIndex([Box((index, 0), (1, 1000)) for index in range(1000)])
    column_shards = BoxIndex([Box((0, index), (1000, 1)) for index in range(1000)])
    assert row_shards.near(Box((7, 0), (2, 1000))) == [7, 8]
    assert column_shards.near(Box((0, 7), (1000, 2))) == [7, 8]

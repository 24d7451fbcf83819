"""`adapt`, on catalogs in memory."""

from dataclasses import replace

import numpy as np
import pytest

from ckpt.core.arrays import dtype_named
from ckpt.core.boxes import Box, Shard, boundaries
from ckpt.core.errors import CheckpointError
from ckpt.core.reading.context import Context
from ckpt.core.tensors.catalog import Catalog
from ckpt.core.tensors.lazy import ArrayTensor
from ckpt.core.topology import Topology
from ckpt.formats.codecs.objects import ObjectValue
from ckpt.tables.layout import TargetLayout, TensorSpec
from ckpt.tables.recognize import recognize
from ckpt.transforms.adapt.to_layout import adapt
from ckpt.transforms.id_maps.saved_ids import EMPTY

NAME = "ebc.embedding_bags.t.weight"
WEIGHT = f"model.{NAME}"
OWNER = f"optim.state.{NAME}"
MOMENTUM = f"{OWNER}.t.momentum1"
ROWS = 4


class Sharded(ArrayTensor):
    def __init__(self, array, dim, sizes):
        super().__init__(array)
        self._boxes = [Box.whole(array.shape).along(dim, at, at + size) for at, size in zip(boundaries(sizes), sizes)]

    @property
    def shards(self):
        return [Shard(box, rank) for rank, box in enumerate(self._boxes)]


def catalog_of(entries):
    leaves = []
    for key, entry in entries.items():
        is_array = isinstance(entry, np.ndarray)
        leaves.append((tuple(key.split(".", 1)), ArrayTensor(entry) if is_array else entry))
    return recognize(Catalog.of(leaves), Topology(2))[0]


def layout_of(entries, **fields):
    catalog = catalog_of(entries)
    tensors = {}
    for key, tensor in catalog.tensors().items():
        tensors[key] = TensorSpec(tensor.shape, tensor.dtype, tuple(shard.box for shard in tensor.shards))
    return TargetLayout(tensors=tensors, paths=catalog.paths, tables=catalog.tables, **fields)


def adapted(source, target, **options):
    source = catalog_of(source) if isinstance(source, dict) else source
    target = layout_of(target) if isinstance(target, dict) else target
    with Context() as context:
        return adapt(source, target, context, **options)


def values(result, key):
    assert not result.problems
    with Context() as context:
        return result.catalog.tensor(key).numpy(context).tolist()


def kinds(result):
    return [note.kind for note in result.notes]


def floats(*numbers):
    return np.array(numbers, np.float32)


def fused(*widths, rows=ROWS):
    """A table in these column blocks, with row-wise state of 1 for the first block, 2 for the second, and so on."""
    weight = np.zeros((rows, sum(widths)), np.float32)
    momentum = np.repeat(floats(*range(1, len(widths) + 1)), rows)
    return {WEIGHT: Sharded(weight, 1, widths), MOMENTUM: Sharded(momentum, 0, [rows] * len(widths))}


def dense(owner=OWNER, names=("sum",)):
    state = {f"{owner}.{name}": np.full((ROWS, 16), 3, np.float32) for name in names}
    return {WEIGHT: np.zeros((ROWS, 16), np.float32), **state, f"{owner}.step": np.array(7, np.float32)}


def without_weight(entries):
    return {key: entry for key, entry in entries.items() if not key.endswith(".weight")}


def optimizer_alone(entries):
    """The layout of an optimizer object that is loaded without its model."""
    layout = layout_of(entries)
    (table,) = layout.tables.values()
    tensors = {state.key: layout.tensors[state.key] for state in table.states}
    owner = table.states[0].owner
    return replace(layout, tensors=tensors, tables={owner: replace(table, key=owner)})


def test_keys_are_the_targets_in_the_order_of_the_source():
    source = {"model.module.b": floats(1), "extra": floats(2), "model.module.a": floats(3)}
    target = {"model.a": floats(0), "model.b": floats(0), "model.c": floats(0), "model.d": floats(0)}
    result = adapted(source, layout_of(target, optional={"model.d"}))
    assert result.catalog.paths == {"model.b": ("model", "b"), "extra": ("extra",), "model.a": ("model", "a")}
    assert list(result.catalog.entries) == ["model.b", "extra", "model.a"]
    assert result.origins == {"model.a": "model.module.a", "model.b": "model.module.b"}
    assert (result.missing, result.unused, values(result, "model.a")) == (["model.c"], ["extra"], [3])


def test_all_problems_are_collected():
    source = {
        **fused(16),
        "value": ObjectValue(5),
        "m.module.w": floats(1),
        "m._orig_mod.w": floats(2),
    }
    result = adapted(source, {WEIGHT: np.zeros((9, 16), np.float32), "value": floats(0), "m.w": floats(0)})
    collision, shape, value = result.problems
    assert "collide" in collision and "a plain value in the checkpoint" in value
    assert shape.endswith("4x16 in the checkpoint and 9x16 here (`ckpt convert --resize t=9` changes a table's rows)")
    assert not result.missing


@pytest.mark.parametrize("target", [layout_of, optimizer_alone])
def test_row_wise_state_follows_the_column_blocks(target):
    result = adapted(fused(4, 12), target(fused(8, 8)))
    assert values(result, MOMENTUM) == [1.5] * ROWS + [2] * ROWS
    assert kinds(result) == ["merged", "split"]
    assert not adapted(fused(4, 12), target(fused(4, 12))).notes


def test_state_of_a_table_of_another_shape_is_refused_though_it_is_as_long():
    (problem,) = adapted(fused(16, rows=8), optimizer_alone(fused(8, 8))).problems
    assert "8x16 in the checkpoint and 4x16 here" in problem


def test_a_rank_converts_only_the_state_that_it_has():
    layout = layout_of(fused(8, 8))
    result = adapted(fused(16), replace(layout, tensors={WEIGHT: layout.tensors[WEIGHT]}))
    assert (result.notes, result.missing, result.unused) == ([], [], [MOMENTUM])


def test_a_bare_optimizer_state_dict_has_unknown_blocks():
    assert kinds(adapted(fused(4, 12), without_weight(fused(8, 8)))) == ["unchecked"]
    assert not adapted(fused(16), without_weight(fused(16))).notes
    (problem,) = adapted(fused(16), without_weight(fused(8, 8))).problems
    assert "column blocks" in problem


def test_state_without_its_table_is_converted_by_its_recorded_blocks():
    source = catalog_of(without_weight(fused(4, 12)))
    assert kinds(adapted(source, fused(8, 8))) == ["unchecked"]
    assert adapted(source, fused(16)).problems
    source = replace(source, settings={"optim": {NAME: {"column_blocks": [4, 12]}}})
    assert values(adapted(source, fused(16)), MOMENTUM) == [1.75] * ROWS
    assert not adapted(source, fused(4, 12)).notes


@pytest.mark.parametrize("target", [layout_of, optimizer_alone])
@pytest.mark.parametrize("optimizer", ["optim", "dense"])
def test_a_step_count_comes_and_goes_with_the_dense_optimizer(optimizer, target):
    owner = f"{optimizer}.state.{NAME}"
    head_step = {f"{optimizer}.state.head.bias.step": np.array(5, np.float32)}
    result = adapted({**fused(4, 12), **head_step}, target(dense(owner)))
    assert values(result, f"{owner}.sum") == [[1] * 4 + [2] * 12] * ROWS
    assert values(result, f"{owner}.step") == 5
    assert f"{owner}.step" not in result.origins and "invented" in kinds(result)

    result = adapted(dense(owner), target(fused(16)))
    assert values(result, MOMENTUM) == [3] * ROWS
    assert f"{owner}.step" not in [*result.unused, *result.catalog.entries] and "dropped" in kinds(result)


def test_each_optimizer_of_a_table_gets_its_own_state():
    second = f"second.state.{NAME}"
    source = {**dense(), f"{second}.sum": np.ones((ROWS, 16), np.float32)}
    result = adapted(source, dense(second))
    assert values(result, f"{second}.sum") == [[1] * 16] * ROWS
    assert result.missing == [f"{second}.step"]
    assert adapted(dense(), dense(second)).missing == [f"{second}.sum", f"{second}.step"]


def test_fused_adam_without_its_kernels_settings_is_noted():
    entries = {**fused(16), f"{OWNER}.t.exp_avg_sq": floats(1, 2, 3, 4)}
    (note,) = adapted(entries, entries).notes
    assert "set_optimizer_step" in note.message
    source = replace(catalog_of(entries), settings={"optim": {NAME: {"kernel": {}}}})
    assert not adapted(source, entries).notes


MC_WEIGHT = "model.mc._embedding_module.embedding_bags.t.weight"
MC_BUFFERS = "model.mc._managed_collision_collection._managed_collision_modules.t"
MC_IDS = f"{MC_BUFFERS}._mch_sorted_raw_ids"


def collisions(ids, heights):
    """A managed-collision table in which each id's row holds the id."""
    ids = np.array([EMPTY if raw is None else raw for raw in ids])
    weight = np.where(ids == EMPTY, 0, ids).astype(np.float32)[:, None].repeat(4, axis=1)
    return {
        MC_WEIGHT: Sharded(weight, 0, heights),
        MC_IDS: Sharded(ids, 0, heights),
        f"{MC_BUFFERS}._mch_remapped_ids_mapping": Sharded(np.arange(len(ids)), 0, heights),
        f"{MC_BUFFERS}._mch_counts": Sharded(np.arange(len(ids)), 0, heights),
    }


def two_shards(input_hash_size):
    layout = layout_of(collisions([None] * 6, [3, 3]))
    return replace(layout, tables={MC_WEIGHT: layout.tables[MC_WEIGHT].with_record(input_hash_size=input_hash_size)})


def test_ids_take_their_rows_to_the_targets_shards():
    source = collisions([10, 60, 70, None, None, None], [6])
    result = adapted(source, two_shards(100))
    assert values(result, MC_IDS) == [10, EMPTY, EMPTY, 60, 70, EMPTY]
    assert [row[0] for row in values(result, MC_WEIGHT)] == [10, 0, 0, 60, 70, 0]
    assert "--input-hash-size" in adapted(source, two_shards(None)).problems[0]
    assert "overflows" in adapted(source, two_shards(1000)).problems[0]
    assert "dropped" in kinds(adapted(source, two_shards(1000), drop_overflow=True))


def test_rows_without_their_id_map_keep_their_shards():
    source = {MC_WEIGHT: collisions([None] * 6, [3, 3])[MC_WEIGHT]}
    assert not adapted(source, source).problems
    (problem,) = adapted(source, {MC_WEIGHT: np.zeros((6, 4), np.float32)}).problems
    assert "ids and rows are not both here" in problem


@pytest.mark.parametrize("target", [layout_of, optimizer_alone])
def test_a_pruned_table_keeps_its_row_shards(target):
    def pruned(heights):
        return {
            WEIGHT: Sharded(np.zeros((ROWS, 8), np.float32), 0, heights),
            MOMENTUM: Sharded(np.zeros(ROWS, np.float32), 0, heights),
            "model.itep.t_itp_address_lookup": Sharded(np.arange(ROWS), 0, heights),
        }

    assert not adapted(pruned([2, 2]), target(pruned([2, 2]))).problems
    assert "must keep its 2 row shards" in adapted(pruned([2, 2]), target(pruned([4]))).problems[0]


@pytest.mark.parametrize(
    ("numbers", "saved", "wanted", "fits"),
    [
        ([1, 2**31 - 1], "int64", "int32", True),
        ([1, 2**31], "int64", "int32", False),
        ([-1, 1], "int8", "uint64", False),
        ([2**63, 0], "uint64", "int64", False),
        ([0, 1], "int64", "bool", True),
        ([0, 2], "uint8", "bool", False),
        ([True, False], "bool", "int8", True),
        ([7.0], "bfloat16", "int64", True),
        ([7.5], "float32", "int64", False),
        ([np.nan], "float32", "int64", False),
        ([2.0**63], "float64", "int64", False),
        ([7.0, 8.0], "float32", "int64", False),
        ([2**24], "int64", "float32", True),
        ([2**24 + 1], "int64", "float32", False),
        ([2**53 + 1], "int64", "float64", False),
        ([257], "int64", "bfloat16", False),
        ([1, 2], "int64", "float64", False),
    ],
)
def test_only_floats_may_round(numbers, saved, wanted, fits):
    result = adapted({"x": np.array(numbers, dtype_named(saved))}, {"x": np.zeros(len(numbers), dtype_named(wanted))})
    if fits:
        assert values(result, "x") == numbers and result.catalog.tensor("x").dtype == dtype_named(wanted)
    else:
        assert f"cannot become {wanted}" in result.problems[0]


def test_a_large_tensor_is_checked_while_it_streams():
    numbers = np.arange(200_000)
    target = {"ids": numbers.astype(np.int32)}
    assert values(adapted({"ids": numbers}, target), "ids") == numbers.tolist()
    numbers[-1] = 2**40
    result = adapted({"ids": numbers}, target)
    with pytest.raises(CheckpointError, match=f"'ids'.*{2**40}"):
        values(result, "ids")


def test_a_cast_is_noted_by_the_ranks_that_read_it():
    half = np.dtype(np.float16)
    assert kinds(adapted({"x": floats(1, 2)}, TargetLayout(tensors={"x": TensorSpec((2,), half)}))) == ["cast"]
    result = adapted({"x": floats(1, 2)}, TargetLayout(tensors={"x": TensorSpec((2,), half, ())}))
    assert not result.notes and result.catalog.tensor("x").dtype == half


def test_a_quantized_table_never_becomes_floats():
    result = adapted({WEIGHT: np.ones((1, 1), np.uint8)}, {WEIGHT: np.ones((1, 1), np.float32)})
    assert "cannot become float32" in result.problems[0]

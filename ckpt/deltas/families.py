"""Which tensors a delta stores by rows, and which of them share one list of changed rows."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ckpt.core.boxes import Box, Shape
from ckpt.core.tensors.catalog import Catalog
from ckpt.core.tensors.lazy import LazyTensor
from ckpt.core.text import KiB, MiB
from ckpt.deltas.records import row_numel
from ckpt.tables.table import TableCatalog

_MIN_BYTES = 4 * KiB  # for less, the ids and their headers would outweigh what is saved
_MIN_ROW_BYTES = 8  # or the hashes would take more memory than the values
_MAX_ROW_BYTES = MiB  # the keys of the hash take twice a row's bytes

Holders = Mapping[Box, tuple[int, ...]]  # the ranks that hold each shard of a tensor


class GroupMember(NamedTuple):
    """A shard of one key. The dtype is here because equal bytes of another dtype are other values."""

    key: str
    box: Box
    dtype: str


Group = tuple[GroupMember, ...]  # shards of equal height, whose rows are hashed and stored together


class Family(NamedTuple):
    """Keys whose shards line up: the shape of each, their groups, and the ranks that hold each group."""

    shapes: dict[str, Shape]
    groups: list[Group]
    ranks: list[tuple[int, ...]]


def families_of(
    catalog: TableCatalog, holders: Mapping[str, Holders], parent: Catalog | None, by_rank: bool = True
) -> list[Family]:
    """Returns the families of the keys that may be stored by rows.

    A table's weight heads a family with all its state that lines up with it. Scales and biases that do not, since
    they are stored in one piece, are a family together. Any other tensor is a family by itself.
    Which rows are paired decides how small the delta is, and never whether it is right.

    Args:
        catalog: what is to be saved.
        holders: for each key that can be considered.
        parent: what it is compared with. Without one, no key is left out for being new.
        by_rank: whether the shards of a group must have the same holders, as they must in a live job.
    """
    shards = {}
    for key, by_box in holders.items():
        tensor = catalog.tensor(key)
        if tensor.shape and tensor.nbytes and (parent is None or is_alike(tensor, parent.entries.get(key))):
            shards[key] = _in_block_order(by_box)

    families = []
    for table in catalog.tables.values():
        for candidates in (catalog.row_keys(table), table.scales):
            head = next(iter(candidates), None)
            if head in shards and _has_fitting_rows(catalog.tensor(head), shards[head]):
                outline = _outline(shards[head], by_rank)
                keys = [key for key in candidates if key in shards and _outline(shards[key], by_rank) == outline]
                families.append(_family(catalog, {key: shards.pop(key) for key in keys}))
    for key, own in shards.items():
        tensor = catalog.tensor(key)
        if tensor.nbytes >= _MIN_BYTES and _has_fitting_rows(tensor, own, _MIN_ROW_BYTES):
            families.append(_family(catalog, {key: own}))
    return families


_Shards = Sequence[tuple[Box, tuple[int, ...]]]


def is_alike(tensor: LazyTensor, saved: object) -> bool:
    """Whether a parent's entry is one that the tensor's rows can be compared with."""
    return isinstance(saved, LazyTensor) and (saved.shape, saved.dtype) == (tensor.shape, tensor.dtype)


def _in_block_order(by_box: Holders) -> _Shards:
    """Sorts shards by columns and then by rows, which is the order of the shards of row-wise state."""
    boxes = sorted((box for box in by_box if box.numel), key=lambda box: (box.offsets[1:], box.offsets[0]))
    return [(box, by_box[box]) for box in boxes]


def _outline(shards: _Shards, by_rank: bool) -> list[tuple[int, tuple[int, ...]]]:
    return [(box.sizes[0], ranks if by_rank else ()) for box, ranks in shards]


def _has_fitting_rows(tensor: LazyTensor, shards: _Shards, min_bytes: int = 1) -> bool:
    return all(min_bytes <= row_numel(box) * tensor.dtype.itemsize <= _MAX_ROW_BYTES for box, _ in shards)


def _family(catalog: Catalog, shards: Mapping[str, _Shards]) -> Family:
    members = [[GroupMember(key, box, catalog.tensor(key).dtype.name) for box, _ in own] for key, own in shards.items()]
    first = next(iter(shards.values()))
    shapes = {key: catalog.tensor(key).shape for key in shards}
    return Family(shapes, list(zip(*members)), [ranks for _, ranks in first])

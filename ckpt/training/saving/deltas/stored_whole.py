"""Says why a delta stores a tensor whole, and not only its changed rows."""

from collections.abc import Collection, Iterable

from ckpt.core.notes import Note
from ckpt.core.tensors.catalog import Catalog
from ckpt.core.tensors.lazy import LazyTensor
from ckpt.core.text import MiB
from ckpt.deltas.families import Family, Group
from ckpt.tables.table import TableCatalog

_NOTABLE_BYTES = MiB  # every step changes all of a dense layer, and nobody needs to hear that of the small ones


def whole_notes(
    catalog: TableCatalog,
    parent: Catalog,
    families: Iterable[Family],
    *,
    compared: Collection[Group],
    by_rows: Collection[str],
) -> list[Note]:
    """Returns a note for each table or large tensor that is stored whole, or for each tensor if all of them are.

    Args:
        compared: the groups whose changed rows are known.
        by_rows: the keys that are stored by rows.
    """
    family_of = {key: family for family in families for key in family.shapes}
    notes = []
    for key, tensor in catalog.tensors().items():
        is_notable = key in catalog.tables or tensor.nbytes >= _NOTABLE_BYTES or not by_rows
        if is_notable and key not in by_rows:
            reason = _reason(tensor, parent.entries.get(key), family_of.get(key), compared)
            notes.append(Note("whole", key, f"stored whole, since {reason}"))
    return notes


def _reason(tensor: LazyTensor, saved: object, family: Family | None, compared: Collection[Group]) -> str:
    if not isinstance(saved, LazyTensor):
        return "the parent does not have it"
    if saved.shape != tensor.shape:
        return f"its shape is {list(saved.shape)} in the parent"
    if saved.dtype != tensor.dtype:
        return f"its dtype is {saved.dtype.name} in the parent"
    if family is None:
        return "it is too small, or has no rows that suit a delta"
    if not all(group in compared for group in family.groups):
        return "the ranks hold different values of it"
    return "too many of its rows have changed for a delta to be worth it"

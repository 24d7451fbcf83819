"""`--include` for the commands that only read."""

from collections.abc import Iterable, Sequence

from ckpt.checkpoint.opened import Checkpoint
from ckpt.core.text import listed
from ckpt.tables.parameters import with_embeddings
from ckpt.tables.table import TableCatalog
from ckpt.transforms.keys.selecting import Selection


def only_included(checkpoints: Sequence[Checkpoint], include: Iterable[str]) -> list[Checkpoint]:
    """Returns the checkpoints with only the included keys. Every pattern must match in one of them."""
    patterns = listed(include)
    selections = [Selection(checkpoint.catalog, patterns, ()) for checkpoint in checkpoints]
    selections[0].refuse(text for text in patterns if all(text in selection.unmatched for selection in selections))
    catalogs = [_with_torch_embeddings(selection.catalog(), patterns) for selection in selections]
    return [checkpoint.with_only(catalog) for checkpoint, catalog in zip(checkpoints, catalogs)]


def _with_torch_embeddings(catalog: TableCatalog, patterns: list[str]) -> TableCatalog:
    """Counts those that a save has recorded among the tables, or else the matrices that the user has named."""
    if catalog.parameters.embeddings is not None:
        return with_embeddings(catalog)
    return with_embeddings(catalog, [table for text in patterns for table in catalog.find(text, or_embeddings=True)])

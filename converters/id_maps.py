"""`--input-hash-size` and `--drop-overflow`."""

from dataclasses import replace

from msgspec import structs

from ckpt.core.boxes import Shape
from ckpt.core.errors import CheckpointError, UsageError
from ckpt.core.text import Overrides, pairs, parse_count
from ckpt.engine.resources import Resources
from ckpt.tables.id_maps import follows_ids
from ckpt.tables.table import Table, TableCatalog
from ckpt.transforms.collisions import Move, move_ids
from ckpt.transforms.gather import Fill, zeros


class IdMover:
    def __init__(self, catalog: TableCatalog, sizes: Overrides, drop_overflow: bool, resources: Resources) -> None:
        self._sizes, self._drop_overflow, self._resources = _sizes(catalog, sizes), drop_overflow, resources

    def move(self, catalog: TableCatalog, table: Table, heights: Shape, fill: Fill = zeros) -> Table:
        """Changes the catalog's entries, and returns the table with its input hash size on record."""
        size = self._sizes.get(table.key, table.record.input_hash_size)
        with self._resources.context() as context:
            move_ids(catalog, table, Move(heights, size, self._drop_overflow, fill=fill), context)
        return replace(table, record=structs.replace(table.record, input_hash_size=size))

    def move_all(self, catalog: TableCatalog, tables: dict[str, Table], only_named: bool = False) -> dict[str, Table]:
        """To the shards that `tables` have. `only_named` leaves out those for which no size was given."""
        moved = dict(tables)
        for key, new in tables.items():
            if new.id_map and (key in self._sizes or not only_named):
                record = self.move(catalog, catalog.tables[key], new.sharding.heights(new.topology)).record
                moved[key] = replace(new, record=record)
        return moved


def _sizes(catalog: TableCatalog, sizes: Overrides) -> dict[str, int]:
    result = {}
    for pattern, text in pairs(sizes):
        if (size := parse_count(text)) is None:
            raise UsageError(f"An input hash size is a whole number from 0 to {2**63 - 1}, not {text!r}.")
        tables = [table for table in catalog.match(pattern) if table.id_map]
        if not tables:
            raise UsageError(f"No managed-collision table matches {pattern!r}. Leave out its --input-hash-size.")
        result.update(dict.fromkeys((table.key for table in tables), size))
    return result


def refuse_strays(catalog: TableCatalog, sharded_only: bool = False) -> None:
    """Ids, rows and optimizer state can only move together."""
    owned = {key for table in catalog.tables.values() if table.id_map for key in catalog.keys_of(table)}
    for key, tensor in catalog.tensors().items():
        if key not in owned and follows_ids(key) and tensor.shape and (len(tensor.shards) > 1 or not sharded_only):
            raise CheckpointError(
                f"{key!r} belongs to a managed-collision table, whose ids and rows are not both in the checkpoint, "
                "so it cannot be moved. Give or --include them all, or leave it out with `ckpt convert --exclude`."
            )

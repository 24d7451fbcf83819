"""Makes the manifest of a checkpoint that is being written."""

from dataclasses import dataclass, field

from ckpt.core.notes import Note
from ckpt.formats.codecs.trees import int_key_steps
from ckpt.formats.manifest import InferredTable, Manifest
from ckpt.tables.table import TableCatalog


@dataclass
class Provenance:
    """What the manifest records beside the catalog itself."""

    layout: str
    job: str = ""
    history: list[Note] = field(default_factory=list)
    notes: list[Note] = field(default_factory=list)
    side_files: list[str] = field(default_factory=list)

    def manifest(self, catalog: TableCatalog, save_id: str) -> Manifest:
        known = {key: table for key, table in catalog.tables.items() if not table.inferred}
        return Manifest(
            save_id=save_id,
            job=self.job,
            layout=self.layout,
            topology=catalog.topology,
            plan=catalog.plan(known.values()),
            tables={key: table.record for key, table in known.items()},
            inferred_tables={
                key: InferredTable(t.record, t.sharding, t.topology) for key, t in catalog.tables.items() if t.inferred
            },
            sharded_dense=catalog.sharded_dense,
            optimizers=catalog.settings,
            int_keys={key: steps for key, path in catalog.paths.items() if (steps := int_key_steps(path))},
            side_files=self.side_files,
            notes=[*self.history, *self.notes],
        )

"""Makes the manifest of a checkpoint that is being written."""

from dataclasses import dataclass, field

from ckpt.core.notes import Note
from ckpt.core.tensors.file_layout import FileRecord
from ckpt.deltas.records import DeltaRecord
from ckpt.formats.codecs.trees import int_key_steps
from ckpt.formats.manifest import InferredTable, Manifest, Metrics
from ckpt.tables.roles import Weight
from ckpt.tables.table import TableCatalog
from ckpt.transforms.keys.container_edits import containers_of


@dataclass
class Provenance:
    """What the manifest records beside the catalog itself."""

    layout: str
    job: str = ""
    history: list[Note] = field(default_factory=list)
    notes: list[Note] = field(default_factory=list)
    side_files: list[str] = field(default_factory=list)
    side_file_records: dict[str, FileRecord] = field(default_factory=dict)
    delta: DeltaRecord | None = None
    metrics: Metrics = field(default_factory=dict)
    has_checked_weights: bool = False

    def manifest(self, catalog: TableCatalog, save_id: str) -> Manifest:
        """Returns the manifest of this catalog, without the records of its files."""
        planned = {}
        inferred = {}
        for key, table in catalog.tables.items():
            if table.inferred:
                inferred[key] = InferredTable(table.record, table.sharding, table.topology)
            else:
                planned[key] = table
        int_keys = {key: int_key_steps(path) for key, path in catalog.paths.items()}
        non_finite = [key for key in catalog.entries if key in catalog.non_finite]
        return Manifest(
            save_id=save_id,
            job=self.job,
            layout=self.layout,
            topology=catalog.topology,
            plan=catalog.plan(planned.values()),
            tables={key: table.record for key, table in planned.items()},
            inferred_tables=inferred,
            # The role of a plain table's weight follows from its entry above.
            roles={key: role for key, role in catalog.roles().items() if role != Weight(key)},
            roles_are_complete=catalog.is_classified,
            sharded_dense=dict(catalog.sharded_dense),
            optimizers=dict(catalog.settings),
            parameters=catalog.parameters.with_keys({key: key for key in catalog.entries}),
            int_keys={key: steps for key, steps in int_keys.items() if steps},
            containers=containers_of(catalog.containers, catalog.entries),
            ranks=dict(catalog.ranks),
            side_files=self.side_files,
            side_file_records=self.side_file_records,
            notes=[*self.history, *self.notes],
            delta=self.delta,
            non_finite=non_finite if non_finite or self.has_checked_weights else None,
            metrics=self.metrics,
        )

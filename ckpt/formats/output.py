"""What a job needs from a format in order to write it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field

from ckpt.commit.destination import Destination
from ckpt.core.notes import Note
from ckpt.engine.pool import Unit
from ckpt.engine.receipts import Receipt
from ckpt.engine.resources import Resources
from ckpt.formats.codecs.trees import int_key_steps
from ckpt.formats.manifest import InferredTable, Manifest
from ckpt.tables.table import TableCatalog


@dataclass
class Provenance:
    """What the manifest records beside the catalog itself."""

    layout: str
    job: str = ""
    history: list[Note] = field(default_factory=list)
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
            notes=[*self.history, *catalog.notes],
        )


@dataclass
class Finished:
    """Data that is durable, and the step that makes it a checkpoint."""

    data_files: Mapping[str, int]
    publish: Callable[[], Collection[str]]


class Output(ABC):
    is_resumable = True  # whether a unit's receipt can be trusted in a later attempt

    def __init__(self, destination: Destination) -> None:
        self.destination = destination

    def admit(self, overwrite: bool) -> bool:
        """Refuses a destination that is taken. False if it is already as it should be."""
        if not overwrite:
            self.destination.refuse_existing()
        return True

    @abstractmethod
    def units(self, save_id: str, resources: Resources) -> Sequence[Unit]:
        """The same on every worker and in every attempt."""

    @abstractmethod
    def finish(self, save_id: str, receipts: Sequence[Receipt]) -> Finished | None:
        """None if the last unit was itself the commit."""

"""What a job needs from a format in order to write it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

from ckpt.commit.destination import Destination
from ckpt.engine.pool import Unit
from ckpt.engine.receipts import Receipt
from ckpt.engine.resources import Resources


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

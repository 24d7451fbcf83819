"""A step folder that one trainer has laid out in its own way."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING

from ckpt.core.tensors.catalog import Catalog

if TYPE_CHECKING:
    from ckpt.formats.output import Output, OutputRequest
    from ckpt.formats.source import Source


class TrainerStep(ABC):
    """What a reader has found out about such a step, and the means of writing one that the trainer can resume from.

    Attributes:
        trainer: the trainer's name.
        format: the format of the files that hold its sharded tables.
        whole_keys: the tensors that the trainer stores whole. A table among them is data-parallel.
        dcp_alone: the step without its `torch.save` file, if it has DCP folders too.
    """

    trainer: str
    format: str
    whole_keys: frozenset[str] = frozenset()
    dcp_alone: Source | None = None

    @abstractmethod
    def misfit(self, catalog: Catalog) -> str | None:
        """Says why an edited catalog does not fit the layout. None if it does."""

    @abstractmethod
    def output(self, request: OutputRequest) -> Output:
        """Returns the means of writing a catalog in this layout."""

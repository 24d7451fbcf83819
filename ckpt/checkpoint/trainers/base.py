"""A step folder that one trainer has laid out in its own way."""

from __future__ import annotations

from abc import ABC, abstractmethod

from ckpt.core.tensors.catalog import Catalog
from ckpt.formats.output import Output, OutputRequest
from ckpt.formats.source import Source


class TrainerStep(ABC):
    """A `TrainerLayout` with the means of writing a step that the trainer can resume from.

    Attributes:
        trainer: the trainer's name.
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

"""What a served model remembers of how it was loaded, so that it can be updated."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn

from ckpt.formats.checkpoint import Checkpoint
from ckpt.formats.identity import content_id
from ckpt.serving.contents import Contents

ATTRIBUTE = "_ckpt_served"


@dataclass
class Served:
    """It refers to no tensor of a table, so it stays true if the model is copied.

    Attributes:
        remainders: For the path of each collection, a module with what that holds beside its tables.
        keys: For the path of each collection, the key of each table's weight by the table's name.
        configs: The config of each table, by the key of its weight.
        bits: Likewise, its bits.
        prefix, strict: As they were given to `load_model`.
        held: The id of the save that the model holds, and the prefix under which it was found there. None if that
            is not known.
    """

    remainders: Mapping[str, nn.Module]
    keys: Mapping[str, Mapping[str, str]]
    configs: Mapping[str, Any]
    bits: Mapping[str, int]
    prefix: str | None
    strict: bool
    held: tuple[str, str] | None = None

    def note_contents(self, checkpoint: Checkpoint, contents: Contents) -> None:
        """Records that the model now holds this checkpoint, unless naming that would mean reading it all again."""
        if "safetensors" not in checkpoint.source.format:  # which has no checksums
            self.held = (content_id(checkpoint.source), contents.prefix)

    def steps_to(self, checkpoint: Checkpoint, contents: Contents) -> int | None:
        """Returns how many deltas lead from the held save to this one, or None if no chain does."""
        if checkpoint.source.parts:
            return None
        for steps, parent in enumerate(checkpoint.source.ancestors(), start=1):
            if self.held == (parent.record.id, contents.prefix):
                return steps
        return None


def replaced(model: nn.Module, modules: Mapping[str, nn.Module]) -> nn.Module:
    """Returns the model with other modules at these paths. The empty path stands for the model itself."""
    for path, module in modules.items():
        if path:
            model.set_submodule(path, module)
    return modules.get("", model)

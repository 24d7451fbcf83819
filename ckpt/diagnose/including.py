"""`--include` for the commands that only read."""

from collections.abc import Iterable, Sequence

from ckpt.checkpoint.opened import Checkpoint
from ckpt.core.text import listed
from ckpt.transforms.keys.selecting import Selection


def only_included(checkpoints: Sequence[Checkpoint], include: Iterable[str]) -> list[Checkpoint]:
    """Returns the checkpoints with only the included keys. Every pattern must match in one of them."""
    patterns = listed(include)
    selections = [Selection(checkpoint.catalog, patterns, ()) for checkpoint in checkpoints]
    selections[0].refuse(text for text in patterns if all(text in selection.unmatched for selection in selections))
    return [checkpoint.with_only(selection.catalog()) for checkpoint, selection in zip(checkpoints, selections)]

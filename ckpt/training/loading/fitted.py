"""The saved tensors, fitted to those of one rank whose shapes and dtypes are fixed."""

from collections.abc import Collection, Mapping

from ckpt.core.tensors.catalog import Entry
from ckpt.core.tensors.lazy import LazyTensor
from ckpt.training.loading.resizing import Heights
from ckpt.transforms.adapt.to_layout import Adapted


class Fitted:
    """What `adapt` has made of the checkpoint for one rank's layout.

    Attributes:
        fixed: the keys of the layout. All other entries of the job take whatever was saved.
        heights: as `Resizer` has them.
        cast_keys: the keys that `adapt` delivers in another dtype.
    """

    def __init__(self, adapted: Adapted, fixed: Collection[str], heights: Mapping[str, Heights]) -> None:
        self.fixed = fixed
        self.heights = heights
        self.cast_keys = {note.key for note in adapted.notes if note.kind == "cast"}
        self._entries = adapted.catalog.entries
        self._unused = set(adapted.unused)
        self._without_source = {key for key in fixed if key not in adapted.origins}

    def source(self, key: str) -> LazyTensor | None:
        """Returns the values for a key of the layout, with that key's shape and dtype."""
        entry = self._entries.get(key) if key in self.fixed else None
        return entry if isinstance(entry, LazyTensor) and key not in self._unused else None

    def has_no_source(self, key: str) -> bool:
        """Whether a tensor of the layout is not restored."""
        return key in self._without_source

    def unused_entry(self, saved_key: str) -> Entry | None:
        """Returns a saved entry, unless it has gone to a tensor of the layout."""
        return self._entries[saved_key] if saved_key in self._unused else None

"""What a format itself shows of a nested state dict, beyond its leaves and their paths."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from ckpt.core.tensors.records import ContainerRecord

TOP_LEVEL = ("value",)


@dataclass(frozen=True)
class Structure:
    """The structure of one state dict. It is empty for formats that record none.

    Attributes:
        containers: What becomes the catalog's `containers`, unless a manifest has them.
        is_wrapped: Whether the saved object could not be taken apart, and is the one entry at TOP_LEVEL.
        tensor_extras: By key, what tensors had beyond their values, as in "the class Parameter". No output keeps it.
        container_extras: Likewise, what dicts had that their records cannot hold.
    """

    containers: Mapping[str, ContainerRecord] = field(default_factory=dict)
    is_wrapped: bool = False
    tensor_extras: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    container_extras: Mapping[str, tuple[str, ...]] = field(default_factory=dict)

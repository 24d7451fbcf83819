"""What a nested state dict has beyond its leaves and their paths: the types of its containers, and their attributes."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from ckpt.core.catalog import KeyPath

MODULE_METADATA = "_metadata"  # the attribute in which `Module.state_dict()` records each submodule's version
TOP_LEVEL = ("value",)


@dataclass(frozen=True)
class Container:
    """A dict, list or tuple that was taken apart into entries."""

    kind: type
    attributes: Mapping[str, Any] = field(default_factory=dict)

    @staticmethod
    def of(container: object) -> "Container":
        return Container(type(container), dict(getattr(container, "__dict__", {})))

    def notable_attributes(self) -> Iterator[str]:
        """Yields the attributes whose loss could change a load. Version 1 is what a module has by default."""
        for name, value in self.attributes.items():
            if name != MODULE_METADATA or not isinstance(value, dict):
                yield name
                continue
            for module, metadata in value.items():
                if metadata not in ({}, {"version": 1}):
                    yield f"{MODULE_METADATA}[{module!r}]"


@dataclass(frozen=True)
class Structure:
    """The structure of one state dict. It is empty for formats that record none.

    Attributes:
        containers: Each container by its path.
        is_wrapped: Whether the saved object could not be taken apart, and is the one entry at TOP_LEVEL.
        tensor_extras: By key, what tensors had beyond their values, as in "the class Parameter".
    """

    containers: Mapping[KeyPath, Container] = field(default_factory=dict)
    is_wrapped: bool = False
    tensor_extras: Mapping[str, tuple[str, ...]] = field(default_factory=dict)

"""Takes a saved object apart by DCP's rule, so that its keys are the ones that `dcp.save` would give."""

from collections.abc import Collection, Iterator
from typing import Any

from ckpt.core.tensors.catalog import KeyPath, key_of
from ckpt.core.tensors.records import ContainerRecord
from ckpt.formats.codecs.standins import PARAMETER, View
from ckpt.formats.codecs.trees import map_leaves, only_scalars
from ckpt.formats.codecs.unsupported import Unsupported
from ckpt.formats.manifest import fits_json
from ckpt.formats.structure import TOP_LEVEL, Structure
from ckpt.formats.torch_save.sharded_standins import LocalShards
from ckpt.transforms.keys.containers import MODULE_METADATA, describe_container, metadata_of, step_of

Leaves = list[tuple[KeyPath, Any]]


def flatten(tree: Any, value_keys: Collection[str] | None = None) -> tuple[Leaves, Structure]:
    """Returns the leaves of an unpickled object with their paths, and what it takes to put them together again.

    Args:
        tree: The object.
        value_keys: The keys of its plain values, if we wrote it. It then comes apart into the entries that it was
            made of, whatever DCP's rule says.
    """
    containers: dict[str, ContainerRecord] = {}
    container_extras = {}

    def walk(path: KeyPath, node: Any) -> Iterator[tuple[KeyPath, Any]]:
        record = describe_container(node)
        # The empty key is the top level's, also where a dict has the key "".
        if record is not None and path != ("",) and fits_json((key_of(path), record)):
            containers[key_of(path)] = record
            lost = _container_extras(node, record)
            if lost:
                container_extras[key_of(path)] = lost
        elif record is not None and type(node) not in (dict, list):
            container_extras[key_of(path)] = (f"the class {type(node).__name__} and its attributes",)
        for step, child in _children(node):
            if value_keys is None:
                is_leaf = not _is_taken_apart(child)
            else:
                is_container = isinstance(child, dict) or type(child) in (list, tuple)
                is_leaf = not is_container or key_of((*path, step)) in value_keys
            if is_leaf:
                yield (*path, step), child
            else:
                yield from walk((*path, step), child)

    is_wrapped = value_keys is None and _is_wrapped(tree)
    leaves: Leaves = [(TOP_LEVEL, tree)] if is_wrapped else list(walk((), tree))
    extras = {key_of(path): _tensor_extras(leaf) for path, leaf in leaves}
    tensor_extras = {key: names for key, names in extras.items() if names}
    return leaves, Structure(containers, is_wrapped, tensor_extras, container_extras)


def _children(node: Any) -> Iterator[tuple[str | int, Any]]:
    if not isinstance(node, dict):
        yield from enumerate(node)
        return
    for name, child in node.items():
        yield step_of(name), child


def _is_wrapped(tree: Any) -> bool:
    """Returns whether the saved object itself is the only entry."""
    if type(tree) is tuple:  # taken apart only at the top, as in `torch.save((model, optimizer), path)`
        return not _is_taken_apart(list(tree))
    if isinstance(tree, dict) and not tree:
        return False
    return not _is_taken_apart(tree)


def _is_taken_apart(node: Any) -> bool:
    """Returns whether the children of a node become entries. Otherwise the node is one entry, and is kept whole."""
    if type(node) is list:
        if only_scalars(node):
            return False
        return any(isinstance(item, (View, LocalShards, Unsupported, dict)) or _is_taken_apart(item) for item in node)
    if not isinstance(node, dict) or not node:
        return False
    # The keys 1 and "1" would give their entries one name.
    return all(type(name) in (str, int) for name in node) and len(set(map(str, node))) == len(node)


def _container_extras(node: Any, record: ContainerRecord) -> tuple[str, ...]:
    """Returns the attributes of a container that its record does not hold."""
    attributes = getattr(node, "__dict__", {})
    names = [name for name in attributes if name not in node]  # some dicts show their items as attributes
    if record.versions is not None and metadata_of(record, node) == attributes[MODULE_METADATA]:
        names = [name for name in names if name != MODULE_METADATA]
    return tuple(f"all of its {name}" if name == MODULE_METADATA else f"the attribute {name}" for name in names)


def _tensor_extras(leaf: Any) -> tuple[str, ...]:
    """Returns what the tensors in a leaf had beyond their values."""
    extras: dict[str, None] = {}

    def collect(node: Any) -> None:
        if isinstance(node, View):
            extras.update(dict.fromkeys(node.extras))

    map_leaves(leaf, collect)
    if not isinstance(leaf, View):  # inside a plain value, a Parameter stays one
        extras.pop(PARAMETER, None)
    return tuple(extras)

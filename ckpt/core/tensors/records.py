"""What flattening a job's state into keys would lose. The manifest keeps these records, by dotted key."""

import re
from typing import Any

import msgspec

from ckpt.core.tensors.catalog import KeyPath, key_of

RANK_COPIES = "ckpt_ranks"  # the top-level name under which ranks' own values of a key are stored
_COPY_KEY = re.compile(rf"{RANK_COPIES}\.rank_[0-9]+\.(.+)", re.DOTALL)


class ContainerRecord(msgspec.Struct, frozen=True, omit_defaults=True):
    """A dict or tuple that is not simply a `dict` of text and integer keys. The top level's key is empty.

    Attributes:
        type: The dotted name of its class, such as `collections.OrderedDict`.
        default_factory: That of a `defaultdict`'s factory.
        keys: The `repr` of each of its keys, in order. It is given only where the paths of the entries cannot show
            them: for an empty dict, a dict that holds one, and keys such as tuples, which paths have as text.
        versions: For a module's state dict, the entries of its `_metadata` that are not `{"version": 1}`.
        modules: The names of all entries of that `_metadata`, unless they are just the modules that its keys show.
    """

    type: str = "builtins.dict"
    default_factory: str = ""
    keys: tuple[str, ...] | None = None
    versions: dict[str, dict[str, Any]] | None = None
    modules: tuple[str, ...] | None = None


class RankRecord(msgspec.Struct, frozen=True, omit_defaults=True):
    """An entry that is not sharded, and that the ranks do not all hold alike.

    Attributes:
        world_size: The number of ranks that saved it.
        groups: The ranks that hold it, in groups that hold the same value. That of the first group is stored under
            the key itself, and that of each other under `rank_copy_key`.
    """

    world_size: int
    groups: tuple[tuple[int, ...], ...]


def rank_copy_key(key: str, group: tuple[int, ...]) -> str:
    """Returns the key under which a group of ranks other than the first has its own value of an entry."""
    return f"{RANK_COPIES}.rank_{group[0]}.{key}"


def copied_key(key: str) -> str | None:
    """Returns the key of which this one is some ranks' copy, or None if it is no copy."""
    match = _COPY_KEY.fullmatch(key)
    return match[1] if match else None


def original_path(path: KeyPath) -> KeyPath:
    """Returns the path of the entry that a copy belongs to. The path of any other entry is returned as it is."""
    original = copied_key(key_of(path))
    if original is None:
        return path
    return path[2:] if path[0] == RANK_COPIES and len(path) > 2 else (original,)


def moved_path(path: KeyPath, new_original: KeyPath) -> KeyPath:
    """Returns where an entry is once its `original_path` has changed to this one."""
    key = key_of(path)
    if copied_key(key) is None:
        return new_original
    steps = (RANK_COPIES, key.split(".")[1], *new_original)
    return steps if len(path) > 1 else (key_of(steps),)

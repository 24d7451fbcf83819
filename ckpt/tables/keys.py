"""Pairs saved keys with live ones, whatever wrappers either side had.

A key is its own identity. Taking out the segments that wrappers add only proposes a pair, since users call their own
things `module` too.
"""

import bisect
import functools
import re
from collections.abc import Collection, Iterable, Mapping, Sequence

from ckpt.core.errors import CheckpointError
from ckpt.core.tensors.catalog import KeyPath

_PRIVATE_WRAPPERS = frozenset(
    {"_orig_mod", "_dmp_wrapped_module", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"}
)
_WRAPPERS = _PRIVATE_WRAPPERS | {"module"}
# Where `module` is the name of a table: in the key of its weight, of its fused state, or of its id map.
_TABLE_CALLED_MODULE = re.compile(
    r"(?:(?:^|(?<=\.))(?:embedding_bags|embeddings)\.module\.weight(?:\.module(?=\.))?"
    r"|_managed_collision_modules\.module(?=\.))"
)


def unwrapped(key: str, own_names: Collection[str] = ()) -> str:
    """Returns the key without the segments that DDP, FSDP and `torch.compile` add.

    Two keys may come out the same, so the result is for proposing a pair, and never for telling keys apart. The last
    segment always stays, since a wrapper has something in it. To unwrap a module's path, end it with a dot.

    Args:
        own_names: first segments that are no wrappers, as `top_names` returns them.
    """
    segments = key.split(".")
    if _WRAPPERS.isdisjoint(segments):
        return key
    if segments[0] in own_names and len(segments) > 1:
        return f"{segments[0]}.{unwrapped(key.partition('.')[2])}"
    table = _TABLE_CALLED_MODULE.search(key)
    if table:
        return unwrapped(key[: table.start()]) + table[0] + unwrapped(key[table.end() :])
    kept = [segment for segment in segments[:-1] if segment not in _WRAPPERS]
    return ".".join([*kept, segments[-1]])


def top_names(*paths: Mapping[str, KeyPath]) -> set[str]:
    """Returns the top-level names of these states that look like wrappers. There they are the user's own."""
    return {str(path[0]) for by_key in paths for path in by_key.values() if path} & _WRAPPERS


class KeyPairs:
    """Which saved key each live key stands for.

    A key pairs with itself. Otherwise it pairs with the one key of the other side that is the same without wrappers, if
    it is the only such key on its own side too. Where several are, as `bias` and `module.bias`, they pair only if the
    other side has the same keys in other wrappers. Any other match is a collision.

    Args:
        saved: the keys of one side.
        live: those of the other.
        own_names: first segments that are no wrappers, as `top_names` returns them.
    """

    def __init__(self, saved: Iterable[str], live: Iterable[str], own_names: Collection[str] = ()) -> None:
        self._own_names = own_names
        self._saved_by_name = self._by_name(saved)
        self._saved_of: dict[str, str] = {}
        self._collisions: dict[str, Sequence[str]] = {}  # by a live key: two keys that cannot be told apart
        for name, live_keys in self._by_name(live).items():
            self._pair(self._saved_by_name.get(name, []), live_keys)
        self._live_of = {saved_key: key for key, saved_key in self._saved_of.items()}

    def saved_key(self, live: str) -> str | None:
        """Returns the saved key of one of the live keys, or None. It raises a CheckpointError for a collision."""
        if live in self._collisions:
            first, second = self._collisions[live]
            raise CheckpointError(
                f"{first!r} and {second!r} collide: they differ only in wrappers such as `module.` and "
                "`_orig_mod.`. Rename one with `ckpt convert --rename`."
            )
        return self._saved_of.get(live)

    def live_key(self, saved: str) -> str | None:
        """Returns the live key that a saved key is paired with, or None."""
        return self._live_of.get(saved)

    def saved_below(self, key: str) -> list[str]:
        """Returns the saved keys that continue this one."""
        names = keys_below(self._sorted_names, self.name_of(key))
        return [saved for name in names for saved in self._saved_by_name[name]]

    def name_of(self, key: str) -> str:
        """Returns what a key has in common with all that it might pair with."""
        return unwrapped(key, self._own_names)

    @functools.cached_property
    def _sorted_names(self) -> list[str]:
        return sorted(self._saved_by_name)

    def _by_name(self, keys: Iterable[str]) -> dict[str, list[str]]:
        groups: dict[str, list[str]] = {}
        for key in dict.fromkeys(keys):
            groups.setdefault(self.name_of(key), []).append(key)
        return groups

    def _pair(self, saved: list[str], live: list[str]) -> None:
        """Pairs the keys of both sides that have one name."""
        if len(saved) == len(live) == 1:
            self._saved_of[live[0]] = saved[0]
            return
        # Under DDP, `bias` and `module.bias` become `module.bias` and `module.module.bias`, so this comes first.
        saved_ends = _by_distinct_end(saved)
        live_ends = _by_distinct_end(live)
        if len(saved) == len(live) == len(live_ends) and saved_ends.keys() == live_ends.keys():
            self._saved_of.update({key: saved_ends[end] for end, key in live_ends.items()})
            return
        self._saved_of.update({key: key for key in live if key in saved})
        if any(key not in live for key in saved):
            several = saved if len(saved) > 1 else live
            self._collisions.update({key: several[:2] for key in live if key not in saved})


def paired(names: Iterable[str], others: Iterable[str]) -> dict[str, str]:
    """Returns what each of the names is among the others, as `KeyPairs` has it. Those without a pair are left out."""
    names = list(names)
    pairs = KeyPairs(names, others)
    found = {name: pairs.live_key(name) for name in names}
    return {name: other for name, other in found.items() if other is not None}


def _by_distinct_end(keys: Sequence[str]) -> dict[tuple[str, ...], str]:
    """Returns the keys by what is left of each after the start that all share."""
    paths = [tuple(segment for segment in key.split(".") if segment not in _PRIVATE_WRAPPERS) for key in keys]
    start = min((shared_start(paths[0], path) for path in paths), default=0)
    return {path[start:]: key for path, key in zip(paths, keys)}


def keys_below(sorted_keys: list[str], key: str) -> list[str]:
    """Returns those of the keys that are `key`, a dot, and more."""
    start = bisect.bisect_left(sorted_keys, f"{key}.")
    stop = bisect.bisect_left(sorted_keys, f"{key}/")  # "/" follows "." in ASCII
    return sorted_keys[start:stop]


def shared_start(first: Sequence[str], second: Sequence[str]) -> int:
    """Returns how many segments both start with."""
    for index, (one, other) in enumerate(zip(first, second)):
        if one != other:
            return index
    return min(len(first), len(second))

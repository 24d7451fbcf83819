"""Finds a live key among the saved ones, whatever wrappers either side had."""

import bisect
from collections.abc import Collection, Sequence

from ckpt.core.errors import CheckpointError

_WRAPPERS = frozenset(
    {"module", "_orig_mod", "_dmp_wrapped_module", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"}
)


def unwrapped(key: str) -> str:
    """Returns the key without the segments that DDP, FSDP and `torch.compile` add."""
    return ".".join(segment for segment in key.split(".") if segment not in _WRAPPERS)


class KeyIndex:
    """Pairs the keys of a checkpoint with those of a live job."""

    def __init__(self, saved: Collection[str], live: Collection[str]) -> None:
        self._saved = saved
        self._saved_by_name = _by_unwrapped_name(saved)
        self._live_by_name = _by_unwrapped_name(live)
        self._names = sorted(self._saved_by_name)

    def find(self, key: str) -> str | None:
        """Returns the saved key that a live key is to be filled from, or None."""
        if key in self._saved:
            return key
        name = unwrapped(key)
        saved = self._saved_by_name.get(name)
        if not saved:
            return None
        for keys in (saved, self._live_by_name.get(name, [])):
            if len(keys) > 1:
                raise CheckpointError(
                    f"{keys[0]!r} and {keys[1]!r} collide: they differ only in wrappers such as `module.` and "
                    "`_orig_mod.`. Rename one with `ckpt convert --rename`."
                )
        return saved[0]

    def wanted_as(self, saved: str) -> str | None:
        """Returns the live key that is filled from a saved key, or None."""
        for key in self._live_by_name.get(unwrapped(saved), ()):
            if self.find(key) == saved:
                return key
        return None

    def below(self, key: str) -> list[str]:
        """Returns the saved keys that continue this one."""
        names = keys_below(self._names, unwrapped(key))
        return [saved for name in names for saved in self._saved_by_name[name]]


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


def _by_unwrapped_name(keys: Collection[str]) -> dict[str, list[str]]:
    groups: dict[str, list[str]] = {}
    for key in keys:
        groups.setdefault(unwrapped(key), []).append(key)
    return groups

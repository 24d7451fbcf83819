"""Finds a live key among the saved ones, whatever wrappers either side had."""

import bisect
from collections.abc import Collection, Sequence

from ckpt.core.errors import CheckpointError

_WRAPPERS = frozenset({"module", "_orig_mod", *(f"_{kind}_wrapped_module" for kind in ("dmp", "fsdp", "checkpoint"))})


def unwrapped(key: str) -> str:
    """Without the segments that DDP, FSDP and `torch.compile` add."""
    return ".".join(segment for segment in key.split(".") if segment not in _WRAPPERS)


class KeyIndex:
    def __init__(self, saved: Collection[str], live: Collection[str]) -> None:
        self._saved, self._live = saved, live
        self._by_name, self._live_by_name = _grouped(saved), _grouped(live)
        self._names = sorted(self._by_name)

    def find(self, key: str) -> str | None:
        if key in self._saved:
            return key
        saved, live = self._by_name.get(unwrapped(key), []), self._live_by_name.get(unwrapped(key), [])
        if saved and (len(saved) > 1 or len(live) > 1):
            a, b = (saved if len(saved) > 1 else live)[:2]
            raise CheckpointError(
                f"{a!r} and {b!r} collide: they differ only in wrappers such as `module.` and `_orig_mod.`. "
                "Rename one with `ckpt convert --rename`."
            )
        return saved[0] if saved else None

    def wanted_as(self, saved: str) -> str | None:
        return next((key for key in self._live_by_name.get(unwrapped(saved), ()) if self.find(key) == saved), None)

    def below(self, key: str) -> list[str]:
        """The saved keys that continue this one."""
        name = unwrapped(key)
        low, high = (bisect.bisect_left(self._names, name + end) for end in "./")  # "/" follows "." in ASCII
        return [saved for name in self._names[low:high] for saved in self._by_name[name]]


def shared_start(a: Sequence[str], b: Sequence[str]) -> int:
    """How many segments both start with."""
    return next((n for n, (x, y) in enumerate(zip(a, b)) if x != y), min(len(a), len(b)))


def _grouped(keys: Collection[str]) -> dict[str, list[str]]:
    groups: dict[str, list[str]] = {}
    for key in keys:
        groups.setdefault(unwrapped(key), []).append(key)
    return groups

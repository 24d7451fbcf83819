"""Which table an optimizer's key belongs to."""

import difflib
import re
from collections.abc import Collection, Sequence

from ckpt.core.catalog import Catalog
from ckpt.core.errors import some
from ckpt.tables.keys import shared_start, unwrapped
from ckpt.tables.table import Form, State

FUSED_STATE = re.compile(r"(?s)(.*(?:^|\.)([^.]+)\.weight)\.\2\.([^.]+)$")
NUMBERED_STATE = re.compile(r"(^|\.)state\.\d+\.[^.]+$")  # a plain torch optimizer has no names for parameters
_DENSE_STATE = re.compile(r"(?s)(.*\.weight)\.([^.]+)$")
_COPY = re.compile(r"(?i)(^|[._])(ema|swa|avg|averaged?|shadow|teacher|target|frozen)([._]|$)")


def states_by_table(catalog: Catalog, tables: Collection[str]) -> dict[str, list[State]]:
    """An optimizer names a parameter as the model does, under another prefix: the longest shared ending decides."""
    by_ending: dict[tuple[str, ...], list[str]] = {}
    for key in tables:
        segments = tuple(unwrapped(key).split("."))
        for length in range(min(3, len(segments)), len(segments) + 1):
            by_ending.setdefault(segments[-length:], []).append(key)
    states: dict[str, list[State]] = {}
    for key in catalog.tensors():
        fused = FUSED_STATE.match(key)
        if key not in tables and (match := fused or _DENSE_STATE.match(key)):
            segments = tuple(unwrapped(match[1]).split("."))
            ending = next((segments[n:] for n in range(len(segments)) if segments[n:] in by_ending), None)
            if ending and _is_parameter_of(segments, ending):
                state = State(key, match[1], match.groups()[-1], bool(fused), Form.UNKNOWN)
                states.setdefault(_choose(catalog, state, by_ending[ending], len(ending)), []).append(state)
    return states


def _is_parameter_of(owner: tuple[str, ...], ending: tuple[str, ...]) -> bool:
    """False for `state.a.bags.t.weight` and a table `b.bags.t.weight`, when the table of module a is absent."""
    prefix = owner[: -len(ending)]
    return "state" not in prefix[:-1] or prefix[-1] == "state" or len(ending) > 3


def _choose(catalog: Catalog, state: State, tables: Sequence[str], shared: int) -> str:
    """Of a model and its moving average, say, only the names tell. Where they hardly do, a note says so."""
    if len(tables) == 1:
        return tables[0]

    def prefix(key: str) -> str:
        return ".".join(unwrapped(key).split(".")[:-shared])

    def likelihood(key: str) -> tuple[int, bool, float]:
        with_wrappers = shared_start(key.split(".")[::-1], state.owner.split(".")[::-1])
        resemblance = difflib.SequenceMatcher(None, prefix(key), prefix(state.owner)).ratio()
        return with_wrappers, prefix(key) == "model", resemblance

    trained = [key for key in tables if not _COPY.search(prefix(key))] or tables
    best, *others = sorted(trained, key=likelihood, reverse=True)
    if others:
        message = f"it is taken to belong to {best} and not to {some(others, 3)}; give them the same column blocks"
        catalog.note("unchecked", state.key, message)
    return best

"""What the state dict of a keyed optimizer leaves out: its rates, its kernels' counters, and its inner entries.

They go into the manifest by the parameter's name. TorchRec's groups differ from rank to rank, so their order means
nothing.
"""

import base64
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from ckpt.core.errors import CheckpointError
from ckpt.core.tensors.catalog import Globals
from ckpt.formats.codecs.values import PickledValue
from ckpt.live.values import decode, encode
from ckpt.training.capture.optimizers import LiveOptimizer

Settings = dict[str, dict[str, Any]]  # by the parameter's name

# Each kernel has a value of its own, so this lists every shard's first row and column, its sizes, and that value.
MAX_COUNTERS = "max_counters"


def settings_of(key: str, live: LiveOptimizer, allow: Globals) -> Settings:
    """Returns them, and for an optimizer of any kind the name of its class, which a load compares with its own."""
    named = [parameter for parameter in live.parameters.values() if parameter.name and parameter.class_name]
    settings: Settings = {parameter.name: {"class": parameter.class_name} for parameter in named if parameter.is_local}
    owners = set()
    for group, parameters in live.keyed_groups():
        if not parameters:
            continue
        shared = _group_settings(key, group, allow)
        owner = parameters[0].owner
        assert owner
        kernel = owner.kernel_settings()
        max_counter = owner.max_counter()
        for parameter in parameters:
            settings.setdefault(parameter.name, {}).update(shared)
            if parameter.is_fused:
                settings[parameter.name].update(kernel=kernel, column_blocks=parameter.column_blocks)
            if parameter.is_fused and max_counter is not None:
                shards = [(*box.offsets, *box.sizes, max_counter) for box in parameter.local_boxes]
                settings[parameter.name][MAX_COUNTERS] = shards
        if id(owner.optimizer) not in owners:
            owners.add(id(owner.optimizer))
            entries = owner.inner_entries()
            if entries:
                settings[parameters[0].name]["inner"] = _as_text(key, entries, allow)
    return settings


def merged_settings(of_ranks: Sequence[Settings]) -> Settings:
    """Returns one optimizer's settings for the whole job: the lowest rank's, with the counters of all shards."""
    merged: Settings = {}
    counters: dict[str, set[tuple[float, ...]]] = {}
    for settings in reversed(of_ranks):
        merged.update(settings)
        for name, own in settings.items():
            if MAX_COUNTERS in own:
                counters.setdefault(name, set()).update(map(tuple, own[MAX_COUNTERS]))
    for name, shards in counters.items():
        merged[name] = {**merged[name], MAX_COUNTERS: [list(shard) for shard in sorted(shards)]}
    return merged


def _group_settings(key: str, group: Mapping[str, Any], allow: Globals) -> dict[str, Any]:
    """Returns what JSON holds as it is, and the pickles of the rest."""
    plain = {}
    pickled = {}
    for name, value in group.items():
        if name in ("params", "param_names"):
            continue
        if _is_scalar(value) or (type(value) is tuple and all(map(_is_scalar, value))):
            plain[name] = value
        else:
            with suppress(CheckpointError):  # functions and the like are configuration, which the job sets again
                pickled[name] = _as_text(key, value, allow)
    return {"group": plain, "pickled": pickled} if pickled else {"group": plain}


def _is_scalar(value: object) -> bool:
    if type(value) is float:
        return math.isfinite(value)
    return value is None or type(value) in (bool, str) or (type(value) is int and abs(value) < 1 << 63)


def _as_text(key: str, value: object, allow: Globals) -> str:
    return base64.b64encode(encode(key, value, allow)).decode()


def from_text(key: str, text: str, allow: Globals) -> Any:
    return decode(PickledValue.of_bytes(key, base64.b64decode(text)), allow)


def saved_group(key: str, settings: Mapping[str, Any], allow: Globals) -> dict[str, Any]:
    """Returns the group that one parameter's settings were taken from, without its parameters."""
    group = {name: tuple(value) if isinstance(value, list) else value for name, value in settings["group"].items()}
    group.update({name: from_text(key, text, allow) for name, text in settings.get("pickled", {}).items()})
    return group

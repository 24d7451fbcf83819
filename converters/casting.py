"""`--dtype`."""

import re

from ckpt.core.arrays import DTYPE_NAMES, dtype_named, is_float
from ckpt.core.errors import UsageError, suggestion
from ckpt.core.text import normal_name
from ckpt.tables.owners import FUSED_STATE, NUMBERED_STATE
from ckpt.tables.table import QBIAS, QSCALE, TableCatalog
from ckpt.transforms.cast import Cast

_FLOATS = [name for name in DTYPE_NAMES if "float" in name and "e8m0" not in name]
_ALIASES = {"fp16": "float16", "half": "float16", "bf16": "bfloat16", "fp32": "float32", "fp64": "float64"}
_OPTIMIZER = re.compile(
    rf"(^|[._])optim(izer)?s?(_[^.]*)?\.|{NUMBERED_STATE.pattern}"
    r"|\.(exp_avg|(max_)?exp_avg_sq|momentum_buffer|square_avg|acc_delta|grad_avg|exp_inf)$|(^|\.)state\..*\.(sum|step)$"
)


def cast(catalog: TableCatalog, dtype: object) -> TableCatalog:
    name = normal_name(getattr(dtype, "__name__", str(dtype))).removeprefix("torch.")
    if (name := _ALIASES.get(name, name)) not in _FLOATS:
        hint = " For integer tables, use --quantize." if "int" in name else suggestion(name, _FLOATS)
        raise UsageError(f"{dtype!r} is not a floating-point dtype.{hint}")
    result, target, states = catalog.copy(), dtype_named(name), _optimizer_keys(catalog)
    for key, tensor in catalog.tensors().items():
        if (
            is_float(tensor.dtype)
            and tensor.dtype != target
            and key not in states
            and not key.endswith((QSCALE, QBIAS))
        ):
            result.entries[key] = Cast(key, tensor, target)
            is_exact = target.itemsize >= 4 and target.itemsize > tensor.dtype.itemsize
            result.note("changed" if is_exact else "cast", key, f"from {tensor.dtype} to {target}")
    return result


def _optimizer_keys(catalog: TableCatalog) -> set[str]:
    groups = {f".{key}.".partition(".param_groups.")[0] for key in catalog.entries if ".param_groups." in f".{key}."}
    prefixes = (*(f"{name}.state." for name in groups), *(f".{name}." for name in catalog.settings))
    known = {state.key for table in catalog.tables.values() for state in table.states}
    # A parameter's own key never names state, whatever its module or table is called.
    others = (key for key in catalog.entries if not key.endswith((".weight", ".bias")))
    return known | {k for k in others if f".{k}".startswith(prefixes) or _OPTIMIZER.search(k) or FUSED_STATE.match(k)}

"""Text as people type it and read it."""

import json
import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from ckpt.core.errors import UsageError, suggestion

KiB, MiB, GiB = 1 << 10, 1 << 20, 1 << 30
_PREFIXES = "KMGT"

Overrides = Mapping[str, object] | Iterable[str] | int


def parse_size(size: int | str) -> int:
    """`512M` and `0.5GiB` count in powers of 1024, `5GB` in powers of 1000."""
    if isinstance(size, int):
        return size
    match = re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*(?:([KMGT])(I?B?)|B?)\s*", size.upper())
    if not match:
        raise UsageError(f"{size!r} is not a size. Write it like 512MiB, 0.5G or 5GB.")
    number, prefix, suffix = match.groups()
    base: int = 1000 if suffix == "B" else 1024
    return int(float(number) * base ** (_PREFIXES.index(prefix) + 1 if prefix else 0))


def format_size(size: float) -> str:
    if size < KiB:
        return f"{size:.0f} B"
    power = min((int(size).bit_length() - 1) // 10, len(_PREFIXES))
    return f"{size / 1024**power:.1f} {_PREFIXES[power - 1]}iB"


def format_shape(shape: tuple[int, ...]) -> str:
    return "x".join(map(str, shape)) or "scalar"


def printable(text: str) -> str:
    """Keys and paths come from files, so their control codes must not reach a terminal."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def normal_name(name: str) -> str:
    """`ROW_WISE` and `row-wise` are both `row_wise`."""
    return name.strip().lower().replace("-", "_")


def one_of(text: str, known: Collection[str], kind: str) -> str:
    if (name := normal_name(text)) not in known:
        raise UsageError(f"{text!r} is not {kind}.{suggestion(name, known)}")
    return name


def parse_count(text: str) -> int | None:
    """`1_000_000` or `1,000,000`, up to the largest int64. None for anything else."""
    digits = text.replace("_", "").replace(",", "")
    return int(digits) if digits.isdecimal() and len(digits) <= 19 and int(digits) < 1 << 63 else None


def parse_options(texts: Iterable[str]) -> dict[str, Any]:
    """`KEY=VALUE` texts, where dots in KEY nest. No error shows a value, since it may be a secret."""
    options: dict[str, Any] = {}
    for text in texts:
        key, equals, value = text.partition("=")
        *parents, name = key.strip().split(".")
        level = options
        for parent in parents:
            level = level.setdefault(parent, {}) if isinstance(level, dict) else level
        if not equals or not name or not isinstance(level, dict):
            raise UsageError("Write each --storage-option as KEY=VALUE, and give each key once.")
        level[name] = value if re.search("key|secret|token|password|name", name) else _typed(value)
    return options


def _typed(text: str) -> Any:
    try:
        return json.loads(text.lower() if text.lower() in ("true", "false") else text)
    except ValueError:
        return text


def pairs(options: Overrides, default: str = "*") -> list[tuple[str, str]]:
    """`[TABLE=]VALUE` strings, or a mapping, as (table pattern, value)."""
    if isinstance(options, Mapping):
        return [(table, str(value)) for table, value in options.items()]
    split = (str(option).rpartition("=") for option in ([options] if isinstance(options, (str, int)) else options))
    return [(table.strip() or default, value.strip()) for table, _, value in split]

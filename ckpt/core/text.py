"""Text as people type it and read it."""

import json
import re
from collections.abc import Collection, Iterable, Mapping
from fractions import Fraction
from typing import Any

from ckpt.core.errors import UsageError, suggestion

KiB = 1 << 10
MiB = 1 << 20
GiB = 1 << 30
_PREFIXES = "KMGT"

_SIZE = re.compile(r"(?P<number>\d{1,20}\.?\d{0,20}|\.\d{1,20})\s*(?:(?P<prefix>[KMGT])(?P<suffix>I?B?)|B?)")
_COUNT = re.compile(r"\d+(_\d+)*|[1-9]\d{0,2}(,\d{3})+")
# These options are text even if they look like numbers.
_TEXT_OPTIONS = re.compile(r"key|secret|token|password|name|^(profile|project|user)$|_id$")

Overrides = Mapping[str, object] | Iterable[str] | int


def parse_size(size: int | str) -> int:
    """Returns a size in bytes. `512M` and `0.5GiB` count in powers of 1024, and `5GB` in powers of 1000."""
    if isinstance(size, int):
        return size
    match = _SIZE.fullmatch(str(size).strip().upper())
    if not match:
        raise UsageError(f"{size!r} is not a size. Write it like 512MiB, 0.5G or 5GB.")
    number = Fraction(match["number"])
    if not match["prefix"]:
        if number.denominator != 1:
            raise UsageError(f"{size!r} is not a whole number of bytes. Add a unit, as in 512MiB, 0.5G or 5GB.")
        return int(number)
    base = 1000 if match["suffix"] == "B" else 1024
    power = _PREFIXES.index(match["prefix"]) + 1
    return int(number * base**power)


def format_size(size: float) -> str:
    if size < KiB:
        return f"{size:.0f} B"
    power = min((int(size).bit_length() - 1) // 10, len(_PREFIXES))
    return f"{size / 1024**power:.1f} {_PREFIXES[power - 1]}iB"


def counted(count: int, one: str, several: str | None = None) -> str:
    """Returns `1 file` or `1,000 files`. `several` is for words that need more than an s, as `row is` does."""
    return f"1 {one}" if count == 1 else f"{count:,} {several or one + 's'}"


def format_shape(shape: tuple[int, ...]) -> str:
    return "x".join(map(str, shape)) or "scalar"


def printable(text: str) -> str:
    """Escapes control codes and bytes that are not UTF-8. Keys and paths come from files, and may hold either."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def normal_name(name: str) -> str:
    """Returns `row_wise` for both `ROW_WISE` and `row-wise`."""
    return name.strip().lower().replace("-", "_")


def one_of(text: str, known: Collection[str], kind: str) -> str:
    """Returns the known name that `text` spells, or raises UsageError with a suggestion."""
    name = normal_name(text)
    if name not in known:
        raise UsageError(f"{text!r} is not {kind}.{suggestion(name, known)}")
    return name


def parse_count(text: str) -> int | None:
    """Returns a number like `1000000`, `1_000_000` or `1,000,000` that fits an int64, and None for anything else."""
    if not _COUNT.fullmatch(text):
        return None
    digits = text.replace("_", "").replace(",", "")
    if len(digits) > 19 or int(digits) >= 1 << 63:
        return None
    return int(digits)


def parse_options(texts: Iterable[str]) -> dict[str, Any]:
    """Parses `KEY=VALUE` texts, where dots in KEY nest. No error shows a value, since it may be a secret."""
    advice = "Write each --storage-option as KEY=VALUE, and give each key once."
    options: dict[str, Any] = {}
    for text in texts:
        key, equals, value = text.partition("=")
        *parents, name = key.strip().split(".")
        level = options
        for parent in parents:
            level = level.setdefault(parent, {})
            if not isinstance(level, dict):
                raise UsageError(advice)
        if not equals or not name or isinstance(level.get(name), dict):
            raise UsageError(advice)
        level[name] = value if _TEXT_OPTIONS.search(name) else _typed(value)
    return options


def _typed(text: str) -> Any:
    """Returns the JSON value that a text spells, or else the text."""
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    try:
        return json.loads(text)
    except ValueError:
        return text


def listed(values: Iterable[str]) -> list[str]:
    """Returns the values as a list. One string counts as one value."""
    return [values] if isinstance(values, str) else list(values)


def pairs(options: Overrides, default: str = "*") -> list[tuple[str, str]]:
    """Returns (table pattern, value) for each `[TABLE=]VALUE` string, or for each item of a mapping."""
    if isinstance(options, Mapping):
        return [(table, str(value)) for table, value in options.items()]
    texts = [str(options)] if isinstance(options, (str, int)) else options
    found = []
    for text in texts:
        table, _, value = str(text).rpartition("=")
        found.append((table if table.strip() else default, value.strip()))
    return found


def natural_order(name: str) -> list[str | int]:
    """Returns a key that sorts `part-2` before `part-10`."""
    texts_and_numbers = re.split(r"([0-9]+)", name)
    return [int(text) if index % 2 else text for index, text in enumerate(texts_and_numbers)]

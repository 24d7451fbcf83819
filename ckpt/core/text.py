"""Text as people type it and read it."""

import re

from ckpt.core.errors import UsageError

KiB, MiB, GiB = 1 << 10, 1 << 20, 1 << 30
_PREFIXES = "KMGT"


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

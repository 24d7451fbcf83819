"""Which format a destination asks for."""

import os
from dataclasses import dataclass

from ckpt.checkpoint.trainers.base import TrainerStep
from ckpt.core.errors import UsageError
from ckpt.core.text import one_of, parse_size
from ckpt.storage.location import Location, PathLike
from ckpt.table_files.writing.base import TableFormat
from ckpt.table_files.writing.npy import NPY
from ckpt.table_files.writing.parquet import PARQUET

FORMATS = ("dcp", "safetensors", "torch")
_SUFFIXES = {".safetensors": "safetensors", ".pt": "torch", ".pth": "torch", ".bin": "torch"}
_TABLE_FORMATS = {".npy": NPY, ".parquet": PARQUET}
# Whoever types one of these expects a file of that kind, and not a DCP folder of that name.
_OTHER_SUFFIXES = (
    ".npy .npz .parquet .arrow .feather .csv .tsv .txt .json .jsonl .h5 .hdf5 .keras .onnx .gguf .pb .pkl .pickle "
    ".joblib .zip .tar .gz .tgz .zst .safetensor .sft .pt2"
)
_DEFAULT_SHARD_BYTES = 5 * 10**9


@dataclass(frozen=True)
class OutputTarget:
    """Where a job writes, and in which format.

    Attributes:
        shard_bytes: is set for a folder of safetensors shards.
        trainer_step: is set for a step in one trainer's own layout.
    """

    location: Location
    format: str = "dcp"
    shard_bytes: int | None = None
    trainer_step: TrainerStep | None = None

    @property
    def has_file_suffix(self) -> bool:
        suffix = _suffix(self.location)
        return suffix in _SUFFIXES or suffix in _OTHER_SUFFIXES.split()


def choose_format(dst: PathLike, location: Location, to: str | None, max_shard_size: int | str | None) -> OutputTarget:
    """Returns the target that `--to` and `--max-shard-size` ask for, or else the destination's suffix."""
    suffix = _suffix(location)
    if to is None and suffix in _OTHER_SUFFIXES.split() and not os.fspath(dst).endswith("/"):
        hint = f" `ckpt export SRC TABLE {location.name}` writes one table." if suffix in _TABLE_FORMATS else ""
        raise UsageError(
            f"{location} ends in {suffix}, which `convert` does not write. End it in .safetensors or .pt, "
            f"or give --to with one of {', '.join(FORMATS)}.{hint}"
        )
    implied = _SUFFIXES.get(suffix)
    default = implied or ("dcp" if max_shard_size is None else "safetensors")
    name = one_of(to or default, FORMATS, "a format that can be written")
    if max_shard_size is None:
        is_sharded = name == "safetensors" and not implied and _is_folder(dst, location)
        return OutputTarget(location, name, _DEFAULT_SHARD_BYTES if is_sharded else None)
    if name != "safetensors" or implied:
        raise UsageError("--max-shard-size writes a folder of safetensors files. Name a folder, with --to safetensors.")
    shard_bytes = parse_size(max_shard_size)
    if shard_bytes < 1:
        raise UsageError("--max-shard-size must be above zero.")
    return OutputTarget(location, name, shard_bytes)


def choose_table_format(location: Location) -> TableFormat:
    """Returns the format that the suffix of an exported table's file asks for."""
    format = _TABLE_FORMATS.get(_suffix(location))
    if format is None:
        if _suffix(location) in _SUFFIXES:
            advice = f"`ckpt convert SRC {location.name} --include TABLE` writes such a file."
        else:
            advice = "Use one of these endings, or leave OUT out to print the rows as text."
        raise UsageError(f"`export` writes a file that ends in .parquet or .npy, which {location} does not. {advice}")
    return format


def _suffix(location: Location) -> str:
    return os.path.splitext(location.name)[1].lower()


def _is_folder(typed: PathLike, location: Location) -> bool:
    info = location.info()
    return os.fspath(typed).endswith("/") or bool(info and info.is_folder)

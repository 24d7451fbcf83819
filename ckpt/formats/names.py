"""Which names in a folder belong to a checkpoint."""

import posixpath
import re
import secrets

from ckpt.formats.dcp.metadata import METADATA
from ckpt.formats.dcp.reader import DATA_FILE, RANK_METADATA
from ckpt.formats.manifest import READABLE_COPY
from ckpt.formats.safetensors.index import INDEX, SHARD_FILE

SCRATCH = ".ckpt-"  # a dotfile, so that no glob such as step-* takes it for a checkpoint
_OWN_DATA_FILE = re.compile(r"__\d+_[1-9]\d{17,}\.distcp|model-\d+-of-\d+-[1-9]\d{14}\.safetensors")


def new_save_id() -> str:
    """Fifteen digits, because it becomes part of the number in DCP's file names."""
    return str(10**14 + secrets.randbelow(9 * 10**14))


def is_marker(path: str) -> bool:
    """Whether the file makes its folder a checkpoint."""
    name = posixpath.basename(path)
    return name == METADATA or bool(RANK_METADATA.fullmatch(name))


def is_leftover(path: str) -> bool:
    """Whether an unfinished job of ours could have written it."""
    name = posixpath.basename(path)
    return name.startswith(SCRATCH) or bool(_OWN_DATA_FILE.fullmatch(name))


def is_checkpoint_file(path: str) -> bool:
    name = posixpath.basename(path)
    return is_marker(name) or is_leftover(name) or name == READABLE_COPY or bool(DATA_FILE.fullmatch(name))


def is_safetensors_file(path: str) -> bool:
    """Whether a reader of a Hugging Face folder would take it for the model."""
    return path in (INDEX, "model.safetensors") or bool(SHARD_FILE.fullmatch(path))

"""The formats that `convert` writes, and what each cannot hold."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from ckpt.core.errors import CheckpointError, UsageError, some
from ckpt.core.file_layout import FileLayout
from ckpt.core.notes import Note
from ckpt.core.text import one_of, parse_size
from ckpt.formats.checkpoint import Checkpoint
from ckpt.formats.dcp.output import DcpOutput
from ckpt.formats.file_output import file_output
from ckpt.formats.manifest import MANIFEST_ATTRIBUTE, READABLE_COPY
from ckpt.formats.output import Output
from ckpt.formats.provenance import Provenance
from ckpt.formats.safetensors.header import CODES, METADATA, safetensors_layout
from ckpt.formats.safetensors.output import ShardedOutput
from ckpt.formats.torch_save.objects import torch_layout
from ckpt.formats.torch_save.writer import torch_tree
from ckpt.storage.location import Location, PathLike
from ckpt.tables.table import TableCatalog

FORMATS = ("dcp", "safetensors", "torch")
_SUFFIXES = {".safetensors": "safetensors", ".pt": "torch", ".pth": "torch", ".bin": "torch"}
_DEFAULT_SHARD_BYTES = 5 * 10**9


@dataclass(frozen=True)
class Target:
    """Where a job writes, and in which format."""

    location: Location
    format: str = "dcp"
    shard_bytes: int | None = None


def choose_format(dst: PathLike, location: Location, to: str | None, max_shard_size: int | str | None) -> Target:
    """The format, and the size of its shards if it is to be sharded safetensors."""
    implied = _SUFFIXES.get(os.path.splitext(location.name)[1].lower())
    default = implied or ("dcp" if max_shard_size is None else "safetensors")
    name = one_of(to or default, FORMATS, "a format that can be written")
    if max_shard_size is None:
        is_sharded = name == "safetensors" and not implied and _is_folder(dst, location)
        return Target(location, name, _DEFAULT_SHARD_BYTES if is_sharded else None)
    if name != "safetensors" or implied:
        raise UsageError("--max-shard-size writes a folder of safetensors files. Name a folder, with --to safetensors.")
    if (size := parse_size(max_shard_size)) < 1:
        raise UsageError("--max-shard-size must be above zero.")
    return Target(location, name, size)


def _is_folder(typed: PathLike, location: Location) -> bool:
    return os.fspath(typed).endswith("/") or bool((info := location.info()) and info.is_folder)


def prepare(
    name: str,
    shard_bytes: int | None,
    checkpoint: Checkpoint,
    catalog: TableCatalog,
    dst: Location,
    notes: list[Note],
    parts: Mapping[str, tuple[str, ...]],
) -> Callable[[Provenance], Output]:
    """Takes out of the catalog what the format cannot hold, with a note for each."""
    metadata = {"format": "pt", **checkpoint.source.metadata}
    if name != "safetensors" and checkpoint.source.metadata:
        notes.append(Note("skipped", METADATA, f"only safetensors has a place for {some(checkpoint.source.metadata)}"))
    if name == "dcp":
        return lambda provenance: DcpOutput(dst, catalog, provenance, parts)
    if name == "safetensors":
        notes += _keep_tensors_only(catalog)
    tree, lost = torch_tree(catalog, checkpoint.source, checkpoint.allow) if name == "torch" else (None, [])
    notes += lost
    if shard_bytes:
        return lambda provenance: ShardedOutput(dst, catalog, provenance, shard_bytes, metadata)

    def lay_out(provenance: Provenance, save_id: str) -> FileLayout:
        manifest, tensors = provenance.manifest(catalog, save_id).to_json(), catalog.tensors()
        if name == "torch":
            return torch_layout(tree, {tensor: key for key, tensor in tensors.items()}, {READABLE_COPY: manifest})
        return safetensors_layout(tensors, {**metadata, MANIFEST_ATTRIBUTE: manifest.decode()})

    return lambda provenance: file_output(dst, lambda save_id: lay_out(provenance, save_id))


def _keep_tensors_only(catalog: TableCatalog) -> list[Note]:
    for key, tensor in catalog.tensors().items():
        if tensor.dtype.name not in CODES or key == METADATA:
            raise CheckpointError(
                f"safetensors cannot hold {key!r}, of {tensor.dtype}. Leave it out with --exclude, or use --to torch."
            )
    return [Note("dropped", key, "safetensors holds only tensors") for key in catalog.values()]

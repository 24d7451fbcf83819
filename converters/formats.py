"""The formats that `convert` writes, and what each cannot hold."""

import os
from collections.abc import Callable
from typing import Any

import numpy as np

from ckpt.core.arrays import DTYPE_NAMES
from ckpt.core.catalog import Globals, Value
from ckpt.core.errors import CheckpointError, UsageError, some
from ckpt.core.file_layout import FileLayout
from ckpt.core.reader import Reader
from ckpt.core.tensors import ArrayTensor
from ckpt.core.text import one_of, parse_size
from ckpt.formats.checkpoint import Checkpoint
from ckpt.formats.codecs.trees import map_leaves, nest
from ckpt.formats.codecs.unpickle import ForbiddenGlobalError
from ckpt.formats.dcp.output import DcpOutput
from ckpt.formats.file_output import file_output
from ckpt.formats.manifest import MANIFEST_ATTRIBUTE, READABLE_COPY
from ckpt.formats.output import Output, Provenance
from ckpt.formats.safetensors.header import CODES, METADATA, safetensors_layout
from ckpt.formats.safetensors.output import ShardedOutput
from ckpt.formats.torch_save.objects import Pickler, in_memory, torch_layout
from ckpt.storage.location import Location, PathLike
from ckpt.tables.table import TableCatalog

FORMATS = ("dcp", "safetensors", "torch")
_SUFFIXES = {".safetensors": "safetensors", ".pt": "torch", ".pth": "torch", ".bin": "torch"}
_DEFAULT_SHARD_BYTES = 5 * 10**9


def choose_format(
    dst: PathLike, location: Location, to: str | None, max_shard_size: int | str | None
) -> tuple[str, int | None]:
    """The format, and the size of its shards if it is to be sharded safetensors."""
    implied = _SUFFIXES.get(os.path.splitext(location.name)[1].lower())
    default = implied or ("dcp" if max_shard_size is None else "safetensors")
    name = one_of(to or default, FORMATS, "a format that can be written")
    if max_shard_size is None:
        is_sharded = name == "safetensors" and not implied and _is_folder(dst, location)
        return name, _DEFAULT_SHARD_BYTES if is_sharded else None
    if name != "safetensors" or implied:
        raise UsageError("--max-shard-size writes a folder of safetensors files. Name a folder, with --to safetensors.")
    if (size := parse_size(max_shard_size)) < 1:
        raise UsageError("--max-shard-size must be above zero.")
    return name, size


def _is_folder(typed: PathLike, location: Location) -> bool:
    return os.fspath(typed).endswith("/") or bool((info := location.info()) and info.is_folder)


def prepare(
    name: str, shard_bytes: int | None, checkpoint: Checkpoint, catalog: TableCatalog, dst: Location
) -> Callable[[Provenance], Output]:
    """Takes out of the catalog what the format cannot hold, with a note for each."""
    metadata = {"format": "pt", **checkpoint.source.metadata}
    if name != "safetensors" and checkpoint.source.metadata:
        catalog.note("skipped", METADATA, f"only safetensors has a place for {some(checkpoint.source.metadata)}")
    if name == "dcp":
        return lambda provenance: DcpOutput(dst, catalog, provenance, {})
    if name == "safetensors":
        _keep_tensors_only(catalog)
    tree = _torch_tree(catalog, checkpoint.allow) if name == "torch" else None
    if shard_bytes:
        return lambda provenance: ShardedOutput(dst, catalog, provenance, shard_bytes, metadata)

    def lay_out(provenance: Provenance, save_id: str) -> FileLayout:
        manifest, tensors = provenance.manifest(catalog, save_id).to_json(), catalog.tensors()
        if name == "torch":
            return torch_layout(tree, {tensor: key for key, tensor in tensors.items()}, {READABLE_COPY: manifest})
        return safetensors_layout(tensors, {**metadata, MANIFEST_ATTRIBUTE: manifest.decode()})

    return lambda provenance: file_output(dst, lambda save_id: lay_out(provenance, save_id))


def _keep_tensors_only(catalog: TableCatalog) -> None:
    for key, tensor in catalog.tensors().items():
        if tensor.dtype.name not in CODES or key == METADATA:
            raise CheckpointError(
                f"safetensors cannot hold {key!r}, of {tensor.dtype}. Leave it out with --exclude, or use --to torch."
            )
    for key in catalog.values():
        catalog.note("dropped", key, "safetensors holds only tensors")
        catalog.remove(key)


def _torch_tree(catalog: TableCatalog, allow: Globals) -> Any:
    leaves: dict[str, Any] = dict(catalog.entries)
    with Reader() as reader:
        for key, value in catalog.values().items():
            leaves[key], problem = _portable(catalog, key, value, allow, reader)
            if problem:
                catalog.note("dropped", key, f"torch.load(weights_only=True) would refuse {problem}; --to dcp keeps it")
                catalog.remove(key)
    return nest({path: leaves[key] for key, path in catalog.paths.items()})


def _portable(catalog: TableCatalog, key: str, value: Value, allow: Globals, reader: Reader) -> tuple[Any, str]:
    """The value as `weights_only` takes it, or the reason why it would not."""
    from_numpy = []

    def convert(leaf: Any) -> Any:
        if not isinstance(leaf, (np.ndarray, np.generic)) or leaf.dtype.name not in DTYPE_NAMES:
            return leaf
        from_numpy.append(leaf)
        return ArrayTensor(leaf.astype(leaf.dtype.newbyteorder("="))) if isinstance(leaf, np.ndarray) else leaf.item()

    try:
        tree = map_leaves(in_memory(value.decode(reader, allow), reader), convert)
    except ForbiddenGlobalError:
        return None, "a class that it uses"
    pickler = Pickler()
    pickler.dump(tree)
    if from_numpy and not pickler.foreign:
        catalog.note("changed", key, "numpy arrays became tensors and numpy numbers Python's, for weights_only")
    return tree, some(sorted(pickler.foreign))

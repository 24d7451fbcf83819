"""The JSON index that says which file holds each key, as Hugging Face lays out a large model."""

import json
import re
from collections.abc import Callable, Mapping

from ckpt.core.errors import CheckpointError, DamagedError, NotACheckpointError, parsing
from ckpt.core.notes import Note
from ckpt.core.reading.checksums import crc32
from ckpt.core.tensors.catalog import Catalog, Entry
from ckpt.core.text import MiB
from ckpt.formats.codecs.unsupported import unsupported_notes
from ckpt.formats.manifest import MANIFEST_ATTRIBUTE, Manifest, parse_manifest
from ckpt.formats.safetensors.checksums import CRC_ATTRIBUTE, as_hex
from ckpt.formats.source import Source
from ckpt.formats.structure import Structure
from ckpt.storage.location import Location

INDEX = "model.safetensors.index.json"
SHARD_FILE = re.compile(r"model-\d{5,}-of-\d{5,}(-\d{15})?\.safetensors")
MAX_INDEX_BYTES = 256 * MiB
_FIELDS = (b'"weight_map"', b'"total_size"')


def is_index(head: bytes, name: str = "") -> bool:
    """Returns whether a file is an index. Its start may show only the user's own metadata, so its name counts too."""
    if not head.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"{"):
        return False
    return name.endswith((".safetensors.index.json", ".bin.index.json")) or any(field in head for field in _FIELDS)


def read_index(file: Location, read_file: Callable[[str, Manifest | None], Source]) -> Source:
    """Returns the shards that an index lists as one checkpoint. `read_file` opens a shard by its name."""
    with parsing(file):
        tree = json.loads(file.read_bytes(MAX_INDEX_BYTES))
        if "weight_map" not in tree:
            raise NotACheckpointError(f"{file} is JSON, but not the index of a checkpoint: it has no weight_map.")
        weight_map = {str(key): str(name) for key, name in tree["weight_map"].items()}
        metadata = tree.get("metadata") or {}
        manifest_text = metadata.get(MANIFEST_ATTRIBUTE)
        if manifest_text and metadata.get(CRC_ATTRIBUTE) not in (None, as_hex([crc32(manifest_text.encode())])):
            raise DamagedError(f"{file} is corrupt: its manifest does not match its CRC. Restore it from another copy.")
    manifest = parse_manifest(manifest_text, file) if manifest_text else None
    shards = {name: read_file(name, manifest) for name in dict.fromkeys(weight_map.values())}
    entries: dict[str, Entry] = {}
    for key, name in weight_map.items():
        if key not in shards[name].catalog.entries:
            raise CheckpointError(f"{file} says that {name} holds {key!r}, and it does not. Take them from one save.")
        entries[key] = shards[name].catalog.entries[key]
    notes = []
    for name, shard in shards.items():
        for key, entry in shard.catalog.entries.items():
            if key not in entries:
                notes.append(Note("inferred", key, f"it is in {name}, although the index does not list it"))
                entries[key] = entry
    catalog = Catalog.of(((key,), entry) for key, entry in entries.items())
    notes += unsupported_notes(catalog)
    source = Source("safetensors", file.parent, catalog, [file.name], {}, manifest=manifest, notes=notes)
    for name, shard in shards.items():
        source.format = shard.format
        source.variant = shard.variant
        (source.data_files[name],) = shard.data_files.values()
        source.metadata.update(shard.metadata)
        source.structure = Structure(
            containers={**shard.structure.containers, **source.structure.containers},
            tensor_extras={**shard.structure.tensor_extras, **source.structure.tensor_extras},
            container_extras={**shard.structure.container_extras, **source.structure.container_extras},
        )
    return source


def encode_index(homes: Mapping[str, str], total_size: int, manifest: Manifest) -> bytes:
    """Returns the index for shards. `homes` names the file of each key."""
    encoded = manifest.to_json()
    metadata = {"total_size": total_size, MANIFEST_ATTRIBUTE: encoded.decode(), CRC_ATTRIBUTE: as_hex([crc32(encoded)])}
    return json.dumps({"metadata": metadata, "weight_map": homes}, indent=2).encode() + b"\n"

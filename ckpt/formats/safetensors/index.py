"""The JSON index that says which file holds each key, as Hugging Face lays out a large model."""

import json
import re
from collections.abc import Callable, Mapping

from ckpt.core.catalog import Catalog, Entry
from ckpt.core.errors import DamagedError, parsing
from ckpt.core.notes import Note
from ckpt.core.text import MiB
from ckpt.formats.manifest import MANIFEST_ATTRIBUTE, Manifest, parse_manifest
from ckpt.formats.source import Source
from ckpt.storage.location import Location

INDEX = "model.safetensors.index.json"
SHARD_FILE = re.compile(r"model-\d{5,}-of-\d{5,}(-\d{15})?\.safetensors")
MAX_INDEX_BYTES = 256 * MiB


def is_index(head: bytes) -> bool:
    return head.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"{") and (b'"weight_map"' in head or b'"total_size"' in head)


def read_index(file: Location, read_file: Callable[[Location], Source]) -> Source:
    with parsing(file):
        tree = json.loads(file.read_bytes(MAX_INDEX_BYTES))
        homes = {str(key): str(name) for key, name in tree["weight_map"].items()}
        text = (tree.get("metadata") or {}).get(MANIFEST_ATTRIBUTE)
    source = Source(
        "safetensors", file.parent, Catalog.of([]), [file.name], {}, 1, parse_manifest(text, file) if text else None
    )
    entries: dict[str, Entry] = {}
    shards: dict[str, Source] = {}
    for key, name in homes.items():
        if name not in shards:
            shard = shards[name] = read_file(file.parent / name)
            source.format, (source.data_files[name],) = shard.format, shard.data_files.values()
            source.metadata.update(shard.metadata)
        if key not in shards[name].catalog.entries:
            raise DamagedError(f"{file} says that {name} holds {key!r}, and it does not. Restore them from one save.")
        entries[key] = shards[name].catalog.entries[key]
    for name, shard in shards.items():
        for key in (key for key in shard.catalog.entries if key not in entries):
            source.notes.append(Note("inferred", key, f"it is in {name}, although the index does not list it"))
            entries[key] = shard.catalog.entries[key]
    source.catalog = Catalog.of(((key,), entry) for key, entry in entries.items())
    return source


def encode_index(homes: Mapping[str, str], total_size: int, manifest: Manifest) -> bytes:
    metadata = {"total_size": total_size, MANIFEST_ATTRIBUTE: manifest.to_json().decode()}
    return json.dumps({"metadata": metadata, "weight_map": homes}, indent=2).encode() + b"\n"

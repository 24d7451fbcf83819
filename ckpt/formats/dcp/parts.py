"""A checkpoint that is several DCP folders side by side, such as `model/` and `optimizer/`."""

from collections.abc import Mapping
from dataclasses import replace

from msgspec import structs

from ckpt.core.catalog import Catalog
from ckpt.core.errors import CheckpointError, IncompleteError, some
from ckpt.formats.manifest import Manifest
from ckpt.formats.source import Source
from ckpt.storage.location import Location
from ckpt.tables.table import TableCatalog


def join_parts(folder: Location, parts: Mapping[str, Source]) -> Source:
    """A part's keys get its folder's name in front, unless they all start with it already."""
    _check_parts(folder, parts)
    joined = Source("dcp", folder, Catalog(), [], {}, max(part.world_size for part in parts.values()))
    for name, part in parts.items():
        catalog = part.catalog
        prefix = joined.parts[name] = () if all(key.startswith(f"{name}.") for key in catalog.entries) else (name,)
        for key, entry in catalog.entries.items():
            joined.catalog.add((*prefix, *catalog.paths[key]), entry)
        joined.markers += [f"{name}/{marker}" for marker in part.markers]
        joined.data_files.update({f"{name}/{file}": size for file, size in part.data_files.items()})
        if part.manifest:
            joined.manifest = _add_manifest(joined.manifest, part.manifest, name, "".join(f"{p}." for p in prefix))
    if len(joined.catalog.entries) < sum(len(part.catalog.entries) for part in parts.values()):
        raise CheckpointError(f"The keys of {some(parts)} in {folder} collide. Name one of these folders.")
    return joined


def _check_parts(folder: Location, parts: Mapping[str, Source]) -> None:
    manifests = [part.manifest for part in parts.values() if part.manifest and part.manifest.parts]
    save_ids = {name: part.manifest and part.manifest.save_id for name, part in parts.items()}
    for manifest in manifests:
        if strangers := [name for name in manifest.parts if save_ids.get(name) != manifest.save_id]:
            raise IncompleteError(
                f"{folder} is incomplete: {some(strangers)} is missing or comes from another save than its "
                "neighbours. Run the job that wrote it again."
            )
    key_sets = [frozenset(part.catalog.entries) for part in parts.values()]
    if "model" not in parts and len(set(key_sets)) < len(key_sets):
        raise CheckpointError(f"{folder} is a folder of checkpoints ({some(parts)}). Name one of them.")


def _add_manifest(total: Manifest | None, part: Manifest, name: str, prefix: str) -> Manifest:
    total = total or structs.replace(part, tables={}, inferred_tables={}, sharded_dense={}, optimizers={}, files={})
    total.tables.update({prefix + key: record for key, record in part.tables.items()})
    total.inferred_tables.update({prefix + key: table for key, table in part.inferred_tables.items()})
    total.sharded_dense.update({prefix + key: dim for key, dim in part.sharded_dense.items()})
    total.optimizers.update({prefix + key: settings for key, settings in part.optimizers.items()})
    total.files.update({f"{name}/{file}": record for file, record in part.files.items()})
    for path, module in part.plan.modules.items():
        total.plan.modules.setdefault(path, module).tables.update(module.tables)
    return total


def split_parts(catalog: TableCatalog, parts: Mapping[str, tuple[str, ...]]) -> dict[str, TableCatalog]:
    """The inverse of `join_parts`, by the prefix for the part's file names."""
    if not parts:
        return {"": catalog}
    result = {}
    for name, added in parts.items():
        part = result[f"{name}/"] = TableCatalog(notes=catalog.notes, topology=catalog.topology)
        for key in (key for key in catalog.settings if key.startswith(f"{name}.")):
            part.settings[key.split(".", len(added))[-1]] = catalog.settings[key]
        for key in (key for key in catalog.entries if key.startswith(f"{name}.")):
            own = part.add(catalog.paths[key][len(added) :], catalog.entries[key])
            if key in catalog.tables:
                part.tables[own] = replace(catalog.tables[key], key=own)
            if key in catalog.sharded_dense:
                part.sharded_dense[own] = catalog.sharded_dense[key]
    assert sum(len(part.entries) for part in result.values()) == len(catalog.entries)
    return result

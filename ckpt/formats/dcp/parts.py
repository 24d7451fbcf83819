"""A checkpoint that is several DCP folders side by side, such as `model/` and `optimizer/`.

It is read as one catalog, in which every key starts with the name of its part. A part's manifest knows its own tables
by the part's own keys, and those of other parts by their keys in the whole.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import TypeVar

from msgspec import structs

from ckpt.core.errors import CheckpointError, IncompleteError, some
from ckpt.core.notes import Note
from ckpt.core.tensors.catalog import Catalog, Entry, KeyPath, key_of
from ckpt.core.tensors.records import copied_key, moved_path, original_path
from ckpt.formats.loose_files import several_checkpoints
from ckpt.formats.manifest import Manifest
from ckpt.formats.source import Source
from ckpt.storage.location import Location
from ckpt.tables.plan import ModulePlan
from ckpt.tables.roles import Role, tables_of, with_table_keys
from ckpt.tables.table import TableCatalog, TableRecord

_Item = TypeVar("_Item")
Parts = Mapping[str, tuple[str, ...]]  # a part's folder -> what its paths get in front: that name, or nothing


def join_parts(folder: Location, parts: Mapping[str, Source]) -> Source:
    """Returns the parts as one source. A part's keys get its folder's name in front, unless all start with it."""
    _check_parts(folder, parts)
    prefixes: dict[str, tuple[str, ...]] = {}
    leaves: list[tuple[KeyPath, Entry]] = []
    markers = []
    data_files = {}
    notes = []
    for name, part in parts.items():
        entries = part.catalog.entries
        prefix = () if all((copied_key(key) or key).startswith(f"{name}.") for key in entries) else (name,)
        prefixes[name] = prefix
        for key, path in part.catalog.paths.items():
            leaves.append((moved_path(path, (*prefix, *original_path(path))), entries[key]))
        markers += [f"{name}/{marker}" for marker in part.markers]
        data_files.update({f"{name}/{file}": size for file, size in part.data_files.items()})
        for note in part.notes:
            notes.append(replace(note, key=key_of((*prefix, note.key))) if note.key in entries else note)
    catalog = Catalog.of(leaves)
    if len(catalog.entries) < len(leaves):
        raise CheckpointError(f"The keys of {some(parts)} in {folder} collide. Name one of these folders.")
    return Source(
        "dcp",
        folder,
        catalog,
        markers,
        data_files,
        world_size=max(part.world_size for part in parts.values()),
        manifest=_join_manifests(parts, prefixes),
        parts=prefixes,
        notes=notes,
        parents=[parent for part in parts.values() for parent in part.parents],
    )


def _check_parts(folder: Location, parts: Mapping[str, Source]) -> None:
    manifests = {name: part.manifest for name, part in parts.items() if part.manifest}
    save_ids = {name: manifest.save_id for name, manifest in manifests.items()}
    for manifest in manifests.values():
        missing = [name for name in manifest.parts if save_ids.get(name) != manifest.save_id]
        if missing:
            raise IncompleteError(
                f"{folder} is incomplete: {some(missing)} is missing or comes from another save than its "
                "neighbours. Run the job that wrote it again."
            )
    key_sets = {frozenset(part.catalog.entries) for part in parts.values()}
    if "model" not in parts and len(key_sets) < len(parts):
        raise several_checkpoints(folder, list(parts))


def _join_manifests(parts: Mapping[str, Source], prefixes: Parts) -> Manifest | None:
    manifests = {name: part.manifest for name, part in parts.items() if part.manifest}
    if not manifests:
        return None
    manifests = _with_distinct_tables(manifests)
    first = next(iter(manifests.values()))
    joined = Manifest(
        format_version=max(manifest.format_version for manifest in manifests.values()),
        save_id=first.save_id,
        job=first.job,
        layout=first.layout,
        topology=first.topology,
        plan=structs.replace(first.plan, modules=_join_plans(manifests)),
        parts=first.parts,
    )
    roles: dict[str, Role] = {}
    for name, manifest in manifests.items():
        steps = len(prefixes[name])
        prefix = f"{name}." if steps else ""
        joined.tables.update({prefix + key: record for key, record in manifest.tables.items()})
        joined.inferred_tables.update({prefix + key: table for key, table in manifest.inferred_tables.items()})
        joined.sharded_dense.update({prefix + key: dim for key, dim in manifest.sharded_dense.items()})
        joined.ranks.update({prefix + key: record for key, record in manifest.ranks.items()})
        for key, settings in manifest.optimizers.items():
            joined.optimizers[_in_whole(key, prefix)] = settings
        for key, container in manifest.containers.items():
            joined.containers[_in_whole(key, prefix)] = container
        joined.files.update({f"{name}/{file}": record for file, record in manifest.files.items()})
        for key, positions in manifest.int_keys.items():
            joined.int_keys[_in_whole(key, prefix)] = [position + steps for position in positions]
        joined.side_files += manifest.side_files
        joined.side_file_records.update(manifest.side_file_records)
        joined.notes += manifest.notes
        joined.metrics.update(manifest.metrics)
        if manifest.non_finite:
            joined.non_finite = [*(joined.non_finite or ()), *(prefix + key for key in manifest.non_finite)]
        table_keys = {key: prefix + key for key in (*manifest.tables, *manifest.inferred_tables)}
        roles.update({prefix + key: _rekeyed(role, table_keys) for key, role in (manifest.roles or {}).items()})
    # Parts that one job wrote all repeat its notes and side files.
    joined.side_files = list(dict.fromkeys(joined.side_files))
    joined.notes = list(dict.fromkeys(joined.notes))

    if all(manifest.roles is not None for manifest in manifests.values()):
        joined.roles = roles
    # A part that was saved by itself knows nothing of its neighbours' tables.
    is_one_save = set(first.parts) == set(parts)
    tables = joined.tables.keys() | joined.inferred_tables.keys()
    finds_its_tables = all(tables.issuperset(tables_of(role)) for role in roles.values())
    joined.roles_are_complete = first.roles_are_complete and is_one_save and finds_its_tables
    return joined


def _in_whole(key: str, prefix: str) -> str:
    """Returns the key that something of a part has in the whole. The part's top level has the empty key."""
    original = copied_key(key)
    if original is not None:
        return key.removesuffix(original) + prefix + original
    return prefix + key if key else prefix.removesuffix(".")


def _in_part(by_key: Mapping[str, _Item], name: str, added_steps: int) -> dict[str, _Item]:
    """Returns what lies in a part, by its keys there."""
    if not added_steps:
        return {key: item for key, item in by_key.items() if not key or f"{key}.".startswith(f"{name}.")}
    return {key[len(name) + 1 :]: item for key, item in by_key.items() if f"{key}.".startswith(f"{name}.")}


def _with_distinct_tables(manifests: Mapping[str, Manifest]) -> dict[str, Manifest]:
    """Parts that were saved one by one may name their tables alike, as `model/` and `ema/` do.

    A plan has room for each name once. So the modules of such a part get its name in front, except the model's.
    """
    distinct = dict(manifests)
    taken: set[tuple[str, str]] = set()
    for name in sorted(manifests, key=lambda name: name != "model"):
        if taken & _table_names(manifests[name]):
            distinct[name] = _with_modules_below(manifests[name], name)
        taken |= _table_names(distinct[name])
    return distinct


def _table_names(manifest: Manifest) -> set[tuple[str, str]]:
    return {(table.record.module, table.name) for table in manifest.known_tables().values()}


def _with_modules_below(manifest: Manifest, name: str) -> Manifest:
    def below(module: str) -> str:
        return f"{name}.{module}" if module else name

    def moved(record: TableRecord) -> TableRecord:
        return structs.replace(record, module=below(record.module))

    modules = {below(path): module for path, module in manifest.plan.modules.items()}
    inferred = manifest.inferred_tables
    return structs.replace(
        manifest,
        plan=structs.replace(manifest.plan, modules=modules),
        tables={key: moved(record) for key, record in manifest.tables.items()},
        inferred_tables={key: structs.replace(table, record=moved(table.record)) for key, table in inferred.items()},
    )


def _join_plans(manifests: Mapping[str, Manifest]) -> dict[str, ModulePlan]:
    modules: dict[str, ModulePlan] = {}
    for manifest in manifests.values():
        for path, module in manifest.plan.modules.items():
            modules.setdefault(path, structs.replace(module, tables={})).tables.update(module.tables)
    return modules


def _rekeyed(role: Role, table_keys: Mapping[str, str]) -> Role:
    return with_table_keys(role, lambda key: table_keys.get(key, key))


@dataclass(frozen=True)
class _Part(TableCatalog):
    """One folder's share of a catalog. The roles of its keys may refer to tables in other folders."""

    own_roles: Mapping[str, Role] = field(default_factory=dict)

    def roles(self) -> dict[str, Role]:
        return dict(self.own_roles)


def split_parts(catalog: TableCatalog, parts: Parts) -> dict[str, TableCatalog]:
    """Undoes `join_parts`. Returns each part by the prefix of its file names, which is empty if there are no parts."""
    if not parts:
        return {"": catalog}
    roles = catalog.roles()
    result = {f"{name}/": _part(catalog, roles, name, len(prefix)) for name, prefix in parts.items()}
    assert sum(len(part.entries) for part in result.values()) == len(catalog.entries)
    return result


def part_of(catalog: TableCatalog, name: str) -> TableCatalog:
    """Returns what lies below one top-level name, without that name."""
    return _part(catalog, catalog.roles(), name, added_steps=1)


def _part(catalog: TableCatalog, roles: Mapping[str, Role], name: str, added_steps: int) -> TableCatalog:
    paths = {}
    for key, path in catalog.paths.items():
        if (copied_key(key) or key).startswith(f"{name}."):
            paths[key] = moved_path(path, original_path(path)[added_steps:])
    own = {key: key_of(path) for key, path in paths.items()}
    return _Part(
        entries={own[key]: entry for key, entry in catalog.entries.items() if key in own},
        paths={own[key]: path for key, path in paths.items()},
        topology=catalog.topology,
        tables={own[key]: replace(table, key=own[key]) for key, table in catalog.tables.items() if key in own},
        sharded_dense={own[key]: dim for key, dim in catalog.sharded_dense.items() if key in own},
        settings=_in_part(catalog.settings, name, added_steps),
        containers=_in_part(catalog.containers, name, added_steps),
        ranks=_in_part(catalog.ranks, name, added_steps),
        is_classified=catalog.is_classified,
        non_finite=frozenset(own[key] for key in catalog.non_finite if key in own),
        own_roles={own[key]: _rekeyed(role, own) for key, role in roles.items() if key in own},
    )


def parts_after_edits(catalog: Catalog, parts: Parts) -> tuple[Parts, list[Note]]:
    """Returns the parts that an edited catalog still has keys for.

    If a renamed key no longer starts with the name of a part, there are none: the result is one folder, with a note.
    """
    if not parts:
        return {}, []
    used = set()
    for key, path in catalog.paths.items():
        if copied_key(key) is not None:
            continue  # it goes with the key that it is of
        name = next((name for name in parts if key.startswith(f"{name}.")), None)
        if name is None or path[: len(parts[name])] != parts[name]:
            message = f"the result is one folder and not {some(parts)}, because {key!r} belongs to none of them"
            return {}, [Note("changed", "", message)]
        used.add(name)
    return {name: prefix for name, prefix in parts.items() if name in used}, []

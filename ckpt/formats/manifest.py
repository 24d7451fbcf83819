"""What we record about a checkpoint beyond what its format does."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import msgspec

from ckpt.core.credentials import without_credentials
from ckpt.core.errors import CheckpointError, parsing
from ckpt.core.notes import Note
from ckpt.core.tensors.file_layout import FileRecord
from ckpt.core.tensors.records import ContainerRecord, RankRecord
from ckpt.core.topology import Topology
from ckpt.deltas.records import DeltaRecord
from ckpt.formats.lines import Line
from ckpt.tables.parameter_record import ParameterRecord
from ckpt.tables.plan import Plan
from ckpt.tables.roles import Role
from ckpt.tables.sharding import TableSharding
from ckpt.tables.table import Table, TableRecord

FORMAT_VERSION = 3  # the newest that is read. A manifest has the lowest version whose readers cannot misread it.
MANIFEST_ATTRIBUTE = "ckpt_manifest"
READABLE_COPY = "ckpt.json"

Metrics = dict[str, float | None]  # None stands for NaN and infinity


class InferredTable(msgspec.Struct, frozen=True):
    """A table whose sharding type and ranks are guesses, so that it is not in the plan.

    It has column blocks only if they are facts, which the chunks of this checkpoint may no longer show.
    """

    record: TableRecord
    sharding: TableSharding
    topology: Topology


class Manifest(msgspec.Struct, kw_only=True):
    """The fields are described in docs/manifest.md."""

    format_version: int = 1
    save_id: str
    job: str = ""  # a digest of the source and the options that made it
    layout: str
    topology: Topology
    plan: Plan
    tables: dict[str, TableRecord] = {}  # by the weight's key
    inferred_tables: dict[str, InferredTable] = {}
    roles: dict[str, Role] | None = None  # of the keys that belong to tables, except plain weights
    roles_are_complete: bool = False  # whether all other keys are known to belong to none
    sharded_dense: dict[str, int] = {}
    optimizers: dict[str, dict[str, dict[str, Any]]] = {}  # see TableCatalog.settings
    parameters: ParameterRecord = msgspec.field(default_factory=ParameterRecord)
    int_keys: dict[str, list[int]] = {}  # key -> the steps of its path that are integers in a dict, and text in DCP
    containers: dict[str, ContainerRecord] = {}
    ranks: dict[str, RankRecord] = {}
    value_keys: list[str] | None = None  # in a torch.save file, the entries that are not to be taken apart
    files: dict[str, FileRecord] = {}
    tensor_crcs: dict[str, list[int]] = {}  # by safetensors shard, in the order of its header
    side_files: list[str] = []
    side_file_records: dict[str, FileRecord] = {}
    parts: list[str] = []  # the sibling folders, this one included, that make up one checkpoint
    notes: list[Note] = []
    delta: DeltaRecord | None = None
    non_finite: list[str] | None = None  # the weights that hold NaN or infinity; None if nobody has looked
    metrics: Metrics = {}
    line: Line | None = None  # of its run, if a manager has saved it

    def __post_init__(self) -> None:
        # A reader of version 1 would give the first group's value to all ranks.
        if any(len(record.groups) > 1 for record in self.ranks.values()):
            self.format_version = max(self.format_version, 2)
        if self.delta:
            self.format_version = max(self.format_version, 3)

    def to_json(self) -> bytes:
        return msgspec.json.encode(self)

    def known_tables(self) -> dict[str, Table]:
        """Returns the recorded tables by the key of their weight, with their names and sharding only."""
        modules = self.plan.modules
        topologies = {name: module.topology(self.plan.world_size) for name, module in modules.items()}
        tables = {}
        for key, record in self.tables.items():
            sharding = modules[record.module].tables[record.name]
            tables[key] = Table(key, record, sharding, topologies[record.module])
        for key, table in self.inferred_tables.items():
            tables[key] = Table(key, table.record, table.sharding, table.topology, inferred=True)
        return tables


def non_finite_notes(keys: Iterable[str]) -> list[Note]:
    return [Note("non-finite", key, "it holds NaN or infinity") for key in keys]


def fits_json(value: object) -> bool:
    """Returns whether a manifest can hold a value. JSON has no place for text with lone surrogates."""
    try:
        msgspec.json.encode(value)
    except UnicodeEncodeError:
        return False
    return True


class _Version(msgspec.Struct):
    format_version: int


def parse_manifest(text: str | bytes, where: object) -> Manifest:
    """Returns the manifest in this JSON, checked. `where` names it in errors."""
    with parsing(f"The manifest in {where}"):
        version = msgspec.json.decode(text, type=_Version).format_version
        if version > FORMAT_VERSION:
            raise CheckpointError(f"{where} has format version {version}. Upgrade torchrec-ckpt to read it.")
        manifest = msgspec.json.decode(text, type=Manifest)
        # Earlier releases have stored the URL of `--set` or `--remap` as it was typed.
        manifest.notes = [replace(note, message=without_credentials(note.message)) for note in manifest.notes]
        for table in manifest.known_tables().values():
            if sum(table.sharding.widths) != table.dim or min(table.sharding.widths) < 1:
                raise ValueError(f"the column blocks of {table.name} do not add up")
        return manifest

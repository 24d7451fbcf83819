"""A sharding plan as JSON: what `ckpt plan` prints, `--plan` takes and the manifest records."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable
from typing import Any

import msgspec

from ckpt.core.errors import UsageError
from ckpt.core.text import GiB, normal_name
from ckpt.core.topology import Topology
from ckpt.storage.location import Location
from ckpt.tables.sharding import TableSharding
from ckpt.tables.trainer_plan import TrainerPlan

PLAN_VERSION = 1


class ModulePlan(msgspec.Struct, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    """One module's tables and its sharding group, which is its own because one 2D model may use several."""

    sharding_group_size: int | None = None
    node_size: int | None = None
    inter_host: bool = False
    tables: dict[str, TableSharding]

    def topology(self, world_size: int) -> Topology:
        return Topology(
            world_size,
            sharding_group_size=self.sharding_group_size,
            node_size=self.node_size,
            inter_host=self.inter_host,
        )


class Plan(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    version: int = PLAN_VERSION
    world_size: int
    modules: dict[str, ModulePlan]

    @staticmethod
    def of(world_size: int, tables: Iterable[tuple[str, str, TableSharding, Topology]]) -> Plan:
        """Makes a plan from the module, name, sharding and topology of each table."""
        modules: dict[str, ModulePlan] = {}
        for module, name, sharding, topology in tables:
            if module not in modules:
                modules[module] = ModulePlan(
                    sharding_group_size=topology.sharding_group_size,
                    node_size=topology.node_size,
                    inter_host=topology.inter_host,
                    tables={},
                )
            group_size = modules[module].sharding_group_size or world_size
            if name in modules[module].tables or group_size != topology.group_size:
                raise UsageError(
                    f"Table {name!r} does not fit module {module!r}, whose tables need distinct names and one "
                    "sharding group size. Keep it in a module of its own."
                )
            modules[module].tables[name] = sharding
        return Plan(world_size=world_size, modules=modules)

    def to_json(self) -> str:
        """Returns the plan as indented JSON, with each list on one line."""
        text = json.dumps(msgspec.to_builtins(self), indent=2)
        return re.sub(r"\[\n[\d,\s]+\]", lambda match: str(json.loads(match[0])), text) + "\n"


def read_plan(file: Location, target: Topology | None = None) -> Plan:
    """Returns the plan in a JSON file that a user may have edited.

    TorchEasyRec's plan names no topology. It gets `target`, or else as many ranks as it uses.
    """
    try:
        # Given bytes, json works out the encoding itself: Notepad's byte-order mark, PowerShell's UTF-16.
        tree = json.loads(file.read_bytes(limit=GiB), object_pairs_hook=_fields)
        is_trainers = isinstance(tree, dict) and tree and not tree.keys() & set(Plan.__struct_fields__)
        plan = _from_trainer(TrainerPlan(tree), target) if is_trainers else msgspec.convert(tree, Plan, strict=False)
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        problem = _syntax_problem(error) if isinstance(error, json.JSONDecodeError) else error
        raise UsageError(f"{file} is not a valid plan: {problem}. `ckpt plan` prints one to start from.") from error
    if plan.version != PLAN_VERSION:
        raise UsageError(f"{file} is a plan of version {plan.version}. Upgrade torchrec-ckpt to read it.")
    return plan


def _from_trainer(plan: TrainerPlan, target: Topology | None) -> Plan:
    topology = target or Topology(plan.world_size)
    entries = [
        (path, name, sharding, topology) for path, tables in plan.modules.items() for name, sharding in tables.items()
    ]
    return Plan.of(topology.world_size, entries)


def _syntax_problem(error: json.JSONDecodeError) -> str:
    """Names the slips that people make in JSON, which the parser only calls unexpected."""
    before, rest = error.doc[: error.pos].rstrip(), error.doc[error.pos :].lstrip()
    if not rest:
        return "it ends too early, or a bracket is missing" if before else "it is empty"
    if rest.startswith(("#", "//", "/*")):
        return f"line {error.lineno} has a comment, which JSON does not allow; remove it"
    if rest.startswith("```"):
        return f"line {error.lineno} has a Markdown fence; remove the lines that start with ```"
    if re.match(r",\s*[\]}]", rest) or (before.endswith(",") and rest.startswith(("]", "}"))):
        return f"JSON allows no comma before a closing bracket; remove the one near line {error.lineno}"
    if rest.startswith(("'", "\N{LEFT SINGLE QUOTATION MARK}", "\N{LEFT DOUBLE QUOTATION MARK}")):
        return f'line {error.lineno} has a quotation mark that JSON does not allow; write " instead'
    if rest.startswith(("True", "False", "None")):
        return f"line {error.lineno} has a word of Python's; JSON writes true, false and null"
    return f"it is not JSON from line {error.lineno}, column {error.colno} on ({error.msg})"


def _fields(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Makes one JSON object. TorchRec's enums may be written as `FUSED` or `EmbeddingComputeKernel.FUSED` too."""
    result: dict[str, Any] = {}
    for name, value in pairs:
        if name in result:
            raise ValueError(f"{name!r} is given twice")
        if name in ("sharding_type", "compute_kernel") and isinstance(value, str):
            value = normal_name(value.rpartition(".")[2])
        result[name] = value
    return result

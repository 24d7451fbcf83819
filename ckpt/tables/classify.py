"""Reads what keys mean from their text. Every pattern over dotted keys is in this module.

`classify` runs only for keys whose roles no manifest has recorded. The functions after it answer questions about
keys that belong to no table.
"""

import difflib
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from ckpt.core.arrays import is_float
from ckpt.core.boxes import Shape
from ckpt.core.errors import some
from ckpt.core.notes import Note
from ckpt.core.tensors.catalog import Catalog
from ckpt.core.tensors.lazy import LazyTensor
from ckpt.tables.keys import shared_start, unwrapped
from ckpt.tables.kinds.key_value import KeyValue
from ckpt.tables.kinds.managed_collision import ManagedCollision
from ckpt.tables.kinds.pruned import Pruned
from ckpt.tables.roles import Form, IdMap, OptimizerState, Other, Role, Scale, Unclaimed, Weight
from ckpt.tables.table import QBIAS, QSCALE, TableCatalog, TableRecord

_WEIGHT = re.compile(r"(?:^|\.)(?:embedding_bags|embeddings|embedding_modules|embedding_tables)\.[^.]+\.weight$")
# Feature-processed, managed-collision and pruned modules hold their tables in a child, but are planned as a whole.
_INNER_COLLECTION = re.compile(r"(^|\.)_embedding_(module|bag_collection|collection)$")

_FUSED_STATE = re.compile(r"(?s)(?P<owner>.*(?:^|\.)(?P<table>[^.]+)\.weight)\.(?P=table)\.(?P<name>[^.]+)$")
_DENSE_STATE = re.compile(r"(?s)(?P<owner>.*\.weight)\.(?P<name>[^.]+)$")
_NUMBERED_STATE = re.compile(r"(^|\.)state\.\d+\.[^.]+$")  # a plain torch optimizer has no names for parameters
_ANY_STATE = re.compile(
    rf"(^|[._])optim(izer)?s?(_[^.]*)?\.|{_NUMBERED_STATE.pattern}"
    r"|\.(exp_avg|(max_)?exp_avg_sq|momentum_buffer|square_avg|acc_delta|grad_avg|exp_inf)$|(^|\.)state\..*\.(sum|step)$"
)
_STATE_OWNER = re.compile(r"(?s)(?P<optimizer>.*?(?:^|\.)state\.|)(?P<parameter>.*)")
_MODEL_COPY = re.compile(r"(?i)(^|[._])(ema|swa|avg|averaged?|shadow|teacher|target|frozen)([._]|$)")

# `module` is the prefix of the module that holds both the table and its id map.
_COLLISION_BUFFER = re.compile(
    r"(?s)(?P<module>.*?)(?:[^.]+\.)?_managed_collision_modules\.(?P<table>[^.]+)\.(?P<name>.+)"
)
_PRUNING_BUFFER = re.compile(r"(?s)(?P<module>.*?)(?:[^.]+\.)?(?P<table>[^.]+)_(?P<name>itp_(address_lookup|row_util))")
_RUNNING_STATISTIC = re.compile(r"(^|[._])(running|moving)_(mean|var|variance|std|avg|average)$")
_PARAMETER_NAME = re.compile(r"(^|\.)(\w*weight|(in_proj_)?bias|(weight|bias)_(g|v|orig|[a-z]{2}_l\d+\w*))$")
_DENSE_PARAMETER = re.compile(r"(^|[._])(weight|bias)(_[a-z]{2}_l\d+\w*)?$|feature_processor|position_weight")


def classify(catalog: Catalog, known: Mapping[str, Role] | None = None) -> tuple[dict[str, Role], list[Note]]:
    """Returns the role of every key, and a note for each choice that was close.

    Args:
        catalog: The keys, with the shapes and shards of their tensors.
        known: Roles that are not to be questioned, as a manifest or a live model gives them.
    """
    roles = dict(known or {})
    tensors = catalog.tensors()

    def unclassified() -> dict[str, LazyTensor]:
        return {key: tensor for key, tensor in tensors.items() if key not in roles}

    roles.update(_weights(unclassified()))
    weights = {key: tensors[key].shape for key, role in roles.items() if isinstance(role, Weight)}
    states, notes = _optimizer_states(unclassified(), weights)
    roles.update(states)
    roles.update(_scales(unclassified(), weights))
    for kind, key, id_map in _id_maps(unclassified(), weights):
        roles[key] = id_map
        roles[id_map.table] = Weight(id_map.table, kind)
    roles.update(_unclaimed_buffers(unclassified(), weights))
    other = Other()
    return {key: roles.get(key, other) for key in catalog.entries}, notes


def sharded_weights_without_state(catalog: Catalog, sharded_keys: Collection[str]) -> list[str]:
    """Returns the sharded tables for which the catalog has no optimizer state."""
    roles, _ = classify(catalog)
    with_state = {role.table for role in roles.values() if isinstance(role, OptimizerState)}
    weights = [key for key, role in roles.items() if isinstance(role, Weight)]
    return [key for key in weights if key in sharded_keys and key not in with_state]


def _weights(tensors: Mapping[str, LazyTensor]) -> dict[str, Role]:
    # A fused optimizer's keys give away a table under any name, so modules of users' own are found too.
    matches = filter(None, map(_FUSED_STATE.match, tensors))
    with_fused_state = {_last_segments(match["owner"]) for match in matches}
    roles: dict[str, Role] = {}
    for key, tensor in tensors.items():
        is_matrix = len(tensor.shape) == 2 and tensor.nbytes > 0
        if is_matrix and (_WEIGHT.search(key) or _last_segments(key) in with_fused_state):
            roles[key] = Weight(key)
    return roles


def _last_segments(key: str) -> tuple[str, ...]:
    return tuple(key.split(".")[-3:])


def _optimizer_states(
    tensors: Mapping[str, LazyTensor], weights: Mapping[str, Shape]
) -> tuple[dict[str, Role], list[Note]]:
    """An optimizer names a parameter as the model does, under another prefix: the longest shared ending decides."""
    by_ending: dict[tuple[str, ...], list[str]] = {}
    for key in weights:
        segments = tuple(unwrapped(key).split("."))
        for length in range(min(3, len(segments)), len(segments) + 1):
            by_ending.setdefault(segments[-length:], []).append(key)
    roles: dict[str, Role] = {}
    notes = []
    for key, tensor in tensors.items():
        match = _FUSED_STATE.match(key) or _DENSE_STATE.match(key)
        if not match:
            continue
        owner = tuple(unwrapped(match["owner"]).split("."))
        endings = (owner[start:] for start in range(len(owner)))
        ending = next((ending for ending in endings if ending in by_ending), None)
        if ending is None or not _is_parameter_of(owner, ending):
            continue
        table, *others = _likeliest_first(by_ending[ending], match["owner"], len(ending))
        if others:
            message = f"it is taken to belong to {table} and not to {some(others, 3)}; give them the same column blocks"
            notes.append(Note("unchecked", key, message))
        fused = match.re is _FUSED_STATE
        form = form_for(match["name"], fused, tensor.shape, weights[table])
        roles[key] = OptimizerState(table, match["name"], form, fused)
    return roles, notes


def _is_parameter_of(owner: tuple[str, ...], ending: tuple[str, ...]) -> bool:
    """Returns False for `state.a.bags.t.weight` and a table `b.bags.t.weight`, when module a has no such table."""
    prefix = owner[: -len(ending)]
    return "state" not in prefix[:-1] or prefix[-1] == "state" or len(ending) > 3


def _likeliest_first(tables: Sequence[str], owner: str, shared_segments: int) -> Sequence[str]:
    """Orders the tables that an optimizer's parameter may be. Only names tell a model from its moving average."""
    if len(tables) == 1:
        return tables

    def prefix(key: str) -> str:
        return ".".join(unwrapped(key).split(".")[:-shared_segments])

    def likelihood(key: str) -> tuple[int, bool, float]:
        shared_with_wrappers = shared_start(key.split(".")[::-1], owner.split(".")[::-1])
        resemblance = difflib.SequenceMatcher(None, prefix(key), prefix(owner)).ratio()
        return shared_with_wrappers, prefix(key) == "model", resemblance

    trained = [key for key in tables if not _MODEL_COPY.search(prefix(key))]
    return sorted(trained or tables, key=likelihood, reverse=True)


def likeliest_parameter(keys: Sequence[str], optimizer: str, name: str) -> str:
    """Returns which of the keys that end in a parameter's name an optimizer means. A submodule's have more in front."""
    ordered = _likeliest_first(keys, f"{optimizer}.state.{name}", unwrapped(name).count(".") + 1)
    return min(ordered, key=lambda key: unwrapped(key).count("."))


def form_for(name: str, fused: bool, shape: Shape, table_shape: Shape) -> Form:
    """Returns the form of an optimizer tensor. Row-wise state may be for any number of column blocks."""
    rows = table_shape[0]
    if shape == table_shape:
        return Form.ELEMENT_WISE
    if shape == ():
        return Form.SCALAR
    if fused and len(shape) == 1:
        if name == "iter":
            return Form.PER_SHARD
        if 0 < rows <= shape[0] and shape[0] % rows == 0:
            return Form.ROW_WISE
    if not fused and shape == (rows, 1):
        return Form.COLUMN
    if not fused and shape == (1,):
        return Form.SCALAR
    return Form.UNKNOWN


def _scales(tensors: Collection[str], weights: Iterable[str]) -> dict[str, Role]:
    return {key + suffix: Scale(key) for key in weights for suffix in (QSCALE, QBIAS) if key + suffix in tensors}


def _id_maps(tensors: Collection[str], weights: Iterable[str]) -> Iterator[tuple[str, str, IdMap]]:
    """Yields each buffer that maps ids to rows: the name of the kind that has such buffers, its key and its role."""
    found: dict[tuple[str, str], list[tuple[str, str, str]]] = {}  # (module, table) -> (kind, key, buffer's name)
    for key in tensors:
        if is_id_map_key(key):
            kind = ManagedCollision.name
            match = _COLLISION_BUFFER.fullmatch(key)
        elif "_itp_" in key:
            kind = Pruned.name
            match = _PRUNING_BUFFER.fullmatch(key)
        else:
            continue
        if match:
            found.setdefault((match["module"], match["table"]), []).append((kind, key, match["name"]))
    for weight in weights:
        segments = weight.split(".")
        if len(segments) < 2:
            continue
        for depth in (2, 3, 4):  # the nearest module wins
            buffers = found.get((_prefix(segments[:-depth]), segments[-2]))
            if buffers:
                yield from ((kind, key, IdMap(weight, name)) for kind, key, name in buffers)
                break
        beside = {name: _prefix(segments[:-1]) + name for name in ("weight_id", "bucket", "metadata")}
        if beside["weight_id"] in tensors or beside["bucket"] in tensors:
            yield from ((KeyValue.name, key, IdMap(weight, name)) for name, key in beside.items() if key in tensors)


def _prefix(segments: Sequence[str]) -> str:
    return "".join(f"{segment}." for segment in segments)


def _unclaimed_buffers(tensors: Mapping[str, LazyTensor], weights: Mapping[str, Shape]) -> dict[str, Role]:
    """Finds sharded tensors that may map ids to a table's rows. FSDP's parameters and their state do not."""
    suspects = {}
    for key, tensor in tensors.items():
        is_trained = is_float(tensor.dtype) and (_DENSE_PARAMETER.search(key) or _ANY_STATE.search(key))
        if not is_trained and len(tensor.shards) > 1:
            suspects[key] = tensor
    if not suspects:
        return {}
    by_parent: dict[str, list[str]] = {}  # by the prefix of the module around the table's collection
    for weight in weights:
        if "." in weight:
            by_parent.setdefault(_prefix(weight.split(".")[:-4]), []).append(weight)
    roles: dict[str, Role] = {}
    for key, tensor in suspects.items():
        segments = key.split(".")
        nearby = [weight for depth in range(len(segments)) for weight in by_parent.get(_prefix(segments[:depth]), ())]
        closeness = {weight: _closeness(key, tensor, weight, weights[weight][0]) for weight in nearby}
        closest = max(closeness.values(), default=0)
        if closest:
            roles[key] = Unclaimed(tuple(weight for weight, score in closeness.items() if score == closest))
    return roles


def _closeness(key: str, tensor: LazyTensor, weight: str, rows: int) -> int:
    """Returns how strongly a sharded tensor near a table seems to belong to it, from 0 for not at all to 3."""
    segments = weight.split(".")
    if key.startswith(_prefix(segments[:-1])):
        return 3
    module = _INNER_COLLECTION.sub("", ".".join(segments[:-3]))
    is_in_module = not module or key.startswith(f"{module}.")
    has_same_rows = tensor.shape[0] == rows
    names_table = f"_{segments[-2]}_" in f"_{key.removeprefix(_prefix(segments[:-4]))}_".replace(".", "_")
    # FSDP shards only floating-point parameters, so less evidence is needed against integers.
    evidence = [is_in_module, has_same_rows, names_table].count(True)
    if evidence < (2 if is_float(tensor.dtype) else 1):
        return 0
    return 2 if names_table else 1


def record_for(key: str, parameter: str) -> TableRecord:
    """Returns the names that a TorchRec plan uses, from the weight's key and its name within the model."""
    return TableRecord(module_path(parameter), key.split(".")[-2])


def module_path(key: str, own_segments: int = 3) -> str:
    """Returns the path of the module that a plan would list this weight under."""
    return _INNER_COLLECTION.sub("", ".".join(key.split(".")[:-own_segments]))


def renamed_buffer(key: str, old_table: str, new_table: str) -> str:
    """Returns the last segment of a buffer's key after its table was renamed. ITEP puts the table's name there."""
    segment = key.rpartition(".")[2]
    if segment.startswith(f"{old_table}_itp_"):
        return new_table + segment.removeprefix(old_table)
    return segment


def is_table_key(key: str) -> bool:
    """Returns whether the key alone shows that it is the weight of a table."""
    return bool(_WEIGHT.search(key))


def is_weight_name(key: str) -> bool:
    """Returns whether the key ends as those of torch's own parameters do. A mask may be called `attention_bias`."""
    return bool(_PARAMETER_NAME.search(key))


def is_running_statistic(key: str) -> bool:
    """Returns whether the key ends as those of a normalization's statistics do. NaN there spoils every answer."""
    return bool(_RUNNING_STATISTIC.search(key))


def is_id_map_key(key: str) -> bool:
    """Returns whether the key is a buffer of a managed-collision module."""
    return "._managed_collision_modules." in f".{key}"


def follows_ids(key: str) -> bool:
    """Returns whether the key alone shows that the tensor is an id map, or has its rows in the order of one."""
    if "_itp_" in key and _PRUNING_BUFFER.fullmatch(key):
        return True
    return is_id_map_key(key) or "._embedding_module." in f".{key}"


def is_fused_state(key: str) -> bool:
    return bool(_FUSED_STATE.match(key))


def is_numbered_state(key: str) -> bool:
    """Returns whether the key is state of a plain torch optimizer, which numbers its parameters."""
    return bool(_NUMBERED_STATE.search(key)) and not is_weight_name(key)  # a model may be called `state` too


def split_owner(owner: str) -> tuple[str, str]:
    """Splits the key under which a parameter's state lies into the optimizer's prefix and the parameter's name."""
    match = _STATE_OWNER.match(owner)
    assert match
    return match["optimizer"], match["parameter"]


def named_dense_states(catalog: Catalog, names: Collection[str]) -> Iterator[tuple[str, str, str]]:
    """Yields the key, the owner and the name of each state with one of these names whose parameter has a name."""
    for key in catalog.entries:
        owner, _, name = key.rpartition(".")
        if name in names:
            optimizer, parameter = split_owner(owner)
            if optimizer and not parameter.isdigit():
                yield key, owner, name


def keys_that_keep_their_dtype(catalog: TableCatalog) -> set[str]:
    """Returns the keys that are not weights: optimizer state, scales, and the buffers of id maps."""
    prefixes = {f".{name}." for name in catalog.settings}
    for key in catalog.entries:
        optimizer, found, _ = f".{key}.".partition(".param_groups.")
        if found:
            prefixes.add(f"{optimizer}.state.")
    optimizers = tuple(prefixes)
    keys = catalog.table_keys() - catalog.tables.keys()
    for key in catalog.entries:
        # A parameter's own key never names state, whatever its module or table is called.
        if key in keys or key in catalog.tables or key.endswith((".weight", ".bias")):
            continue
        is_state = f".{key}".startswith(optimizers) or _ANY_STATE.search(key) or _FUSED_STATE.match(key)
        if is_state or key.endswith((QSCALE, QBIAS)):
            keys.add(key)
    return keys

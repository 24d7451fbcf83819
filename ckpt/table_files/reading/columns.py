"""Decides which columns of a Parquet file hold the ids and the vectors."""

import re
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from ckpt.core.arrays import DType
from ckpt.core.errors import UsageError, some

_ID = "id"
_EMBEDDING = "embedding"
_UNNAMED_INDEX = "__index_level_0__"
_BY_INDEX = "the pandas index is taken for the ids"
_LIKE_AN_ID = re.compile(r"(^|[_ .-])(?i:ids?|idx|index|row|key)$|[a-z]I[dD]$")


class Columns(NamedTuple):
    """What to read of one file.

    Attributes:
        vector: The name of the vectors' column.
        dtype: The type of their values.
        width: Their length, if the column's type fixes it.
        id: The name of the ids' column, if there is one.
        id_range: Otherwise, the range that pandas has recorded as its index, if it has.
        assumption: What was guessed about the ids, or an empty string.
    """

    vector: str
    dtype: DType
    width: int | None
    id: str | None = None
    id_range: range | None = None
    assumption: str = ""

    @property
    def has_ids(self) -> bool:
        """pandas gives every frame an index from 0, which says nothing unless it is called `id`."""
        if self.id_range is None:
            return self.id is not None
        return self.id_range != range(len(self.id_range)) or not self.assumption


def choose_columns(file: str, schema: Any, rows: int) -> Columns:
    """Returns the columns of a file with this Arrow schema and so many rows, or says why they are ambiguous."""
    vector = _vector_field(file, schema)
    list_type = _storage_type(vector)
    width = list_type.list_size if pa.types.is_fixed_size_list(list_type) else None
    columns = Columns(vector.name, np.dtype(f"f{list_type.value_type.bit_width // 8}"), width)

    named = [field for field in schema if _spells(field.name, _ID)]
    if len(named) > 1:
        raise _ambiguous(file, "ids", [field.name for field in named], _ID)
    if named:
        _require_integers(file, named[0])
        return columns._replace(id=named[0].name)
    return _with_guessed_ids(file, schema, rows, columns)


def _require_integers(file: str, field: Any) -> None:
    if not pa.types.is_integer(field.type):
        raise UsageError(f"The column {field.name!r} of {file} holds {field.type}. Give integers, in a column `id`.")


def _with_guessed_ids(file: str, schema: Any, rows: int, columns: Columns) -> Columns:
    """Without a column `id`, the ids are pandas' index or the one column whose name is like an id's."""
    indexes = (schema.pandas_metadata or {}).get("index_columns", [])
    index = None
    for entry in indexes:
        if isinstance(entry, dict) and entry.get("kind") == "range":
            recorded = range(entry["start"], entry["stop"], entry["step"])
            is_id = _spells(str(entry.get("name")), _ID)
            if len(recorded) != rows and (is_id or recorded != range(len(recorded))):
                raise UsageError(
                    f"{file} has {rows:,} rows, and its pandas index is for {len(recorded):,}. Add a column `id`."
                )
            index = recorded if len(recorded) == rows else None
            if is_id:
                return columns._replace(id_range=index)

    integers = [field.name for field in schema if pa.types.is_integer(field.type)]
    # A filtered frame keeps its old row numbers as an index without a name. Any column of its own is likelier.
    integers = [name for name in integers if name != _UNNAMED_INDEX] or integers
    likely = [name for name in integers if name in indexes or _LIKE_AN_ID.search(name)]
    if likely in ([], [_UNNAMED_INDEX]):
        for field in schema:
            if _LIKE_AN_ID.search(field.name):
                _require_integers(file, field)  # its rows would go by their numbers, against what it says
    if len(likely) == 1:
        assumption = _BY_INDEX if likely[0] in indexes else f"the column {likely[0]!r} is taken for the ids"
        return columns._replace(id=likely[0], assumption=assumption)
    if integers:
        raise _ambiguous(file, "ids", likely or integers, _ID)
    return columns._replace(id_range=index, assumption=_BY_INDEX)


def _vector_field(file: str, schema: Any) -> Any:
    named = [field for field in schema if _spells(field.name, _EMBEDDING)]
    fields = [field for field in named or schema if _holds_vectors(_storage_type(field))]
    if not fields:
        found = some(f"{field.name} ({field.type})" for field in named or schema)
        raise UsageError(
            f"{file} has no vectors in {found}. Give each row as a list of floats, in a column `embedding`."
        )
    if len(fields) > 1:
        raise _ambiguous(file, "vectors", [field.name for field in fields], _EMBEDDING)
    return fields[0]


def _storage_type(field: Any) -> Any:
    """An extension type, such as Arrow's tensors, is stored as a plain one."""
    return getattr(field.type, "storage_type", field.type)


def _holds_vectors(kind: Any) -> bool:
    is_list = pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)
    return bool(is_list and pa.types.is_floating(kind.value_type))


def _spells(name: str, wanted: str) -> bool:
    return name.strip().lower() == wanted


def _ambiguous(file: str, what: str, names: list[str], wanted: str) -> UsageError:
    return UsageError(
        f"The columns of {file} are ambiguous: the {what} could be in {some(map(repr, names))}. "
        f"Call exactly one column `{wanted}`, or leave out those that do not hold the {what}."
    )

"""Decides which column of a Parquet file holds the vectors, and which marks removed ids."""

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from ckpt.core.arrays import DType
from ckpt.core.errors import UsageError, some


class VectorColumn(NamedTuple):
    """The column with a file's vectors. `width` is their length, if the column's type fixes it."""

    name: str
    dtype: DType
    width: int | None


def choose_vectors(file: str, schema: Any) -> VectorColumn:
    """Returns the column `embedding` of an Arrow schema, or else its only column with lists of floats."""
    named = [field for field in schema if field.name.strip().lower() == "embedding"]
    fields = [field for field in named or schema if _holds_vectors(_storage_type(field))]
    if not fields:
        found = some(f"{field.name} ({field.type})" for field in named or schema)
        raise UsageError(
            f"{file} has no vectors in {found}. Give each row as a list of floats, in a column `embedding`."
        )
    if len(fields) > 1:
        names = some(repr(field.name) for field in fields)
        raise UsageError(
            f"The columns of {file} are ambiguous: the vectors could be in {names}. "
            "Call exactly one column `embedding`, or leave out those that do not hold the vectors."
        )
    list_type = _storage_type(fields[0])
    width = list_type.list_size if pa.types.is_fixed_size_list(list_type) else None
    return VectorColumn(fields[0].name, np.dtype(f"f{list_type.value_type.bit_width // 8}"), width)


def choose_removed(schema: Any) -> str | None:
    """Returns the column `removed` that `export --since` writes, which a database may have turned into numbers."""
    for field in schema:
        is_flag = pa.types.is_boolean(field.type) or pa.types.is_integer(field.type) or pa.types.is_floating(field.type)
        if field.name.strip().lower() == "removed" and is_flag:
            return str(field.name)
    return None


def _storage_type(field: Any) -> Any:
    """An extension type, such as Arrow's tensors, is stored as a plain one."""
    return getattr(field.type, "storage_type", field.type)


def _holds_vectors(kind: Any) -> bool:
    is_list = pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)
    return bool(is_list and pa.types.is_floating(kind.value_type))

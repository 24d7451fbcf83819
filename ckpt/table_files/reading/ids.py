"""Decides where a Parquet file has its ids. It takes only what allows no other reading, and otherwise asks."""

import re
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import pyarrow as pa

from ckpt.core.errors import UsageError, some
from ckpt.core.text import counted
from ckpt.table_files.reading.npy import ORDER

INDEX = "@index"  # what the user calls a pandas index that has no name

_STORED_INDEX = re.compile(r"__index_level_0__|__null_dask_index__")
_WORD = re.compile(r"[A-Z]+s?(?![a-z])|[A-Z]?[a-z]+|\d+")
_ID_WORDS = {"id", "idx", "index", "row", "key"}
_NUMBERING_WORDS = {"pos", "position", "slot", "code", "no", "nr", "num", "number"}
_TABLE_WORDS = {"t", "table", "emb", "embed", "embedding"}


class IdRequest(NamedTuple):
    """What is known of the ids before a file is opened.

    Attributes:
        tables: The names of the tables that take its rows.
        column: What the user has named, if anything.
    """

    tables: Collection[str] = ()
    column: str | None = None


class Ids(NamedTuple):
    """One reading of a file's ids. With neither a column nor a range, the rows go by their order.

    Attributes:
        name: What the user calls it.
        column: The column that stores them.
        numbers: Otherwise the range that pandas has recorded, in the file's metadata alone.
        is_index: Whether it is pandas' index, or a level of that.
        is_named: Whether the user has chosen it, by calling it `id` or with an option.
        rivals_order: Whether the rows might as well go by their order, if they are as many as the table's.
    """

    name: str
    column: str | None = None
    numbers: range | None = None
    is_index: bool = False
    is_named: bool = False
    rivals_order: bool = False

    @property
    def are_given(self) -> bool:
        """pandas gives every frame an index from 0, which says nothing unless it has a name."""
        if self.numbers is None:
            return self.column is not None
        return self.is_named or self.name != INDEX or self.numbers != range(len(self.numbers))


def choose_ids(
    file: str,
    schema: Any,
    rows: int,
    request: IdRequest,
    *,
    partition_keys: Sequence[str],
    first_values: Callable[[str], list[Any]],
) -> Ids:
    """Returns the ids of a file, or raises a UsageError that lists the candidates.

    Args:
        schema: Its Arrow schema, without the vectors.
        partition_keys: The columns that are in the names of its folders, and not in the file.
        first_values: Returns some values of a column.
    """
    readings = _readings(schema, rows)
    named = _named(file, readings, request.column)
    if named:
        _require_range_fits(file, named, rows)
        return named._replace(is_named=True)

    likely = [ids for ids in readings if ids.are_given and (ids.is_index or _is_like_an_id(ids.name, request))]
    likely += [Ids(key) for key in partition_keys if _is_like_an_id(key, request)]
    others = [ids for ids in readings if ids.column and ids not in likely]
    possible = [ids for ids in others if _could_be_ids(schema.field(ids.column), first_values)]
    if not likely and not possible:
        return next((ids for ids in readings if ids.numbers is not None), Ids(ORDER))

    # A frame that was filtered or sorted keeps its old row numbers as an index without a name.
    by_name = [ids for ids in likely if ids.name != INDEX]
    if len(by_name) == 1 and _names_a_table(by_name[0].name, request) and by_name[0].are_given:
        chosen = by_name[0]
    elif len(likely) == 1 and not possible and likely[0].is_index:
        chosen = likely[0]._replace(rivals_order=not by_name and bool(others))
    elif len(likely) == 1 and not possible and likely[0].column and _words(likely[0].name)[-1] in _ID_WORDS:
        chosen = likely[0]._replace(rivals_order=not _ID_WORDS.issuperset(_words(likely[0].name)))
    else:
        raise ambiguous_ids(file, [ids.name for ids in (*likely, *possible)])
    _require_range_fits(file, chosen, rows)
    return chosen


def ambiguous_ids(file: str, names: Sequence[str]) -> UsageError:
    index = f" {INDEX} is pandas' index." if INDEX in names else ""
    return UsageError(
        f"The columns of {file} are ambiguous: the ids could be in {some(map(repr, names), 20)}.{index} Name one with "
        f"--id-column (in Python, id_column=), or give {ORDER} there if the rows are in the table's order."
    )


def _readings(schema: Any, rows: int) -> list[Ids]:
    """Returns every column, and pandas' index if that is a range."""
    indexes = (schema.pandas_metadata or {}).get("index_columns", [])
    readings = []
    for entry in indexes:
        if isinstance(entry, dict) and entry.get("kind") == "range":
            name = INDEX if entry.get("name") is None else str(entry["name"])
            ids = Ids(name, numbers=range(entry["start"], entry["stop"], entry["step"]), is_index=True)
            if ids.are_given or len(ids.numbers or ()) == rows:  # a slice of an Arrow table keeps the whole's index
                readings.append(ids)
    for column in schema.names:
        if _STORED_INDEX.fullmatch(column):  # DuckDB and polars keep this column, without pandas' metadata
            readings.append(Ids(INDEX, column, is_index=True))
        else:
            readings.append(Ids(column, column, is_index=column in indexes))
    return readings


def _named(file: str, readings: Sequence[Ids], name: str | None) -> Ids | None:
    """Returns the reading that the user has named, or else the one that is called `id`."""
    if name == ORDER:
        return Ids(ORDER)
    if name is None:
        found = [ids for ids in readings if ids.name.strip().lower() == "id"]
    else:
        found = [ids for ids in readings if name in (ids.name, ids.column)]
        if name == INDEX:
            found = [ids for ids in readings if ids.is_index]
        if not found:
            names = some([*(repr(ids.name) for ids in readings), repr(ORDER)], 20)
            raise UsageError(f"{file} has no column {name!r} with ids. Name one of {names}.")
    if len(found) > 1:
        raise ambiguous_ids(file, [ids.name for ids in found])
    return found[0] if found else None


def _require_range_fits(file: str, ids: Ids, rows: int) -> None:
    if ids.numbers is not None and len(ids.numbers) != rows:
        raise UsageError(
            f"{file} has {counted(rows, 'row')}, and its pandas index is for {len(ids.numbers):,}. Add a column `id`."
        )


def _words(name: str) -> list[str]:
    """Splits `item_ids` and `itemID` alike, and drops plurals."""
    return [re.sub(r"(?<!^po)s$", "", word.lower()) for word in _WORD.findall(name)] or [name]


def _is_like_an_id(name: str, request: IdRequest) -> bool:
    words = _words(name)
    return bool(_ID_WORDS.intersection(words)) or words[-1] in _NUMBERING_WORDS or _names_a_table(name, request)


def _names_a_table(name: str, request: IdRequest) -> bool:
    """Whether it is to a table what `item_id` or `item` is to `t_items`."""
    return bool(_subject(name)) and any(_subject(name) == _subject(table) for table in request.tables)


def _subject(name: str) -> list[str]:
    return [word for word in _words(name) if word not in _ID_WORDS | _TABLE_WORDS]


def _could_be_ids(field: Any, first_values: Callable[[str], list[Any]]) -> bool:
    """Prices, dates and words cannot. Whole floats and text such as `item-7` can, though we could not use them."""
    kind = field.type.value_type if pa.types.is_dictionary(field.type) else field.type
    if pa.types.is_floating(kind) or pa.types.is_decimal(kind):
        values = [float(value) for value in first_values(field.name) if value is not None]
        return bool(values) and all(value.is_integer() or value != value for value in values)
    if pa.types.is_string(kind) or pa.types.is_large_string(kind) or pa.types.is_string_view(kind):
        texts = [text for text in first_values(field.name) if text]
        return bool(texts) and all(re.search(r"\d", text) for text in texts)
    is_list = hasattr(getattr(kind, "storage_type", kind), "value_type")
    return not (is_list or pa.types.is_boolean(kind) or pa.types.is_temporal(kind) or pa.types.is_null(kind))

"""Finds the files of a source of rows that is no checkpoint, and notices when they change."""

import functools
from collections.abc import Collection
from contextlib import closing

from ckpt.core.errors import (
    DeniedError,
    IncompleteError,
    MissingFileError,
    SourceChangedError,
    UnsupportedError,
    UsageError,
)
from ckpt.core.text import natural_order
from ckpt.formats.digest import digest_of
from ckpt.storage.location import Location
from ckpt.storage.store import Info
from ckpt.table_files.reading import npy
from ckpt.transforms.rows.set_rows import ArrayRows, RowSource

_PARQUET_MAGIC = b"PAR1"
_PARQUET_SUFFIXES = (".parquet", ".parq", ".pq")
_TABLE_LOGS = ("_delta_log/", ".hoodie/")


class RowFiles:
    """One file, a `.npy` with its ids, or the Parquet parts in a folder, as they were when they were first listed."""

    def __init__(self, location: Location) -> None:
        self.location = location
        self.listing = self._list()

    def _list(self) -> dict[Location, Info]:
        info = self.location.info()
        if info is None:
            return {}
        if not info.is_folder:
            ids_file = npy.ids_beside(self.location)
            ids_info = ids_file.info() if ids_file.name.endswith(".npy") else None
            return {self.location: info, **({ids_file: ids_info} if ids_info else {})}
        found = self.location.walk()
        names = [name for name in found if not _is_hidden(name) and _is_parquet(self.location / name)]
        if names:
            _require_plain_folder(self.location, list(found))
        return {self.location / name: found[name] for name in sorted(names, key=natural_order)}

    def digest(self) -> str:
        """Changes whenever one of the files does."""
        return _digest(self.listing)

    def check_unchanged(self) -> None:
        if _digest(self._list()) != self.digest():
            raise SourceChangedError(
                f"{self.location} changed while it was read, so the result could mix two versions of it. "
                "Run it again once nothing writes there."
            )

    @property
    def is_parquet(self) -> bool:
        return self.location not in self.listing or _is_parquet(self.location)

    @functools.cached_property
    def may_hide_ids(self) -> bool:
        """Whether it is a `.npy` behind a signed link, which is denied the file of ids whether that exists or not."""
        ids_file = npy.ids_beside(self.location)
        if not self.location.is_remote or not ids_file.name.endswith(".npy") or ids_file in self.listing:
            return False
        try:
            _starts_with(ids_file, npy.MAGIC)
        except (MissingFileError, DeniedError) as error:
            return isinstance(error, DeniedError)
        return False

    def rows(self, tables: Collection[str], id_column: str | None) -> RowSource:
        """Opens them as the rows of the tables with these names."""
        if not self.is_parquet:
            if npy.ids_beside(self.location) in self.listing:
                return npy.NpyRowsWithIds(self.location)
            if id_column != npy.ORDER and self.may_hide_ids:
                raise UsageError(
                    f"{self.location} may have its ids in {npy.ids_beside(self.location).name}, and access to that is "
                    "denied. Download both files. If the rows are in the table's order, say so with "
                    f"--id-column {npy.ORDER} (in Python, id_column=)."
                )
            return ArrayRows(str(self.location), npy.open_npy(self.location))
        try:
            from ckpt.table_files.reading.ids import IdRequest
            from ckpt.table_files.reading.parquet import ParquetRows
        except ModuleNotFoundError as error:
            if (error.name or "").partition(".")[0] != "pyarrow":
                raise
            raise UnsupportedError(
                f"{self.location} is Parquet, which needs pyarrow. Run `pip install 'torchrec-ckpt[parquet]'`."
            ) from None
        sizes = {file: info.size for file, info in self.listing.items()}
        return ParquetRows(self.location, sizes, IdRequest(tables, id_column))


def is_row_file(file: Location) -> bool:
    """Whether a file is, or is meant to be, a numpy array or Parquet."""
    return file.name.lower().endswith((".npy", ".npz")) or _starts_with(file, npy.MAGIC) or _is_parquet(file)


def _is_parquet(file: Location) -> bool:
    """Hive and Athena write their parts without a suffix."""
    return file.name.lower().endswith(_PARQUET_SUFFIXES) or _starts_with(file, _PARQUET_MAGIC)


def _starts_with(file: Location, magic: bytes) -> bool:
    with closing(file.open()) as handle:
        return handle.read_at(0, len(magic)) == magic


def _is_hidden(name: str) -> bool:
    """Spark, Hive and Dask keep their markers, checksums and unfinished work under such names."""
    return any(part.startswith(".") or (part.startswith("_") and "=" not in part) for part in name.split("/"))


def _require_plain_folder(folder: Location, names: list[str]) -> None:
    if any(name.startswith(_TABLE_LOGS) for name in names):
        raise UsageError(f"{folder} is a table with a log, so some parts may be outdated. Write it as plain Parquet.")
    if "_SUCCESS" not in names and any(name.startswith("_temporary/") for name in names):
        raise IncompleteError(f"{folder} has _temporary and no _SUCCESS, so parts may be missing. Let its job finish.")


def _digest(listing: dict[Location, Info]) -> str:
    return digest_of([(file.path, info.size, info.stamp) for file, info in listing.items()])

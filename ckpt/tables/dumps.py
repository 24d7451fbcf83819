"""Finds the dumps of `dynamicemb` among the files of a folder, by their names."""

import posixpath
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

KEYS = "emb_keys"
VALUES = "emb_values"
SCORES = "emb_scores"
OPTIMIZER_VALUES = "emb_opt_values"
COUNTER_KEYS = "counter_keys"
FREQUENCIES = "counter_frequencies"

# TorchEasyRec and NVIDIA's examples keep their dumps in these folders of a step.
DUMP_FOLDERS = ("dynamicemb", "dynamicemb_module")

_ARRAYS = "|".join((KEYS, VALUES, SCORES, OPTIMIZER_VALUES, COUNTER_KEYS, FREQUENCIES))
_NUMBER = "0|[1-9][0-9]*"
_DUMP_FILE = re.compile(
    rf"(?s)(?P<table>.+)_(?:(?P<array>{_ARRAYS})\.rank_(?P<rank>{_NUMBER})\.world_size_(?P<world_size>{_NUMBER})"
    r"|opt_args\.json)"
)


class ArrayFile(NamedTuple):
    """What the name of one of a dump's raw arrays says."""

    array: str
    rank: int
    world_size: int


@dataclass(frozen=True)
class Dump:
    """The files in which `dynamicemb` keeps one table's keys and vectors.

    Attributes:
        folder: Their path from the checkpoint's folder. It starts with `../` if the dump lies beside that folder.
        table: The table's name.
        files: The path of each.
    """

    folder: str
    table: str
    files: tuple[str, ...]

    @property
    def is_inside(self) -> bool:
        """Whether the files are side files of the checkpoint, which a copy of it takes along."""
        return not self.folder.startswith("../")

    @property
    def module(self) -> str | None:
        return module_of(self.folder)

    @property
    def name(self) -> str:
        return self.table

    @property
    def key(self) -> str:
        """What tells it from a checkpoint's other tables, as the key of a weight does."""
        return self.full_name

    @property
    def full_name(self) -> str:
        return f"{self.module}.{self.table}" if self.module else self.table

    @property
    def meta_file(self) -> str:
        return posixpath.join(self.folder, f"{self.table}_opt_args.json")

    def path_of(self, file: ArrayFile) -> str:
        return posixpath.join(self.folder, f"{self.table}_{file.array}.rank_{file.rank}.world_size_{file.world_size}")

    def array_files(self) -> list[ArrayFile]:
        matches = (_DUMP_FILE.fullmatch(posixpath.basename(path)) for path in self.files)
        return [
            ArrayFile(match["array"], int(match["rank"]), int(match["world_size"]))
            for match in matches
            if match and match["array"]
        ]

    def describe(self) -> str:
        folder = self.folder or "."
        return f"{self.table!r} is a dynamic table, whose ids and vectors are in a dump ({folder}/), not in its weight"


def module_of(folder: str) -> str | None:
    """Returns the path of a collection in the model, if the folder has the name that the library gives its dump."""
    first, _, path = posixpath.basename(folder).partition(".")
    return path if first == "model" else None


def is_dump_file(path: str) -> bool:
    return bool(_DUMP_FILE.fullmatch(posixpath.basename(path)))


def find_dumps(paths: Iterable[str]) -> list[Dump]:
    """Returns a dump for each table of each folder that has an array among these files."""
    files: dict[tuple[str, str], list[str]] = {}
    with_arrays = set()
    for path in paths:
        folder, name = posixpath.split(path)
        match = _DUMP_FILE.fullmatch(name)
        if match:
            files.setdefault((folder, match["table"]), []).append(path)
            if match["array"]:
                with_arrays.add((folder, match["table"]))
    return [Dump(folder, table, tuple(sorted(files[folder, table]))) for folder, table in sorted(with_arrays)]

"""Finds the checkpoint in a folder that has no marker, by the content of its files."""

import re
from collections.abc import Mapping

from ckpt.core.errors import IncompleteError, NotACheckpointError, some
from ckpt.core.tensors.catalog import Globals
from ckpt.core.text import natural_order
from ckpt.formats.base import head_of
from ckpt.formats.safetensors.format import SAFETENSORS, SINGLE_FILE
from ckpt.formats.safetensors.index import INDEX, SHARD_FILE, is_index
from ckpt.formats.safetensors.reader import RANK_FILE
from ckpt.formats.source import Source
from ckpt.formats.torch_save.format import TORCH_SAVE
from ckpt.formats.torch_save.rank_files import name_pattern
from ckpt.storage.location import Location
from ckpt.storage.store import Info


class LooseFiles:
    """The files directly in a folder. Those whose names differ only in numbers form a series, judged by its first."""

    def __init__(self, folder: Location, files: Mapping[str, Info]) -> None:
        self._folder = folder
        self._files = files
        by_pattern: dict[str, list[str]] = {}
        for name in sorted(files, key=natural_order):
            by_pattern.setdefault(name_pattern(name), []).append(name)
        self._series = {names[0]: names for names in by_pattern.values()}
        self._heads: dict[str, bytes] = {}
        for first in self._series:
            head = head_of(folder / first, files[first].size)
            is_doubtful = TORCH_SAVE.recognizes(head, first) and len(self._series) > 1
            if not (is_doubtful and TORCH_SAVE.is_other_zip(folder / first, files[first].size)):
                self._heads[first] = head

    def checkpoint_files(self) -> list[str]:
        """Returns every file that starts as a checkpoint does."""
        found = []
        for first, head in self._heads.items():
            if TORCH_SAVE.recognizes(head, first) or SAFETENSORS.recognizes(head, first):
                found += self._series[first]
        return found

    def read(self, allow: Globals) -> Source | None:
        """Returns the one checkpoint, if any. Files that belong together win, and the others count as side files."""
        names = self._safetensors_sets()
        if not names:
            rank_files = self._torch_rank_files(allow)
            if rank_files:
                return TORCH_SAVE.read_ranks(self._folder, self._files, rank_files, allow)
            names = self.checkpoint_files()
            if any(map(SHARD_FILE.fullmatch, names)):
                raise IncompleteError(
                    f"{self._folder} is incomplete: it has shards but no {INDEX}. Restore it, or write them again."
                )
        if len(names) > 1:
            raise several_checkpoints(self._folder, names)
        if not names:
            return None
        format = TORCH_SAVE if TORCH_SAVE.recognizes(self._heads[names[0]], names[0]) else SAFETENSORS
        return format.read(self._folder / names[0], allow)

    def _safetensors_sets(self) -> list[str]:
        """Returns one file of each: a Hugging Face model, an index, or the files that DCP writes for each rank."""
        if SINGLE_FILE in self._files and "config.json" in self._files:
            return [SINGLE_FILE]
        return [first for first, head in self._heads.items() if is_index(head, first) or RANK_FILE.fullmatch(first)]

    def _torch_rank_files(self, allow: Globals) -> list[str]:
        firsts = []
        for first, head in self._heads.items():
            may_be = re.search("[0-9]", first) and TORCH_SAVE.recognizes(head, first)
            if may_be and TORCH_SAVE.is_rank_file(self._folder / first, self._files[first].size, allow):
                firsts.append(first)
        if len(firsts) > 1:
            raise several_checkpoints(self._folder, firsts)
        return self._series[firsts[0]] if firsts else []


def several_checkpoints(folder: Location, names: list[str]) -> NotACheckpointError:
    names = sorted(names, key=natural_order)  # so that the last is the newest step of a run
    return NotACheckpointError(
        f"{folder} is a folder of checkpoints ({some(names)}). Name one of them, such as {folder / names[-1]}. "
        "`sync` copies them all if --pattern gives their names."
    )

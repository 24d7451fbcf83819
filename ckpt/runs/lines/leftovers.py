"""Removes what killed and failed saves have left in a manager's root."""

from ckpt.checkpoint.status import Empty, Incomplete, probe
from ckpt.core.tensors.catalog import Globals
from ckpt.formats.dcp.metadata import METADATA
from ckpt.formats.names import CLAIM, REMOVING, is_leftover
from ckpt.runs.lines.history import HISTORY, History
from ckpt.storage.location import Location
from ckpt.storage.store import TEMPORARY, Info


class Leftovers:
    """What lies before a step when its save begins. It goes after the commit, unless somebody has written there since.

    Args:
        after_restart: whether to look into finished steps too, for the claim of a job that died just after its commit.
    """

    def __init__(self, history: History, root: Location, step: int, allow: Globals, *, after_restart: bool) -> None:
        self._folders: dict[Location, dict[str, Info]] = {}
        self._files: list[Location] = []
        earlier = [one.location for one in history.all_steps(root) if one.number < step]
        for folder in earlier:
            if folder.store.is_link(folder.path) or (history.recorded_id(folder) and not after_restart):
                continue
            files = folder.children()
            if METADATA in files:
                self._files += _scratch_files(folder, files) if after_restart else []
            elif is_unfinished_work(folder, allow):
                self._folders[folder] = files
        if after_restart:
            self._files += _scratch_files(root / HISTORY, (root / HISTORY).children())

    def remove(self) -> None:
        for folder, files in self._folders.items():
            if folder.children() == files and folder.store.can_remove(folder.path):
                folder.remove_tree()
        for file in self._files:
            file.remove()


def _scratch_files(folder: Location, files: dict[str, Info]) -> list[Location]:
    return [folder / name for name in files if name == CLAIM or name.startswith(TEMPORARY)]


def is_unfinished_work(folder: Location, allow: Globals) -> bool:
    """Whether the folder holds nothing but what a save of ours writes before its commit, or what a removal has left."""
    names = folder.children()
    if REMOVING not in names and not all(map(is_leftover, names)):
        return False
    status = probe(folder, allow)
    return isinstance(status, Empty) or (isinstance(status, Incomplete) and status.is_ours)

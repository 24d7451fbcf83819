"""One look at a folder and its subfolders."""

import functools

from ckpt.formats.dcp.format import DCP
from ckpt.formats.names import OVERWRITING, is_leftover, is_scratch
from ckpt.storage.location import Location
from ckpt.storage.store import Info


class FolderListing:
    """A folder's files. Those of its subfolders are listed when they are first asked for."""

    def __init__(self, location: Location) -> None:
        self.location = location
        self.children = location.children()
        self.files = _only_files(self.children)

    @functools.cached_property
    def subfolders(self) -> dict[str, dict[str, Info]]:
        """The files directly in each subfolder."""
        names = [name for name, info in self.children.items() if info.is_folder and not is_scratch(name)]
        return {name: _only_files((self.location / name).children()) for name in names}

    def all_files(self) -> dict[str, Info]:
        """Returns the files here and one level down, by relative path."""
        files = dict(self.files)
        for subfolder, listing in self.subfolders.items():
            files.update({f"{subfolder}/{name}": info for name, info in listing.items()})
        return files

    def without_overwriting_job(self, files: dict[str, Info]) -> dict[str, Info]:
        """Leaves out the files of a job that is to replace this checkpoint, which is whole until that job commits."""
        if OVERWRITING not in self.files or DCP.markers(files):
            return files
        return {name: info for name, info in files.items() if not is_leftover(name)}

    def dcp_subfolders(self) -> list[str]:
        """Returns the subfolders in which a DCP save has begun."""
        return [name for name, files in self.subfolders.items() if DCP.is_begun(self.without_overwriting_job(files))]


def _only_files(children: dict[str, Info]) -> dict[str, Info]:
    return {name: info for name, info in children.items() if not info.is_folder}

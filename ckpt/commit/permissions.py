"""Keeps a new checkpoint as private as its source, and as the one that it replaces."""

import functools
import operator
from collections.abc import Iterable
from pathlib import PurePosixPath

from ckpt.checkpoint.files import StoredFiles
from ckpt.commit.survey import Survey
from ckpt.formats.names import is_scratch
from ckpt.storage.location import Location
from ckpt.storage.privacy import Privacy
from ckpt.tables.dumps import is_dump_file


class Permissions:
    """Decides whom each new file is closed to.

    A side file follows its original and the file whose name it takes. The others follow the most private data file.

    Args:
        found: the destination, before anything is written.
        source: what the new files are made from, if that is a checkpoint.
        at_least: the privacy of whatever else they come from, such as the source's run.

    Attributes:
        of_data: for the files that hold tensors or metadata.
    """

    def __init__(self, found: Survey, source: StoredFiles | None, at_least: Privacy) -> None:
        footprint = found.footprint
        side_files = source.side_files if source and not footprint.is_file else {}
        self._of_side_files: dict[str, Privacy] = {}
        old = [*found.replaced.difference(side_files, found.old_state), *(footprint.markers or footprint.names)]
        self.of_data = at_least | _strictest(footprint.folder, old)
        if source is None:
            return
        self.of_data |= privacy_of_data(source)
        at_least |= _of_folder(source)
        for name in side_files:
            own = _strictest(source.source.folder, [name]) | _strictest(footprint.folder, [name])
            self._of_side_files[name] = at_least | own

    def of(self, name: str) -> Privacy:
        """Returns the privacy of the file that will have this name."""
        return self._of_side_files.get(name, self.of_data)


def privacy_of_data(checkpoint: StoredFiles) -> Privacy:
    """Returns whom any of a checkpoint's values are closed to, be they in its dumps or in its ancestors."""
    privacy = _strictest(checkpoint.source.folder, filter(is_dump_file, checkpoint.side_files))
    for files in (checkpoint, *checkpoint.ancestors):
        privacy |= _of_folder(files) | _strictest(files.source.folder, files.own)
    return privacy


def _of_folder(files: StoredFiles) -> Privacy:
    return files.source.folder.privacy() if files.source.owns_folder else Privacy()


def _strictest(folder: Location, names: Iterable[str]) -> Privacy:
    """Returns the privacy of these files together, with that of the subfolders on the way to them."""
    if folder.is_remote:
        return Privacy()
    paths = [PurePosixPath(name) for name in names if not is_scratch(name)]
    places = {str(place) for path in paths for place in (path, *path.parents)} - {"."}
    return functools.reduce(operator.or_, ((folder / place).privacy() for place in places), Privacy())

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
        enclosing: the privacy of what lies around the source, such as its run.

    Attributes:
        of_data: for the files that hold tensors or metadata.
    """

    def __init__(self, found: Survey, source: StoredFiles | None, enclosing: Privacy) -> None:
        footprint = found.footprint
        side_files = source.side_files if source and not footprint.is_file else {}
        self._of_side_files: dict[str, Privacy] = {}
        old = [*found.replaced.difference(side_files, found.old_state), *(footprint.markers or footprint.names)]
        self.of_data = enclosing | _strictest(footprint.folder, old)
        if source is None:
            return
        if source.source.owns_folder:
            enclosing |= source.source.folder.privacy()
        for files in (source, *source.ancestors):
            self.of_data |= _strictest(files.source.folder, files.own)
        self.of_data |= enclosing | _strictest(source.source.folder, filter(is_dump_file, source.side_files))
        for name in side_files:
            own = _strictest(source.source.folder, [name]) | _strictest(footprint.folder, [name])
            self._of_side_files[name] = enclosing | own

    def of(self, name: str) -> Privacy:
        """Returns the privacy of the file that will have this name."""
        return self._of_side_files.get(name, self.of_data)


def _strictest(folder: Location, names: Iterable[str]) -> Privacy:
    """Returns the privacy of these files together, with that of the subfolders on the way to them."""
    if folder.is_remote:
        return Privacy()
    paths = [PurePosixPath(name) for name in names if not is_scratch(name)]
    places = {str(place) for path in paths for place in (path, *path.parents)} - {"."}
    return functools.reduce(operator.or_, ((folder / place).privacy() for place in places), Privacy())

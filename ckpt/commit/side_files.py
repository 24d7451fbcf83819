"""Takes the files that lie beside a checkpoint along with it: as copies, or rewritten for the new checkpoint."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from ckpt.core.blobs import Blob, MemoryBlob, Payload
from ckpt.core.file_layout import FileLayout, Section
from ckpt.core.stored import StoredTensor
from ckpt.engine.pool import Unit
from ckpt.engine.receipts import Receipt, files_of
from ckpt.engine.resources import Resources
from ckpt.engine.writing import OutFile, WriteUnit
from ckpt.formats.output import Attempt, Output, Publication


class SideFiles(ABC):
    """Files that a job writes beside its checkpoint.

    Attributes:
        names: their paths in the new checkpoint's folder.
        replaces: the side files of the source that they are made from, which are not copied as well.
    """

    def __init__(self, names: Sequence[str], replaces: Collection[str]) -> None:
        self.names = names
        self.replaces = replaces

    @abstractmethod
    def units(self, files: Mapping[str, OutFile], resources: Resources) -> Sequence[Unit]:
        """Returns the work, which writes each of its names to `files[name]`. It is the same on every worker."""


class Copied(SideFiles):
    """One file with the first `size` bytes of a blob."""

    def __init__(self, name: str, blob: Blob, size: int) -> None:
        super().__init__([name], replaces=[name])
        self._content = Payload(blob, 0, size, None, name)

    def units(self, files: Mapping[str, OutFile], resources: Resources) -> Sequence[Unit]:
        (name,) = self.names
        layout = FileLayout([Section(name, StoredTensor.of_payloads(name, [self._content]))])
        return [WriteUnit.of_layout(files[name], layout)]


def with_content(name: str, data: bytes) -> SideFiles:
    """Returns a small side file with these bytes, in place of the source's file of that name, if it has one."""
    return Copied(name, MemoryBlob(data, name), len(data))


class WithSideFiles(Output):
    """Their names are fixed, so they wait under scratch names until this job has won the commit."""

    def __init__(self, output: Output, side_files: Sequence[SideFiles]) -> None:
        self._names = [name for group in side_files for name in group.names]
        known = set(output.footprint.names)  # the markers of a folder of dumps are side files, for example
        others = [name for name in self._names if name not in known]
        super().__init__(replace(output.footprint, other_files=[*others, *output.footprint.other_files]))
        self._output = output
        self._side_files = side_files
        self._own_units = 0

    def _scratch_names(self, attempt: Attempt) -> dict[str, str]:
        prefix = f"{self.footprint.scratch}{attempt.save_id}-side-"
        return {name: f"{prefix}{number}" for number, name in enumerate(self._names)}

    def units(self, attempt: Attempt) -> Sequence[Unit]:
        folder = self.footprint.folder
        files = {name: OutFile(folder, scratch_name) for name, scratch_name in self._scratch_names(attempt).items()}
        units = [unit for group in self._side_files for unit in group.units(files, attempt.resources)]
        self._own_units = len(units)
        return [*units, *self._output.units(attempt)]

    def finish(self, attempt: Attempt, receipts: Sequence[Receipt]) -> Publication:
        publication = self._output.finish(attempt, receipts[self._own_units :])
        assert publication, "the commit of several files is a step of its own"
        written = files_of(receipts[: self._own_units])
        for name, scratch_name in self._scratch_names(attempt).items():
            publication.written[scratch_name] = written[scratch_name].size
            publication.moves[scratch_name] = name
        return publication

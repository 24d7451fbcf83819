"""Writes files whose names are the same in every save."""

from collections.abc import Callable, Mapping, Sequence

from ckpt.core.blobs import Payload
from ckpt.core.file_layout import FileLayout, Section
from ckpt.core.stored import StoredTensor
from ckpt.engine.pool import Unit
from ckpt.engine.receipts import Receipt
from ckpt.engine.writing import OutFile, WriteUnit
from ckpt.formats.output import Attempt, Footprint, Output, Publication
from ckpt.storage.location import Location


def copy_of(file: Location, size: int) -> FileLayout:
    """Returns the layout that has the bytes of another file."""
    content = StoredTensor.of_payloads(file.name, [Payload(file, 0, size, None, file.name)])
    return FileLayout([Section(file.name, content)])


class FixedFiles(Output):
    """The files wait under scratch names until this job has won the commit.

    Args:
        lay_out: takes the save id, and returns each file by its name.
        beside: an output for the same folder, which is committed with them.
    """

    def __init__(
        self, footprint: Footprint, lay_out: Callable[[str], Mapping[str, FileLayout]], beside: Output | None = None
    ) -> None:
        super().__init__(footprint)
        self._lay_out = lay_out
        self._beside = beside
        self._files: dict[str, OutFile] = {}

    def units(self, attempt: Attempt) -> Sequence[Unit]:
        units: list[Unit] = []
        for number, (name, layout) in enumerate(self._lay_out(attempt.save_id).items()):
            file = OutFile(self.footprint.folder, f"{self.footprint.scratch}{attempt.save_id}-fixed-{number}")
            self._files[name] = file
            units.append(WriteUnit.of_layout(file, layout))
        return [*units, *self._beside.units(attempt)] if self._beside else units

    def finish(self, attempt: Attempt, receipts: Sequence[Receipt]) -> Publication:
        publication = self._beside.finish(attempt, receipts[len(self._files) :]) if self._beside else Publication({})
        assert publication, "a folder's commit is a step of its own"
        for name, file in self._files.items():
            publication.written[file.name] = file.size
            publication.moves[file.name] = name
        return publication

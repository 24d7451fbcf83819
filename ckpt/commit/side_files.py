"""Copies the files that lie beside a checkpoint along with it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from ckpt.core.blobs import Payload
from ckpt.core.file_layout import FileLayout, Section
from ckpt.core.stored import StoredTensor
from ckpt.engine.pool import Unit
from ckpt.engine.receipts import Receipt
from ckpt.engine.writing import OutFile, WriteUnit
from ckpt.formats.output import Attempt, Output, Publication
from ckpt.storage.location import Location


class WithSideFiles(Output):
    """Their names are fixed, so they wait under scratch names until this job has won the commit."""

    def __init__(self, output: Output, source: Location, sizes: Mapping[str, int]) -> None:
        super().__init__(replace(output.footprint, other_files=list(sizes)))
        self._output = output
        self._source = source
        self._sizes = sizes

    def _scratch_names(self, attempt: Attempt) -> dict[str, str]:
        prefix = f"{self.footprint.scratch}{attempt.save_id}-side-"
        return {name: f"{prefix}{number}" for number, name in enumerate(self._sizes)}

    def units(self, attempt: Attempt) -> Sequence[Unit]:
        copies = []
        for name, scratch_name in self._scratch_names(attempt).items():
            content = StoredTensor.of_payloads(name, [Payload(self._source / name, 0, self._sizes[name], None, name)])
            layout = FileLayout([Section(name, content)])
            copies.append(WriteUnit.of_layout(OutFile(self.footprint.folder, scratch_name), layout))
        return [*copies, *self._output.units(attempt)]

    def finish(self, attempt: Attempt, receipts: Sequence[Receipt]) -> Publication:
        publication = self._output.finish(attempt, receipts[len(self._sizes) :])
        assert publication, "only a folder has side files, and a folder's commit is a step of its own"
        for name, scratch_name in self._scratch_names(attempt).items():
            publication.written[scratch_name] = self._sizes[name]
            publication.moves[scratch_name] = name
        return publication

"""Copies the files that lie beside a checkpoint along with it."""

from collections.abc import Collection, Mapping, Sequence

from ckpt.core.blobs import Payload
from ckpt.core.file_layout import FileLayout, Section
from ckpt.core.stored import StoredTensor
from ckpt.engine.pool import Unit
from ckpt.engine.receipts import Receipt
from ckpt.engine.resources import Resources
from ckpt.engine.writing import OutFile, WriteUnit
from ckpt.formats.output import Finished, Output
from ckpt.storage.location import Location


class WithSideFiles(Output):
    """Their names are fixed, so they wait under scratch names until this job has won the commit."""

    def __init__(self, output: Output, source: Location, files: Mapping[str, int]) -> None:
        super().__init__(output.destination)
        self._output, self._source, self._files = output, source, files

    def _staged(self, save_id: str) -> dict[str, str]:
        return {name: f"{self.destination.scratch}{save_id}-side-{n}" for n, name in enumerate(self._files)}

    def units(self, save_id: str, resources: Resources) -> Sequence[Unit]:
        copies = []
        for name, staged in self._staged(save_id).items():
            content = StoredTensor.of_payloads(name, [Payload(self._source / name, 0, self._files[name], None, name)])
            layout = FileLayout([Section(name, content)])
            copies.append(WriteUnit.of_layout(OutFile(self.destination.folder, staged), layout))
        return [*copies, *self._output.units(save_id, resources)]

    def finish(self, save_id: str, receipts: Sequence[Receipt]) -> Finished:
        finished, folder = self._output.finish(save_id, receipts[len(self._files) :]), self.destination.folder
        assert finished

        def publish() -> Collection[str]:
            for name, staged in self._staged(save_id).items():
                (folder / staged).move_to(folder / name)
            return [*finished.publish(), *self._files]

        return Finished(finished.data_files, publish)

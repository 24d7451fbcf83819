"""Writes a checkpoint that is one file."""

from collections.abc import Callable, Sequence

from ckpt.core.boxes import Box, Shard
from ckpt.core.checksums import crc32_combine
from ckpt.engine.pool import Unit
from ckpt.engine.receipts import Receipt
from ckpt.engine.resources import Resources, unit_bytes
from ckpt.engine.steps import cut_steps
from ckpt.engine.writing import OutFile, Place, WriteUnit
from ckpt.formats.layout import FileLayout, Frame
from ckpt.lifecycle.commit import Destination
from ckpt.lifecycle.outputs import Finished, Output
from ckpt.storage.local import InPlace
from ckpt.storage.location import Location

LayOut = Callable[[str], FileLayout]  # from the save id


def file_output(file: Location, lay_out: LayOut) -> Output:
    return (_LocalFile if file.store.is_local else _Upload)(Destination(file), lay_out)


class _Upload(Output):
    """An object store takes a file in order and shows it only when it is whole, so one unit is also the commit."""

    is_resumable = False

    def __init__(self, destination: Destination, lay_out: LayOut) -> None:
        super().__init__(destination)
        self._lay_out = lay_out

    def units(self, save_id: str, resources: Resources) -> Sequence[Unit]:
        destination, name = self.destination, self.destination.location.name
        file = OutFile(
            destination.folder, name, exclusive=destination.is_new(name), before_publish=destination.admit_upload
        )
        return [WriteUnit.of_layout(file, self._lay_out(save_id))]

    def finish(self, save_id: str, receipts: Sequence[Receipt]) -> None:
        return None


class _LocalFile(Output):
    """Units write their bands side by side into a scratch file. The headers follow, once the CRCs are known."""

    def __init__(self, destination: Destination, lay_out: LayOut) -> None:
        super().__init__(destination)
        self._lay_out = lay_out

    def units(self, save_id: str, resources: Resources) -> Sequence[Unit]:
        layout = self._layout = self._lay_out(save_id)
        file = self._file = OutFile(
            self.destination.folder, f"{self.destination.scratch}{save_id}-file", layout.size, shared=True
        )
        size, starts = unit_bytes(file.size), layout.payload_starts()
        self._units = [WriteUnit()]
        for key, tensor, _ in (section for section in layout.sections if section.tensor.nbytes):
            for step in cut_steps(key, tensor, [Shard(Box.whole(tensor.shape), 0)], size):
                if self._units[-1].nbytes >= size:
                    self._units.append(WriteUnit())
                offsets = [starts[p.tensor] + p.box.rows.start * (p.nbytes // len(p.box.rows)) for p in step.pieces]
                self._units[-1].add(step, [Place(file, offset, Frame()) for offset in offsets])
        return self._units

    def finish(self, save_id: str, receipts: Sequence[Receipt]) -> Finished:
        crcs = dict.fromkeys((section.tensor for section in self._layout.sections), 0)
        for unit, receipt in zip(self._units, receipts, strict=True):
            for piece, crc in zip(unit.places, receipt.crcs, strict=True):
                crcs[piece.tensor] = crc32_combine(crcs[piece.tensor], crc, piece.nbytes)
        staged, target = self._file.location, self.destination.location
        with InPlace(staged.path, str(target)).published() as upload:
            for offset, data in self._layout.framing(list(crcs.values())):
                upload.write(offset, data)

        def publish() -> list[str]:
            staged.move_to(target, exclusive=self.destination.is_new(target.name))
            target.parent.sync_folder()
            return []

        return Finished({self._file.name: self._file.size}, publish)

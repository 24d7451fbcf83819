"""Writes a checkpoint that is one file."""

from collections.abc import Callable, Sequence

from ckpt.commit.destination import Destination
from ckpt.core.checksums import crc32_combine
from ckpt.core.file_layout import FileLayout, Frame
from ckpt.engine.cutting import Wanted, cut_steps, in_units
from ckpt.engine.pool import Unit
from ckpt.engine.receipts import Receipt
from ckpt.engine.resources import Resources, unit_bytes
from ckpt.engine.writing import OutFile, Place, WriteUnit
from ckpt.formats.output import Finished, Output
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
        wanted = (Wanted.whole(key, tensor) for key, tensor, _ in layout.sections)
        self._units: list[WriteUnit] = []
        for steps in in_units(cut_steps(wanted, size), size):
            self._units.append(unit := WriteUnit())
            for step in steps:
                offsets = [starts[p.tensor] + p.box.rows.start * (p.nbytes // len(p.box.rows)) for p in step.pieces]
                unit.add(step, [Place(file, offset, Frame()) for offset in offsets])
        return self._units

    def finish(self, save_id: str, receipts: Sequence[Receipt]) -> Finished:
        crcs = dict.fromkeys((section.tensor for section in self._layout.sections), 0)
        written = [pair for unit, own in zip(self._units, receipts, strict=True) for pair in zip(unit.places, own.crcs)]
        for piece, crc in sorted(written, key=lambda pair: pair[0].box):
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

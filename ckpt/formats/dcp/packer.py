"""Packs steps into units for DCP, where each unit has files of its own."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

from ckpt.core.boxes import Box
from ckpt.core.tensors.catalog import Catalog, Value
from ckpt.core.tensors.file_layout import FileLayout, Frame, Section
from ckpt.core.tensors.lazy import ArrayTensor
from ckpt.engine.cutting import UnitBudget, Wanted, cut_steps
from ckpt.engine.resources import Resources
from ckpt.engine.steps import Step, StepPiece
from ckpt.engine.writing import OutFile, PlaceInFile, WriteUnit
from ckpt.formats.codecs.zip_writer import tensor_frame
from ckpt.formats.dcp.metadata import Item
from ckpt.formats.reuse import Reuse, ReusedFile, ReusedItem
from ckpt.storage.location import Location


def empty_file_unit(file: OutFile) -> WriteUnit:
    return WriteUnit.of_layout(file, FileLayout([Section("", ArrayTensor.of_bytes(b""))]))


class DcpPacker:
    """Decides where each item goes. Files are named `__{rank}_{save id}{n}.distcp`, so no two saves share one.

    Attributes:
        units: The work of writing, as far as `take_units` has not taken it.
        items: The place of everything that was added, for the metadata.
        clones: The new name of each file of the source that holds some of those.
    """

    def __init__(self, folder: Location, prefix: str, save_id: str, unit_bytes: int, resources: Resources) -> None:
        self.units: list[WriteUnit] = []
        self.items: list[Item] = []
        self.clones: dict[ReusedFile, OutFile] = {}
        self._folder = folder
        self._prefix = prefix
        self._save_id = save_id
        self._unit_bytes = unit_bytes
        self._budget = UnitBudget(unit_bytes)
        self._max_memory = resources.upload_bytes if folder.is_remote else unit_bytes
        self._files: dict[tuple[int, int], OutFile] = {}  # of the last unit, by rank and number
        self._file_counts: Counter[int] = Counter()

    def add_catalog(self, catalog: Catalog, world_size: int, reuse: Reuse) -> None:
        for key, entry in catalog.entries.items():
            for item in reuse.items.get(entry, ()):
                self._add_reused(key, item)
        self.add_tensors(
            Wanted(key, tensor, reuse.rest.get(tensor, tensor.shards)) for key, tensor in catalog.tensors().items()
        )
        for key, value in catalog.values().items():
            if value not in reuse.items:
                self.add_value(key, value)
        self.mark_last_rank(world_size - 1)

    def _add_reused(self, key: str, item: ReusedItem) -> None:
        if item.file not in self.clones:
            self.clones[item.file] = self._new_file(item.file.rank)
        name = self.clones[item.file].name.removeprefix(self._prefix)
        self.items.append(Item(key, item.box, name, item.extent.start, item.extent.stop - item.extent.start))

    def mark_last_rank(self, rank: int) -> None:
        """Gives the last rank a file, since other tools read the world size off the file names."""
        if rank not in self._file_counts:
            self.units.append(empty_file_unit(self._new_file(rank)))

    def take_units(self) -> dict[int, WriteUnit]:
        """Returns the units by their numbers. Whatever is added afterwards goes to new ones."""
        units = self.units
        self.units = []
        return dict(enumerate(units))

    def add_tensors(self, wanted: Iterable[Wanted]) -> None:
        for step in cut_steps(wanted, min(self._unit_bytes, self._max_memory)):
            self._place(step, is_value=False)

    def add_value(self, key: str, value: Value, rank: int = 0) -> None:
        data = value.encoded()
        self._place(Step([StepPiece(key, data, Box.whole(data.shape), rank)]), is_value=True)

    def _is_full(self, unit: WriteUnit, step: Step) -> bool:
        memory = unit.memory + sum(self._folder.store.upload_memory(piece.nbytes) for piece in step.pieces)
        return unit.nbytes > 0 and (self._budget.is_full(step.nbytes) or memory > self._max_memory)

    def _place(self, step: Step, is_value: bool) -> None:
        if not self.units or self._is_full(self.units[-1], step):
            self.units.append(WriteUnit())
            self._budget.start_unit()
            self._files = {}
        self._budget.add(step.nbytes)
        unit = self.units[-1]
        upload_memory = self._folder.store.upload_memory
        places = []
        # A step's pieces are written side by side, so two on one rank need a file each.
        pieces_by_rank: dict[int, int] = {}
        for piece in step.pieces:
            number = pieces_by_rank.get(piece.rank, 0)
            pieces_by_rank[piece.rank] = number + 1
            file = self._files.get((piece.rank, number))
            if file is None:
                file = self._new_file(piece.rank)
                self._files[piece.rank, number] = file
            frame = Frame() if is_value else tensor_frame(piece.tensor.dtype, piece.box.sizes)
            length = len(frame.head) + piece.nbytes + frame.tail_size
            places.append(PlaceInFile(file, file.size, frame))
            name = file.name.removeprefix(self._prefix)
            self.items.append(Item(piece.key, None if is_value else piece.box, name, file.size, length))
            unit.memory += upload_memory(file.size + length) - upload_memory(file.size)
            file.size += length
        unit.add(step, places)

    def _new_file(self, rank: int) -> OutFile:
        name = f"__{rank}_{self._save_id}{self._file_counts[rank]:03d}.distcp"
        self._file_counts[rank] += 1
        return OutFile(self._folder, self._prefix + name)

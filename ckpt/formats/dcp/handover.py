"""A packed unit as plain data, from which a worker makes it without cutting and packing all other shards."""

import posixpath
from collections.abc import Mapping
from typing import NamedTuple

from ckpt.core.boxes import Box, Shape
from ckpt.core.tensors.catalog import Catalog, Value
from ckpt.core.tensors.file_layout import Frame
from ckpt.engine.steps import SharedStep, Step, StepPiece
from ckpt.engine.writing import OutFile, PlaceInFile, WriteUnit
from ckpt.formats.codecs.zip_writer import tensor_frame
from ckpt.formats.dcp.packer import empty_file_unit
from ckpt.storage.location import Location

# These two are plain tuples, which are made and pickled several times as fast as named ones.
_Piece = tuple[str, Shape, Shape, int, str, int]  # key, offsets, sizes, rank, file, and the position in that
_Step = tuple[list[_Piece], range | None]  # with the rows of the origin, if the pieces share one


class UnitRecord(NamedTuple):
    """A `WriteUnit` of a `DcpPacker`.

    Attributes:
        files: their sizes, by name. A unit whose file is empty does nothing but create that.
    """

    files: dict[str, int]
    steps: list[_Step]
    memory: int

    @staticmethod
    def of(unit: WriteUnit) -> "UnitRecord":
        steps = []
        for step in unit.steps:
            pieces = []
            for piece in step.pieces:
                place = unit.places[piece]
                pieces.append((piece.key, *piece.box, piece.rank, place.file.name, place.offset))
            steps.append((pieces, step.rows if isinstance(step, SharedStep) else None))
        files = {place.file.name: place.file.size for place in unit.places.values()}
        return UnitRecord(files, steps, unit.memory)

    def unit(self, folder: Location, parts: Mapping[str, Catalog]) -> WriteUnit:
        """Returns the unit, with the tensors of these catalogs. They go by the prefix of their files."""
        files = {name: OutFile(folder, name, size) for name, size in self.files.items()}
        first = next(iter(files.values()))
        if not any(self.files.values()):
            return empty_file_unit(first)
        entries = parts[first.name.removesuffix(posixpath.basename(first.name))].entries
        unit = WriteUnit()
        unit.memory = self.memory
        for records, rows in self.steps:
            pieces = []
            places = []
            for key, offsets, sizes, rank, name, position in records:
                entry = entries[key]
                if isinstance(entry, Value):
                    tensor, frame = entry.encoded(), Frame()
                else:
                    tensor, frame = entry, tensor_frame(entry.dtype, sizes)
                pieces.append(StepPiece(key, tensor, Box(offsets, sizes), rank))
                places.append(PlaceInFile(files[name], position, frame))
            origin = pieces[0].tensor.origin
            unit.add(SharedStep(pieces, origin, rows) if origin and rows is not None else Step(pieces), places)
        return unit

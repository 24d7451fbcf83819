"""Writes files whose names are the same in every save: those beside a checkpoint, and those of a trainer's layout."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ckpt.core.errors import CheckpointError, StorageError, parsing
from ckpt.core.reading.blobs import Extent, MemoryBlob, Payload
from ckpt.core.reading.checksums import crc32_combine, cut_at
from ckpt.core.reading.reader import Reader
from ckpt.core.tensors.file_layout import FileLayout, FileRecord, Section
from ckpt.core.tensors.stored import StoredTensor
from ckpt.engine.pool import Unit
from ckpt.engine.receipts import Receipt
from ckpt.engine.writing import OutFile, WriteUnit
from ckpt.formats.codecs.zip_reader import Archive
from ckpt.formats.output import Attempt, Output, Publication

_TORCH_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt")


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
    def units(self, files: Mapping[str, OutFile], attempt: Attempt) -> Sequence[Unit]:
        """Returns the work, which writes each of its names to `files[name]`. It is the same on every worker."""


class LaidOut(SideFiles):
    """Files that are each written from front to back. They take the place of the source's files of these names.

    Args:
        lay_out: takes the save id, and returns the layout of each name.
    """

    def __init__(self, names: Sequence[str], lay_out: Callable[[str], Sequence[FileLayout]]) -> None:
        super().__init__(names, replaces=names)
        self._lay_out = lay_out

    def units(self, files: Mapping[str, OutFile], attempt: Attempt) -> Sequence[Unit]:
        layouts = zip(self.names, self._lay_out(attempt.save_id), strict=True)
        return [WriteUnit.of_layout(files[name], layout) for name, layout in layouts]


def one_file(name: str, layout: FileLayout) -> SideFiles:
    return LaidOut([name], lambda _: [layout])


def checked_parts(file: Payload) -> list[Payload]:
    """Returns a whole file, cut so that each checksum covers one part. One of `torch.save` brings its own."""
    if file.crc is not None or not file.key.endswith(_TORCH_SUFFIXES):
        return [file]
    try:
        with Reader() as reader, parsing(file.blob):
            archive = Archive(Extent(file.blob, 0, file.size), file.key, reader)
            return cut_at(file, [archive.payload(name) for name in archive.members])
    except StorageError:
        raise
    except CheckpointError:
        return [file]  # a side file may hold anything


def copy_of(file: Payload) -> FileLayout:
    """Returns the layout that has the bytes of a file, which are checked on the way."""
    return FileLayout([Section(file.key, StoredTensor.of_payloads(file.key, checked_parts(file)))])


def with_content(name: str, data: bytes) -> SideFiles:
    """Returns a small side file with these bytes."""
    return one_file(name, copy_of(Payload(MemoryBlob(data, name), 0, len(data), None, name)))


class NoFiles(Output):
    """The output of a checkpoint in which every file has a fixed name."""

    def units(self, attempt: Attempt) -> Sequence[Unit]:
        return []

    def finish(self, attempt: Attempt, receipts: Sequence[Receipt]) -> Publication:
        return Publication({})


class WithSideFiles(Output):
    """Their names are fixed, so they wait under scratch names until this job has won the commit.

    Args:
        records: gets the size and the CRC of each, by name, before the output within makes its manifest.
    """

    def __init__(
        self, output: Output, side_files: Sequence[SideFiles], records: dict[str, FileRecord] | None = None
    ) -> None:
        self._records = {} if records is None else records
        self._names = [name for group in side_files for name in group.names]
        known = set(output.footprint.names)  # the markers of a folder of dumps are side files, for example
        others = [name for name in self._names if name not in known]
        super().__init__(replace(output.footprint, other_files=[*others, *output.footprint.other_files]))
        self._output = output
        self._side_files = side_files
        self._files: dict[str, OutFile] = {}
        self._numbers: dict[int, int] = {}  # of its own units, by their `id`

    def units(self, attempt: Attempt) -> Sequence[Unit]:
        own = self._own_units(attempt)
        self._numbers = {id(unit): number for number, unit in enumerate(own)}
        return [*own, *self._output.units(attempt)]

    @property
    def hands_over_units(self) -> bool:
        return self._output.hands_over_units

    def record_of(self, unit: Unit) -> Any:
        """Its own units are few and quickly made, so a number will do for them."""
        return self._numbers[id(unit)] if id(unit) in self._numbers else self._output.record_of(unit)

    def units_from(self, attempt: Attempt, records: Sequence[Any]) -> Sequence[Unit]:
        own = self._own_units(attempt)
        inner = iter(self._output.units_from(attempt, [record for record in records if not isinstance(record, int)]))
        return [own[record] if isinstance(record, int) else next(inner) for record in records]

    def _own_units(self, attempt: Attempt) -> list[Unit]:
        # They count from the end, so that they differ from the numbers of the output within.
        numbers = {name: number for number, name in enumerate(reversed(self.footprint.names))}
        self._files = {name: attempt.scratch_file(self.footprint, f"side-{numbers[name]}") for name in self._names}
        return [unit for group in self._side_files for unit in group.units(self._files, attempt)]

    def finish(self, attempt: Attempt, receipts: Sequence[Receipt]) -> Publication:
        written = _whole_files(receipts[: len(self._numbers)])
        self._records.update({name: written[file.name] for name, file in self._files.items()})
        publication = self._output.finish(attempt, receipts[len(self._numbers) :])
        assert publication, "the commit of several files is a step of its own"
        for name, file in self._files.items():
            publication.written[file.name] = written[file.name].size
            publication.moves[file.name] = name
        return publication


def _whole_files(receipts: Sequence[Receipt]) -> dict[str, FileRecord]:
    """Units that share a file come in its order. Each records where its part ends, and the CRC of that part."""
    files: dict[str, FileRecord] = {}
    for receipt in receipts:
        for name, part in receipt.files.items():
            before = files.get(name, FileRecord(0, 0))
            files[name] = FileRecord(part.size, crc32_combine(before.crc32, part.crc32, part.size - before.size))
    return files

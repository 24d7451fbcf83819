"""Copies one checkpoint file by file, as a job with the usual commit."""

import posixpath
from collections.abc import Collection, Sequence

from ckpt.commit.destination import Destination
from ckpt.core.errors import CheckpointError, ExistsError, StorageError, some
from ckpt.engine.pool import Unit
from ckpt.engine.receipts import Receipt
from ckpt.engine.resources import Resources
from ckpt.formats.checkpoint import Checkpoint
from ckpt.formats.manifest import READABLE_COPY
from ckpt.formats.output import Finished, Output
from ckpt.formats.registry import committed
from ckpt.formats.source import Source
from ckpt.operations.copy_unit import CopyUnit
from ckpt.storage.location import Location


class CopyOutput(Output):
    """A data file that DST lacks goes straight to its name. All else waits under a scratch name for the commit."""

    def __init__(self, checkpoint: Checkpoint, location: Location, resources: Resources) -> None:
        source, listing = checkpoint.source, checkpoint.files.listing
        self._checkpoint, self._source, self._resources = checkpoint, source, resources
        # Where the data files are the markers, the last of them to arrive completes the checkpoint.
        self._markers = source.markers[-1:] if source.markers[0] in source.data_files else source.markers
        copies = [posixpath.join(part, READABLE_COPY) for part in source.parts or [""] if source.manifest]
        names = [*source.data_files, *checkpoint.files.side_files, *filter(listing.__contains__, copies)]
        self._names = [*dict.fromkeys(name for name in names if name not in self._markers), *self._markers]
        is_file = not source.owns_folder and len(self._names) == 1
        super().__init__(Destination(location, () if is_file else self._markers, map(posixpath.dirname, self._names)))
        self._targets = {name: location.name if is_file else name for name in self._names}
        # Without a save id in its name, another job may have replaced a file since its unit finished.
        self.is_resumable = source.manifest is not None and source.format == "dcp"
        self._protected: Collection[str] = ()
        self.wanted = self._names

    def admit(self, overwrite: bool) -> bool:
        destination = self.destination
        there = committed(destination.location)
        is_same_save = bool(there and self._source.save_id and there.save_id == self._source.save_id)
        if there is None and destination.has_markers and not (overwrite or destination.is_unfinished()):
            raise ExistsError(
                f"{destination.location} holds something that does not open. Give --overwrite to replace it."
            )
        differing = self._compare(there, is_same_save)
        self._protected = there.data_files if there and destination.owns_folder else ()
        if clashes := sorted(differing.intersection(self._protected)):
            raise ExistsError(
                f"{destination.location} holds a checkpoint in which {some(clashes, 3)} differs from the source's. "
                "A committed data file is never written over: remove it, or choose another destination."
            )
        is_other = there and not is_same_save and not {*self._markers}.isdisjoint(self.wanted)
        if is_other and not overwrite:
            raise ExistsError(
                f"{destination.location} holds another checkpoint. Choose another destination, or give --overwrite."
            )
        return there is None or bool(self.wanted) or destination.is_unfinished()

    def _compare(self, there: Source | None, is_same_save: bool) -> set[str]:
        """Sets what is wanted, and returns the files that are there with another content."""
        listing, infos = self.destination.listing(), self._checkpoint.files.listing
        present = {name for name in self._names if self._targets[name] in listing}
        differing = {name for name in present if listing[self._targets[name]].size != infos[name].size}
        unknown = present - differing - ({*self._source.data_files, *self._markers} if is_same_save else set())
        if there:  # otherwise each unit compares for itself
            with self._resources.context() as context:
                for name in unknown:
                    if not self._unit(name, "").is_there(listing[self._targets[name]], context, lambda _: None):
                        differing.add(name)
        self.wanted = [name for name in self._names if name not in present or name in differing]
        return differing

    def units(self, save_id: str, resources: Resources) -> Sequence[Unit]:
        return [self._unit(name, f"{self.destination.scratch}{save_id}-file-{n}") for n, name in enumerate(self._names)]

    def _unit(self, name: str, staged: str) -> CopyUnit:
        is_data = name in self._source.data_files and name not in self._markers
        size = self._checkpoint.files.listing[name].size
        return CopyUnit(self._source, name, size, self.destination.folder, self._targets[name], staged, is_data)

    def finish(self, save_id: str, receipts: Sequence[Receipt]) -> Finished:
        for marker in self._source.markers:
            before, now = self._checkpoint.files.listing[marker], (self._source.folder / marker).info()
            if now is None or (now.size, now.stamp) != (before.size, before.stamp):
                raise CheckpointError(f"{self._checkpoint.location} changed while it was copied. Run it again.")
        folder, placed = self.destination.folder, [next(iter(receipt.files.items())) for receipt in receipts]
        moves = {own: self._targets[name] for name, (own, _) in zip(self._names, placed) if own != self._targets[name]}
        if clashes := [name for name in moves.values() if name in self._protected]:
            raise StorageError(
                f"{some(clashes, 3)} in {folder} is damaged, and is never written over. Remove it first."
            )
        self.wanted = [name for name, receipt in zip(self._names, receipts) if receipt.is_copied]

        def publish() -> Collection[str]:
            for staged, name in moves.items():
                if name in self.destination.markers:
                    folder.sync_folder()
                (folder / staged).move_to(folder / name)
                (folder / name).parent.sync_folder()
            return list(self._targets.values())

        return Finished({name: record.size for name, record in placed}, publish)

"""TorchSnapshot as an entry of the registry."""

from collections.abc import Collection

from ckpt.core.tensors.catalog import Globals
from ckpt.formats.base import Format
from ckpt.formats.source import Source
from ckpt.formats.torchsnapshot.reader import SNAPSHOT_METADATA, read_snapshot
from ckpt.storage.location import Location


class TorchSnapshotFormat(Format):
    name = "torchsnapshot"

    def markers(self, listing: Collection[str]) -> list[str]:
        return [name for name in listing if name == SNAPSHOT_METADATA]

    def read(self, location: Location, allow: Globals) -> Source:
        return read_snapshot(location, allow)


TORCHSNAPSHOT = TorchSnapshotFormat()

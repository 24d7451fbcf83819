"""DCP as an entry of the registry."""

from collections.abc import Collection

from ckpt.core.tensors.catalog import Globals
from ckpt.formats.base import Format
from ckpt.formats.dcp.metadata import METADATA
from ckpt.formats.dcp.output import DcpOutput
from ckpt.formats.dcp.reader import DATA_FILE, RANK_METADATA
from ckpt.formats.dcp.sketch import open_dcp
from ckpt.formats.manifest import READABLE_COPY
from ckpt.formats.output import Output, OutputRequest
from ckpt.formats.source import Source
from ckpt.storage.location import Location


class DcpFormat(Format):
    name = "dcp"

    def markers(self, listing: Collection[str]) -> list[str]:
        return [name for name in listing if name == METADATA or RANK_METADATA.fullmatch(name)]

    def data_files(self, listing: Collection[str]) -> list[str]:
        return [name for name in listing if DATA_FILE.fullmatch(name)]

    def owned_files(self, listing: Collection[str]) -> list[str]:
        readable_copy = [name for name in listing if name == READABLE_COPY]
        return [*self.markers(listing), *self.data_files(listing), *readable_copy]

    def is_begun(self, listing: Collection[str]) -> bool:
        """Whether a save has been started in the folder, finished or not."""
        return bool(self.markers(listing) or self.data_files(listing))

    def read(self, location: Location, allow: Globals) -> Source:
        return open_dcp(location, allow)

    def output(self, request: OutputRequest) -> Output:
        return DcpOutput(self, request)


DCP = DcpFormat()

"""The stream that `torch.save` wrote before 1.6, and still writes with `_use_new_zipfile_serialization=False`.

It is five pickles: a magic number, a version, the machine, the object, and the order of its storages. Each storage
follows, behind its count of elements.
"""

import io
import pickletools
from collections.abc import Mapping

from ckpt.core.errors import UnsupportedError, check_limit
from ckpt.core.reading.blobs import Blob, Extent
from ckpt.core.reading.reader import Reader
from ckpt.core.text import MiB
from ckpt.formats.codecs.standins import Storage
from ckpt.formats.codecs.streams import ExtentFile
from ckpt.formats.codecs.unpickle import MAX_PICKLE_BYTES, unpickle
from ckpt.formats.codecs.zip_reader import big_endian

_MAGIC = 0x1950A86A20F9469CFC6C
_COUNT_BYTES = 8
_HEAD_BYTES = 32


def is_stream(head: bytes) -> bool:
    """Returns whether a file starts with the magic number, in any pickle protocol."""
    if head.startswith(b"\x80"):
        return _MAGIC.to_bytes(10, "little") in head[:_HEAD_BYTES]
    return head.startswith(b"L%d" % _MAGIC)


class _BoundedFile(io.BufferedReader):
    """Refuses a damaged length before anything is allocated for it."""

    def __init__(self, extent: Extent, reader: Reader) -> None:
        super().__init__(ExtentFile(extent, reader), MiB)
        self._extent = extent

    def read(self, size: int | None = -1) -> bytes:
        if size is not None and size > MiB:
            if self.tell() + size > self._extent.stop:
                raise EOFError("a pickle asks for more than the file holds")
            check_limit(self._extent.blob, "bytes in one pickled object", size, MAX_PICKLE_BYTES)
        return super().read(size)


class Stream:
    """The layout of such a file. Use it inside `parsing()`.

    Attributes:
        pickled: The pickle of the saved object.
    """

    def __init__(self, file: Blob, size: int, reader: Reader) -> None:
        self._file = file
        self._size = size
        stream = _BoundedFile(Extent(file, 0, size), reader)
        ends = []
        for _ in range(5):
            for _opcode in pickletools.genops(stream):
                pass
            ends.append(stream.tell())
        self._data_start = ends[4]
        check_limit(file, "bytes of pickles", self._data_start, MAX_PICKLE_BYTES)
        data = reader.read(file, 0, self._data_start)
        if not unpickle(data[ends[1] : ends[2]], file, {})["little_endian"]:
            raise big_endian(file)
        self.pickled = data[ends[2] : ends[3]]
        self._order = unpickle(data[ends[3] :], file, {})

    def starts(self, storages: Mapping[str, Storage]) -> dict[str, int]:
        """Returns where the bytes of each storage start. Only the object's pickle says how large they are."""
        starts = {}
        position = self._data_start
        for name in self._order:
            starts[name] = position + _COUNT_BYTES
            position = starts[name] + storages[name].nbytes
        if position > self._size:
            raise ValueError(f"it has {self._size:,} bytes, where its pickle describes {position:,}")
        if position < self._size:
            with Reader() as reader:
                following = reader.read(self._file, position, min(_HEAD_BYTES, self._size - position))
            if is_stream(following):
                raise UnsupportedError(f"{self._file} holds several saves in a row. Save each to a file of its own.")
            raise ValueError(f"it has {self._size - position:,} bytes after its last storage")
        return starts

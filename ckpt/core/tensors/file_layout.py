"""Where every byte of an output file goes, known before any tensor is read."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec

from ckpt.core.boxes import boundaries
from ckpt.core.tensors.lazy import LazyTensor


class FileRecord(msgspec.Struct, frozen=True):
    """The size and checksum of a file that has been written."""

    size: int
    crc32: int


class Frame(NamedTuple):
    """The bytes around a payload. The tail is `tail_parts` joined by the payload's CRC, which is known last."""

    head: bytes = b""
    tail_parts: tuple[bytes, ...] = (b"",)

    def tail(self, crc: int) -> bytes:
        return crc.to_bytes(4, "little").join(self.tail_parts)

    @property
    def tail_size(self) -> int:
        crc_count = len(self.tail_parts) - 1
        return sum(map(len, self.tail_parts)) + 4 * crc_count


class Section(NamedTuple):
    """A whole tensor in a file, with the bytes around it."""

    key: str
    tensor: LazyTensor
    frame: Frame = Frame()

    @property
    def size(self) -> int:
        return len(self.frame.head) + self.tensor.nbytes + self.frame.tail_size


@dataclass
class FileLayout:
    """Whole tensors one after another, then a footer that is made from their CRCs.

    Attributes:
        header: if it is given, the first section only holds a place, for what this makes from the others' CRCs.
    """

    sections: list[Section] = field(default_factory=list)
    footer: Callable[[Sequence[int]], bytes] = lambda crcs: b""
    header: Callable[[Sequence[int]], bytes] | None = None

    @property
    def size(self) -> int:
        footer = self.footer([0] * len(self.sections))
        return sum(section.size for section in self.sections) + len(footer)

    def payload_starts(self) -> dict[LazyTensor, int]:
        """Returns the position of each tensor's first element."""
        offsets = boundaries([section.size for section in self.sections])
        return {section.tensor: offset + len(section.frame.head) for section, offset in zip(self.sections, offsets)}

    def framing(self, crcs: Sequence[int]) -> Iterator[tuple[int, bytes]]:
        """Yields all bytes but the payloads, each part with its offset."""
        offset = 0
        for section, crc in zip(self.sections, crcs, strict=True):
            yield offset, section.frame.head
            offset += section.size
            yield offset - section.frame.tail_size, section.frame.tail(crc)
        yield offset, self.footer(crcs)
        if self.header:
            yield 0, self.header(crcs[1:])

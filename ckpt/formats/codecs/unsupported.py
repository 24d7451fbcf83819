"""Entries that are sound but cannot be read. They keep their key, so that the rest of a checkpoint stays usable."""

from dataclasses import dataclass
from typing import NoReturn

from ckpt.core.errors import UnsupportedError
from ckpt.core.notes import Note
from ckpt.core.reading.reader import Reader
from ckpt.core.tensors.catalog import Catalog, Globals, Value


@dataclass(frozen=True)
class Unsupported:
    """Stands in for an object that cannot be read.

    Attributes:
        what: What it is, as in "a sparse tensor".
        fix: How to store it so that it can be read.
    """

    what: str
    fix: str = "save it as a plain tensor"

    @staticmethod
    def dtype(name: str) -> "Unsupported":
        """Returns the stand-in for a tensor of a dtype that numpy has no equal of."""
        if name.startswith(("qint", "quint")):
            return QUANTIZED
        return Unsupported(f"a tensor of dtype {name}", "save its .view(torch.uint8)")


QUANTIZED = Unsupported("a quantized tensor", "save its .dequantize()")


class UnsupportedValue(Value):
    """An entry that can be listed and left out, and that refuses any other use."""

    def __init__(self, key: str, where: object, content: Unsupported) -> None:
        self._key = key
        self._where = where
        self.content = content

    def refuse(self) -> NoReturn:
        """Raises the error that names the entry and the fix."""
        raise UnsupportedError(
            f"{self._key!r} in {self._where} holds {self.content.what}, which is not supported. "
            f"Leave it out with `ckpt convert --exclude`, or {self.content.fix}."
        )

    def decode(self, reader: Reader, allow: Globals) -> NoReturn:
        self.refuse()

    def encoded(self) -> NoReturn:
        self.refuse()


def unsupported_notes(catalog: Catalog) -> list[Note]:
    """Returns a note for each entry that cannot be read."""
    return [
        Note("unchecked", key, f"it holds {entry.content.what}, which is not supported")
        for key, entry in catalog.entries.items()
        if type(entry) is UnsupportedValue
    ]


def refuse_unsupported(catalog: Catalog) -> None:
    """Raises UnsupportedError if the catalog has an entry that cannot be read."""
    for entry in catalog.entries.values():
        if type(entry) is UnsupportedValue:
            entry.refuse()

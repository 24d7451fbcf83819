"""Messages between ranks that rank 0 may never have to look into."""

import hashlib
import io
import pickle
from typing import Generic, TypeVar

T = TypeVar("T")


class Packed(Generic[T]):
    """An object as it was at one moment, in the form in which it travels.

    Comparing it, or sending it again, costs next to nothing. Equal ones hold the same, but the reverse is only likely.
    """

    def __init__(self, content: T) -> None:
        self._data = pickle.dumps(content, pickle.HIGHEST_PROTOCOL)

    def unpack(self) -> T:
        """Returns a new copy of the object."""
        content: T = pickle.loads(self._data)
        return content

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Packed) and self._data == other._data

    def __hash__(self) -> int:
        return hash(self._data)


def fingerprint(message: object) -> bytes:
    """Returns a digest of all that another rank would receive. Unlike `==`, it sees types and the order of keys."""
    file = io.BytesIO()
    pickler = pickle.Pickler(file, pickle.HIGHEST_PROTOCOL)
    pickler.fast = True  # or it would matter whether equal parts are one object
    pickler.dump(message)
    return hashlib.sha256(file.getbuffer()).digest()

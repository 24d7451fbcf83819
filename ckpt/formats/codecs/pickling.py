"""Writes the pickle opcodes that torch's classes would, without importing torch."""

import math
import pickle
import struct
from collections.abc import Iterable

from ckpt.core.arrays import DType
from ckpt.core.boxes import Shape, row_major
from ckpt.formats.codecs.standins import STORAGE_NAMES

START = pickle.PROTO + b"\x02"
STOP = pickle.STOP
NONE = pickle.NONE
TRUE = pickle.NEWTRUE
FALSE = pickle.NEWFALSE


def integer(value: int) -> bytes:
    if 0 <= value < 256:
        return b"K%c" % value
    if -(1 << 31) <= value < 1 << 31:
        return struct.pack("<ci", pickle.BININT, value)
    data = value.to_bytes(value.bit_length() // 8 + 1, "little", signed=True)
    if len(data) < 256:
        return struct.pack("<cB", pickle.LONG1, len(data)) + data
    return struct.pack("<ci", pickle.LONG4, len(data)) + data


def string(value: str) -> bytes:
    data = value.encode("utf-8", "surrogatepass")
    return struct.pack("<cI", pickle.BINUNICODE, len(data)) + data


def name(dotted: str) -> bytes:
    module, _, attribute = dotted.rpartition(".")
    return f"c{module}\n{attribute}\n".encode()


def tuple_of(items: Iterable[bytes]) -> bytes:
    return b"(%st" % b"".join(items)


def integers(values: Iterable[int]) -> bytes:
    return tuple_of(map(integer, values))


def list_of(items: Iterable[bytes]) -> bytes:
    return b"](%se" % b"".join(items)


def dict_of(keys_and_values: Iterable[bytes]) -> bytes:
    return b"}(%su" % b"".join(keys_and_values)


def call(function: str, *arguments: bytes) -> bytes:
    return name(function) + tuple_of(arguments) + b"R"


def instance(cls: bytes, state: bytes) -> bytes:
    return b"%s)\x81%sb" % (cls, state)


def tensor(dtype: DType, shape: Shape, storage_name: str) -> bytes:
    """Returns a contiguous tensor that fills a storage. Dtypes newer than typed storages sit in an untyped one."""
    typed = STORAGE_NAMES.get(dtype.name)
    kind = name(f"torch.{typed}Storage" if typed else "torch.storage.UntypedStorage")
    count = math.prod(shape) * (1 if typed else dtype.itemsize)
    storage = tuple_of([string("storage"), kind, string(storage_name), string("cpu"), integer(count)]) + b"Q"
    common = (storage, integer(0), integers(shape), integers(row_major(shape)), FALSE, call("collections.OrderedDict"))
    if typed:
        return call("torch._utils._rebuild_tensor_v2", *common)
    return call("torch._utils._rebuild_tensor_v3", *common, name(f"torch.{dtype.name}"))


class Memo:
    """Spells out a repeated part once, then refers to it. Call it in the order in which the bytes are written."""

    def __init__(self, first_slot: int = 0) -> None:
        self.next_slot = first_slot
        self._references: dict[bytes, bytes] = {}

    def __call__(self, part: bytes) -> bytes:
        reference = self._references.get(part)
        if reference:
            return reference
        slot = self.next_slot
        self.next_slot += 1
        self._references[part] = b"h%c" % slot if slot < 256 else struct.pack("<cI", pickle.LONG_BINGET, slot)
        return part + struct.pack("<cI", pickle.LONG_BINPUT, slot)

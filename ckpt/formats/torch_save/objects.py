"""Plain values that come decoded, out of a larger pickle, and the way back to a pickle."""

import collections
import io
import pickle
import struct
from collections.abc import Mapping
from typing import Any

from ckpt.core.arrays import raw_bytes
from ckpt.core.catalog import Globals, Value
from ckpt.core.checksums import crc32
from ckpt.core.context import Context
from ckpt.core.errors import CheckpointError
from ckpt.core.file_layout import FileLayout, Section
from ckpt.core.reader import Reader
from ckpt.core.tensors import ArrayTensor, LazyTensor
from ckpt.formats.codecs import pickling as p
from ckpt.formats.codecs.standins import Device, Size, TorchDType
from ckpt.formats.codecs.trees import map_leaves
from ckpt.formats.codecs.zip_writer import FIXED_MEMBERS, ZipLayout


class ObjectValue(Value):
    def __init__(self, tree: Any) -> None:
        self.tree = tree

    def decode(self, reader: Reader, allow: Globals) -> Any:
        return self.tree

    def encoded(self) -> LazyTensor:
        with Context() as context:
            layout = torch_layout(in_memory(self.tree, context))
            payloads = [raw_bytes(section.tensor.numpy(context)).tobytes() for section in layout.sections]
        crcs = list(map(crc32, payloads))
        parts = (s.frame.head + data + s.frame.tail(crc) for s, data, crc in zip(layout.sections, payloads, crcs))
        return ArrayTensor.of_bytes(b"".join(parts) + layout.footer(crcs))


def in_memory(tree: Any, context: Context) -> Any:
    """Reads the tensors inside a plain value, and checks their CRCs."""
    tree = map_leaves(tree, lambda leaf: ArrayTensor(leaf.numpy(context)) if isinstance(leaf, LazyTensor) else leaf)
    context.reader.settle()
    return tree


def torch_layout(tree: Any, keys: Mapping[LazyTensor, str] = {}, extra: Mapping[str, bytes] = {}) -> FileLayout:
    """A `torch.save` zip of `tree`, whose tensors are lazy. torch ignores the `extra` members."""
    pickler, archive = Pickler(), ZipLayout()
    members = {"data.pkl": p.START + pickler.dump(tree) + p.STOP, **FIXED_MEMBERS, **extra}
    sections = [Section("", ArrayTensor.of_bytes(data), archive.add(name, len(data))) for name, data in members.items()]
    for tensor, name in pickler.storages.items():
        sections.append(Section(keys.get(tensor, ""), tensor, archive.add(f"data/{name}", tensor.nbytes)))
    return FileLayout(sections, archive.directory)


class Pickler:
    """Keeps to the opcodes that `torch.load(weights_only=True)` takes, and lists the types for which it cannot."""

    def __init__(self) -> None:
        self.storages: dict[LazyTensor, str] = {}
        self.foreign: set[str] = set()

    def dump(self, node: Any) -> bytes:
        kind = type(node)
        if node is None or kind is bool:
            return p.NONE if node is None else p.TRUE if node else p.FALSE
        if kind is int and node.bit_length() < 2000:
            return p.integer(node)
        if kind is float:
            return struct.pack(">cd", b"G", node)
        if kind is str:
            return p.string(node)
        if isinstance(node, LazyTensor):
            return p.tensor(node.dtype, node.shape, self.storages.setdefault(node, str(len(self.storages))))
        return self._container(node) or self._constructed(node) or self._foreign(node)

    def _container(self, node: Any) -> bytes | None:
        kind = type(node)
        if kind in (list, tuple):
            return (p.list_of if kind is list else p.tuple_of)(map(self.dump, node))
        if kind not in (dict, collections.OrderedDict, collections.Counter):
            return None
        items = p.dict_of(self.dump(part) for item in node.items() for part in item)
        return items if kind is dict else p.call(f"collections.{kind.__name__}", items)

    def _constructed(self, node: Any) -> bytes | None:
        kind = type(node)
        if kind is TorchDType:
            return p.name(f"torch.{node.name}")
        if kind is Size:
            return p.call("torch.Size", p.integers(node))
        if kind is Device:
            return p.call("torch.device", *(self.dump(part) for part in node if part is not None))
        if kind is bytes:
            return p.call("_codecs.encode", p.string(node.decode("latin1")), p.string("latin1"))
        if kind is complex:
            return p.call("builtins.complex", self.dump(node.real), self.dump(node.imag))
        if kind in (set, bytearray):
            return p.call(f"builtins.{kind.__name__}", self.dump(list(node) if kind is set else bytes(node)))
        return None

    def _foreign(self, node: Any) -> bytes:
        self.foreign.add(f"{type(node).__module__}.{type(node).__qualname__}")
        buffer = io.BytesIO()
        try:
            _WithoutStandIns(buffer, protocol=2).dump(node)
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            raise CheckpointError(f"A {type(node).__name__} cannot be written: {error}. Use --exclude.") from error
        return buffer.getvalue()[len(p.START) : -len(p.STOP)]


class _WithoutStandIns(pickle.Pickler):
    def reducer_override(self, obj: Any) -> Any:
        if type(obj).__module__.startswith("ckpt."):
            raise pickle.PicklingError("it has tensors or other objects of torch's inside")
        return NotImplemented

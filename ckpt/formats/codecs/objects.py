"""Plain values that come decoded, out of a larger pickle, and the way back to a pickle."""

import collections
import io
import pickle
import struct
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ckpt.core.arrays import raw_bytes
from ckpt.core.boxes import Shape
from ckpt.core.errors import UnsupportedError
from ckpt.core.reading.checksums import crc32
from ckpt.core.reading.context import Context
from ckpt.core.reading.reader import Reader
from ckpt.core.tensors.catalog import DICTS, Globals, SparseParts, Value
from ckpt.core.tensors.file_layout import FileLayout, Section
from ckpt.core.tensors.lazy import ArrayTensor, LazyTensor
from ckpt.formats.codecs import pickling
from ckpt.formats.codecs.calls import Call, is_deferred
from ckpt.formats.codecs.standins import COMPOSITE_NAMES, Size, TorchDevice, TorchDType
from ckpt.formats.codecs.trees import map_leaves
from ckpt.formats.codecs.zip_writer import FIXED_MEMBERS, ZipLayout

_WEIGHTS_ONLY_CALLS = {*COMPOSITE_NAMES, "torch._utils._rebuild_parameter", "torch._tensor._rebuild_from_type_v2"}
_MAX_INT_BITS = 2000  # `weights_only` lacks the opcode for integers of more than 255 bytes


class ObjectValue(Value):
    """A value that is in memory. Tensors inside it are lazy."""

    def __init__(self, tree: Any, key: str = "") -> None:
        self.tree = tree
        self.key = key

    def decode(self, reader: Reader, allow: Globals) -> Any:
        return self.tree

    def sparse_parts(self, reader: Reader) -> SparseParts | None:
        call = self.tree
        if not isinstance(call, Call) or call.name != "torch._utils._rebuild_sparse_tensor":
            return None

        def rebuild(indices: LazyTensor, values: LazyTensor, shape: Shape) -> Value:
            is_coalesced = False
            return ObjectValue(type(call)(call.arguments[0], (indices, values, Size(shape), is_coalesced)), self.key)

        match call.arguments:
            case (_, (LazyTensor() as indices, LazyTensor() as values, tuple() as shape, *_)):
                return SparseParts(indices, values, tuple(shape), rebuild)
        return None

    def encoded(self) -> LazyTensor:
        parts = []
        crcs = []
        with Context() as context:
            layout = torch_layout(in_memory(self.tree, context))
            for section in layout.sections:
                data = raw_bytes(section.tensor.numpy(context)).tobytes()
                crcs.append(crc32(data))
                parts += [section.frame.head, data, section.frame.tail(crcs[-1])]
        return ArrayTensor.of_bytes(b"".join(parts) + layout.footer(crcs))


@dataclass(eq=False)
class Instance:
    """An object to pickle: what gives its class, and the state that it is built from."""

    cls: type[Call] | Call
    state: Any


def in_memory(tree: Any, context: Context) -> Any:
    """Returns a plain value with the tensors inside it read, and their CRCs checked."""
    tree = map_leaves(tree, lambda leaf: ArrayTensor(leaf.numpy(context)) if isinstance(leaf, LazyTensor) else leaf)
    context.reader.settle()
    return tree


def torch_layout(tree: Any, keys: Mapping[LazyTensor, str] = {}, extra: Mapping[str, bytes] = {}) -> FileLayout:
    """Returns the layout of a `torch.save` zip.

    Args:
        tree: The object to save, with lazy tensors.
        keys: What errors call each tensor.
        extra: More members for the zip, which torch ignores.
    """
    pickler = Pickler()
    archive = ZipLayout()
    members = {"data.pkl": pickling.START + pickler.dump(tree) + pickling.STOP, **FIXED_MEMBERS, **extra}
    sections = [Section("", ArrayTensor.of_bytes(data), archive.add(name, len(data))) for name, data in members.items()]
    for tensor, name in pickler.storages.items():
        sections.append(Section(keys.get(tensor, ""), tensor, archive.add(f"data/{name}", tensor.nbytes)))
    return FileLayout(sections, archive.directory)


class Pickler:
    """Keeps to what `torch.load(weights_only=True)` takes, wherever it can.

    Attributes:
        storages: The name of the storage of each tensor that was dumped.
        foreign: The types that were dumped although `weights_only` refuses them.
    """

    def __init__(self) -> None:
        self.storages: dict[LazyTensor, str] = {}
        self.foreign: set[str] = set()
        self._slots: dict[int, tuple[Any, int]] = {}  # the node is kept too, so that its id stays its own
        self._next_slot = 0

    def dump(self, node: Any) -> bytes:
        """Returns the opcodes that build an object."""
        kind = type(node)
        if node is None:
            return pickling.NONE
        if kind is bool:
            return pickling.TRUE if node else pickling.FALSE
        if kind is int and node.bit_length() < _MAX_INT_BITS:
            return pickling.integer(node)
        if kind is float:
            return struct.pack(">cd", pickle.BINFLOAT, node)
        if kind is str:
            return pickling.string(node)
        if kind is tuple:
            return pickling.tuple_of(map(self.dump, node))
        if is_deferred(node):
            return self._name(node.name)
        if id(node) in self._slots:
            return struct.pack("<cI", pickle.LONG_BINGET, self._slots[id(node)][1])
        if isinstance(node, Call):
            return self._call(node)
        return self._object(node) + self._remember(node)

    def _remember(self, node: Any) -> bytes:
        """Returns the opcode that lets later ones refer to the object that has just been built."""
        slot = self._next_slot
        self._next_slot += 1
        self._slots[id(node)] = (node, slot)
        return struct.pack("<cI", pickle.LONG_BINPUT, slot)

    def _name(self, name: str) -> bytes:
        if name not in _WEIGHTS_ONLY_CALLS:
            self.foreign.add(name)
        return pickling.name(name)

    def _call(self, call: Call) -> bytes:
        parts = [self._name(call.name), self.dump(call.arguments)]
        if call.is_called:
            parts.append(pickle.REDUCE)
        elif call.keywords:
            parts += [self.dump(call.keywords), pickle.NEWOBJ_EX]
        else:
            parts.append(pickle.NEWOBJ)
        parts.append(self._remember(call))
        for item in call.appended:
            parts += [self.dump(item), pickle.APPEND]
        for key, value in call.assigned:
            parts += [self.dump(key), self.dump(value), pickle.SETITEM]
        for state in call.states:
            parts += [self.dump(state), pickle.BUILD]
        return b"".join(parts)

    def _object(self, node: Any) -> bytes:
        kind = type(node)
        if kind is list:
            return pickling.list_of(map(self.dump, node))
        if kind in DICTS:
            return self._dict(node)
        if kind is Instance:
            return pickling.instance(self.dump(node.cls), self.dump(node.state))
        if isinstance(node, LazyTensor):
            return pickling.tensor(node.dtype, node.shape, self.storages.setdefault(node, str(len(self.storages))))
        return self._constructed(node) or self._foreign(node)

    def _dict(self, node: Any) -> bytes:
        kind = type(node)
        items = pickling.dict_of(self.dump(key) + self.dump(value) for key, value in node.items())
        if kind is dict:
            return items
        if kind is collections.defaultdict:
            self.foreign.add("collections.defaultdict")
            return pickling.call("collections.defaultdict", self.dump(node.default_factory), items)
        built = pickling.call(f"collections.{kind.__name__}", items)
        if kind is collections.OrderedDict and vars(node):
            return built + self.dump(vars(node)) + pickle.BUILD
        return built

    def _constructed(self, node: Any) -> bytes | None:
        kind = type(node)
        if kind is TorchDType:
            return pickling.name(f"torch.{node.name}")
        if kind is Size:
            return pickling.call("torch.Size", pickling.integers(node))
        if kind is TorchDevice:
            return pickling.call("torch.device", *(self.dump(part) for part in node if part is not None))
        if kind is bytes:
            return pickling.call("_codecs.encode", pickling.string(node.decode("latin1")), pickling.string("latin1"))
        if kind is bytearray:
            return pickling.call("builtins.bytearray", self.dump(bytes(node)))
        if kind is complex:
            return pickling.call("builtins.complex", self.dump(node.real), self.dump(node.imag))
        if kind is set:
            return pickling.call("builtins.set", self.dump(list(node)))
        if kind is frozenset:
            self.foreign.add("builtins.frozenset")
            return pickling.call("builtins.frozenset", self.dump(list(node)))
        if kind is collections.deque:  # the standard pickler could not write the tensors in it
            self.foreign.add("collections.deque")
            return pickling.call("collections.deque", self.dump(list(node)), self.dump(node.maxlen))
        return None

    def _foreign(self, node: Any) -> bytes:
        self.foreign.add(f"{type(node).__module__}.{type(node).__qualname__}")
        buffer = io.BytesIO()
        pickler = _WithoutStandIns(buffer, protocol=2)
        pickler.fast = True  # no memo, whose slots would clash with ours
        try:
            pickler.dump(node)
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            raise UnsupportedError(f"A {type(node).__name__} cannot be written: {error}. Leave it out.") from error
        return buffer.getvalue()[len(pickling.START) : -len(pickling.STOP)]


class _WithoutStandIns(pickle.Pickler):
    """Refuses to write our stand-ins, which nobody else could load."""

    def reducer_override(self, obj: Any) -> Any:
        module = obj.__module__ if isinstance(obj, type) else type(obj).__module__
        if module.startswith("ckpt."):
            raise pickle.PicklingError("it has tensors or other objects of torch's inside")
        return NotImplemented

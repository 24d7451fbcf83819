"""Finds the damage that the C unpickler would not survive.

One flipped bit can turn an opcode into a length or a memo index of billions, and the unpickler allocates that much
before it notices. No sound pickle has a count larger than itself.
"""

import functools
import pickle
import pickletools
import re

from ckpt.formats.codecs.trees import MAX_DEPTH, too_deep

_OPCODES = {opcode.code.encode("latin1"): opcode for opcode in pickletools.opcodes}
del _OPCODES[pickle.DUP]  # no pickler writes it

_LENGTH_BYTES = {
    pickletools.TAKEN_FROM_ARGUMENT4: 4,
    pickletools.TAKEN_FROM_ARGUMENT4U: 4,
    pickletools.TAKEN_FROM_ARGUMENT8U: 8,
}


@functools.cache
def _harmless_opcodes() -> re.Pattern[bytes]:
    """Returns a pattern for a run of opcodes that need no check. `pickletools.genops` takes ten times as long."""
    short_string = b"|".join(re.escape(bytes([size])) + b".{%d}" % size for size in range(256))
    codes_by_argument: dict[bytes, bytes] = {}
    for code, opcode in _OPCODES.items():
        size = opcode.arg.n if opcode.arg else 0
        if size in _LENGTH_BYTES or code in (pickle.STOP, pickle.TUPLE1, pickle.LONG_BINPUT):
            continue
        if size == pickletools.TAKEN_FROM_ARGUMENT1:
            argument = b"(?:%s)" % short_string
        elif code in (pickle.GLOBAL, pickle.INST):
            argument = rb"[^\n]*\n[^\n]*\n"
        elif size == pickletools.UP_TO_NEWLINE:
            argument = rb"[^\n]*\n"
        else:
            argument = b"." * size
        codes_by_argument[argument] = codes_by_argument.get(argument, b"") + re.escape(code)
    # The most common opcodes come first.
    patterns = [b"[%s]%s" % (codes_by_argument[argument], argument) for argument in sorted(codes_by_argument, key=len)]
    # Each TUPLE1 in a row wraps the one before, and hashing a very deep tuple overflows the C stack.
    patterns.insert(2, b"%s(?!%s)" % (pickle.TUPLE1, pickle.TUPLE1 * MAX_DEPTH))
    patterns.insert(3, pickle.LONG_BINPUT + rb"..\0\0")
    return re.compile(b"(?:%s){0,4096}" % b"|".join(patterns), re.DOTALL)


def check_counts(data: bytes, what: object) -> None:
    """Refuses a pickle with a length or a memo index that it is too short for. Use it inside `parsing()`."""
    harmless = _harmless_opcodes()
    position = 0
    while True:
        match = harmless.match(data, position)
        if match and match.end() > position:
            position = match.end()
            continue
        code = data[position : position + 1]
        if code == pickle.STOP:
            return
        if code == pickle.TUPLE1:
            raise too_deep(what)
        if code and code not in _OPCODES:
            raise ValueError(f"byte {position} is no opcode that a pickler writes")
        argument = _OPCODES[code].arg if code else None
        if argument is None or (argument.n not in _LENGTH_BYTES and code != pickle.LONG_BINPUT):
            raise EOFError("the pickle has no end")
        width = _LENGTH_BYTES.get(argument.n, 4)
        count = int.from_bytes(data[position + 1 : position + 1 + width], "little")
        if count > len(data):
            raise EOFError(f"byte {position} asks for more than the pickle holds")
        position += 1 + width
        if code != pickle.LONG_BINPUT:
            position += count

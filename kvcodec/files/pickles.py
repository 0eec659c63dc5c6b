"""Reads a pickle as plain data. Nothing that it names is imported, called or hashed.

Where Python would build an object, this builds a `Record` of what the pickle said about it. So
`OrderedDict(a=1)` becomes `Record(maker=Global("collections", "OrderedDict"), items=[("a", 1)])`.
"""

import pickletools
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from kvcodec.errors import KVCodecError, brief
from kvcodec.runtime.arrays import Bytes

MAX_BYTES = 4 << 20  # Binary strings, such as NumPy's arrays, are skipped and do not count.
MAX_OBJECTS = 1 << 19
MAX_OPCODES = 1_500_000  # A tensor takes about 37, and a number in a list takes one.
_NEWEST_PROTOCOL = 5
_MAX_MEMO_INDEX = 2**32 - 1  # Larger integers could be chosen so that their hashes collide.
_MAX_LINE_BYTES = 1024  # of a name, or of a number that is written in digits
_REMEDY = "save it again with torch.save's default pickle_protocol, which is 2"

_OPCODES = {opcode.code.encode("latin-1"): opcode for opcode in pickletools.opcodes}
_LITERALS = {"INT", "BININT", "BININT1", "BININT2", "LONG", "LONG1", "LONG4", "FLOAT", "BINFLOAT"}
_LITERALS |= {"BINSTRING", "SHORT_BINSTRING", "SHORT_BINUNICODE", "BINUNICODE", "BINUNICODE8"}
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False}
_BINARY = {"SHORT_BINBYTES": 1, "BINBYTES": 4, "BINBYTES8": 8, "BYTEARRAY8": 8}  # bytes of length
_SHORT_TUPLES = {"EMPTY_TUPLE": 0, "TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}


class Global(NamedTuple):
    """The name of a class or a function."""

    module: str
    name: str


@dataclass(eq=False, repr=False, slots=True)
class Record:
    """A container, or any other object. It may hold itself.

    Attributes:
        maker: the class or function that would make it; None for a tuple, list, set or dict.
        arguments: what that would be called with.
        elements: those of a tuple, list or set.
        items: a dict's keys and values.
        state: what the object's attributes would be set from.
    """

    maker: "Value" = None
    arguments: "Value" = None
    elements: list["Value"] = field(default_factory=list)
    items: list[tuple["Value", "Value"]] = field(default_factory=list)
    state: "Value" = None


Value: TypeAlias = Record | Global | str | int | float | None  # A binary string is None too.


class Pickle(NamedTuple):
    """A parsed pickle, with every class and function that it names."""

    root: Value
    globals: set[Global]
    persistent_ids: list[Record]  # These stand in the tree for what is stored outside the pickle.


_ENCODE = Global("_codecs", "encode")  # Protocol 2 writes a binary string as a call of this.


def parse(data: Bytes) -> Pickle:
    """Parses a pickle of protocol 1 to 5, within the limits above."""
    try:
        return _Machine(_Input(data)).run()
    except KVCodecError:
        raise
    except (ValueError, LookupError) as error:
        raise KVCodecError(f"its pickle is damaged: {brief(str(error))}") from None


class _Input:
    """The pickle's bytes as a file, of which only `MAX_BYTES` may be read."""

    def __init__(self, data: Bytes) -> None:
        self._data, self._at, self._allowance = data.data, 0, MAX_BYTES

    def skip(self, size: int) -> None:
        self._at += size
        if self._at > len(self._data):
            raise ValueError("it is cut short")

    def read(self, size: int) -> bytes:
        self.skip(size)
        self._allowance -= size
        if self._allowance < 0:
            raise KVCodecError(
                f"its pickle is too large: the limit is {MAX_BYTES >> 20} MiB, besides tensors and "
                "arrays; save long lists as tensors"
            )
        return bytes(self._data[self._at - size : self._at])

    def readline(self) -> bytes:
        ahead = bytes(self._data[self._at : self._at + _MAX_LINE_BYTES])
        return self.read(ahead.find(b"\n") + 1)


class _Machine:
    """Pickle's stack machine. It has no loops, so its work is in proportion to what it reads."""

    def __init__(self, source: _Input) -> None:
        self._input = source
        self._stack: list[Value] = []  # what was pushed since the last mark
        self._below_marks: list[list[Value]] = []
        self._memo: dict[int, Value] = {}
        self._globals: set[Global] = set()
        self._persistent_ids: list[Record] = []
        self._objects = 0

    def run(self) -> Pickle:
        for _ in range(MAX_OPCODES):
            if (code := self._input.read(1)) == b".":
                return Pickle(self._stack.pop(), self._globals, self._persistent_ids)
            if not (opcode := _OPCODES.get(code)):
                raise ValueError(f"0x{code.hex()} is no opcode")
            is_encoded = opcode.name == "BINUNICODE" and self._stack[-1:] == [_ENCODE]
            if is_encoded or opcode.name in _BINARY:  # Such a string starts with its length.
                length = self._input.read(4 if is_encoded else _BINARY[opcode.name])
                self._input.skip(int.from_bytes(length, "little"))
                self._stack.append(None)
            elif opcode.name in _LITERALS:
                self._stack.append(self._argument(opcode))
            else:
                self._execute(opcode)
        raise KVCodecError(
            f"its pickle has over {MAX_OPCODES:,} instructions; save long lists as tensors"
        )

    def _argument(self, opcode: pickletools.OpcodeInfo) -> str | int | float:
        assert opcode.arg is not None
        return opcode.arg.reader(self._input)  # type: ignore[arg-type]

    def _execute(self, opcode: pickletools.OpcodeInfo) -> None:
        match name := opcode.name:
            case "PUT" | "BINPUT" | "LONG_BINPUT" | "MEMOIZE":
                index = len(self._memo) if name == "MEMOIZE" else int(self._argument(opcode))
                if not 0 <= index <= _MAX_MEMO_INDEX:
                    raise ValueError("a memo index is out of range")
                self._memo[index] = self._stack[-1]
            case "GET" | "BINGET" | "LONG_BINGET":
                self._stack.append(self._memo[int(self._argument(opcode))])
            case "NONE" | "NEWTRUE" | "NEWFALSE":
                self._stack.append(_CONSTANTS[name])
            case "MARK":
                self._count_object()
                self._below_marks.append(self._stack)
                self._stack = []
            case "EMPTY_TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3":
                self._push(Record(elements=self._pop(_SHORT_TUPLES[name])))
            case "TUPLE" | "LIST" | "FROZENSET":
                self._push(Record(elements=self._pop_to_mark()))
            case "EMPTY_LIST" | "EMPTY_DICT" | "EMPTY_SET":
                self._push(Record())
            case "APPEND" | "APPENDS" | "ADDITEMS":
                elements = self._pop(1) if name == "APPEND" else self._pop_to_mark()
                self._top().elements += elements
            case "SETITEM" | "SETITEMS":
                flat = self._pop(2) if name == "SETITEM" else self._pop_to_mark()
                self._top().items += zip(flat[::2], flat[1::2], strict=True)
            case "GLOBAL":
                self._push_global(*(self._input.readline().decode()[:-1] for _ in range(2)))
            case "STACK_GLOBAL":
                self._push_global(*self._pop(2))
            case "REDUCE" | "NEWOBJ" | "NEWOBJ_EX":
                maker, arguments, *_keywords = self._pop(3 if name == "NEWOBJ_EX" else 2)
                self._push(Record(maker, arguments))
            case "BUILD":
                (state,) = self._pop(1)
                self._top().state = state
            case "BINPERSID":
                self._persistent_ids.append(self._top())
            case "POP":
                self._pop(1)
            case "POP_MARK":
                self._pop_to_mark()
            case "FRAME":  # It only tells a reader how much to buffer.
                self._argument(opcode)
            case "PROTO":
                if (protocol := int(self._argument(opcode))) > _NEWEST_PROTOCOL:
                    raise KVCodecError(f"pickle protocol {protocol} is not known; {_REMEDY}")
            case _:
                raise KVCodecError(
                    f"its pickle uses {name} of protocol {opcode.proto}, which is not read; "
                    f"{_REMEDY}"
                )

    def _count_object(self) -> None:
        self._objects += 1
        if self._objects > MAX_OBJECTS:
            raise KVCodecError(f"its pickle has over {MAX_OBJECTS:,} objects; split it")

    def _push(self, value: Record | Global) -> None:
        self._count_object()
        self._stack.append(value)

    def _push_global(self, *parts: Value) -> None:
        match parts:
            case (str(module), str(name)) if 0 < len(module) + len(name) <= _MAX_LINE_BYTES:
                self._globals.add(Global(module, name))
                self._push(Global(module, name))
            case _:
                raise ValueError("a class has no proper name")

    def _pop(self, count: int) -> list[Value]:
        """Pops values, and returns them in the order in which they were pushed."""
        return [self._stack.pop() for _ in range(count)][::-1]

    def _pop_to_mark(self) -> list[Value]:
        values, self._stack = self._stack, self._below_marks.pop()
        return values

    def _top(self) -> Record:
        if not isinstance(record := self._stack[-1], Record):
            raise ValueError("a container is missing")
        return record

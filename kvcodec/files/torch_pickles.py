"""Finds the tensors in the pickle of a `torch.save` file, without running any of it."""

import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from kvcodec.errors import KVCodecError, brief
from kvcodec.files import pickles
from kvcodec.files.name_matching import MAX_NAME
from kvcodec.files.pickles import Global, Record, Value
from kvcodec.files.regions import Region
from kvcodec.files.zips import Entry
from kvcodec.layout import MAX_NESTING
from kvcodec.runtime.arrays import Bytes
from kvcodec.runtime.inputs import MAX_AXES, is_size, require_few_tensors
from kvcodec.runtime.safetensors_index import DTYPE_SIZES

# A pickle can refer to one list many times, and each time it is walked. A container takes several
# times as long as a number does, so the limit allows for 2**19 containers, or 2**22 numbers.
_MAX_STEPS = 1 << 22
_CONTAINER_STEPS = 7
_MISFIT = "its pickle does not fit its entries: the file is damaged"
_STORAGE_DTYPES = {
    "DoubleStorage": "float64",
    "FloatStorage": "float32",
    "HalfStorage": "float16",
    "BFloat16Storage": "bfloat16",
    "LongStorage": "int64",
    "IntStorage": "int32",
}
# The first argument of these functions is the tensor that has the data.
_WRAPPERS = {
    "_rebuild_parameter",
    "_rebuild_parameter_with_state",
    "_rebuild_device_tensor_from_cpu_tensor",
}
_WITH_ATTRIBUTES = Global("torch._tensor", "_rebuild_from_type_v2")

# Nothing is ever run here, so these lists need not be complete. They keep kvcodec from handing on
# a file that plainly attacks whoever loads it. Protocol 2 has Python 2's names for modules.
_ACTING_MODULES = {"os", "posix", "nt", "subprocess", "commands", "shutil", "runpy", "importlib"}
_ACTING_FUNCTIONS = re.compile(
    r"(builtins|__builtin__)\.(eval|exec|compile|open|__import__)"
    r"|_?io\.open|torch(\.serialization)?\.(load|save)"
)


class Tensor(NamedTuple):
    """A tensor that the pickle would rebuild."""

    region: Region | None  # None for a type or a layout that nothing here reads
    storage: Record | None = None  # the persistent id by which it refers to its entry


class Tree(NamedTuple):
    """What the pickle holds. Names are paths in the saved object, such as "past_key_values.3.0"."""

    tensors: dict[str, Tensor]
    integers: dict[str, int]  # only those under the labels that were asked for
    classes: set[Global]
    storages: dict[Entry, list[Record]]  # every reference to each entry, by a tensor or otherwise


def read(pickle: Bytes, entries: Mapping[str, Entry], integer_labels: set[str]) -> Tree:
    """Finds the tensors, and the integers under these labels.

    `entries` are the zip file's, by their names within its one folder.
    """
    parsed = pickles.parse(pickle)
    for module, name in sorted(parsed.globals):
        if _ACTING_FUNCTIONS.fullmatch(dotted := f"{module}.{name}") or module in _ACTING_MODULES:
            raise KVCodecError(
                f"its pickle needs {brief(dotted)}, which could run code in whoever loads it "
                "without weights_only; save just the tensors, or a DynamicCache"
            )
    tree = Tree(tensors={}, integers={}, classes=parsed.globals, storages={})
    entry_of = {storage: _entry(storage, entries) for storage in parsed.persistent_ids}
    for storage, entry in entry_of.items():
        tree.storages.setdefault(entry, []).append(storage)
    _Walk(tree, entry_of, integer_labels).visit(parsed.root, ())
    return tree


def _entry(storage: Record, entries: Mapping[str, Entry]) -> Entry:
    """Returns the entry that a persistent id refers to, which must have the size that it says."""
    match storage.elements:
        case ["storage", Global(name=kind), str(key), _device, int(count)] if len(key) <= MAX_NAME:
            entry, dtype = entries.get(f"data/{key}"), _STORAGE_DTYPES.get(kind)
            if entry and (not dtype or entry.size == count * DTYPE_SIZES[dtype]):
                return entry
    raise KVCodecError(_MISFIT)


class _Walk:
    """Fills a tree by a depth-first walk. The limit of nesting also bounds its recursion."""

    def __init__(self, tree: Tree, entry_of: dict[Record, Entry], integer_labels: set[str]) -> None:
        self._tree, self._entry_of, self._integer_labels = tree, entry_of, integer_labels
        self._ancestors: set[Record] = set()
        self._steps = 0

    def visit(self, record: Value, path: tuple[str, ...]) -> None:
        self._count(_CONTAINER_STEPS)
        if not isinstance(record, Record) or record in self._ancestors:
            return
        if tensor := self._tensor(record):
            tensors, name = self._tree.tensors, _name(path)
            tensors[f"{name}~{len(tensors)}" if name in tensors else name] = tensor
            require_few_tensors(len(tensors))
            return
        if len(path) >= MAX_NESTING:
            raise KVCodecError(f"its pickle nests {MAX_NESTING} deep or more; flatten it")
        self._ancestors.add(record)
        for key, child in _children(record):
            self._count(1)
            if isinstance(key, Record):
                self.visit(key, (*path, "?"))
            if isinstance(child, Record):
                self.visit(child, (*path, _label(key)))
            elif type(child) is int and isinstance(key, str) and key in self._integer_labels:
                # Joining a long path takes time too.
                self._count(_CONTAINER_STEPS + sum(map(len, path)) // MAX_NAME)
                self._tree.integers[_name((*path, key))] = child
                require_few_tensors(len(self._tree.integers))
        self._ancestors.remove(record)

    def _count(self, steps: int) -> None:
        self._steps += steps
        if self._steps > _MAX_STEPS:
            raise KVCodecError(
                "its pickle has too many objects, counting each as often as it is referred to; "
                "split it"
            )

    def _tensor(self, record: Record) -> Tensor | None:
        """Returns the tensor that a record would build, or None if it builds something else."""
        maker, arguments = record.maker, _elements(record.arguments)
        if maker == _WITH_ATTRIBUTES and len(arguments) == 4:
            maker, arguments = arguments[0], _elements(arguments[2])
        match maker, arguments:
            case Global("torch._utils", name), [Record() as inner, *_] if name in _WRAPPERS:
                maker, arguments = inner.maker, _elements(inner.arguments)
        match maker:
            case Global("torch._utils", name) if name.startswith("_rebuild_"):
                return self._strided(name, arguments)
        return None

    def _strided(self, function: str, arguments: list[Value]) -> Tensor:
        """Reads the arguments of one of torch's `_rebuild_` functions.

        Between the strides and the type come `requires_grad` and the hooks. One more argument
        would hold flags that change what the bytes mean, such as negation.
        """
        match function, arguments:
            case "_rebuild_tensor_v2", [Record() as storage, offset, shape, stride, _, _]:
                kind = storage.elements[1] if storage in self._entry_of else None
                dtype = _STORAGE_DTYPES.get(kind.name) if isinstance(kind, Global) else None
            case "_rebuild_tensor_v3", [Record() as storage, offset, shape, stride, _, _, kind]:
                dtype = kind.name if isinstance(kind, Global) else None
            case _:
                return Tensor(None)
        entry, lengths, strides = self._entry_of.get(storage), _sizes(shape), _sizes(stride)
        if not entry or not is_size(offset) or len(lengths) != len(strides):
            raise KVCodecError(_MISFIT)
        if dtype not in DTYPE_SIZES:
            return Tensor(None)
        item = DTYPE_SIZES[dtype]
        region = Region(offset * item, lengths, tuple(n * item for n in strides), dtype)
        if not region.nbytes:
            return Tensor(region._replace(offset=0), storage)
        region = region.within(entry.size)
        return Tensor(region._replace(offset=entry.offset + region.offset), storage)


def _elements(value: Value) -> list[Value]:
    return value.elements if isinstance(value, Record) else []


def _sizes(value: Value) -> tuple[int, ...]:
    elements = _elements(value)
    if len(elements) > MAX_AXES or not all(map(is_size, elements)):
        raise KVCodecError(_MISFIT)
    return tuple(size for size in elements if isinstance(size, int))


def _children(record: Record) -> Iterator[tuple[Value, Value]]:
    """Yields what a record holds, by key, index or attribute.

    A model's output has each tensor as an item, an attribute and an argument, so the first of these
    that a record has is taken to be all of it. A named tuple has only its arguments.
    """
    state = record.state
    if record.items or record.elements:
        yield from record.items
        yield from enumerate(record.elements)
    elif isinstance(state, Record) and state.items:
        yield from state.items
    elif state is not None:
        yield "state", state
    else:
        yield from enumerate(_elements(record.arguments))


def _label(key: Value) -> str:
    """Spells a key for a path. A short tuple such as `(3, "keys")` becomes "3.keys"."""
    parts = key.elements[:4] if isinstance(key, Record) else [key]
    return ".".join(
        part[:MAX_NAME] if isinstance(part, str) else str(part) if is_size(part) else "?"
        for part in parts
    )


def _name(path: tuple[str, ...]) -> str:
    return ".".join(path)[-MAX_NAME:]

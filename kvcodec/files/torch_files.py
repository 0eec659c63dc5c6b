"""Caches that `torch.save` wrote.

The pickle is only read, by `weights_only`, to learn where the tensors lie. It is restored as it
was, so transformers is not needed, and its version does not matter.
"""

import pickletools
import re
import warnings
from collections.abc import Iterator
from typing import Any, BinaryIO

from kvcodec.arrays import Bytes
from kvcodec.errors import KVCodecError, brief, whole_number
from kvcodec.files import named
from kvcodec.files.contents import Contents, Hints, Layer
from kvcodec.files.reading import require_few_tensors, require_small_index
from kvcodec.files.regions import FLOAT_SIZES, INTEGER_SIZES, Region
from kvcodec.files.zips import Entry
from kvcodec.layout import MAX_NESTING, MAX_START, one_if_alike

_MAX_PICKLE_BYTES = 4 << 20
_MAX_NODES = 1 << 19  # a pickle can refer to one list many times
_MAX_NAME = 1024
_MAX_REUSE = 256  # how many bytes of tensors a byte of the file may serve, as in an expanded batch
_CACHES = "transformers.cache_utils"
_SEEN = "cumulative_length"
_PLAIN_LAYER = re.compile(r"((Dynamic|Static)(SlidingWindow)?|Dummy)Layer")
_PLAIN = {"collections OrderedDict", "_codecs encode", "__builtin__ set", "builtins set"}


class _StandIn:
    """Takes the attributes of one of transformers' classes, and runs none of its code."""


def pickle_of(entries: list[Entry]) -> Entry | None:
    return next((entry for entry in entries if entry.name.partition("/")[2] == "data.pkl"), None)


def read(
    file: BinaryIO, data: Bytes, entries: list[Entry], pickle: Entry, hints: Hints
) -> Contents:
    require_small_index("pickle", pickle.size, _MAX_PICKLE_BYTES)
    by_name = {entry.name.partition("/")[2]: entry for entry in entries}
    if (order := by_name.get("byteorder")) and data[order.offset] != ord("l"):
        raise KVCodecError("a big-endian machine saved it; load it with torch and save it again")
    classes = _cache_classes(data[pickle.offset : pickle.offset + pickle.size].tobytes())
    stored = [entry for name, entry in by_name.items() if name.startswith("data/")]
    tensors, counts = _load(file, classes, stored, len(data))
    contents, sources = named.read("torch.save", data, tensors, {}, hints)
    if sum(part.nbytes for each in contents.layers for part in each.keys) > _MAX_REUSE * len(data):
        raise KVCodecError(f"its tensors claim over {_MAX_REUSE} times the bytes that it has")
    for name in sorted(name.rpartition(".")[2] for name in classes):
        if "Quant" in name or (name.endswith("Layer") and not _PLAIN_LAYER.fullmatch(name)):
            contents.caveat = f"a {brief(name)} has more to it than keys and values"
    starts = []
    for index, (layer, match) in enumerate(zip(contents.layers, sources, strict=True)):
        # A sliding window holds fewer tokens than it has seen, and a static layer more.
        name, rows = match.keys.removesuffix("keys") + _SEEN, layer.keys[0].tokens
        seen = region.integer(data) if (region := tensors.get(name)) else counts.get(name, rows)
        seen = counts.get(f"{name}_int", seen)  # a static window's tensor stops counting
        if whole_number(brief(name), seen, 0, MAX_START) < rows:
            keys, values = (tuple(part.rows(0, seen) for part in each or ()) for each in layer)
            contents.layers[index], contents.stacks = Layer(keys, values or None), []
        starts.append(max(seen - rows, 0))
    contents.attributes = contents.attributes._replace(start=one_if_alike(starts))
    return contents


def _cache_classes(pickle: bytes) -> set[str]:
    """Those of transformers that it names. Any but torch's own and the plainest is refused."""
    try:
        found = {str(text) for op, text, _ in pickletools.genops(pickle) if op.name == "GLOBAL"}
    except (ValueError, OverflowError, MemoryError) as error:
        raise KVCodecError(f"its pickle is damaged: {brief(str(error))}") from None
    ours = {name for name in found if name.startswith(f"{_CACHES} ")}
    for name in sorted(found - ours - _PLAIN):
        if name.replace(" ", ".").partition(".")[0] != "torch":
            raise KVCodecError(
                f"its pickle needs {brief(name.replace(' ', '.'))}, which could run code; "
                "save just the tensors, or a DynamicCache"
            )
    return {name.replace(" ", ".") for name in ours}


def _load(
    file: BinaryIO, classes: set[str], stored: list[Entry], size: int
) -> tuple[named.Tensors, dict[str, int]]:
    """The tensors and the integers, by their paths."""
    import torch

    storages = []

    def keep(storage: Any, _device: str) -> Any:
        storages.append(storage)
        return storage

    stand_ins: Any = [(_StandIn, name) for name in classes]
    try:
        with torch.serialization.safe_globals(stand_ins), warnings.catch_warnings(action="ignore"):
            # Mapped, so no tensor is read. By its descriptor, since torch goes by a name's suffix.
            tree = torch.load(f"/dev/fd/{file.fileno()}", keep, weights_only=True, mmap=True)
    except Exception as error:  # a damaged pickle can raise anything
        reason = str(error).rpartition("WeightsUnpickler error:")[2].strip()
        raise KVCodecError(f"torch cannot load it with weights_only: {brief(reason)}") from None
    spans = {(storage.data_ptr(), storage.nbytes()) for storage in storages if storage.nbytes()}
    places = {(entry.offset, entry.size) for entry in stored if entry.size}
    base = min(spans, default=[0])[0] - min(places, default=[0])[0]
    if {(address - base, nbytes) for address, nbytes in spans} != places:
        raise KVCodecError("its pickle does not fit its entries: the file is damaged")

    def region(x: Any) -> Region | None:
        dtype = str(x.dtype).removeprefix("torch.")
        if x.layout != torch.strided or x.is_nested or x.is_neg() or not x.is_cpu:
            return None
        storage = x.untyped_storage()
        in_file = (storage.data_ptr(), storage.nbytes()) in spans or not x.numel()
        if not in_file or dtype not in FLOAT_SIZES | INTEGER_SIZES:
            return None
        strides = tuple(stride * x.itemsize for stride in x.stride())
        offset = x.data_ptr() - base if x.numel() else 0
        return Region(offset, tuple(x.shape), strides, dtype).within(size)

    tensors, counts = {}, {}
    for name, leaf in _leaves(tree):
        if isinstance(leaf, torch.Tensor):
            tensors[name] = region(leaf)
            require_few_tensors(len(tensors))
        elif type(leaf) is int:
            counts[name] = leaf
    return tensors, counts


def _leaves(tree: Any) -> Iterator[tuple[str, Any]]:
    waiting, nodes = [("", tree, 0)], 0
    while waiting:
        name, node, depth = waiting.pop()
        if isinstance(node, _StandIn) or type(node).__module__ == _CACHES:
            node = vars(node)
        if not isinstance(node, dict | list | tuple):
            yield name, node
            continue
        if (nodes := nodes + len(node)) > _MAX_NODES or depth >= MAX_NESTING:
            raise KVCodecError(f"it has over {_MAX_NODES:,} objects, or nests {MAX_NESTING} deep")
        children = list(node.items() if isinstance(node, dict) else enumerate(node))
        for key, child in reversed(children):
            if not isinstance(child, int | float | str | None) or key in (_SEEN, f"{_SEEN}_int"):
                label = key[:_MAX_NAME] if isinstance(key, str) else f"{hash(key)}"
                waiting.append((f"{name}.{label}" if name else label, child, depth + 1))

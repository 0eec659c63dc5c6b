"""mlx-lm's prompt caches: safetensors files with each layer's state as `N.0`, `N.1` and so on.

Up to 0.31, the arrays are trimmed, and the metadata has `0.N.M` for a layer's counters, `1.` for
the user's entries and `2.N` for its class. From 0.32, arrays keep their unused rows, the counters
are tensors after them, and the metadata has `0.` for the user's entries and `1.N` for the class.
"""

from collections.abc import Mapping
from itertools import count, takewhile
from typing import NamedTuple

from kvcodec.errors import KVCodecError, brief, whole_number
from kvcodec.files.contents import Contents, Layer
from kvcodec.files.regions import FLOAT_SIZES, Region
from kvcodec.files.tensor_dicts import Tensors
from kvcodec.layout import MAX_START
from kvcodec.rope.layers import MAX_LAYERS, one_if_alike
from kvcodec.runtime.arrays import Bytes

# The counters of the classes that hold plain keys and values: up to 0.31, and from 0.32.
_COUNTERS = {
    "KVCache": ((), ("offset",)),
    "ConcatenateKVCache": ((), ()),
    "RotatingKVCache": (("keep", "size", "offset", "next"), ("offset", "keep", "size", "next")),
    "ChunkedKVCache": (("size", "start"), ("offset", "size", "start")),
}


class Classes(NamedTuple):
    names: list[str]
    is_new: bool


def classes(strings: Mapping[str, str]) -> Classes | None:
    """Each layer's, if this is mlx-lm's metadata."""
    for prefix in (2, 1):
        each = (strings.get(f"{prefix}.{layer}", "") for layer in count())
        if (names := list(takewhile(bool, each))) and "Cache" in names[0]:
            return Classes(names, prefix == 1)
    return None


def read(data: Bytes, tensors: Tensors, strings: Mapping[str, str], found: Classes) -> Contents:
    def counter(layer: int, index: int) -> int:
        text, region = strings.get(f"0.{layer}.{index}", ""), tensors.get(f"{layer}.{index + 2}")
        if found.is_new and region:
            return whole_number("a layer's counter", region.integer(data), 0, MAX_START)
        if found.is_new or not (text.isascii() and text.isdigit() and len(text) < 15):
            raise KVCodecError(f"a counter of layer {layer} is missing from this mlx-lm cache")
        return int(text)

    whole_number("the number of layers", len(found.names), 1, MAX_LAYERS)
    contents = Contents("mlx-lm", data, [], "'0.0' and '0.1' etc. as [batch, heads, tokens, dim]")
    starts = []
    for layer, name in enumerate(found.names):
        keys, values = (tensors.get(f"{layer}.{kind}") for kind in (0, 1))
        if name not in _COUNTERS or not (keys and values and _is_plain(keys) and _is_plain(values)):
            contents.caveat = f"layer {layer} is a {brief(name)} without plain keys and values"
            continue
        names = _COUNTERS[name][found.is_new]
        counters = {each: counter(layer, index) for index, each in enumerate(names)}
        start, runs, has_gap = _order(counters, keys.tokens)
        if has_gap and not contents.caveat:
            contents.caveat = "its windows have dropped tokens after the first few"
        key_parts, value_parts = (tuple(x.rows(*run) for run in runs) for x in (keys, values))
        contents.layers.append(Layer(key_parts, value_parts if values.shape[-1] else None))
        starts.append(start)
    if not starts:
        return contents.without_cache(contents.caveat)
    own = "0." if found.is_new else "1."
    contents.attributes = contents.attributes._replace(
        start=one_if_alike(starts),
        metadata={key[2:]: text for key, text in sorted(strings.items()) if key.startswith(own)},
    )
    return contents


def _is_plain(region: Region) -> bool:
    return region.dtype in FLOAT_SIZES and len(region.shape) == 4


def _order(counters: dict[str, int], rows: int) -> tuple[int, list[tuple[int, int]], bool]:
    """The first position, the runs of rows in use from the oldest on, and whether they skip any."""
    start = counters.get("start", 0)
    seen = counters.get("offset", start + rows)
    if "next" not in counters or seen <= rows:
        return start, [(0, min(seen - start, rows))], False
    keep, newest = min(counters["keep"], rows), counters["next"]
    runs = [(0, keep), (max(newest, keep), rows), (keep, newest)]
    # With the first tokens kept, it starts at 0, so that those get the finer step of sinks.
    return (
        0 if keep else seen - rows,
        [run for run in runs if run[0] < run[1]] or [(0, 0)],
        keep > 0,
    )

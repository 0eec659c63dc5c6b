"""mlx-lm's prompt caches: safetensors files with each layer's state as `N.0`, `N.1` and so on.

Up to 0.31, the arrays are trimmed, and the metadata has `0.N.M` for a layer's counters, `1.` for
the user's entries and `2.N` for its class. From 0.32, arrays keep their unused rows, the counters
are tensors after them, and the metadata has `0.` for the user's entries and `1.N` for the class.
"""

from itertools import count, takewhile

from kvcodec.errors import KVCodecError, brief, whole_number
from kvcodec.files.contents import Contents, Layer
from kvcodec.files.regions import FLOAT_TYPES, Region
from kvcodec.files.tensor_dicts import Metadata, Tensors
from kvcodec.layout import MAX_START
from kvcodec.rope.layers import MAX_LAYERS
from kvcodec.runtime.arrays import Bytes

# The counters of the classes that hold plain keys and values: up to 0.31, and from 0.32.
_COUNTERS = {
    "KVCache": ((), ("offset",)),
    "ConcatenateKVCache": ((), ()),
    "RotatingKVCache": (("keep", "size", "offset", "next"), ("offset", "keep", "size", "next")),
    "ChunkedKVCache": (("size", "start"), ("offset", "size", "start")),
}
_MAX_DIGITS = len(str(MAX_START)) - 1  # A counter with no more is a valid position.


def read(data: Bytes, tensors: Tensors, metadata: Metadata) -> Contents | None:
    """Reads the cache in a safetensors file. It returns None if mlx-lm did not write that."""
    is_new = "Cache" not in metadata.get("2.0", "")
    users, class_names = ("0.", "1.") if is_new else ("1.", "2.")
    classes = list(takewhile(bool, (metadata.get(f"{class_names}{n}", "") for n in count())))
    if not classes or "Cache" not in classes[0]:
        return None

    def counter(layer: int, index: int) -> int:
        text, region = metadata.get(f"0.{layer}.{index}", ""), tensors.get(f"{layer}.{index + 2}")
        if is_new and region:
            return whole_number("a layer's counter", region.integer(data), 0, MAX_START)
        if is_new or not (text.isascii() and text.isdigit() and len(text) <= _MAX_DIGITS):
            raise KVCodecError(f"a counter of layer {layer} is missing from this mlx-lm cache")
        return int(text)

    whole_number("the number of layers", len(classes), 1, MAX_LAYERS)
    contents = Contents("mlx-lm", data, "'0.0' and '0.1' etc. as [batch, heads, tokens, dim]")
    starts = []
    for layer, name in enumerate(classes):
        keys, values = tensors.get(f"{layer}.0"), tensors.get(f"{layer}.1")
        if name not in _COUNTERS or not (keys and values and _is_array(keys) and _is_array(values)):
            contents.caveat = f"layer {layer} is a {brief(name)} without plain keys and values"
            continue
        old, new = _COUNTERS[name]
        counters = {each: counter(layer, i) for i, each in enumerate(new if is_new else old)}
        start, runs, has_gap = _rows_in_use(counters, keys.tokens)
        if has_gap and not contents.caveat:
            contents.caveat = "its windows have dropped tokens after the first few"
        used = Layer.of(keys, values).rows(runs)
        contents.layers.append(used if values.shape[-1] else Layer(used.keys))
        starts.append(start)
    if not starts:
        return contents.without_cache(contents.caveat)
    own = (key for key in sorted(metadata) if key.startswith(users))
    contents.attributes.metadata.update((key.removeprefix(users), metadata[key]) for key in own)
    contents.set_starts(starts)
    return contents


def _is_array(region: Region) -> bool:
    return region.dtype in FLOAT_TYPES and len(region.shape) == 4


def _rows_in_use(counters: dict[str, int], rows: int) -> tuple[int, list[tuple[int, int]], bool]:
    """Returns the first position, the runs of rows from the oldest on, and whether they have a gap.

    A rotating layer keeps its first `keep` rows. The others are a ring, whose oldest is `next`.
    """
    start = counters.get("start", 0)
    seen = counters.get("offset", start + rows)
    if "next" not in counters or seen <= rows:
        return start, [(0, min(seen - start, rows))], False
    keep, oldest = min(counters["keep"], rows), counters["next"]
    runs = [(0, keep), (max(oldest, keep), rows), (keep, oldest)]
    runs = [(first, end) for first, end in runs if first < end] or [(0, 0)]
    # With the first tokens kept, it starts at 0, so that those get the finer step of sinks.
    return (0, runs, True) if keep else (seen - rows, runs, False)

"""Decodes a .kvc of any size a part at a time, in bounded memory."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from kvcodec.arrays import ITEM_SIZES
from kvcodec.codec import decompress
from kvcodec.container import Container, Header
from kvcodec.layout import ArrayLayout
from kvcodec.threads import Progress

_WINDOW_BYTES = 32 << 20
_FEWEST_TOKENS = 256  # a coder's block; a shorter window would decode all of it anyway


class Window(NamedTuple):
    array: ArrayLayout
    first: int  # counted from the array's own first token
    rows: Any  # a tensor `[..., tokens, dim]`


def windows(
    data: Any,
    *,
    tokens: tuple[int, int] | None = None,
    progress: Progress | None = None,
    **options: Any,
) -> Iterator[Window]:
    """Every selected row once. `options` are those of `decompress`."""
    header = Container(data).header
    layout, cuts = header.layout, list(_cuts(header, *(tokens or (0, header.layout.tokens))))
    arrays = {(array.layer, array.kind): array for array in layout.arrays}
    for done, (span, layers) in enumerate(cuts, 1):
        cache = decompress(data, tokens=span, layers=layers, **options)
        for part in cache.layout().arrays:
            array = arrays[layers[part.layer], part.kind]
            yield Window(array, part.start - array.start, cache.array(part))
        if progress:
            progress(done, len(cuts))


def _cuts(header: Header, t0: int, t1: int) -> Iterator[tuple[tuple[int, int], list[int]]]:
    """Token ranges, each with some of the layers that hold it."""
    layout = header.layout
    token_bytes = [0] * len(layout.keys)
    alike = defaultdict(list)
    for array in layout.arrays:
        token_bytes[array.layer] += array.heads * array.dim * ITEM_SIZES[array.dtype]
        if array.kind == "keys":
            alike[array.start - layout.origin, array.tokens].append(array.layer)
    for (first, count), layers in alike.items():
        widest = max(token_bytes[layer] for layer in layers)
        fewest = len(layers) if header.transform else 1  # a profile predicts from earlier layers
        # Whole pieces where they fit, since a piece's checksum is computed whenever it is read.
        whole = fewest * widest * header.piece_tokens <= _WINDOW_BYTES
        unit = header.piece_tokens if whole else _FEWEST_TOKENS
        span = max(_WINDOW_BYTES // (len(layers) * widest * unit), 1) * unit
        together = max(_WINDOW_BYTES // (widest * min(span, count or 1)), fewest)
        for start in range(first, first + count, span):
            low, high = max(start, t0), min(start + span, first + count, t1)
            for i in range(0, len(layers), together) if low < high else ():
                yield (low, high), layers[i : i + together]

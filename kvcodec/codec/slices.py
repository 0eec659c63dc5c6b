"""Cuts a decode into slices that share no piece, so that each tile is decoded just once.

A decoder works on whole tiles, whatever tokens are asked of it. A piece is a whole number of tiles,
counted from its array's first token in its chunk. So layers that start at different positions are
cut at different places.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from kvcodec.codec.parts import parts_of
from kvcodec.container import Container, Header
from kvcodec.container.selection import Selection


class Slice(NamedTuple):
    """The arguments of one call of `decompress`."""

    chunks: list[Container]
    tokens: tuple[int, int]
    layers: list[int]


def slices(whole: Selection, firsts: Sequence[int], max_values: int) -> Iterator[Slice]:
    """Yields slices that cover each layer from its position in `firsts` on, in order.

    A slice may begin before that position. It has at most `max_values`, unless one piece has more.
    """
    for part, _ in parts_of(whole):
        alike: dict[tuple[int, ...], list[int]] = defaultdict(list)
        for layer in part.layers:
            alike[_piece_edges(part.headers, layer)].append(layer)
        for edges, layers in alike.items():
            yield from _slices_of_alike(part, edges, layers, firsts, max_values)


def _piece_edges(headers: Sequence[Header], layer: int) -> tuple[int, ...]:
    """Returns the position at which each of a layer's pieces begins, and then the layer's end."""
    edges: list[int] = []
    for header in headers:
        start = header.layout.attributes.start
        start = start[layer] if isinstance(start, list) else start
        end = start + header.layout.keys[layer].shape[-2]
        edges += range(start, end, header.piece_tokens)
    return (*edges, end)


def _slices_of_alike(
    part: Selection, edges: Sequence[int], layers: list[int], firsts: Sequence[int], max_values: int
) -> Iterator[Slice]:
    """Cuts up layers whose pieces have the same edges."""
    width = 2 * max(array.heads * array.dim for array in part.arrays)  # a token's keys and values
    # The layers of a mixed block share its basis, and a profile predicts each from those before it.
    are_coupled = any(header.transform for header in part.headers)
    begin, origin = edges[0], part.whole.start
    for index, end in enumerate(edges[1:], 1):
        wanted = [layer for layer in layers if firsts[layer] < end]
        if not wanted:
            begin = end
            continue
        has_more = index + 1 < len(edges)
        if has_more and len(layers) * width * (edges[index + 1] - begin) <= max_values:
            continue
        together = len(wanted) if are_coupled else max(max_values // (width * (end - begin)), 1)
        for first in range(0, len(wanted), together):
            tokens = begin - origin, end - origin
            yield Slice(part.containers, tokens, wanted[first : first + together])
        begin = end

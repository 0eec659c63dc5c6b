"""Decodes a .kvc of any size a part at a time, in bounded memory."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from typing import TYPE_CHECKING, Any, NamedTuple

from kvcodec.codec.calls import decompress, plan
from kvcodec.coding.protocols import ModelTransform
from kvcodec.container import Container, Header
from kvcodec.layout import ArrayLayout
from kvcodec.runtime.arrays import ITEM_SIZES, Buffer
from kvcodec.runtime.mappings import release_mapped_memory
from kvcodec.runtime.threads import Progress

if TYPE_CHECKING:
    import torch

_SECTION_BYTES = 32 << 20
_MIN_TOKENS = 256  # a coder's block; a shorter section would decode all of it anyway


class Section(NamedTuple):
    """Some consecutive tokens of one array, decoded."""

    array: ArrayLayout
    first: int  # counted from the array's own first token
    rows: "torch.Tensor"  # `[..., tokens, dim]`


class _Cut(NamedTuple):
    """What is decoded at once."""

    tokens: tuple[int, int]
    layers: list[int]


def sections(
    data: Buffer,
    *,
    tokens: tuple[int, int] | None = None,
    progress: Progress | None = None,
    **options: Any,
) -> Iterator[Section]:
    """Yields every selected row once. `options` are those of `decompress`."""
    stored = _without_metadata(data)
    cuts = list(_cuts(stored.header, tokens))
    arrays = {(array.layer, array.kind): array for array in stored.header.layout.arrays}
    for done, cut in enumerate(cuts, 1):
        cache = decompress(stored, **cut._asdict(), **options)
        for part in cache.layout().arrays:
            if part.tokens:
                array = arrays[cut.layers[part.layer], part.kind]
                yield Section(array, part.start - array.start, cache.array(part))
        if progress:
            progress(done, len(cuts))


def require_decodable(
    data: Buffer, *, tokens: tuple[int, int] | None = None, profile: ModelTransform | None = None
) -> None:
    """Refuses a wrong profile, and pieces that are too small for the values that they claim.

    Only the coder knows how small a piece can be, so each section's decode is planned, but not run.
    """
    stored = _without_metadata(data)
    for cut in chain([_Cut((0, 0), [0])], _cuts(stored.header, tokens)):  # even with no tokens
        plan(stored, device="cpu", profile=profile, verify=False, **cut._asdict())
        release_mapped_memory()


def _without_metadata(data: Buffer) -> Container:
    """Drops the metadata, which can have megabytes, and would be copied for every section."""
    stored = Container(data)
    layout = stored.header.layout
    if layout.attributes.metadata:
        layout = replace(layout, attributes=layout.attributes._replace(metadata={}))
        stored.header = replace(stored.header, layout=layout)
    return stored


def _cuts(header: Header, tokens: tuple[int, int] | None) -> Iterator[_Cut]:
    layout = header.layout
    t0, t1 = tokens or (0, layout.tokens)
    token_bytes = [0] * len(layout.keys)
    alike = defaultdict(list)
    for array in layout.arrays:
        token_bytes[array.layer] += array.heads * array.dim * ITEM_SIZES[array.dtype]
        if array.kind == "keys" and array.tokens:
            alike[array.start - layout.start, array.tokens].append(array.layer)

    # Small layers share a section whatever tokens they hold, since each section has a fixed cost.
    small: list[int] = []
    room = _SECTION_BYTES
    for (first, count), layers in alike.items():
        widest = max(token_bytes[layer] for layer in layers)
        size = len(layers) * widest * count
        if size > _SECTION_BYTES:
            yield from _cuts_of_alike(header, layers, widest, range(first, first + count), t0, t1)
            continue
        if size > room:
            yield _Cut((t0, t1), small)
            small, room = [], _SECTION_BYTES
        small, room = small + layers, room - size
    if small:
        yield _Cut((t0, t1), small)


def _cuts_of_alike(
    header: Header, layers: list[int], widest: int, held: range, t0: int, t1: int
) -> Iterator[_Cut]:
    """Cuts up layers that all hold the same tokens, which have at most `widest` bytes each."""
    min_layers = len(layers) if header.couples_arrays else 1  # layers in one section
    # Whole pieces where they fit, since a piece's checksum is computed whenever it is read.
    whole = min_layers * widest * header.piece_tokens <= _SECTION_BYTES
    unit = header.piece_tokens if whole else _MIN_TOKENS
    length = max(_SECTION_BYTES // (len(layers) * widest * unit), 1) * unit
    together = max(_SECTION_BYTES // (widest * min(length, len(held))), min_layers)
    first, end = max(held.start, t0), min(held.stop, t1)
    if first < end:
        for start in range(first - (first - held.start) % length, end, length):
            for i in range(0, len(layers), together):
                yield _Cut((max(start, first), min(start + length, end)), layers[i : i + together])

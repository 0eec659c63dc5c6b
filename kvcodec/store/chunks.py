"""Cuts a cache into chunks, and decodes stored ones."""

import copy
import logging
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from kvcodec.cache import KVCache
from kvcodec.container import Container
from kvcodec.container.selection import Selection
from kvcodec.errors import DamagedDataError, KVCodecError, damaged
from kvcodec.layout import Layout
from kvcodec.rope.layers import each_layer
from kvcodec.store.entry import Entry
from kvcodec.store.stack import Found, Stack

Result = TypeVar("Result")
_log = logging.getLogger("kvcodec.store")


class Signature(NamedTuple):
    """What the entries of one prefix must agree in, for each array, to be joined in one cache."""

    shapes: list[tuple[int, str, int, int]]  # layer, kind, heads, dim
    types: list[tuple[str, float | None]]  # dtype, fp8 scale


def cut(cache: KVCache, t0: int, t1: int, layers: Sequence[int], paged: bool = False) -> KVCache:
    """A view of positions `[t0, t1)` of some layers. Only the first chunk takes the metadata."""
    count = len(cache.keys)
    starts = each_layer(cache.start, count)

    def rows(arrays: Any) -> Any:
        if arrays is None or paged:
            return arrays
        spans = ((arrays[i], slice(t0 - starts[i], t1 - starts[i])) for i in layers)
        return [None if array is None else array[..., span, :] for array, span in spans]

    def chosen(value: Any) -> Any:
        return [value[layer] for layer in layers] if isinstance(value, list) else value

    view = copy.copy(cache)  # `compress` checks it, so a constructor need not
    view.keys, view.values, view.rope = rows(cache.keys), rows(cache.values), chosen(cache.rope)
    view.key_scale, view.value_scale = chosen(cache.key_scale), chosen(cache.value_scale)
    view.start, view.metadata = t0, {} if t0 else cache.metadata
    return view


def signature_of(layout: Layout, layers: Sequence[int] | None = None) -> Signature:
    """With `layers`, the signature of a cache that has only those."""
    chosen = range(len(layout.keys)) if layers is None else layers
    rank = {layer: index for index, layer in enumerate(chosen)}
    arrays = [array for array in layout.arrays if array.layer in rank]
    return Signature(
        shapes=[(rank[array.layer], array.kind, array.heads, array.dim) for array in arrays],
        types=[(array.dtype, array.scale) for array in arrays],
    )


def chunk_in(entry: Entry, start: int, tokens: int) -> Container:
    """The entry's .kvc. It is damaged unless it has `tokens` positions from `start` on."""
    stored = entry.container
    if not stored or (stored.header.layout.start, stored.header.layout.tokens) != (start, tokens):
        raise damaged("it holds other positions than its key stands for")
    return stored


def decode_leading(
    stack: Stack,
    found: list[Found],
    positions: range,
    decode: Callable[[list[Container]], Result],
) -> Result | None:
    """Decodes chunks that are to start at `positions`. Cuts `found` short at one that cannot serve.

    Such chunks are rare, since their checksums are right. So they are looked for only after a
    failure, which is raised if there is none: it is then the caller's, or the machine's.
    """
    while found:
        try:
            pairs = zip(found, positions, strict=False)
            return decode([chunk_in(each.entry, start, positions.step) for each, start in pairs])
        except KVCodecError:
            usable = _count_usable(stack, found, positions)
            if usable == len(found):
                raise
            del found[usable:]
    return None


def _count_usable(stack: Stack, found: list[Found], positions: range) -> int:
    """Counts the leading chunks that decode together, and discards all that are damaged."""
    usable: list[Container] = []
    for index, (each, start) in enumerate(zip(found, positions, strict=False)):
        try:
            stored = chunk_in(each.entry, start, positions.step)
            if fault := each.entry.decoding_fault():
                raise fault
            if len(usable) < index:  # the hit has already ended
                continue
            if not usable or _can_follow(usable[-1], stored):
                usable.append(stored)
            else:
                stack.suspect(each.key)
                _log.warning(
                    "the chunk at token %d differs from those before it in dtype or fp8 scale, "
                    "so the hit ends there",
                    start,
                )
        except DamagedDataError as error:
            stack.discard(each, error)
    return len(usable)


def _can_follow(earlier: Container, later: Container) -> bool:
    """Another dtype or scale is a sound writer's choice. Any other difference is damage."""
    first, second = signature_of(earlier.header.layout), signature_of(later.header.layout)
    if first.shapes == second.shapes and first.types != second.types:
        return False
    try:
        Selection([earlier, later], None, None)
    except KVCodecError as error:
        raise damaged(f"it does not fit the chunk before it ({error})") from None
    return True

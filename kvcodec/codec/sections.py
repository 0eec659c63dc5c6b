"""Decodes a .kvc of any size a part at a time, in bounded memory."""

import contextlib
import contextvars
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

import numpy as np

from kvcodec.cache import keys_and_values
from kvcodec.codec.planning import Plan
from kvcodec.coding.destinations import new_tensor
from kvcodec.coding.options import DecodingOptions
from kvcodec.coding.protocols import ModelTransform
from kvcodec.container import Container, Header
from kvcodec.container.selection import Selection
from kvcodec.layout import ArrayLayout, Layout
from kvcodec.runtime.arithmetic import ceil_div, round_up
from kvcodec.runtime.arrays import ITEM_SIZES, Array, Buffer, dtype_name, resolve_device
from kvcodec.runtime.host_arrays import NUMPY_TYPES
from kvcodec.runtime.mappings import release_mapped_memory
from kvcodec.runtime.threads import Progress, in_order, thread_count

_SECTION_BYTES = 32 << 20  # of all that are decoded at the same time
_MIN_TOKENS = 256  # a coder's block; a shorter section would decode all of it anyway
# Some workers decode while others pass their rows on. With more, the parts would get too small.
_MAX_WORKERS = 4
_CACHE_LINE_BYTES = 64


class Section(NamedTuple):
    """Some consecutive tokens of one array, decoded."""

    array: ArrayLayout
    first: int  # counted from the array's own first token
    rows: Array  # `[..., tokens, dim]`; on the CPU a NumPy array, if its type is in NUMPY_TYPES


class _Cut(NamedTuple):
    """What is decoded at once."""

    tokens: tuple[int, int]
    layers: list[int]


class _Room(threading.local):
    """A worker's memory for decoded rows. New memory would cost a page fault for every page."""

    def __init__(self) -> None:
        self._buffer = np.empty(0, np.uint8)

    def arrays_for(self, layout: Layout, device: str) -> dict[str, Array]:
        """Returns an empty array for each name. They take the place of those before."""
        on_host = [each for each in layout.arrays if device == "cpu" and each.dtype in NUMPY_TYPES]
        size = sum(each.nbytes + _CACHE_LINE_BYTES for each in on_host)
        if size > len(self._buffer):
            self._buffer = np.empty(size, np.uint8)
        arrays: dict[str, Array] = {}
        at = -self._buffer.ctypes.data % _CACHE_LINE_BYTES
        for each in on_host:
            own = self._buffer[at : at + each.nbytes]
            arrays[each.name] = own.view(NUMPY_TYPES[each.dtype]).reshape(each.shape)
            at += round_up(each.nbytes, _CACHE_LINE_BYTES)
        for each in layout.arrays:
            if each.name not in arrays:
                arrays[each.name] = new_tensor(each.shape, each.dtype, device)
        return arrays


def decode_sections(
    data: Buffer,
    take: Callable[[Section], None],
    *,
    tokens: tuple[int, int] | None = None,
    dtype: object = None,
    profile: ModelTransform | None = None,
    device: object = "cpu",
    threads: int | None = None,
    progress: Progress | None = None,
    in_turn: bool = False,
) -> None:
    """Hands every selected row to `take` once. The options are those of `decompress`.

    Several threads may call `take` at once, in any order. With `in_turn`, one does, and always in
    the same order. The rows last only for that call.
    """
    stored, place, threads = _without_metadata(data), resolve_device(device), thread_count(threads)
    header, room = stored.header, _Room()
    workers = 1 if in_turn else _worker_count(header, place, threads)
    cuts = list(_cuts(header, tokens, _SECTION_BYTES // workers))
    workers = max(min(workers, len(cuts)), 1)
    options = DecodingOptions(
        place, verify=True, threads=ceil_div(threads, workers), reusable=False
    )
    arrays = {(array.layer, array.kind): array for array in header.layout.arrays}

    def decode(cut: _Cut) -> None:
        selection = Selection(stored, cut.tokens, cut.layers)
        layout = selection.result(None if dtype is None else dtype_name(dtype))
        plan, rows = Plan(selection, profile, options), room.arrays_for(layout, place)
        plan.run(*keys_and_values(layout, lambda part: rows[part.name]))
        plan.check()
        for part in layout.arrays:
            if part.tokens:
                array = arrays[cut.layers[part.layer], part.kind]
                take(Section(array, part.start - array.start, rows[part.name]))

    context = contextvars.copy_context()  # With it, the workers can release mapped memory too.
    finished = in_order(lambda cut: context.copy().run(decode, cut), cuts, workers)
    with contextlib.closing(finished):  # No worker may outlive this call, even after Ctrl-C.
        for done, _ in enumerate(finished, 1):
            if progress:
                progress(done, len(cuts))


def _worker_count(header: Header, device: str, threads: int) -> int:
    """Returns how many parts can be decoded side by side, each in its share of the memory."""
    if device != "cpu" or header.transform:
        return 1
    piece_bytes = max(_token_bytes(header.layout)) * min(header.piece_tokens, header.layout.tokens)
    return max(min(threads, _MAX_WORKERS, _SECTION_BYTES // max(piece_bytes, 1)), 1)


def require_decodable(
    data: Buffer, *, tokens: tuple[int, int] | None = None, profile: ModelTransform | None = None
) -> None:
    """Refuses a wrong profile, and pieces that are too small for the values that they claim.

    Only the coder knows how small a piece can be, so each section's decode is planned, but not run.
    """
    stored = _without_metadata(data)
    options = DecodingOptions("cpu", verify=False, threads=thread_count(None), reusable=False)
    cuts = _cuts(stored.header, tokens, _SECTION_BYTES)
    for cut in chain([_Cut((0, 0), [0])], cuts):  # even with no tokens
        Plan(Selection(stored, cut.tokens, cut.layers), profile, options)
        release_mapped_memory()


def _without_metadata(data: Buffer) -> Container:
    """Drops the metadata, which can have megabytes, and would be copied for every section."""
    stored = Container(data)
    layout = stored.header.layout
    if layout.attributes.metadata:
        layout = replace(layout, attributes=layout.attributes._replace(metadata={}))
        stored.header = replace(stored.header, layout=layout)
    return stored


def _token_bytes(layout: Layout) -> list[int]:
    """Returns the size of one token in each layer."""
    sizes = [0] * len(layout.keys)
    for array in layout.arrays:
        sizes[array.layer] += array.heads * array.dim * ITEM_SIZES[array.dtype]
    return sizes


def _cuts(header: Header, tokens: tuple[int, int] | None, max_bytes: int) -> Iterator[_Cut]:
    layout = header.layout
    wanted, token_bytes = tokens or (0, layout.tokens), _token_bytes(layout)
    alike = defaultdict(list)
    for array in layout.arrays:
        if array.kind == "keys" and array.tokens:
            alike[array.start - layout.start, array.tokens].append(array.layer)

    # Small layers share a section whatever tokens they hold, since each section has a fixed cost.
    small: list[int] = []
    room = max_bytes
    for (first, count), layers in alike.items():
        widest = max(token_bytes[layer] for layer in layers)
        size = len(layers) * widest * count
        if size > max_bytes:
            held = range(first, first + count)
            yield from _cuts_of_alike(header, layers, held, wanted, max_bytes // widest)
            continue
        if size > room:
            yield _Cut(wanted, small)
            small, room = [], max_bytes
        small, room = small + layers, room - size
    if small:
        yield _Cut(wanted, small)


def _cuts_of_alike(
    header: Header, layers: list[int], held: range, wanted: tuple[int, int], max_tokens: int
) -> Iterator[_Cut]:
    """Cuts up layers that all hold the same tokens. `max_tokens` counts each layer's apart."""
    min_layers = len(layers) if header.couples_arrays else 1  # layers in one section
    # Whole pieces where they fit, since a piece's checksum is computed whenever it is read.
    unit = header.piece_tokens if min_layers * header.piece_tokens <= max_tokens else _MIN_TOKENS
    # Many tokens of few layers make the longest runs of bytes in a file. But the layers of a mixed
    # block share its basis, which each section would have to build again.
    preferred_layers = len(layers) if header.transform else 1
    length = max(max_tokens // (preferred_layers * unit), 1) * unit
    together = max(max_tokens // min(length, len(held)), min_layers)
    first, end = max(held.start, wanted[0]), min(held.stop, wanted[1])
    if first < end:
        for i in range(0, len(layers), together):
            for start in range(first - (first - held.start) % length, end, length):
                yield _Cut((max(start, first), min(start + length, end)), layers[i : i + together])

"""Codes a cache's states and exact rows, always without loss.

Each is flattened into an array of keys, and together they make a second cache, which TKV2 codes in
its lossless mode. Its pieces are side pieces of the first (docs/formats/container.md).
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from kvcodec.cache import ExactArray, KVCache, exact_rows_of
from kvcodec.codec.planning import Plan
from kvcodec.coding.destinations import new_tensor
from kvcodec.coding.options import CodingOptions, DecodingOptions
from kvcodec.coding.placement import check_destination
from kvcodec.coding.sources import Source
from kvcodec.container import Container, Header, Run
from kvcodec.container.selection import Selection
from kvcodec.errors import KVCodecError, brief
from kvcodec.layout import EXACT_ROWS, STATES, ExactLayout
from kvcodec.runtime.arrays import as_tensor, dense_elements, element_bytes, is_tensor
from kvcodec.runtime.picked import PickedRows
from kvcodec.tkv2 import coder as tkv2

if TYPE_CHECKING:
    import torch

Destinations = Mapping[tuple[str, str], ExactArray]  # by kind and name


def exact_runs(cache: KVCache, header: Header, threads: int | None) -> Iterator[Run]:
    """Yields the side pieces that `header.exact` describes."""
    if (inner := header.exact_header) is None:
        return
    sources = [
        Source(flat, _flattened(_read(cache.exact_array(array)), array), None)
        for array, flat in zip(header.exact, inner.layout.arrays, strict=True)
    ]
    options = CodingOptions(lossless=True, threads=threads)
    yield from tkv2.encoder(inner, sources, options).encode(None)[1]


class _Cut(NamedTuple):
    """The rows `[first, end)` of one chunk's array, which go to the result from `row` on."""

    number: int  # of the array in the chunk's header
    first: int
    end: int
    row: int


class ExactSelection:
    """The states and exact rows that go with a selection of tokens.

    States describe the end of a cache, so a selection that stops earlier has none.

    Attributes:
        arrays: what they are decoded to.
    """

    def __init__(self, selection: Selection, *, wanted: bool = True) -> None:
        self._containers = containers = selection.containers
        self._cuts: list[list[_Cut]] = [[] for _ in containers]
        self.arrays: list[ExactLayout] = []
        if not (wanted and any(header.exact for header in selection.headers)):
            return
        self._select_rows(selection)
        if selection.t1 == selection.whole.tokens:
            for index, array in enumerate(containers[-1].header.exact):
                if array.kind == STATES:
                    self._cuts[-1].append(_Cut(index, 0, 0, 0))
                    self.arrays.append(array)

    def _select_rows(self, selection: Selection) -> None:
        counts: dict[str, int] = {}
        for header, cuts in zip(selection.headers, self._cuts, strict=True):
            offset, tokens = header.layout.start - selection.whole.start, header.layout.tokens
            t0, t1 = (min(max(t - offset, 0), tokens) for t in (selection.t0, selection.t1))
            for index, array in enumerate(header.exact):
                if array.kind == EXACT_ROWS:
                    first, end = array.rows_for(t0, t1, tokens)
                    row = counts.setdefault(array.name, 0)
                    counts[array.name] += end - first
                    if first < end:
                        cuts.append(_Cut(index, first, end, row))
        exact = selection.headers[0].exact
        self.arrays += [a.with_rows(counts[a.name]) for a in exact if a.kind == EXACT_ROWS]

    def new_tensors(self, device: str) -> "dict[tuple[str, str], torch.Tensor]":
        return {(a.kind, a.name): new_tensor(a.shape, a.dtype, device) for a in self.arrays}

    def check(self, destinations: Destinations, device: str) -> None:
        """Refuses destinations unless there is one for each array, of its shape and type."""
        for kind, name in destinations.keys() - {(a.kind, a.name) for a in self.arrays}:
            raise KVCodecError(f"{kind} has {brief(name)}, which is not stored for these tokens")
        for array in self.arrays:
            if (out := destinations.get((array.kind, array.name))) is None:
                raise KVCodecError(
                    f"the model cannot go on without {array.title}, which has no destination; "
                    f"pass {array.kind}=, or pass layers= to take keys and values alone"
                )
            name = f"the destination of {array.title}"
            check_destination(out.pool if isinstance(out, PickedRows) else out, device, name)
            if ExactLayout.checked(array.kind, array.name, out.shape, out.dtype) != array:
                raise KVCodecError(
                    f"{name} is {list(out.shape)} {out.dtype}, but must be "
                    f"{list(array.shape)} {array.dtype}"
                )

    def decode(self, destinations: Destinations, options: DecodingOptions) -> None:
        """Decodes those of the arrays that have a destination."""
        for stored, cuts in zip(self._containers, self._cuts, strict=True):
            arrays = stored.header.exact
            if wanted := [
                c for c in cuts if (arrays[c.number].kind, arrays[c.number].name) in destinations
            ]:
                _decode(stored, wanted, destinations, options)


def _decode(
    stored: Container, cuts: Sequence[_Cut], destinations: Destinations, options: DecodingOptions
) -> None:
    """Decodes in place where a destination is dense and takes the whole array, or else copies."""
    flat, staged = [], []
    for cut in cuts:
        array = stored.header.exact[cut.number]
        out = destinations[array.kind, array.name]
        if array.kind == EXACT_ROWS:
            out = exact_rows_of(out, cut.row, cut.row + cut.end - cut.first)
        dense = out.view() if isinstance(out, PickedRows) else out
        if not (is_tensor(dense) and dense.is_contiguous() and dense.shape == array.shape):
            dense = new_tensor(array.shape, array.dtype, options.device)
            rows = dense[..., cut.first : cut.end, :] if array.kind == EXACT_ROWS else dense
            staged.append((rows, out))
        flat.append(_flattened(dense, array))
    plan = Plan(Selection(stored.exact(), layers=[cut.number for cut in cuts]), None, options)
    plan.run(flat)
    plan.check()
    for rows, out in staged:
        _write(rows, out)


def _flattened(tensor: "torch.Tensor", array: ExactLayout) -> "torch.Tensor":
    """Returns the tensor in the form that the coder sees. A dense one is not copied."""
    import torch

    shape, dtype = array.coded_form
    return dense_elements(tensor).view(getattr(torch, dtype)).view(shape)


def _read(array: ExactArray) -> "torch.Tensor":
    return array.read() if isinstance(array, PickedRows) else as_tensor(array)


def _write(tensor: "torch.Tensor", out: ExactArray) -> None:
    if isinstance(out, PickedRows):
        out.write(tensor)
    elif isinstance(out, np.ndarray):  # By way of bytes, as torch gives NumPy no bf16 or fp8.
        out[...] = element_bytes(tensor).view(out.dtype).reshape(out.shape)
    else:
        out.detach().copy_(tensor)

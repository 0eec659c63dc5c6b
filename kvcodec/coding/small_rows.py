"""Small rows beside the streams of TKV1 (docs/formats/container.md#small-rows).

A row is one head at one token. The values of an attention sink make rows so small that their
array's step would ruin them, while most of the attention falls on them. Each such row is stored a
second time, as signed bytes with a unit of its own, and replaces what the stream decodes to.
TKV2 does the same inside its tiles.
"""

from collections.abc import Sequence
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from kvcodec.coding.decoder import CpuDecoder, CudaDecoder, Destination
from kvcodec.coding.options import DecodingOptions
from kvcodec.coding.placement import slot_map
from kvcodec.coding.rate import SINK_DIV
from kvcodec.coding.sources import Source, Survey, rows_of
from kvcodec.container import Header, Run
from kvcodec.container.header import SMALL_ROWS
from kvcodec.container.selection import Selection, derived
from kvcodec.errors import damaged
from kvcodec.runtime import cuda
from kvcodec.runtime.arithmetic import ceil_div
from kvcodec.runtime.arrays import Bytes, Doubles, Floats, Halves, Integers, Records, from_bf16, to_bf16
from kvcodec.runtime.device import DeviceWork
from kvcodec.runtime.native import fill, lib, new_struct, pointer, struct_dtype

# A row in a piece. `token` counts from the piece's first, and `peak` is the bits of a bf16.
_STORED_ROW = np.dtype([("array", "<u2"), ("token", "<u2"), ("head", "<u4"), ("peak", "<u2")])
_COUNT_BYTES = 4
_BF16_INFINITY = 0x7F80
_UNITS = np.float32(lib.SMALL_ROW_UNITS)
_THREADS = 256  # of a thread block, as in the kernel's launch bounds. A warp takes one row


class Candidates(NamedTuple):
    """The rows of a cache that are small unless their array's step is very fine or very coarse.

    Each field has an entry for each row, in the order of arrays, heads and tokens.
    """

    arrays: Integers
    heads: Integers
    tokens: Integers
    peaks: Halves
    shares: Floats  # its size, as a share of its head's limit
    spreads: Doubles  # of its array
    is_sink: npt.NDArray[np.bool_]
    multiples: list[bytes]

    @staticmethod
    def of(sources: Sequence[Source], surveys: Sequence[Survey]) -> "Candidates":
        found = list(map(_below_limits, surveys))
        arrays = np.repeat(np.arange(len(found)), [len(each.heads) for each in found])
        heads, tokens, peaks, shares = map(np.concatenate, zip(*found, strict=True))
        rows = rows_of(sources, [each.heads for each in found], [each.tokens for each in found])
        dims = np.array([source.layout.dim for source in sources])[arrays]
        rows /= np.repeat(from_bf16(peaks) / _UNITS, dims)
        joined = np.rint(rows).clip(-_UNITS, _UNITS).astype(np.int8).tobytes()
        multiples = [joined[a:b] for a, b in pairwise([0, *dims.cumsum().tolist()])]
        spreads = np.array([survey.spread for survey in surveys])[arrays]
        is_sink = tokens < np.array([source.sinks for source in sources])[arrays]
        return Candidates(arrays, heads, tokens, peaks, shares, spreads, is_sink, multiples)

    def chosen(self, steps: Sequence[float]) -> npt.NDArray[np.bool_]:
        """Tells which are small at each array's step, by the rules of gpu/tkv2/marking.h."""
        step = np.array(steps, np.float64)[self.arrays]
        max_share = np.minimum(lib.TKV2_COARSE_STEP * self.spreads / step, 1).astype(np.float32)
        max_unit = np.where(self.is_sink, step / SINK_DIV, step / 2)
        return (self.shares < max_share) & (from_bf16(self.peaks) / _UNITS < max_unit)


class _Found(NamedTuple):
    """The candidates of one array."""

    heads: Integers
    tokens: Integers
    peaks: Halves
    shares: Floats


def _below_limits(survey: Survey) -> _Found:
    below = survey.sizes < to_bf16(survey.small_limits)[:, None]  # ordered like their bits
    heads, tokens = np.divmod(np.flatnonzero(below), below.shape[1] or 1)
    kept = survey.peaks[heads, tokens] > 0
    heads, tokens = heads[kept], tokens[kept]
    shares = from_bf16(survey.sizes[heads, tokens]) / survey.small_limits[heads]
    return _Found(heads, tokens, survey.peaks[heads, tokens], shares)


def pieces(header: Header, candidates: Candidates, steps: Sequence[float]) -> Run:
    """Returns the side pieces of small rows, given each array's step."""
    rows = np.empty(len(candidates.tokens), _STORED_ROW)
    piece_of, token = np.divmod(candidates.tokens, header.piece_tokens)
    fill(rows, array=candidates.arrays, token=token, head=candidates.heads, peak=candidates.peaks)
    chosen = np.flatnonzero(candidates.chosen(steps))
    chosen = chosen[np.argsort(piece_of[chosen], kind="stable")]
    cuts = np.searchsorted(piece_of[chosen], np.arange(len(header.side_pieces[SMALL_ROWS]) + 1))

    def piece(own: Integers) -> bytes:
        if not len(own):
            return b""
        multiples = (candidates.multiples[row] for row in own.tolist())
        return b"".join([len(own).to_bytes(_COUNT_BYTES, "little"), rows[own].tobytes(), *multiples])

    return Run.of([piece(chosen[first:end]) for first, end in pairwise(cuts.tolist())])


def max_bytes(header: Header) -> int:
    """Returns the size of the pieces if every row is small."""
    rows = sum(array.heads * array.tokens for array in header.layout.arrays)
    counts = _COUNT_BYTES * len(header.side_pieces[SMALL_ROWS])
    return counts + _STORED_ROW.itemsize * rows + header.layout.size


class SmallRows:
    """The small rows of a selection, to be put in place after its streams have been decoded.

    Unless reusable, they are parsed only when first needed, by which time a GPU has other work.
    """

    def __init__(self, selection: Selection, options: DecodingOptions) -> None:
        self._selection, device = selection, options.device
        self._gpu = None if device == "cpu" else DeviceWork(device, len(selection.arrays))
        self._pieces: dict[tuple[int, int], Bytes] = {}  # by chunk, and by first token there
        for chunk, t0, t1 in _chunk_ranges(selection):
            stored = selection.containers[chunk]
            each, count = stored.header.piece_tokens, len(stored.header.side_pieces[SMALL_ROWS])
            for index in range(t0 // each, min(ceil_div(t1, each), count)):
                if len(piece := stored.side_piece(SMALL_ROWS, index, verify=options.verify)):
                    self._pieces[chunk, index * each] = piece
        self._exist = bool(self._pieces)
        if options.reusable and self.table()["count"] and self._gpu:
            self._gpu.wait()  # any stream may now use them

    def table(self) -> dict[str, int]:
        """Returns the fields of a SmallRows struct, on the decoder's device."""
        if not self._exist:
            return {"rows": 0, "count": 0}
        return {"rows": self._addresses[0], "count": len(self._tables[0])}

    def restore(self, decoder: CpuDecoder | CudaDecoder, destination: Destination) -> None:
        """Follows the work that `decoder` has queued, and adds to its status."""
        table, (places, slots, decode_only) = self.table(), destination
        if not table["count"]:
            return
        launch = new_struct("SmallRowsLaunch", small=table, multiples=self._addresses[1])
        fill(launch, slots=slot_map(slots), decode_only=decode_only)
        if isinstance(decoder, CpuDecoder):
            decoder.run_once(
                lambda status: lib.restore_small_rows(
                    pointer(fill(launch, status=status.ctypes.data)), pointer(places)
                )
            )
        elif gpu := self._gpu:
            fill(launch, status=decoder.status_address)
            grid = cuda.Grid(ceil_div(table["count"] * cuda.WARP_THREADS, _THREADS), _THREADS)
            gpu.launch_for(places, self._kernel, grid, gpu.enter_stream(), launch)

    @cached_property
    def _addresses(self) -> list[int]:
        if (gpu := self._gpu) is None:
            return [table.ctypes.data for table in self._tables]
        file = "common/small_rows.cu"
        self._kernel = cuda.kernel(gpu.device, file, "restore_small_rows", gpu.defines)
        gpu.enter_stream()
        return gpu.upload(self._tables)

    @cached_property
    def _tables(self) -> tuple[Records, Bytes]:
        """The selected rows as SmallRow structs, and the bytes that those point into."""
        headers, arrays = self._selection.headers, self._selection.whole.arrays
        heads, dims = np.array([(array.heads, array.dim) for array in arrays]).T
        stored, counts, offsets, multiples = _parsed(list(self._pieces.values()), heads, dims)
        chunk, first_token = np.repeat(list(self._pieces), counts, 0).T
        self._pieces.clear()  # they are views of the caller's bytes
        token = first_token + stored["token"]
        if (stored["token"] >= np.array([header.piece_tokens for header in headers])[chunk]).any():
            raise damaged("one of its small rows lies beyond its piece")

        spans = self._selection.spans().table
        span_of = np.full((len(headers), len(arrays)), -1)
        span_of[spans["chunk"], spans["array"]] = np.arange(len(spans))
        span = span_of[chunk, stored["array"]]
        is_wanted = (span >= 0) & (spans["t0"][span] <= token) & (token < spans["t1"][span])
        wanted = np.flatnonzero(is_wanted)
        place, row = spans["place"][span], spans["row"][span] + token
        # Pieces come in the order of their tokens, so a stable sort leaves a head's rows in order.
        lines = (place * heads.max() + stored["head"])[wanted]
        order = np.argsort(lines.astype(np.min_scalar_type(lines.max(initial=0))), kind="stable")
        wanted = wanted[order]
        if ((np.diff(lines[order]) == 0) & (np.diff(row[wanted]) <= 0)).any():
            raise damaged("its small rows are out of order")

        rows = np.zeros(len(wanted), struct_dtype("SmallRow"))
        fill(rows, offset=offsets[wanted], place=place[wanted], row=row[wanted])
        fill(rows, head=stored["head"][wanted], dim=dims[stored["array"][wanted]])
        return fill(rows, unit=from_bf16(stored["peak"][wanted]) / _UNITS), multiples


@derived
def _chunk_ranges(selection: Selection) -> list[tuple[int, int, int]]:
    """Returns each needed chunk, with the lowest `t0` and the highest `t1` of its spans."""
    spans = selection.spans().table
    chunks, firsts = np.unique(spans["chunk"], return_index=True)
    t0, t1 = np.minimum.reduceat(spans["t0"], firsts), np.maximum.reduceat(spans["t1"], firsts)
    return list(zip(chunks.tolist(), t0.tolist(), t1.tolist(), strict=True))


def _parsed(
    pieces: Sequence[Bytes], heads: Integers, dims: Integers
) -> tuple[Records, list[int], Integers, Bytes]:
    """Returns the pieces' rows, how many each has, where each row's bytes start, and those bytes.

    `heads` and `dims` have an entry for each array.
    """
    unsound = "a piece of its small rows does not fit its shapes"
    counts = [int.from_bytes(piece[:_COUNT_BYTES].data, "little") for piece in pieces]
    ends = [_COUNT_BYTES + _STORED_ROW.itemsize * count for count in counts]
    cuts = list(zip(pieces, ends, strict=True))
    if not all(counts) or any(end > len(piece) for piece, end in cuts):
        raise damaged(unsound)
    rows = np.concatenate([piece[_COUNT_BYTES:end] for piece, end in cuts]).view(_STORED_ROW)
    if rows["array"].max() >= len(heads) or rows["peak"].max() >= _BF16_INFINITY:
        raise damaged(unsound)
    sizes = dims[rows["array"]]
    piece_sizes = np.add.reduceat(sizes, np.cumsum(counts) - counts).tolist()
    sizes_fit = piece_sizes == [len(piece) - end for piece, end in cuts]
    if not sizes_fit or (rows["head"] >= heads[rows["array"]]).any():
        raise damaged(unsound)
    multiples = np.concatenate([piece[end:] for piece, end in cuts])
    return rows, counts, sizes.cumsum() - sizes, multiples

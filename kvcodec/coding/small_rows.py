"""Small rows beside the streams of TKV1 (docs/formats/container.md#small-rows).

A row is one head at one token. The values of an attention sink make rows so small that their
array's step would ruin them, while most of the attention falls on them. Each such row is stored a
second time, as signed bytes with a unit of its own, and replaces what the stream decodes to.
TKV2 does the same inside its tiles.
"""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from kvcodec.coding.decoder import CpuDecoder, CudaDecoder, Destination
from kvcodec.coding.options import DecodingOptions
from kvcodec.coding.placement import slot_map
from kvcodec.coding.rate import SINK_DIV
from kvcodec.coding.sources import Source, Survey
from kvcodec.container import Header, Run
from kvcodec.container.header import SMALL_ROWS
from kvcodec.container.selection import Selection, derived
from kvcodec.errors import damaged
from kvcodec.runtime import cuda
from kvcodec.runtime.arithmetic import ceil_div
from kvcodec.runtime.arrays import Bytes, Integers, Records, from_bf16
from kvcodec.runtime.device import DeviceWork
from kvcodec.runtime.native import copied, ffi, fill, joined, lib, new_struct, pointer, struct_dtype

# A row in a piece. `token` counts from the piece's first, and `peak` is the bits of a bf16.
_STORED_ROW = np.dtype([("array", "<u2"), ("token", "<u2"), ("head", "<u4"), ("peak", "<u2")])
_CANDIDATE = struct_dtype("SmallCandidate")
_COUNT_BYTES = 4
_BF16_INFINITY = 0x7F80
_UNITS = np.float32(lib.SMALL_ROW_UNITS)
_THREADS = 256  # of a thread block, as in the kernel's launch bounds. A warp takes one row


class SurveyedArray:
    """An array to be coded, with its survey and what a pass over that finds when first asked."""

    def __init__(self, source: Source, survey: Survey) -> None:
        self.source, self.survey = source, survey

    @property
    def nonzero_rows(self) -> int:
        return self._scanned[0]

    @property
    def candidates(self) -> Records:
        """The rows that are small unless the step is very fine or very coarse, head by head."""
        return self._scanned[1]

    @cached_property
    def _scanned(self) -> tuple[int, Records]:
        _, peaks, sizes, limits = self.survey
        if peaks.strides != sizes.strides:
            peaks, sizes = np.ascontiguousarray(peaks), np.ascontiguousarray(sizes)
        given = (ffi.cast("void*", each.ctypes.data) for each in (peaks, sizes, limits))
        strides = (stride // peaks.itemsize for stride in peaks.strides)
        found, nonzero = np.empty(peaks.size, _CANDIDATE), ffi.new("int64_t*")
        count = lib.list_small_rows(*given, *peaks.shape, *strides, pointer(found), nonzero)
        return nonzero[0], copied(found[:count])


class CodedRows(NamedTuple):
    """The small rows of some arrays, as the two parts that each side piece has for them."""

    records: list[Bytes]
    multiples: list[Bytes]

    @staticmethod
    def of(
        header: Header,
        first_array: int,
        arrays: Sequence[SurveyedArray],
        steps: Sequence[float],
        read: Callable[[Records], Bytes],
    ) -> "CodedRows":
        """`read` gives the multiples of SmallRow structs, whose places count from `first_array`."""
        found, index = _chosen(arrays, steps)
        order = np.argsort(found["token"] // header.piece_tokens, kind="stable")
        found, index = found[order], index[order]
        piece, token = np.divmod(found["token"], header.piece_tokens)
        stored = np.empty(len(found), _STORED_ROW)
        fill(stored, array=first_array + index, token=token, head=found["head"], peak=found["peak"])
        dims = np.array([array.source.layout.dim for array in arrays])[index]
        offsets = np.append(0, dims.cumsum())
        rows = np.zeros(len(found), struct_dtype("SmallRow"))
        fill(rows, offset=offsets[:-1], place=index, head=found["head"], row=found["token"])
        fill(rows, dim=dims, unit=from_bf16(found["peak"]) / _UNITS)
        multiples = read(rows) if len(rows) else np.empty(0, np.uint8)
        cuts = np.searchsorted(piece, np.arange(1, len(header.side_pieces[SMALL_ROWS])))
        records = np.split(stored.view(np.uint8), cuts * _STORED_ROW.itemsize)
        return CodedRows(records, np.split(multiples, offsets[cuts]))


def _chosen(arrays: Sequence[SurveyedArray], steps: Sequence[float]) -> tuple[Records, Integers]:
    """Returns the rows that are small at these steps, and the number of each one's array.

    The rules are those of gpu/tkv2/marking.h.
    """
    found = joined([array.candidates for array in arrays])
    index = np.repeat(np.arange(len(arrays)), [len(array.candidates) for array in arrays])
    step = np.array(steps, np.float64)[index]
    spread = np.array([array.survey.spread for array in arrays])[index]
    is_sink = found["token"] < np.array([array.source.sinks for array in arrays])[index]
    max_share = np.minimum(lib.TKV2_COARSE_STEP * spread / step, 1).astype(np.float32)
    max_unit = np.where(is_sink, step / SINK_DIV, step / 2)
    is_small = (found["share"] < max_share) & (from_bf16(found["peak"]) / _UNITS < max_unit)
    return found[is_small], index[is_small]


def pieces(header: Header, coded: Sequence[CodedRows]) -> Run:
    """Returns the side pieces of small rows, given those of all arrays in order."""

    def piece(index: int) -> bytes:
        records = [each.records[index].data for each in coded]
        if not (count := sum(map(len, records)) // _STORED_ROW.itemsize):
            return b""
        multiples = [each.multiples[index].data for each in coded]
        return b"".join([count.to_bytes(_COUNT_BYTES, "little"), *records, *multiples])

    return Run.of(list(map(piece, range(len(header.side_pieces[SMALL_ROWS])))))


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

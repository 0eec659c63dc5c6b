"""Small rows beside the streams of TKV1 and of profiles (docs/formats/container.md#small-rows).

A row is one head at one token. The values of an attention sink make rows so small that their
array's step would ruin them, while most of the attention falls on them. Each such row is stored a
second time, as signed bytes with a unit of its own, and replaces what the stream decodes to.
TKV2 does the same inside its tiles.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from kvcodec.coding.decoder import CpuDecoder, CudaDecoder
from kvcodec.coding.placement import Slots, slot_map
from kvcodec.coding.rate import SINK_DIV
from kvcodec.coding.sources import Source, Survey
from kvcodec.container import Header, Run, checksum
from kvcodec.container.selection import Selection
from kvcodec.errors import damaged
from kvcodec.runtime import cuda
from kvcodec.runtime.arrays import Bytes, Floats, Halves, Integers, Records, from_bf16, to_bf16
from kvcodec.runtime.device import DeviceWork
from kvcodec.runtime.native import lib, pointer, struct_dtype

# A row in a piece. `token` counts from the piece's first, and `peak` is the bits of a bf16.
_STORED_ROW = np.dtype([("array", "<u2"), ("token", "<u2"), ("head", "<u4"), ("peak", "<u2")])
_COUNT_BYTES = 4
_BF16_INFINITY = 0x7F80
_ROW, _LAUNCH = struct_dtype("SmallRow"), struct_dtype("SmallRowsLaunch")
_UNITS = np.float32(lib.SMALL_ROW_UNITS)
_THREADS, _WARP = 256, 32  # of a block, as in the kernel's launch bounds; and for each row


class Candidates(NamedTuple):
    """The rows of one array that are small unless its step is very fine or very coarse."""

    heads: Integers
    tokens: Integers
    peaks: Halves
    shares: Floats  # each one's size, as a share of its head's limit
    multiples: npt.NDArray[np.int8]  # [rows, dim]
    spread: float
    sinks: int

    @staticmethod
    def of(source: Source, survey: Survey, first_token: int = 0) -> "Candidates":
        below = survey.sizes < to_bf16(survey.small_limits)[:, None]  # ordered like their bits
        heads, tokens = np.divmod(np.flatnonzero(below), source.layout.tokens or 1)
        kept = (survey.peaks[heads, tokens] > 0) & (tokens >= first_token)
        heads, tokens = heads[kept], tokens[kept]
        peaks = survey.peaks[heads, tokens]
        rows = source.rows(heads, tokens) / (from_bf16(peaks) / _UNITS)[:, None]
        multiples = np.rint(rows).clip(-_UNITS, _UNITS).astype(np.int8)
        shares = from_bf16(survey.sizes[heads, tokens]) / survey.small_limits[heads]
        return Candidates(heads, tokens, peaks, shares, multiples, survey.spread, source.sinks)

    def chosen(self, step: float) -> npt.NDArray[np.bool_]:
        """Those that are small at this step, by the rules of gpu/tkv2/marking.h."""
        coarse = min(lib.TKV2_COARSE_STEP * self.spread / step, 1)
        largest_unit = np.where(self.tokens < self.sinks, step / SINK_DIV, step / 2)
        return (self.shares < coarse) & (from_bf16(self.peaks) / _UNITS < largest_unit)


def pieces(header: Header, candidates: Sequence[Candidates], steps: Sequence[float]) -> Run:
    """The pieces of small rows, given each array's candidates and its step."""
    records: list[list[bytes]] = [[] for _ in header.small_row_pieces]
    multiples: list[list[bytes]] = [[] for _ in header.small_row_pieces]
    for index, (own, step) in enumerate(zip(candidates, steps, strict=True)):
        if not len(own.tokens):
            continue
        rows = np.empty(len(own.tokens), _STORED_ROW)
        piece_of, rows["token"] = np.divmod(own.tokens, header.piece_tokens)
        rows["array"], rows["head"], rows["peak"] = index, own.heads, own.peaks
        chosen = own.chosen(step)
        for piece in np.unique(piece_of[chosen]).tolist():
            here = chosen & (piece_of == piece)
            records[piece].append(rows[here].tobytes())
            multiples[piece].append(own.multiples[here].tobytes())
    return Run.of(list(map(_piece, records, multiples)))


def _piece(records: list[bytes], multiples: list[bytes]) -> bytes:
    count = sum(map(len, records)) // _STORED_ROW.itemsize
    return (
        b"".join([count.to_bytes(_COUNT_BYTES, "little"), *records, *multiples]) if count else b""
    )


def most_bytes(header: Header) -> int:
    """That the pieces of small rows can take."""
    if not header.small_rows:
        return 0
    rows = sum(array.heads * array.tokens for array in header.layout.arrays)
    counts = _COUNT_BYTES * len(header.small_row_pieces)
    return counts + _STORED_ROW.itemsize * rows + header.layout.size


class SmallRows:
    """The small rows of a selection, to be put in place after its streams have been decoded.

    Unless `lasting`, they are parsed only when first needed, by which time a GPU has other work.
    """

    def __init__(self, selection: Selection, device: str, verify: bool, lasting: bool) -> None:
        self._extent = extent = selection.extent
        self._gpu = None if device == "cpu" else DeviceWork(device, len(extent.arrays))
        self._pieces: list[Bytes] = []
        self._owners: list[tuple[int, int]] = []  # each piece's chunk, and its first token there
        for chunk, t0, t1 in extent.chunk_ranges:
            stored = selection.containers[chunk]
            span, numbers = stored.header.piece_tokens, stored.header.small_row_pieces
            for number in numbers[t0 // span : -(-t1 // span)]:
                piece = stored.pieces(number, number + 1)
                if verify and checksum(piece.data) != stored.checksums[number]:
                    raise damaged("a piece of its small rows fails its checksum")
                if len(piece):
                    self._pieces.append(piece)
                    self._owners.append((chunk, (number - numbers.start) * span))
        if lasting and self.table()[1] and self._gpu:
            self._gpu.wait()  # any stream may now use them

    def table(self) -> tuple[int, int]:
        """The fields of a SmallRows struct, on the decoder's device."""
        if not self._pieces:
            return 0, 0
        return self._addresses[0], len(self._tables[0])

    def restore(
        self,
        decoder: CpuDecoder | CudaDecoder,
        places: Records,
        slots: Slots | None,
        decode_only: bool,
    ) -> None:
        """Follows the work that `decoder` has queued, and adds to its status."""
        _, count = table = self.table()
        if not count:
            return
        launch = np.zeros(1, _LAUNCH)
        launch["small"], launch["multiples"] = table, self._addresses[1]
        launch["slots"], launch["decode_only"] = slot_map(slots), decode_only
        if isinstance(decoder, CpuDecoder):
            status = np.zeros(2, np.uint32)
            launch["status"] = status.ctypes.data
            lib.restore_small_rows(pointer(launch), pointer(places))
            decoder.record(*status.tolist())
        elif self._gpu:
            launch["status"] = decoder.status_address
            blocks, stream = -(-count * _WARP // _THREADS), self._gpu.enter_stream()
            for first_place, window in self._gpu.windows(places):
                launch["first_place"] = first_place
                self._kernel.launch(blocks, _THREADS, 0, stream, launch, window)

    @cached_property
    def _addresses(self) -> list[int]:
        if self._gpu is None:
            return [table.ctypes.data for table in self._tables]
        gpu = self._gpu
        self._kernel = cuda.kernel(
            gpu.device, "common/small_rows.cu", "restore_small_rows", gpu.defines
        )
        gpu.enter_stream()
        return gpu.upload(self._tables)

    @cached_property
    def _tables(self) -> tuple[Records, Bytes]:
        """The selected rows as SmallRow structs, and the bytes that those point into."""
        extent = self._extent
        heads, dims = np.array([(array.heads, array.dim) for array in extent.whole.arrays]).T
        stored, counts, offsets, multiples = _parsed(self._pieces, heads, dims)
        chunk, first_token = np.repeat(self._owners, counts, 0).T
        token = first_token + stored["token"]
        piece_tokens = np.array([header.piece_tokens for header in extent.headers])
        if (stored["token"] >= piece_tokens[chunk]).any():
            raise damaged("one of its small rows lies beyond its piece")

        spans = extent.spans
        span_of = np.full((len(extent.headers), len(heads)), -1)
        span_of[spans.chunk, spans.array] = np.arange(len(spans.chunk))
        span = span_of[chunk, stored["array"]]
        wanted = np.flatnonzero((span >= 0) & (spans.t0[span] <= token) & (token < spans.t1[span]))
        place, row = spans.place[span], spans.row[span] + token
        # Pieces come in the order of their tokens, so a stable sort leaves a head's rows in order.
        lines = (place * heads.max() + stored["head"])[wanted]
        order = np.argsort(lines.astype(np.min_scalar_type(lines.max(initial=0))), kind="stable")
        wanted = wanted[order]
        if ((np.diff(lines[order]) == 0) & (np.diff(row[wanted]) <= 0)).any():
            raise damaged("its small rows are out of order")

        rows = np.zeros(len(wanted), _ROW)
        rows["offset"], rows["place"], rows["row"] = offsets[wanted], place[wanted], row[wanted]
        rows["head"], rows["dim"] = stored["head"][wanted], dims[stored["array"][wanted]]
        rows["unit"] = from_bf16(stored["peak"][wanted]) / _UNITS
        return rows, multiples


def _parsed(
    pieces: Sequence[Bytes], heads: Integers, dims: Integers
) -> tuple[Records, list[int], Integers, Bytes]:
    """All pieces' rows, how many each piece has, where each row's bytes start, and those bytes.

    `heads` and `dims` are each array's.
    """
    unsound = damaged("a piece of its small rows does not fit its shapes")
    counts = [int.from_bytes(piece[:_COUNT_BYTES].data, "little") for piece in pieces]
    ends = [_COUNT_BYTES + _STORED_ROW.itemsize * count for count in counts]
    cuts = list(zip(pieces, ends, strict=True))
    if not all(counts) or any(end > len(piece) for piece, end in cuts):
        raise unsound
    rows = np.concatenate([piece[_COUNT_BYTES:end] for piece, end in cuts]).view(_STORED_ROW)
    if rows["array"].max() >= len(heads) or rows["peak"].max() >= _BF16_INFINITY:
        raise unsound
    sizes = dims[rows["array"]]
    piece_sizes = np.add.reduceat(sizes, np.cumsum(counts) - counts).tolist()
    if piece_sizes != [len(piece) - end for piece, end in cuts]:
        raise unsound
    if (rows["head"] >= heads[rows["array"]]).any():
        raise unsound
    multiples = np.concatenate([piece[end:] for piece, end in cuts])
    return rows, counts, sizes.cumsum() - sizes, multiples

"""TKV1 as a `Coder`: one GPU-layout stream for each array, cut into pieces between blocks."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import groupby

import numpy as np

from kvcodec import container
from kvcodec.coding import rate, small_rows
from kvcodec.coding.decoder import Decoder
from kvcodec.coding.options import CodingOptions, DecodingOptions
from kvcodec.coding.placement import pairs_of
from kvcodec.coding.sources import Source
from kvcodec.container import Run
from kvcodec.container.pieces import needed_pieces, verify_pieces
from kvcodec.container.selection import Selection
from kvcodec.container.spans import SPAN
from kvcodec.errors import damaged
from kvcodec.layout import ArrayLayout, Layout
from kvcodec.runtime.arithmetic import ceil_div, round_up
from kvcodec.runtime.arrays import resolve_device
from kvcodec.runtime.threads import in_order, thread_count
from kvcodec.tkv1.cpu_encoding import CpuEncoding
from kvcodec.tkv1.cuda_encoding import CudaEncoding
from kvcodec.tkv1.lanes import lane_decoder
from kvcodec.tkv1.steps import BLOCK, PIECE_BLOCKS, Request
from kvcodec.tkv1.stream import Stream, find_substreams, parse_header
from kvcodec.tkv1.tables import Rows, Tables, Target, blocks_in
from kvcodec.tkv2.coder import surveys

_PIECE_TOKENS = PIECE_BLOCKS * BLOCK
_MAX_PARSING_THREADS = 4  # finding substreams is one cache miss after another


def header(layout: Layout, options: CodingOptions) -> container.Header:
    """TKV1's streams are another project's format, so the container carries the small rows."""
    return container.Header("tkv1", dict([options.setting]), _PIECE_TOKENS, layout, small_rows=True)


def max_bytes(header: container.Header) -> int:
    return sum(map(_max_stream_bytes, header.layout.arrays)) + small_rows.max_bytes(header)


def _max_stream_bytes(array: ArrayLayout) -> int:
    """A residual has at most 49 bits, each of which costs about one once its model has learnt.

    Until then it can cost 40 bytes, which is allowed for in a block's first tokens.
    """
    blocks, learning = ceil_div(array.tokens, BLOCK), min(array.tokens, 8)
    channels = array.heads * (array.dim + 1)
    return 128 + channels * (6 + 8 * array.tokens + blocks * (3 + 32 * learning))


class Encoder:
    knob = rate.ERROR_KNOB

    def __init__(
        self, header: container.Header, sources: Sequence[Source], options: CodingOptions
    ) -> None:
        self._header, self._options, threads = header, options, thread_count(options.threads)
        self._encodings = [
            _encoding(device, list(group), threads) for device, group in groupby(sources, _device)
        ]
        self._arrays = list(map(small_rows.SurveyedArray, sources, surveys(sources, threads)))

    def encode(self, coarseness: float | None) -> tuple[container.Header, Iterator[Run]]:
        setting, lane_ch = self._options.setting, self._options.lane_ch
        request = Request(setting.at(coarseness), bounded=setting.name != "bits", lane_ch=lane_ch)
        return self._header, self._runs(request)

    def _runs(self, request: Request) -> Iterator[Run]:
        coded_rows, first = [], 0
        for encoding in self._encodings:
            arrays, steps = self._arrays[first : first + len(encoding.sources)], []
            for run, own_steps in encoding.runs(request, arrays):
                steps += own_steps
                yield run
            read = encoding.read_small_rows
            coded_rows.append(small_rows.CodedRows.of(self._header, first, arrays, steps, read))
            first += len(arrays)
        yield small_rows.pieces(self._header, coded_rows)


def _device(source: Source) -> str:
    """Arrays are coded where they are, so a model may be spread over several devices."""
    return str(source.array.device) if source.layout.tokens else "cpu"


def _encoding(device: str, sources: list[Source], threads: int) -> CpuEncoding | CudaEncoding:
    if device == "cpu":
        return CpuEncoding(sources, threads)
    return CudaEncoding(sources, resolve_device(device))


encoder = Encoder


def chunk_batches(*_: object) -> None:
    """TKV1 codes each chunk alone."""


def decoding_bytes(header: container.Header, size: int) -> int:
    """A GPU holds all the bytes, and tables that are smaller than those."""
    return 2 * size


def decoder(selection: Selection, options: DecodingOptions) -> Decoder:
    device, threads = options.device, options.threads
    if options.verify:
        verify_pieces(selection, needed_pieces(selection), threads)
    tables, parse, spans = Tables(), partial(_parse, selection), _span_fields(selection)
    for stream, target in list(in_order(parse, spans, min(threads, _MAX_PARSING_THREADS))):
        tables.add(stream, target)
    small = small_rows.SmallRows(selection, options._replace(reusable=True))
    return lane_decoder(tables.packed(), len(selection.arrays), device, threads, small)


def _span_fields(selection: Selection) -> list[dict[str, int]]:
    table = selection.spans().table
    return [dict(zip(SPAN.names or (), fields, strict=True)) for fields in table.tolist()]


def _parse(selection: Selection, span: dict[str, int]) -> tuple[Stream, Target]:
    """Finds the substreams of one span, and says where their rows belong."""
    t0, t1, table_piece = span["t0"], span["t1"], span["table_piece"]
    stored = selection.containers[span["chunk"]]
    array, piece_tokens = stored.header.layout.arrays[span["array"]], stored.header.piece_tokens
    table = stored.pieces(table_piece, table_piece + 1)
    header, size = parse_header(table)
    s = header.settings
    expected = (len(table), array.heads, array.tokens, round_up(array.dim, 2), True, 0)
    if (size, s.heads, header.tokens, s.hd, s.gpu, piece_tokens % s.block) != expected:
        raise damaged(f"the TKV1 stream of {array.name} does not fit the .kvc header")
    first, end = t0 // piece_tokens, ceil_div(t1, piece_tokens)
    held = blocks_in(header, first * piece_tokens, min(end * piece_tokens, array.tokens))
    pieces = stored.pieces(table_piece + 1 + first, table_piece + 1 + end)
    stream, wanted = find_substreams(header, pieces, 0, held), blocks_in(header, t0, t1)
    first_rows = span["row"] + s.block_tokens * np.arange(wanted.start, wanted.stop)[:, None]
    rows, pairs = Rows(first_rows, np.ones_like(first_rows)), pairs_of(array.rope, array.dim)
    rope, place = array.rope is not None, span["place"]
    return stream, Target(t0, t1, rows, pairs, rope=rope, start=array.start, place=place)

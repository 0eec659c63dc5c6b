"""TKV1 as a `Coder`: one GPU-layout stream for each array, cut into pieces between blocks."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from kvcodec import container
from kvcodec.coding import rate, small_rows
from kvcodec.coding.decoder import Decoder
from kvcodec.coding.options import MAX_LANE_CH, CodingOptions, DecodingOptions
from kvcodec.coding.placement import pairs_of
from kvcodec.coding.rate import Setting, step_for_error, step_for_max_error
from kvcodec.coding.sources import Source, Survey
from kvcodec.container import EMPTY_TABLE, Run
from kvcodec.container.pieces import needed_pieces, verify_pieces
from kvcodec.container.selection import Selection
from kvcodec.container.spans import SPAN
from kvcodec.errors import KVCodecError, damaged
from kvcodec.layout import ArrayLayout, Layout
from kvcodec.runtime.arithmetic import ceil_div, round_up
from kvcodec.runtime.arrays import Floats
from kvcodec.runtime.native import lib, pointer
from kvcodec.runtime.threads import in_order, thread_count
from kvcodec.tkv1.blocks import BlockEncoder, Coded
from kvcodec.tkv1.lanes import lane_decoder
from kvcodec.tkv1.settings import Settings
from kvcodec.tkv1.statistics import Statistics
from kvcodec.tkv1.stream import Header, Stream, find_substreams, parse_header
from kvcodec.tkv1.tables import Rows, Tables, Target, blocks_in
from kvcodec.tkv2.coder import surveys

BLOCK = 128
LANE_CH = 32  # a trade of decoding speed against size (docs/benchmarks.md)
_PIECE_TOKENS = 8 * BLOCK
_WORKING_BYTES = 512 << 20  # of f32 copies, over all the arrays being coded at once
_ALLOWED_EXCESS = 1.015  # of the RMS error over `error`, as in gpu/tkv2/encode.h
_F32_ROUNDING = 0.7 * 2**-23  # bounds the RMS error of decoding and RoPE, as a share of the values
_STEP_MARGIN = 0.98  # a retry aims a little under the allowed error, so that one mostly suffices
_PEAK_MARGIN = 1.001  # rounding may carry a value this far past the peak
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
        self._bounded = options.setting.name != "bits"  # else a step may be coarser than asked for
        # This also waits for a GPU's queued work, which other threads' streams would not.
        self._arrays = list(zip(sources, surveys(sources, threads), strict=True))
        self._candidates = [small_rows.Candidates.of(*each) for each in self._arrays]
        largest = 4 * max(source.layout.size for source in sources)
        self._together = max(min(threads, len(sources), _WORKING_BYTES // (largest or 1)), 1)
        self._threads_each = ceil_div(threads, self._together)

    def encode(self, coarseness: float | None) -> tuple[container.Header, Iterator[Run]]:
        return self._header, self._runs(self._options.setting.at(coarseness))

    def _runs(self, setting: Setting) -> Iterator[Run]:
        steps = []
        coded = in_order(lambda each: self._encode(setting, *each), self._arrays, self._together)
        for run, step in coded:
            steps.append(step)
            yield run
        yield small_rows.pieces(self._header, self._candidates, steps)

    def _encode(self, setting: Setting, source: Source, survey: Survey) -> tuple[Run, float]:
        """Returns an array's pieces, and the step that they have."""
        if not source.layout.tokens:
            return Run.of([EMPTY_TABLE]), 0
        x, spread = source.unrotated(), survey.spread
        heads, tokens, hd = x.shape
        peak = float(np.maximum(x.max(initial=0), -x.min(initial=0)))
        if not math.isfinite(peak):
            raise KVCodecError(f"{source.layout.name} leave f32's range when un-rotated; use tkv2")
        # Constant but for a few tokens: `bits` needs a step to turn, while `error` allows none.
        if not spread and not self._bounded and (x != x[:, :1]).any():
            spread = math.sqrt(np.square(x, dtype=np.float64).mean())
        step, sink_div = _step(source, setting, self._bounded, spread, peak)
        settings = Settings(
            kind="k" if source.layout.kind == "keys" else "v",
            heads=heads,
            hd=hd,
            step=step,
            pre_rope=False,
            sink=source.sinks,
            sink_div=sink_div,
            block=BLOCK,
            gpu=True,
            lane_ch=self._options.lane_ch or _lane_width(hd),
        )
        statistics = Statistics.of(x, tokens, settings, self._threads_each)
        blocks = BlockEncoder(settings, statistics, self._threads_each)
        coded = blocks.encode(x)
        if self._bounded and setting.name == "error" and spread:
            # Zero rows have no say in the spread, so they add nothing to what is allowed.
            values = np.count_nonzero(survey.peaks) * source.layout.dim
            allowed = (_ALLOWED_EXCESS * setting.value * spread) ** 2 * values
            blocks, coded = _within(allowed, source, x, peak, blocks, coded)
        cuts = coded.ends[:-1][:: self._header.piece_tokens // BLOCK]
        table = Header(blocks.settings, tokens, coded.channels).to_bytes()
        pieces = (piece.data for piece in np.split(coded.data, cuts[1:]))
        return Run.of([table, *pieces]), blocks.settings.step


encoder = Encoder


def chunk_batches(*_: object) -> None:
    """TKV1 is encoded on the CPU, which gains nothing from batches."""


def decoding_bytes(header: container.Header, size: int) -> int:
    """A GPU holds all the bytes, and tables that are smaller than those."""
    return 2 * size


def _within(
    allowed: float, source: Source, x: Floats, peak: float, blocks: BlockEncoder, coded: Coded
) -> tuple[BlockEncoder, Coded]:
    """Codes `x` again with finer steps, until the sum of its squared errors is at most `allowed`.

    The first step suits errors that are spread evenly. Those of a repeated token are not.
    """
    finest = _finest_step(peak)
    if (_F32_ROUNDING * peak) ** 2 * x.size > allowed / 1000:  # else it is not worth adding up
        allowed -= _F32_ROUNDING**2 * lib.tkv1_sum_of_squares(pointer(x), x.size)
    while (made := coded.squared_error * blocks.settings.step**2) > allowed:
        if blocks.settings.step <= finest or allowed <= 0:
            raise KVCodecError(
                f"{source.layout.name} reach {peak:.3g}, too far for TKV1's f32 arithmetic at this "
                "error; use a larger error, or codec tkv2"
            )
        step = max(blocks.settings.step * _STEP_MARGIN * math.sqrt(allowed / made), finest)
        settings = replace(blocks.settings, step=step, sink_div=_sink_div(step, finest))
        blocks = blocks._replace(settings=settings)
        coded = blocks.encode(x)
    return blocks, coded


def _lane_width(hd: int) -> int:
    """Returns a divisor near LANE_CH; a multiple of 16 if possible, for 16-byte stores."""
    widths = [width for width in range(2, MAX_LANE_CH + 1, 2) if hd % width == 0]
    return min(widths, key=lambda width: (width % 16 != 0, abs(math.log(width / LANE_CH))))


def _finest_step(peak: float) -> float:
    """Returns the finest step at which residuals, which span two peaks, fit TKV1's 24 bits.

    It is a power of two, so that constants of 16 bits come back exactly, and f32 can hold it.
    """
    return float(2.0 ** max(math.frexp(peak * _PEAK_MARGIN)[1] - 23, -149))


def _sink_div(step: float, finest: float) -> int:
    return min(int(step / finest), rate.SINK_DIV)


def _step(
    source: Source, setting: Setting, bounded: bool, spread: float, peak: float
) -> tuple[float, int]:
    """Returns the step and `sink_div`. Integers have 24 bits, so a far peak coarsens sinks."""
    layout, scale = source.layout, source.layout.scale or 1.0
    finest = _finest_step(peak)
    if setting.name == "max_error":
        step = step_for_max_error(setting.value / scale, peak, layout.rope is not None)
        lowest = (finest + peak * 2.0**-19) * scale  # with twice `step_for_max_error`'s margin
    elif spread:
        step, lowest = step_for_error(setting.value, spread), finest / step_for_error(1, spread)
    else:
        return finest, 1
    if step < finest and bounded and peak:
        raise KVCodecError(
            f"{layout.name} reach {peak * scale:.3g}, too far for TKV1's 24-bit integers at "
            f"{setting.name} {setting.value:g}; use {setting.name} {rate.rounded_up(lowest):g} or "
            "more, or codec tkv2"
        )
    step = min(max(step, finest), finest * 2.0**30, 2.0**127)  # within 32-bit integers and f32
    return step, _sink_div(step, finest)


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

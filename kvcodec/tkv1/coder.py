"""TKV1 inside a .kvc: one GPU-layout stream for each array, cut into pieces between blocks."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from kvcodec import container
from kvcodec.coding import small_rows
from kvcodec.coding.decoder import Decoder
from kvcodec.coding.placement import pairs_of
from kvcodec.coding.rate import SINK_DIV, Setting, rounded_up, step_for_error, step_for_max_error
from kvcodec.coding.sources import Source, Survey
from kvcodec.container import EMPTY_TABLE, Container, Run
from kvcodec.container.selection import Part, Selection
from kvcodec.errors import KVCodecError, damaged, whole_number
from kvcodec.layout import ArrayLayout, Layout
from kvcodec.runtime.arrays import Floats
from kvcodec.runtime.native import lib, pointer
from kvcodec.runtime.threads import in_order
from kvcodec.tkv1.blocks import BlockEncoder, Coded
from kvcodec.tkv1.lanes import lane_decoder
from kvcodec.tkv1.settings import Settings
from kvcodec.tkv1.statistics import Statistics
from kvcodec.tkv1.stream import Header, Stream, find_substreams, parse_header
from kvcodec.tkv1.tables import MAX_WIDTH, Rows, Tables, Target, blocks_in
from kvcodec.tkv2.coder import surveys

CARRIES_SMALL_ROWS = False  # its streams are another project's format, so the container does
BLOCK = 128
LANE_CH = 32
_WORKING_BYTES = 512 << 20  # of f32 copies, over all the arrays being coded at once
_ALLOWED_EXCESS = 1.015  # of the RMS error over `error`, as in gpu/tkv2/encode.h
_F32_ROUNDING = 0.7 * 2**-23  # bounds the RMS error of decoding and RoPE, as a share of the values


def piece_tokens(layout: Layout) -> int:
    return 8 * BLOCK


def most_bytes(array: ArrayLayout) -> int:
    """A residual has at most 49 bits, each of which costs about one once its model has learnt.

    Until then it can cost 40 bytes, which is allowed for in a block's first tokens.
    """
    blocks, learning = -(-array.tokens // BLOCK), min(array.tokens, 8)
    channels = array.heads * (array.dim + 1)
    return 128 + channels * (6 + 8 * array.tokens + blocks * (3 + 32 * learning))


class Encoder:
    def __init__(
        self,
        header: container.Header,
        sources: Sequence[Source],
        setting: Setting,
        threads: int,
        lane_ch: int | None = None,
    ) -> None:
        if setting.name == "lossless":
            raise KVCodecError("codec tkv1 has no lossless mode; use tkv2")
        self._lane_ch = (
            lane_ch if lane_ch is None else whole_number("lane_ch", lane_ch, 2, MAX_WIDTH)
        )
        self._bounded = setting.name != "bits"  # otherwise a step may be coarser than asked for
        # This also waits for a GPU's queued work, which other threads' streams would not.
        self._arrays = list(zip(sources, surveys(sources, threads), strict=True))
        self._candidates = [small_rows.Candidates.of(*each) for each in self._arrays]
        largest = 4 * max(source.layout.size for source in sources)
        self._together = max(min(threads, len(sources), _WORKING_BYTES // (largest or 1)), 1)
        self._header, self._threads_each = header, -(-threads // self._together)

    def runs(self, setting: Setting) -> Iterator[Run]:
        steps = []
        coded = in_order(lambda each: self._encode(setting, *each), self._arrays, self._together)
        for run, step in coded:
            steps.append(step)
            yield run
        yield small_rows.pieces(self._header, self._candidates, steps)

    def _encode(self, setting: Setting, source: Source, survey: Survey) -> tuple[Run, float]:
        """An array's pieces, and the step that they have."""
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
            lane_ch=self._lane_ch or _lane_width(hd),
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
        return Run.of([table, *np.split(coded.data, cuts[1:])]), blocks.settings.step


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
        step = max(blocks.settings.step * 0.98 * math.sqrt(allowed / made), finest)
        settings = replace(blocks.settings, step=step, sink_div=_sink_div(step, finest))
        blocks = blocks._replace(settings=settings)
        coded = blocks.encode(x)
    return blocks, coded


def _lane_width(hd: int) -> int:
    """Near LANE_CH, and a multiple of 16 if possible, which allows 16-byte stores."""
    widths = [width for width in range(2, MAX_WIDTH + 1, 2) if hd % width == 0]
    return min(widths, key=lambda width: (width % 16 != 0, abs(math.log(width / LANE_CH))))


def _finest_step(peak: float) -> float:
    """A power of two, so that constants of 16 bits come back exactly. Residuals span two peaks."""
    return float(2.0 ** max(math.frexp(peak * 1.001)[1] - 23, -149))


def _sink_div(step: float, finest: float) -> int:
    return min(int(step / finest), SINK_DIV)


def _step(
    source: Source, setting: Setting, bounded: bool, spread: float, peak: float
) -> tuple[float, int]:
    """The step and `sink_div`. Integers have 24 bits, so sinks give up precision to a far peak."""
    layout, scale = source.layout, source.layout.scale or 1.0
    finest = _finest_step(peak)
    if setting.name == "max_error":
        step = step_for_max_error(setting.value / scale, peak, layout.rope is not None)
        least = (finest + peak * 2.0**-19) * scale
    elif spread:
        step, least = step_for_error(setting.value, spread), finest / step_for_error(1, spread)
    else:
        return finest, 1
    if step < finest and bounded and peak:
        raise KVCodecError(
            f"{layout.name} reach {peak * scale:.3g}, too far for TKV1's 24-bit integers at "
            f"{setting.name} {setting.value:g}; use {setting.name} {rounded_up(least):g} or more, "
            "or codec tkv2"
        )
    step = min(max(step, finest), finest * 2.0**30, 2.0**127)
    return step, _sink_div(step, finest)


def decoder(
    selection: Selection, device: str, verify: bool, threads: int, lasting: bool
) -> Decoder:
    if verify:
        selection.verify(threads)
    tables = Tables()
    parse = lambda part: _parse(selection.containers[part.chunk], part)  # noqa: E731
    # In threads, since finding the substreams is one cache miss after another.
    for stream, target in list(in_order(parse, selection.extent.parts, min(threads, 4))):
        tables.add(stream, target)
    small = small_rows.SmallRows(selection, device, verify, lasting=True)
    return lane_decoder(tables.packed(), len(selection.extent.arrays), device, threads, small)


def _parse(stored: Container, part: Part) -> tuple[Stream, Target]:
    array = part.array
    table = stored.pieces(part.table_piece, part.table_piece + 1)
    header, size = parse_header(table)
    s, span = header.settings, stored.header.piece_tokens
    expected = (len(table), array.heads, array.tokens, array.dim + array.dim % 2, True, 0)
    if (size, s.heads, header.tokens, s.hd, s.gpu, span % s.block) != expected:
        raise damaged(f"the TKV1 stream of {array.name} does not fit the .kvc header")
    held = blocks_in(header, part.t0 // span * span, min(-(-part.t1 // span) * span, array.tokens))
    stream = find_substreams(header, stored.pieces(part.pieces.start, part.pieces.stop), 0, held)
    wanted = blocks_in(header, part.t0, part.t1)
    first = part.row + s.span * np.arange(wanted.start, wanted.stop)[:, None]
    pairs = pairs_of(array.rope, array.dim)
    rows = Rows(first, np.ones_like(first))
    rope = array.rope is not None
    return stream, Target(part.t0, part.t1, rows, pairs, rope, array.start, part.place)

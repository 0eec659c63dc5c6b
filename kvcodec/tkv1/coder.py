"""TKV1 inside a .kvc: one GPU-layout stream for each array, cut into pieces between blocks."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from kvcodec.arrays import finish_queued_work
from kvcodec.decoder import Decoder
from kvcodec.errors import KVCodecError, damaged, whole_number
from kvcodec.layout import ArrayLayout
from kvcodec.placement import pairs_of
from kvcodec.rate import SINK_DIV, Setting, rounded_up, step_for_error, step_for_max_error
from kvcodec.selection import Part, Selection
from kvcodec.sources import Source
from kvcodec.threads import in_order
from kvcodec.tkv1.blocks import BlockEncoder
from kvcodec.tkv1.lanes import lane_decoder
from kvcodec.tkv1.settings import Settings
from kvcodec.tkv1.statistics import Statistics
from kvcodec.tkv1.stream import Header, Stream, find_substreams, parse_header
from kvcodec.tkv1.tables import MAX_WIDTH, Rows, Tables, Target, blocks_in

BLOCK = 128
PIECE_TOKENS = 1024
LANE_CH = 32
_WORKING_BYTES = 512 << 20  # of f32 copies, over all the arrays being coded at once


def most_bytes(array: ArrayLayout) -> int:
    """A residual has at most 49 bits, each of which costs about one once its model has learnt.

    Until then it can cost 40 bytes, which is allowed for in a block's first tokens.
    """
    blocks, learning = -(-array.tokens // BLOCK), min(array.tokens, 8)
    channels = array.heads * (array.dim + 1)
    return 128 + channels * (6 + 8 * array.tokens + blocks * (3 + 32 * learning))


def encode(
    sources: Sequence[Source], setting: Setting, exact: bool, threads: int, lane_ch: int | None
) -> Iterator[list[Any]]:
    """Each array's pieces. Unless `exact`, a step may be coarser than `setting` asks for."""
    if lane_ch is not None:
        whole_number("lane_ch", lane_ch, 2, MAX_WIDTH)
    for source in sources:  # other threads have other current streams
        finish_queued_work(source.array)
    largest = 4 * max(source.layout.size for source in sources)
    together = max(min(threads, len(sources), _WORKING_BYTES // (largest or 1)), 1)

    def encode_array(source: Source) -> list[Any]:
        x, peak = source.unrotated()
        heads, tokens, hd = x.shape
        step, sink_div = _step(source, setting, exact, source.spread(x), peak)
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
            lane_ch=lane_ch or _lane_width(hd),
        )
        own_threads = -(-threads // together)
        statistics = Statistics.of(x, tokens, settings, own_threads)
        coded = BlockEncoder(settings, statistics, own_threads).encode(x)
        cuts = coded.ends[:-1][:: PIECE_TOKENS // BLOCK]
        body = np.split(coded.data, cuts[1:]) if tokens else []
        return [Header(settings, tokens, coded.channels).to_bytes(), *body]

    return in_order(encode_array, sources, together)


def _lane_width(hd: int) -> int:
    """Near LANE_CH, and a multiple of 16 if possible, which allows 16-byte stores."""
    widths = [width for width in range(2, MAX_WIDTH + 1, 2) if hd % width == 0]
    return min(widths, key=lambda width: (width % 16 != 0, abs(math.log(width / LANE_CH))))


def _step(
    source: Source, setting: Setting, exact: bool, spread: float, peak: float
) -> tuple[float, int]:
    """The step and `sink_div`. Integers have 24 bits, so sinks give up precision to a far peak."""
    layout, scale = source.layout, source.layout.scale or 1.0
    # A power of two, so that constants come back exactly. Residuals span twice the peak.
    finest = 2.0 ** max(math.frexp(peak * 1.001)[1] - 23, -149)
    if setting.name == "max_error":
        step = step_for_max_error(setting.value / scale, peak, layout.rope is not None)
        least = (finest + peak * 2.0**-19) * scale
    elif spread:
        step, least = step_for_error(setting.value, spread), finest / step_for_error(1, spread)
    else:
        return finest, 1
    if step < finest and exact and peak:
        raise KVCodecError(
            f"{layout.name} reach {peak * scale:.3g}, too far for TKV1's 24-bit integers at "
            f"{setting.name} {setting.value:g}; use {setting.name} {rounded_up(least):g} or more"
        )
    step = min(max(step, finest), finest * 2.0**30, 2.0**127)
    return step, min(int(step / finest), SINK_DIV)


def decoder(selection: Selection, device: str, threads: int) -> Decoder:
    tables = Tables()
    # In threads, since finding the substreams is one cache miss after another.
    for stream, target in in_order(_parse, list(selection.parts()), min(threads, 4)):
        tables.add(stream, target)
    return lane_decoder(tables.packed(), len(selection.indices), device, threads)


def _parse(part: Part) -> tuple[Stream, Target]:
    array, container = part.array, part.container
    table = container.pieces(part.table_piece, part.table_piece + 1)
    header, size = parse_header(table)
    s, span = header.settings, container.header.piece_tokens
    expected = (len(table), array.heads, array.tokens, array.dim + array.dim % 2, True, 0)
    if (size, s.heads, header.tokens, s.hd, s.gpu, span % s.block) != expected:
        raise damaged(f"the TKV1 stream of {array.name} does not fit the .kvc header")
    held = blocks_in(header, part.t0 // span * span, min(-(-part.t1 // span) * span, array.tokens))
    stream = find_substreams(header, container.pieces(part.pieces.start, part.pieces.stop), 0, held)
    wanted = blocks_in(header, part.t0, part.t1)
    first = part.row + s.span * np.arange(wanted.start, wanted.stop)[:, None]
    pairs = pairs_of(array.rope, array.dim)
    rows = Rows(first, np.ones_like(first))
    rope = array.rope is not None
    return stream, Target(part.t0, part.t1, rows, pairs, rope, array.start, part.place)

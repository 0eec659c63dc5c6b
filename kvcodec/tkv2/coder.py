"""TKV2 as `kvcodec.codec` sees a coder."""

from collections.abc import Iterator, Sequence
from itertools import groupby

from kvcodec.coding.decoder import Decoder
from kvcodec.coding.rate import DEFAULT_ERROR, Setting
from kvcodec.coding.sources import Source, Survey
from kvcodec.container import Header, Run
from kvcodec.container.selection import Selection
from kvcodec.layout import ArrayLayout, Layout
from kvcodec.runtime.arrays import device_of, resolve_device
from kvcodec.tkv2.cpu import CpuEncoding, CpuTiles
from kvcodec.tkv2.cuda_decoding import CudaTiles
from kvcodec.tkv2.cuda_encoding import CudaEncoding
from kvcodec.tkv2.encoding import EmptyArrays, Encoding
from kvcodec.tkv2.jobs import BLOCK, lanes_of, table_bytes

CARRIES_SMALL_ROWS = True  # in its tiles


def piece_tokens(layout: Layout) -> int:
    """Fewer for a wide batch, whose pieces would be too large."""
    return BLOCK if max(map(lanes_of, layout.arrays)) > 1 << 14 else 4 * BLOCK


def most_bytes(array: ArrayLayout) -> int:
    """A value is at most a symbol, an escape and raw bits, 48 bits in all; rANS adds a little."""
    lanes, blocks = lanes_of(array), -(-array.tokens // BLOCK)
    return int(table_bytes(lanes, 4)) + blocks * (5 * lanes + 24) + array.size * 25 // 4


class Encoder:
    def __init__(
        self, header: Header, sources: Sequence[Source], setting: Setting, threads: int
    ) -> None:
        self._encodings = _measured(
            sources, header.piece_tokens, setting.name == "lossless", threads
        )

    def runs(self, setting: Setting) -> Iterator[Run]:
        for encoding in self._encodings:
            yield from encoding.runs(setting)


def runs_with_tables(
    sources: Sequence[Source], span: int, tables: Sequence[bytes], threads: int
) -> Iterator[Run]:
    """For arrays on one device whose table pieces the caller has made."""
    device, usual = device_of(sources[0].array), Setting("error", DEFAULT_ERROR)
    if device == "cpu":
        return CpuEncoding(sources, span, False, threads, tables).runs(usual)
    return CudaEncoding(sources, span, False, device, tables).runs(usual)


def spreads(sources: Sequence[Source], threads: int) -> list[float]:
    """For each array, what `error` is a share of. Every coder goes by this."""
    encodings = _measured(sources, 4 * BLOCK, False, threads)
    return [spread for each in encodings for spread in each.spreads()]


def surveys(sources: Sequence[Source], threads: int) -> list[Survey]:
    """Each array's spread, and what tells its small rows. It refuses NaN and infinity."""
    encodings = _measured(sources, 4 * BLOCK, False, threads)
    return [survey for each in encodings for survey in each.surveys()]


def _measured(
    sources: Sequence[Source], span: int, lossless: bool, threads: int
) -> list[Encoding | EmptyArrays]:
    """Arrays are coded where they are, so a model may be spread over several devices."""

    def device_for(source: Source) -> str | None:
        return device_of(source.array) if source.layout.tokens else None

    def encoding(device: str | None, group: list[Source]) -> Encoding | EmptyArrays:
        if device is None:
            return EmptyArrays(len(group))
        if device == "cpu":
            return CpuEncoding([source.on_host() for source in group], span, lossless, threads)
        return CudaEncoding(group, span, lossless, resolve_device(device))

    return [encoding(device, list(group)) for device, group in groupby(sources, device_for)]


def decoder(
    selection: Selection, device: str, verify: bool, threads: int, lasting: bool, windows: int = 16
) -> Decoder:
    if device != "cpu":
        return CudaTiles(selection, device, verify, threads, lasting, windows)
    if verify:
        selection.verify(threads)
    return CpuTiles(selection, threads, lasting)

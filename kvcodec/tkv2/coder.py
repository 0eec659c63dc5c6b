"""TKV2 as a `Coder` (coding/protocols.py): it picks the CPU's or the GPU's way for each array."""

from collections import Counter
from collections.abc import Generator, Iterator, Sequence
from itertools import groupby

from kvcodec.coding.options import CodingOptions, DecodingOptions
from kvcodec.coding.rate import ERROR_KNOB
from kvcodec.coding.sources import Source, Survey
from kvcodec.coding.uploads import UPLOAD_BUFFERS
from kvcodec.container import Header, Run
from kvcodec.container.selection import Selection
from kvcodec.layout import Layout
from kvcodec.runtime import cuda
from kvcodec.runtime.arithmetic import ceil_div
from kvcodec.runtime.arrays import resolve_device
from kvcodec.runtime.threads import thread_count
from kvcodec.tkv2.batching import chunks_in_a_batch
from kvcodec.tkv2.cpu import CpuEncoding, CpuTileDecoder
from kvcodec.tkv2.cuda_chunks import CudaChunkEncoding
from kvcodec.tkv2.cuda_decoding import CudaTileDecoder
from kvcodec.tkv2.cuda_encoding import CudaEncoding
from kvcodec.tkv2.cuda_stored import Incompressible, stored_batches
from kvcodec.tkv2.encoding import ArrayErrors, EmptyArrays, Encoding, Mode, likely_room
from kvcodec.tkv2.jobs import BLOCK, LANES, QUAD, max_table_bytes

_PIECE_TOKENS = 4 * BLOCK
_MEASURING = Mode(_PIECE_TOKENS)  # for arrays that are only measured
_MAX_LANES_OF_LONG_PIECES = 1 << 14  # a wider batch gets pieces of one block, to bound their size
# A value is at most a symbol, an escape and raw bits: 48 bits, or 50 with what rANS adds. A block
# also has a state for each lane, a directory entry for each tile, and padding.
_MAX_VALUE_BITS, _BYTES_PER_LANE, _BYTES_PER_BLOCK = 50, 5, 24
_MAX_UPLOADS = 16  # the last upload's decoding overlaps nothing, so it should be a small share


def header(layout: Layout, options: CodingOptions) -> Header:
    widths = {(array.heads, array.dim) for array in layout.arrays}
    is_wide = any(heads * ceil_div(dim, QUAD) > _MAX_LANES_OF_LONG_PIECES for heads, dim in widths)
    return Header("tkv2", dict([options.setting]), BLOCK if is_wide else _PIECE_TOKENS, layout)


def max_bytes(header: Header) -> int:
    arrays, total = header.layout.arrays, 0
    for (heads, tokens, dim), count in Counter((a.heads, a.tokens, a.dim) for a in arrays).items():
        lanes, values = heads * ceil_div(dim, QUAD), heads * tokens * dim
        blocks = ceil_div(tokens, BLOCK) * (_BYTES_PER_LANE * lanes + _BYTES_PER_BLOCK)
        total += count * (max_table_bytes(lanes) + blocks + values * _MAX_VALUE_BITS // 8)
    return total


class Encoder:
    knob = ERROR_KNOB

    def __init__(self, header: Header, sources: Sequence[Source], options: CodingOptions) -> None:
        self._header, self._setting = header, options.setting
        mode = Mode(header.piece_tokens, lossless=options.setting.name == "lossless")
        self._encodings = _encodings(sources, mode, thread_count(options.threads))

    def encode(self, coarseness: float | None) -> tuple[Header, Iterator[Run]]:
        setting = self._setting.at(coarseness)
        return self._header, (run for each in self._encodings for run in each.runs(setting))

    def track_errors(self) -> None:
        """Makes the runs that follow measure their errors. All arrays must be on the host."""
        for each in self._on_host():
            each.track_errors()

    def errors(self) -> list[ArrayErrors]:
        """Returns each array's, once all runs have been taken after `track_errors`."""
        return [errors for each in self._on_host() for errors in each.errors()]

    def _on_host(self) -> Iterator[CpuEncoding | EmptyArrays]:
        for each in self._encodings:
            assert isinstance(each, CpuEncoding | EmptyArrays)
            yield each


encoder = Encoder


def chunk_batches(
    header: Header,
    sources: Sequence[Source],
    starts: Sequence[int],
    options: CodingOptions,
    gpu_bytes: int,
) -> Generator[list[Run | None], None, None] | None:
    """Serves a cache on one GPU, unless `bits` needs a search for each chunk."""
    devices, setting = {source.array.device for source in sources}, options.setting
    if len(devices) > 1 or (device := str(devices.pop())) == "cpu" or setting.name == "bits":
        return None
    device, arrays = resolve_device(device), header.layout.arrays
    if isinstance(options, Incompressible) and sources[0].slots is not None:
        return stored_batches(header, sources, starts, device, gpu_bytes)
    strips = sum(ceil_div(array.heads * ceil_div(array.dim, QUAD), LANES) for array in arrays)
    tiles, room = strips * ceil_div(header.layout.tokens, BLOCK), likely_room(setting, arrays)
    if not (chunks := chunks_in_a_batch(len(starts), tiles, room, gpu_bytes, cuda.gpu(device))):
        return None
    mode = Mode(header.piece_tokens, lossless=setting.name == "lossless", chunks=chunks)
    cut = [Source(array, own.array, own.slots) for array, own in zip(arrays, sources, strict=True)]
    encoding = CudaChunkEncoding(cut, mode, device, origin=sources[0].layout.start)
    return encoding.batches(starts, setting, room)


def decoding_bytes(header: Header, size: int) -> int:
    """The bytes pass through a few buffers, each of which holds one of the uploads."""
    return size * (UPLOAD_BUFFERS + 1) // _MAX_UPLOADS


def decoder(
    selection: Selection, options: DecodingOptions, max_uploads: int = _MAX_UPLOADS
) -> CpuTileDecoder | CudaTileDecoder:
    if options.device == "cpu":
        return CpuTileDecoder(selection, options)
    return CudaTileDecoder(selection, options, max_uploads)


def measuring(sources: Sequence[Source], threads: int) -> Encoding:
    """Measures arrays with tokens on one device."""
    (encoding,) = _encodings(sources, _MEASURING, threads)
    assert isinstance(encoding, Encoding)
    return encoding


def chunk_measuring(sources: Sequence[Source], chunks: int, origin: int) -> CudaChunkEncoding:
    """Prepares to measure so many chunks at a time on a GPU, as `CudaChunkEncoding` describes."""
    device = resolve_device(str(sources[0].array.device))
    return CudaChunkEncoding(sources, _MEASURING._replace(chunks=chunks), device, origin)


def spreads(sources: Sequence[Source], threads: int) -> list[float]:
    """Returns what `error` is a share of, for each array. Every coder goes by this."""
    return [
        spread for each in _encodings(sources, _MEASURING, threads) for spread in each.spreads()
    ]


def surveys(sources: Sequence[Source], threads: int) -> list[Survey]:
    """Returns each array's spread and the sizes of its rows. It refuses NaN and infinity."""
    return [
        survey for each in _encodings(sources, _MEASURING, threads) for survey in each.surveys()
    ]


def _encodings(sources: Sequence[Source], mode: Mode, threads: int) -> list[Encoding | EmptyArrays]:
    """Arrays are coded where they are, so a model may be spread over several devices."""

    def device_for(source: Source) -> object:
        return source.array.device if source.layout.tokens else None

    def encoding(device: object, group: list[Source]) -> Encoding | EmptyArrays:
        if device is None:
            return EmptyArrays(len(group))
        if str(device) == "cpu":
            return CpuEncoding([source.on_host() for source in group], mode, threads)
        return CudaEncoding(group, mode, resolve_device(str(device)))

    return [encoding(device, list(group)) for device, group in groupby(sources, device_for)]

"""What encoding involves on either device: measure the arrays once, then code at any setting."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from kvcodec.coding.placement import Slots
from kvcodec.coding.rate import DEFAULT_SETTING, SINKS, Setting, step_for_error
from kvcodec.coding.sources import Source, Survey, source_places
from kvcodec.container import EMPTY_TABLE, Run
from kvcodec.container.spans import Spans
from kvcodec.errors import KVCodecError
from kvcodec.layout import ArrayLayout, Layout
from kvcodec.runtime.arithmetic import ceil_div
from kvcodec.runtime.arrays import ITEM_SIZES, Bytes, Floats, Halves, Records, from_bf16, to_bf16
from kvcodec.runtime.native import fill, struct_dtype
from kvcodec.tkv2.jobs import BLOCK, JOB, LANES, QUAD, make_jobs, max_table_bytes, padded, row_parts
from kvcodec.tkv2.stored import never_larger

SUMMARY, _MOMENTS = struct_dtype("Tkv2Summary"), struct_dtype("Tkv2Moments")
_CHANNEL_BYTES = struct_dtype("Tkv2Channel").itemsize
_MEASURED_BUFFERS = ("summaries", "channels", "row_sizes", "small_limits", "family", "class_bounds")
MAX_PIECE_BYTES = 2**32 - 8  # an aligned size that fits 32 bits
# A first guess at a tile's size; one that outgrows it is coded again. Gaussian values take
# log2(1.2 / error) bits each, and the margin covers channels that spread more than their array.
_GAUSSIAN_RATIO, _MARGIN_BITS = 1.2, 2.2
_LOSSLESS_SHARE, _MAX_ERROR_SHARE = 0.9, 0.6  # of an element's bits, for the other two settings
_TILE_OVERHEAD_BYTES = 1024  # for the rANS states and the trailer


def setting_fields(setting: Setting) -> dict[str, float]:
    """Returns the fields of a Tkv2Setting struct."""
    return {
        "step_per_spread": step_for_error(setting.value, 1) if setting.name == "error" else 0,
        "max_error": setting.value if setting.name == "max_error" else 0,
        "lossless": setting.name == "lossless",
    }


def likely_room(setting: Setting, arrays: Sequence[ArrayLayout]) -> int:
    """Returns a size in bytes that a tile of these arrays is unlikely to exceed."""
    if setting.name == "error":
        bits = min(max(math.log2(_GAUSSIAN_RATIO / setting.value), 0) + _MARGIN_BITS, 32)
    else:
        widest = max(ITEM_SIZES[array.dtype] for array in arrays)
        bits = 8 * widest * (_LOSSLESS_SHARE if setting.name == "lossless" else _MAX_ERROR_SHARE)
    tokens = min(max(array.tokens for array in arrays), BLOCK)
    return padded(int(QUAD * LANES * tokens * bits / 8) + _TILE_OVERHEAD_BYTES)


class ArrayErrors(NamedTuple):
    """How far an array's decoded values, in its own type and without its scale, are from it."""

    spread: float = 0.0  # what `error` is a share of
    squares: float = 0.0  # the sum of the squared errors
    largest: float = 0.0


class EmptyArrays:
    """Stands in for an `Encoding` of arrays without tokens, which need no work and no tables."""

    def __init__(self, count: int) -> None:
        self._count = count

    def runs(self, setting: Setting) -> Iterator[Run]:
        yield Run.of([EMPTY_TABLE] * self._count)

    def track_errors(self) -> None:
        """There are no values, and so no errors."""

    def errors(self) -> list[ArrayErrors]:
        return [ArrayErrors()] * self._count

    def spreads(self) -> list[float]:
        return [0.0] * self._count

    def surveys(self) -> list[Survey]:
        no_rows = np.empty((0, 0), np.uint16)
        return [Survey(0.0, no_rows, no_rows, np.empty(0, np.float32))] * self._count


class Mode(NamedTuple):
    """What an `Encoding` is set up for, whatever the rate."""

    piece_tokens: int
    lossless: bool = False
    chunks: int = 1  # the jobs cover the arrays so many times; see `Encoding.jobs_at`


class Measurements(NamedTuple):
    """Where the first two stages leave their results on a device, for a transform's kernels."""

    addresses: dict[str, int]  # by their fields in a Tkv2Work
    jobs: Records  # one for each array, which tells where its results are for the first chunk
    chunk_strides: dict[str, int]  # how far on those of the next chunk are
    places: Records
    slots: Slots | None

    @staticmethod
    def likely_bytes(layout: Layout) -> int:
        """Returns about what measuring a cache of this layout takes."""
        tiles, rows, channels = 0, 0, 0
        for array in layout.arrays:
            lanes = array.heads * ceil_div(array.dim, QUAD)
            tiles += ceil_div(lanes, LANES) * ceil_div(array.tokens, BLOCK)
            rows, channels = rows + array.heads * array.tokens, channels + QUAD * lanes
        return tiles * _MOMENTS.itemsize + 4 * rows + 2 * _CHANNEL_BYTES * channels


class EncodingWork:
    """The jobs for coding some arrays on one device, and the buffers that those need.

    Attributes:
        buffer_sizes: the bytes of each buffer that a Tkv2Work struct points to, by its field.
        addresses: where those buffers are, and the constant tables.
    """

    addresses: dict[str, int]

    def __init__(self, sources: Sequence[Source], mode: Mode) -> None:
        piece_tokens, lossless, chunks = mode
        self.sources, self.lossless, self.slots = sources, lossless, sources[0].slots
        self.arrays = arrays = [source.layout for source in sources]
        spans = Spans.whole(arrays, piece_tokens)
        if chunks > 1:
            spans = spans._replace(table=Spans.stacked([spans] * chunks).table.ravel())
        self.jobs = make_jobs(spans, with_tables=True, rotate=not lossless)
        self.places = source_places(sources)
        self.places["gain"] = [array.scale or 1 for array in arrays]
        self.table_jobs = np.flatnonzero(self.jobs.numbers == 0)  # one for each array
        heads, quads = spans.table["heads"], ceil_div(spans.table["dim"], QUAD)
        lanes, parts, owners = heads * quads, row_parts(quads), self.jobs.spans
        rooms, rows = max_table_bytes(lanes), heads * parts * spans.table["tokens"]
        fill(self.jobs.table, table=(rooms.cumsum() - rooms)[owners], row_parts=parts[owners])
        fill(self.jobs.table, first_row_size=(rows.cumsum() - rows)[owners], summary=owners)
        self.buffer_sizes = {
            "bytes": int(rooms.sum()),
            "summaries": len(rooms) * SUMMARY.itemsize,
            "moments": int(self.jobs.first_tiles[-1]) * _MOMENTS.itemsize,
            "channels": QUAD * int(lanes.sum()) * _CHANNEL_BYTES,
            "row_sizes": 4 * int(rows.sum()),
            "small_limits": 4 * int(lanes.sum()),
        }
        self._chunk_strides = {
            "chunk_arrays": len(arrays),
            "chunk_channels": QUAD * int(lanes.sum()) // chunks,
            "chunk_row_sizes": int(rows.sum()) // chunks,
            "chunk_tokens": arrays[0].tokens,
        }

    def measurements(self) -> Measurements:
        jobs = self.jobs.table[self.table_jobs[: len(self.arrays)]]
        addresses = {name: self.addresses[name] for name in _MEASURED_BUFFERS}
        return Measurements(addresses, jobs, self._chunk_strides, self.places, self.slots)

    def jobs_at(self, starts: Sequence[int], origin: int) -> Records:
        """Returns the leading jobs, as those of the chunks that start at these positions.

        The sources' arrays must reach that far, from position `origin` on.
        """
        chunks = self.jobs.spans // len(self.arrays)
        start = np.array(starts)[chunks[chunks < len(starts)]]
        table = self.jobs.table[: len(start)].view(np.uint8).copy().view(JOB)
        return fill(table, start=start, row=start - origin, sinks=np.maximum(SINKS - start, 0))


class Encoding(EncodingWork, ABC):
    """Arrays on one device, measured and ready to be coded."""

    @abstractmethod
    def summarise(self, setting: Setting) -> Records:
        """Makes the tables, and returns each array's Tkv2Summary."""

    def runs(self, setting: Setting) -> Iterator[Run]:
        """Yields all pieces, in order. A run's bytes last until the next run is asked for."""
        return never_larger(self.coded_runs(setting), self.jobs, self.sources)

    @abstractmethod
    def coded_runs(self, setting: Setting) -> Iterator[Run]:
        """Does what `runs` does, but keeps a coded piece even if it outgrew its elements."""

    @abstractmethod
    def contents(self, buffer: str) -> Bytes:
        """Returns one of the buffers that `buffer_sizes` names, on the host."""

    def has_zero_rows(self) -> bool:
        return bool(self.contents("moments").view(_MOMENTS)["has_zeros"].any())

    def spreads(self) -> list[float]:
        return self.summarise(DEFAULT_SETTING)["spread"].tolist()

    def surveys(self) -> list[Survey]:
        spreads = self.spreads()
        sizes = self.contents("row_sizes").view(np.uint16).reshape(-1, 2)
        limits = self.contents("small_limits").view(np.float32)
        firsts = self.jobs.table[self.table_jobs]
        return [
            _survey(
                job, spread, sizes[job["first_row_size"] :], limits[job["first_channel"] // QUAD :]
            )
            for job, spread in zip(firsts, spreads, strict=True)
        ]

    def checked(self, summaries: Records) -> Records:
        if not self.lossless:
            for index in np.flatnonzero(~np.isfinite(summaries["peak"])).tolist():
                self.sources[index].refuse_not_finite()
        return summaries

    def checked_sizes(self, sizes: list[int]) -> list[int]:
        if max(sizes) > MAX_PIECE_BYTES:
            raise KVCodecError(
                "a piece of this cache is over 4 GB; compress fewer sequences at once"
            )
        return sizes


def _survey(job: np.void, spread: float, sizes: Halves, limits: Floats) -> Survey:
    """Joins the parts that different tiles have of an array's rows."""
    fields = ("heads", "row_parts", "array_tokens", "quads")
    heads, parts, tokens, quads = (int(job[name]) for name in fields)
    sizes = sizes[: heads * parts * tokens].reshape(heads, parts, tokens, 2)
    peaks, sums = sizes[:, 0, :, 0], sizes[:, 0, :, 1]
    if parts > 1:
        first_lanes = quads * np.arange(heads)
        used = (first_lanes + quads - 1) // LANES - first_lanes // LANES + 1
        sizes = sizes * (np.arange(parts) < used[:, None])[..., None, None]
        with np.errstate(over="ignore"):  # such a row is not small
            peaks, sums = sizes[..., 0].max(1), to_bf16(from_bf16(sizes[..., 1]).sum(1))
    with np.errstate(over="ignore"):  # An infinite limit is right: every finite sum is below it.
        return Survey(spread, peaks, sums, limits[:heads] * np.float32(quads))

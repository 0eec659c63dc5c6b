"""What encoding involves on either device: measure the arrays once, then code at any setting."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from kvcodec.coding.placement import PLACE, place_of
from kvcodec.coding.rate import DEFAULT_SETTING, SINKS, Setting, step_for_error
from kvcodec.coding.sources import Source, Survey
from kvcodec.container import EMPTY_TABLE, Run
from kvcodec.container.spans import Spans
from kvcodec.errors import KVCodecError
from kvcodec.layout import ArrayLayout
from kvcodec.runtime.arithmetic import ceil_div
from kvcodec.runtime.arrays import ITEM_SIZES, Bytes, Floats, Halves, Records, from_bf16, to_bf16
from kvcodec.runtime.native import fill, struct_dtype
from kvcodec.tkv2.jobs import BLOCK, JOB, LANES, QUAD, make_jobs, max_table_bytes, padded, row_parts
from kvcodec.tkv2.stored import never_larger

SUMMARY = struct_dtype("Tkv2Summary")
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


class EmptyArrays:
    """Stands in for an `Encoding` of arrays without tokens, which need no work and no tables."""

    def __init__(self, count: int) -> None:
        self._count = count

    def runs(self, setting: Setting) -> Iterator[Run]:
        yield Run.of([EMPTY_TABLE] * self._count)

    def spreads(self) -> list[float]:
        return [0.0] * self._count

    def surveys(self) -> list[Survey]:
        no_rows = np.empty((0, 0), np.uint16)
        return [Survey(0.0, no_rows, no_rows, np.empty(0, np.float32))] * self._count


class Mode(NamedTuple):
    """What an `Encoding` is set up for, whatever the rate."""

    piece_tokens: int
    lossless: bool = False
    tables: Sequence[bytes] = ()  # a transform may bring each array's; nothing is measured then
    chunks: int = 1  # the jobs cover the arrays so many times; see `Encoding.jobs_at`


class EncodingWork:
    """The jobs for coding some arrays on one device, and the buffers that those need.

    Attributes:
        buffer_sizes: the bytes of each buffer that a Tkv2Work struct points to, by its field.
        given_buffers: the contents of those that do not start empty.
    """

    def __init__(self, sources: Sequence[Source], mode: Mode) -> None:
        piece_tokens, lossless, tables, chunks = mode
        self.sources, self.lossless, self.slots = sources, lossless, sources[0].slots
        self.arrays = arrays = [source.layout for source in sources]
        spans = Spans.whole(arrays, piece_tokens)
        if chunks > 1:
            spans = spans._replace(table=Spans.stacked([spans] * chunks).table.ravel())
        self.jobs = make_jobs(spans, with_tables=True, rotate=not lossless)
        paged = self.slots is not None
        self.places = np.array([place_of(source.array, paged=paged) for source in sources], PLACE)
        self.places["gain"] = [array.scale or 1 for array in arrays]
        self.table_jobs = np.flatnonzero(self.jobs.numbers == 0)  # one for each array
        heads, quads = spans.table["heads"], ceil_div(spans.table["dim"], QUAD)
        lanes, parts, owners = heads * quads, row_parts(quads), self.jobs.spans
        rooms, rows = max_table_bytes(lanes), heads * parts * spans.table["tokens"]
        fill(self.jobs.table, table=(rooms.cumsum() - rooms)[owners], row_parts=parts[owners])
        fill(self.jobs.table, first_row_size=(rows.cumsum() - rows)[owners], summary=owners)
        self.buffer_sizes = {"bytes": int(rooms.sum()), "summaries": len(rooms) * SUMMARY.itemsize}
        self.given_buffers: dict[str, Records] = {}
        if tables:
            spaced = (table.ljust(room, b"\0") for table, room in zip(tables, rooms, strict=True))
            summaries = fill(np.zeros(len(tables), SUMMARY), table_bytes=list(map(len, tables)))
            self.given_buffers["bytes"] = np.frombuffer(b"".join(spaced), np.uint8)
            self.given_buffers["summaries"] = summaries
        else:
            self.buffer_sizes |= {
                "moments": int(self.jobs.first_tiles[-1]) * struct_dtype("Tkv2Moments").itemsize,
                "channels": QUAD * int(lanes.sum()) * struct_dtype("Tkv2Channel").itemsize,
                "row_sizes": 4 * int(rows.sum()),
                "small_limits": 4 * int(lanes.sum()),
            }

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
        coded = self.coded_runs(setting)
        # Tables are given for a profile's coefficients, which may not have their header's type.
        return coded if self.given_buffers else never_larger(coded, self.jobs, self.sources)

    @abstractmethod
    def coded_runs(self, setting: Setting) -> Iterator[Run]:
        """Does what `runs` does, but keeps a coded piece even if it outgrew its elements."""

    @abstractmethod
    def contents(self, buffer: str) -> Bytes:
        """Returns one of the buffers that `buffer_sizes` names, on the host."""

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

    def checked_sizes(self, sizes: Records) -> Records:
        if sizes.max() > MAX_PIECE_BYTES:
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
    return Survey(spread, peaks, sums, limits[:heads] * np.float32(quads))

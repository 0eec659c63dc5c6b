"""What encoding involves on either device: measure the arrays once, then code at any setting."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

import numpy as np

from kvcodec.coding.placement import PLACE, place_of
from kvcodec.coding.rate import DEFAULT_ERROR, Setting, step_for_error
from kvcodec.coding.sources import Source, Survey
from kvcodec.container import EMPTY_TABLE, Run
from kvcodec.errors import KVCodecError
from kvcodec.runtime.arrays import ITEM_SIZES, Bytes, Floats, Halves, Records, from_bf16, to_bf16
from kvcodec.runtime.native import struct_dtype
from kvcodec.tkv2.jobs import (
    BLOCK,
    LANES,
    Stretch,
    make_jobs,
    padded,
    row_parts,
    table_bytes,
)
from kvcodec.tkv2.stored import never_larger

MOMENTS, CHANNEL = struct_dtype("Tkv2Moments"), struct_dtype("Tkv2Channel")
SUMMARY = struct_dtype("Tkv2Summary")
MAX_PIECE_BYTES = 2**32 - 8


def setting_fields(setting: Setting) -> tuple[float, float, bool]:
    """Those of a Tkv2Setting."""
    step_per_spread = step_for_error(setting.value, 1) if setting.name == "error" else 0
    return (
        step_per_spread,
        setting.value * (setting.name == "max_error"),
        setting.name == "lossless",
    )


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


class Encoding(ABC):
    """`sources` are on one device. If their `tables` are given, nothing is measured."""

    def __init__(
        self, sources: Sequence[Source], span: int, lossless: bool, tables: Sequence[bytes]
    ) -> None:
        self.sources, self.lossless, self.slots = sources, lossless, sources[0].slots
        arrays = [source.layout for source in sources]
        stretches = [Stretch(array, 0, array.tokens, span, i, 0) for i, array in enumerate(arrays)]
        self.jobs = make_jobs(stretches, with_tables=True, rotate=not lossless)
        paged = self.slots is not None
        self.places = np.array([place_of(source.array, paged=paged) for source in sources], PLACE)
        self.places["gain"] = [array.scale or 1 for array in arrays]
        table, owners = self.jobs.table, self.jobs.stretches
        (self.table_jobs,) = (self.jobs.numbers == 0).nonzero()  # one for each array
        heads, quads, tokens = (
            table[name][self.table_jobs].astype(np.int64)
            for name in ("heads", "quads", "array_tokens")
        )
        lanes, parts = heads * quads, row_parts(quads)
        rooms, rows = table_bytes(lanes, 4), heads * parts * tokens
        table["table"] = (rooms.cumsum() - rooms)[owners]
        table["first_row_size"], table["row_parts"] = (rows.cumsum() - rows)[owners], parts[owners]
        self.sizes = {  # of the buffers in a Tkv2Work
            "bytes": int(rooms.sum()),
            "moments": int(self.jobs.first_tiles[-1]) * MOMENTS.itemsize,
            "channels": 4 * int(lanes.sum()) * CHANNEL.itemsize,
            "summaries": len(arrays) * SUMMARY.itemsize,
            "row_sizes": 4 * int(rows.sum()),
            "small_limits": 4 * int(lanes.sum()),
        }
        self.given: dict[str, Records] = {}  # some of those buffers' contents
        if tables:
            spaced = (table.ljust(room, b"\0") for table, room in zip(tables, rooms, strict=True))
            self.given["bytes"] = np.frombuffer(b"".join(spaced), np.uint8)
            self.given["summaries"] = np.array([(0, 0, len(table)) for table in tables], SUMMARY)
            self.sizes = {name: self.sizes[name] for name in self.given}

    @abstractmethod
    def summarise(self, setting: Setting) -> Records:
        """Makes the tables, and gives each array's Tkv2Summary."""

    def runs(self, setting: Setting) -> Iterator[Run]:
        """All pieces, in order. A run's bytes are good until the next run is asked for."""
        coded = self.coded_runs(setting)
        # Tables are given for a profile's coefficients, which may not have their header's type.
        return coded if self.given else never_larger(coded, self.jobs, self.sources)

    @abstractmethod
    def coded_runs(self, setting: Setting) -> Iterator[Run]:
        """Like `runs`, but no piece is stored."""

    @abstractmethod
    def contents(self, buffer: str) -> Bytes:
        """Of one of the buffers that `sizes` names, on the host."""

    def spreads(self) -> list[float]:
        return self.summarise(Setting("error", DEFAULT_ERROR))["spread"].tolist()

    def surveys(self) -> list[Survey]:
        spreads = self.spreads()
        sizes = self.contents("row_sizes").view(np.uint16).reshape(-1, 2)
        limits = self.contents("small_limits").view(np.float32)
        firsts = self.jobs.table[self.table_jobs]
        return [
            _survey(
                job, spread, sizes[job["first_row_size"] :], limits[job["first_channel"] // 4 :]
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

    def likely_room(self, setting: Setting) -> int:
        """Bytes that a tile is unlikely to exceed."""
        if setting.name == "error":
            bits = min(max(math.log2(1.2 / setting.value), 0) + 2.2, 32)
        else:
            widest = max(ITEM_SIZES[source.layout.dtype] for source in self.sources)
            bits = 8 * widest * (0.9 if self.lossless else 0.6)
        tokens = min(int(self.jobs.table["tokens"].max()), BLOCK)
        return int(padded(int(4 * LANES * tokens * bits / 8) + 1024))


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

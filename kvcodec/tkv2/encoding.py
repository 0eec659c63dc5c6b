"""What encoding involves on either device: measure the arrays once, then code at any setting."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

import numpy as np

from kvcodec._native import struct_dtype
from kvcodec.arrays import ITEM_SIZES, Records
from kvcodec.container import Run
from kvcodec.errors import KVCodecError
from kvcodec.placement import PLACE, place_of
from kvcodec.rate import Setting, step_for_error
from kvcodec.sources import Source
from kvcodec.tkv2.jobs import BLOCK, LANES, Stretch, lanes_of, make_jobs, padded, table_bytes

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
        lanes = np.array([lanes_of(array) for array in arrays])
        rooms = table_bytes(lanes, 4)
        self.jobs.table["table"] = (rooms.cumsum() - rooms)[self.jobs.stretches]
        self.sizes = {  # of the buffers in a Tkv2Work
            "bytes": int(rooms.sum()),
            "moments": int(self.jobs.first_tiles[-1]) * MOMENTS.itemsize,
            "channels": 4 * int(lanes.sum()) * CHANNEL.itemsize,
            "summaries": len(arrays) * SUMMARY.itemsize,
        }
        self.given: dict[str, Records] = {}  # some of those buffers' contents
        if tables:
            spaced = (table.ljust(room, b"\0") for table, room in zip(tables, rooms, strict=True))
            self.given["bytes"] = np.frombuffer(b"".join(spaced), np.uint8)
            self.given["summaries"] = np.array([(0, 0, len(table)) for table in tables], SUMMARY)
            self.sizes |= {"moments": 0, "channels": 0}

    @abstractmethod
    def summarise(self, setting: Setting) -> Records:
        """Makes the tables, and gives each array's Tkv2Summary."""

    @abstractmethod
    def runs(self, setting: Setting) -> Iterator[Run]:
        """All pieces, in order. A run's bytes are good until the next run is asked for."""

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
        arrays = [source.layout for source in self.sources]
        if setting.name == "error":
            bits = min(max(math.log2(1.2 / setting.value), 0) + 2.2, 32)
        else:
            bits = (
                8
                * max(ITEM_SIZES[array.dtype] for array in arrays)
                * (0.9 if self.lossless else 0.6)
            )
        tokens = min(max(array.tokens for array in arrays), BLOCK)
        return int(padded(int(4 * LANES * tokens * bits / 8) + 1024))

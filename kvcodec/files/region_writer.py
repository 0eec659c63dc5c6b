"""Writes arrays to their regions in a file whose size is known."""

import math
from typing import BinaryIO

import numpy as np

from kvcodec.files.regions import Region
from kvcodec.runtime.arrays import Array
from kvcodec.runtime.large_outputs import LargeOutput
from kvcodec.runtime.workspace import Workspace

# A system call for each run of bytes beats the mapping's fault for each page from about this size.
_MIN_RUN_BYTES = 32 << 10


class RegionWriter:
    """Reserves the file, so that a full disk is an error at once. Threads may write side by side.

    Args:
        write_behind: as for a `LargeOutput`.

    Attributes:
        mapped: the file's bytes, for reading and writing.
    """

    def __init__(
        self, file: BinaryIO, size: int, workspace: Workspace, *, write_behind: bool
    ) -> None:
        self.mapped = workspace.reserve(file, size)
        self._file = LargeOutput(file, write_behind=write_behind)

    def write(self, region: Region, rows: Array) -> None:
        """Does what `Region.write` does."""
        size, outer = region.runs()
        repeats = math.prod(region.shape[axis] for axis in outer)
        # With a stride of 0, there are more elements than the runs hold.
        if size < _MIN_RUN_BYTES or size * repeats != region.nbytes:
            region.write(self.mapped, rows)
            return
        inner = [axis for axis in range(len(region.shape)) if axis not in outer]
        inner.sort(key=lambda axis: -region.strides[axis])
        in_file_order = region.bits_of(rows).transpose(*outer[::-1], *inner)
        stored_type = region.bits(self.mapped).dtype
        indices = np.ndindex(in_file_order.shape[: len(outer)])
        for offset, index in zip(region.run_offsets(outer).tolist(), indices, strict=True):
            run = np.ascontiguousarray(in_file_order[index], stored_type)
            self._file.write(offset, run.reshape(-1).view(np.uint8))

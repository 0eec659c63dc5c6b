"""Runs the lane decoder over packed tables, on the CPU or on a GPU."""

from typing import NamedTuple

import numpy as np

from kvcodec.coding.decoder import CpuDecoder, CudaDecoder, Decoder, Destination
from kvcodec.coding.placement import slot_map
from kvcodec.coding.small_rows import SmallRows
from kvcodec.runtime import cuda
from kvcodec.runtime.arrays import Records, Words
from kvcodec.runtime.cuda import WARP_THREADS
from kvcodec.runtime.native import checked, fill, lib, new_struct, pointer, struct_dtype
from kvcodec.runtime.threads import Job, Progress
from kvcodec.tkv1.bundles import split_lanes
from kvcodec.tkv1.layout import DECODING_BLOCKS, seated
from kvcodec.tkv1.tables import Packed, padded
from kvcodec.tkv2.cpu import chosen_path

# The fields that `Packed` and the Tkv1Tables struct have in common.
_TABLES = ("lanes", "chans", "prior", "sides", "hot", "entries", "pairs", "rows")


def lane_decoder(
    packed: Packed, places: int, device: str, threads: int, small: SmallRows | None = None
) -> Decoder:
    if device == "cpu":
        return CpuLaneDecoder(packed, threads, small)
    return CudaLaneDecoder(packed, places, device, small)


def _tables_of(packed: Packed) -> dict[str, Records]:
    return {name: getattr(packed, name) for name in _TABLES}


class CpuLaneDecoder(CpuDecoder):
    def __init__(self, packed: Packed, threads: int, small: SmallRows | None) -> None:
        super().__init__(threads)
        self._small = small
        self._arrays = dict(_tables_of(packed), stream=packed.stream())
        addresses = {name: array.ctypes.data for name, array in self._arrays.items()}
        self._tables = new_struct("Tkv1Tables", small=small.table() if small else {}, **addresses)
        values = int((packed.lanes["tokens"].astype(np.int64) * packed.lanes["width"]).sum())
        self._jobs = split_lanes(0, len(packed.lanes), values, threads)

    def run(self, destination: Destination, progress: Progress | None = None) -> None:
        source = (chosen_path(), pointer(self._tables))
        target = (pointer(destination.places), slot_map(destination.slots), destination.decode_only)

        def decode(lanes: Job, status: Words) -> None:
            checked(lib.tkv1_decode_lanes(*source, *lanes, *target, pointer(status)))

        self.run_jobs(decode, self._jobs, progress)
        if self._small:
            self._small.restore(self, destination)


class Schedule(NamedTuple):
    order: Words  # the lanes' numbers, 32 to a warp
    warps: Records  # Tkv1Warp structs, as [thread blocks, warps of each]
    grid: cuda.Grid


def schedule(packed: Packed, gpu: cuda.Gpu) -> Schedule:
    """Deals lanes out to warps, and warps to thread blocks.

    Lanes of the same channels share a warp, so that its threads loop about equally often.
    """
    hot_words = packed.sides["hot_words"].astype(np.int64)
    order = np.argsort(-hot_words << 32 | packed.lanes["chan"]).astype(np.uint32)
    first = np.arange(0, len(order), WARP_THREADS)
    count = np.minimum(len(order) - first, WARP_THREADS)
    warps = fill(np.zeros(len(first), struct_dtype("Tkv1Warp")), first=first, count=count)
    return Schedule(order, *seated(warps, hot_words[order[first]], gpu, DECODING_BLOCKS))


class CudaLaneDecoder(CudaDecoder):
    def __init__(self, packed: Packed, places: int, device: str, small: SmallRows | None) -> None:
        super().__init__(device, places)
        self._small = small
        self._kernel = cuda.kernel(device, "tkv1/decode.cu", "tkv1_decode", self.defines)
        stream = target = self.allocate(packed.stream_bytes).zero_().data_ptr()
        for segment in packed.segments:
            cuda.copy(device, target, segment.ctypes.data, len(segment), self.stream.cuda_stream)
            target += padded(len(segment))
        order, warps, self._grid = schedule(packed, cuda.gpu(device))
        *tables, warps_at, order_at = self.upload([*_tables_of(packed).values(), warps, order])
        self._launch = new_struct(
            "Tkv1Launch",
            tables=dict(zip(_TABLES, tables, strict=True), stream=stream),
            warps=warps_at,
            order=order_at,
            scratch=self.allocate(4 * packed.scratch_words).data_ptr(),
            status=self.status_address,
        )
        fill(self._launch["tables"], small=small.table() if small else {})
        self.wait()  # the caller may now change or free its bytes

    def run(self, destination: Destination, progress: Progress | None = None) -> None:
        places, slots, decode_only = destination
        launch = fill(self._launch.copy(), slots=slot_map(slots), decode_only=decode_only)
        self.launch_for(places, self._kernel, self._grid, self.enter_stream(), launch)
        if self._small:
            self._small.restore(self, destination)

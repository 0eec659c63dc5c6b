"""Runs the lane decoder over packed tables, on the CPU or on a GPU."""

from typing import NamedTuple

import numpy as np

from kvcodec.coding.decoder import CpuDecoder, CudaDecoder, Decoder, Destination
from kvcodec.coding.placement import slot_map
from kvcodec.coding.small_rows import SmallRows
from kvcodec.runtime import cuda
from kvcodec.runtime.arithmetic import ceil_div
from kvcodec.runtime.arrays import Records, Words
from kvcodec.runtime.cuda import WARP_THREADS
from kvcodec.runtime.native import checked, fill, lib, new_struct, pointer, struct_dtype
from kvcodec.runtime.threads import Job, Progress, split
from kvcodec.tkv1.tables import Packed, padded

BLOCKS_PER_PROCESSOR, WARPS_PER_BLOCK = 2, 16  # as in the kernel's launch bounds
_RESERVED_BYTES = 1024  # of shared memory, which the driver takes from each thread block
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
        self._jobs = split(0, len(packed.lanes), values, threads)

    def run(self, destination: Destination, progress: Progress | None = None) -> None:
        target = (pointer(destination.places), slot_map(destination.slots), destination.decode_only)

        def decode(lanes: Job, status: Words) -> None:
            checked(lib.tkv1_decode_lanes(pointer(self._tables), *lanes, *target, pointer(status)))

        self.run_jobs(decode, self._jobs, progress)
        if self._small:
            self._small.restore(self, destination)


class Schedule(NamedTuple):
    order: Words  # the lanes' numbers, 32 to a warp
    warps: Records  # Tkv1Warp structs, as [thread blocks, warps of each]
    grid: cuda.Grid


def schedule(packed: Packed, processors: int, shared_per_block: int) -> Schedule:
    """Deals lanes out to warps, and warps to thread blocks of about `shared_per_block` bytes.

    Lanes of the same channels share a warp, so that its threads loop about equally often.
    """
    hot_words = packed.sides["hot_words"].astype(np.int64)
    order = np.argsort(-hot_words << 32 | packed.lanes["chan"]).astype(np.uint32)
    needs = (WARP_THREADS * hot_words[order[::WARP_THREADS]]).tolist()  # in words, largest first
    room = max(shared_per_block // 4, *needs[:1], 0)
    max_warps = min(ceil_div(len(needs), processors), WARPS_PER_BLOCK)  # a small batch spreads out
    seats: list[int] = []
    blocks, large, small = 0, 0, len(needs) - 1
    while large <= small:  # a block takes the largest warps that fit, and then the smallest
        member = used = 0
        while large <= small and member < max_warps and used + needs[small] <= room:
            if used + needs[large] <= room:
                warp, large = large, large + 1
            else:
                warp, small = small, small - 1
            seats += (blocks, member, WARP_THREADS * warp, used)
            member, used = member + 1, used + needs[warp]
        blocks += 1
    block_of, member_of, firsts, offsets = np.array(seats, np.int64).reshape(-1, 4).T
    members, counts = int(member_of.max(initial=0)) + 1, (len(order) - firsts).clip(0, WARP_THREADS)
    warps = np.zeros((blocks, members), struct_dtype("Tkv1Warp"))
    for name, values in {"first": firsts, "count": counts, "shared": offsets}.items():
        warps[name][block_of, member_of] = values
    shared = 4 * min(room, sum(needs[:members]))
    return Schedule(order, warps, cuda.Grid(blocks, WARP_THREADS * members, shared))


class CudaLaneDecoder(CudaDecoder):
    def __init__(self, packed: Packed, places: int, device: str, small: SmallRows | None) -> None:
        super().__init__(device, places)
        self._small, gpu = small, cuda.gpu(device)
        self._kernel = cuda.kernel(device, "tkv1/decode.cu", "tkv1_decode", self.defines)
        stream = target = self.allocate(packed.stream_bytes).zero_().data_ptr()
        for segment in packed.segments:
            cuda.copy(device, target, segment.ctypes.data, len(segment), self.stream.cuda_stream)
            target += padded(len(segment))
        shared = gpu.shared_per_processor // BLOCKS_PER_PROCESSOR - _RESERVED_BYTES
        order, warps, self._grid = schedule(packed, gpu.processors, shared)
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

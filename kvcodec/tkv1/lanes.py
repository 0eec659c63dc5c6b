"""Runs the lane decoder over packed tables, on the CPU or on a GPU."""

from typing import NamedTuple

import numpy as np

from kvcodec.coding.decoder import CpuDecoder, CudaDecoder, Decoder
from kvcodec.coding.placement import Slots, c_slot_map, slot_map
from kvcodec.coding.small_rows import SmallRows
from kvcodec.runtime import cuda
from kvcodec.runtime.arrays import Records, Words
from kvcodec.runtime.native import checked, ffi, lib, pointer, struct_dtype
from kvcodec.runtime.threads import Progress, split
from kvcodec.tkv1.tables import Packed, padded

WARP, LAUNCH = struct_dtype("Tkv1Warp"), struct_dtype("Tkv1Launch")
BLOCKS_PER_PROCESSOR = 2  # with WARPS_PER_BLOCK, as in the kernel's launch bounds
WARPS_PER_BLOCK = 16
_RESERVED_BYTES = 1024  # of shared memory, which the driver takes from each block


def lane_decoder(
    packed: Packed, places: int, device: str, threads: int, small: SmallRows | None = None
) -> Decoder:
    if device == "cpu":
        return CpuLanes(packed, threads, small)
    return CudaLanes(packed, places, device, small)


class CpuLanes(CpuDecoder):
    def __init__(self, packed: Packed, threads: int, small: SmallRows | None) -> None:
        super().__init__(threads)
        self._small = small
        self._arrays = (packed.stream(), *packed.small_tables)
        self._tables = ffi.new("Tkv1Tables*", [pointer(array) for array in self._arrays])
        if small:
            rows, count = small.table()
            self._tables.small = (ffi.cast("SmallRow*", rows), count)
        values = int((packed.lanes["tokens"].astype(np.int64) * packed.lanes["width"]).sum())
        self._jobs = split(0, len(packed.lanes), values, threads)

    def run(
        self, places: Records, slots: Slots | None, decode_only: bool, progress: Progress | None
    ) -> None:
        target = (pointer(places), c_slot_map(slots), bool(decode_only))

        def decode(job: tuple[int, int]) -> list[int]:
            status = ffi.new("uint32_t[2]")
            checked(lib.tkv1_decode_lanes(self._tables, *job, *target, status))
            return list(status)

        self.run_jobs(decode, self._jobs, progress)
        if self._small:
            self._small.restore(self, places, slots, decode_only)


class Schedule(NamedTuple):
    order: Words  # lanes, 32 to a warp
    warps: Records  # [blocks, warps per block]
    shared_bytes: int


def schedule(packed: Packed, processors: int, shared_per_block: int) -> Schedule:
    """Deals lanes out to warps, and warps to blocks with about `shared_per_block` bytes."""
    hot_words = packed.sides["hot_words"].astype(np.int64)
    order = np.argsort(-hot_words << 32 | packed.lanes["chan"]).astype(np.uint32)
    needs = (32 * hot_words[order[::32]]).tolist()  # in words, largest first
    room = max(shared_per_block // 4, *needs[:1], 0)
    most = min(-(-len(needs) // processors), WARPS_PER_BLOCK)  # a small batch spreads out
    seats: list[int] = []
    blocks = 0
    large, small = 0, len(needs) - 1
    while large <= small:  # the largest warps that fit, then the smallest in what is left
        member = used = 0
        while large <= small and member < most and used + needs[small] <= room:
            if used + needs[large] <= room:
                warp, large = large, large + 1
            else:
                warp, small = small, small - 1
            seats += (blocks, member, 32 * warp, used)
            member, used = member + 1, used + needs[warp]
        blocks += 1
    block_of, member_of, firsts, offsets = np.array(seats, np.int64).reshape(-1, 4).T
    warps = np.zeros((blocks, member_of.max(initial=0) + 1), WARP)
    fields = {"first": firsts, "count": np.minimum(len(order) - firsts, 32), "shared": offsets}
    for name, values in fields.items():
        warps[name][block_of, member_of] = values
    return Schedule(order, warps, 4 * min(room, sum(needs[: warps.shape[1]])))


class CudaLanes(CudaDecoder):
    def __init__(self, packed: Packed, places: int, device: str, small: SmallRows | None) -> None:
        super().__init__(device, places)
        self._small = small
        gpu = cuda.gpu(device)
        self._kernel = cuda.kernel(device, "tkv1/decode.cu", "tkv1_decode", self.defines)
        stream, at = self.allocate(packed.stream_bytes).zero_().data_ptr(), 0
        for segment in packed.segments:
            cuda.copy(
                device, stream + at, segment.ctypes.data, len(segment), self.stream.cuda_stream
            )
            at += padded(len(segment))
        shared = gpu.shared_per_processor // BLOCKS_PER_PROCESSOR - _RESERVED_BYTES
        order, warps, self._shared = schedule(packed, gpu.processors, shared)
        self._blocks, self._threads = len(warps), 32 * warps.shape[1]
        *tables, warps_at, order_at = self.upload([*packed.small_tables, warps, order])
        scratch = self.allocate(4 * packed.scratch_words).data_ptr()
        batch = (stream, *tables, small.table() if small else (0, 0))
        self._addresses = (batch, warps_at, order_at, scratch, self.status_address)
        self.wait()  # the caller may now change or free its bytes

    def run(
        self, places: Records, slots: Slots | None, decode_only: bool, progress: Progress | None
    ) -> None:
        stream = self.enter_stream()
        for first, window in self.windows(places) if self._blocks else ():
            launch = np.array([(*self._addresses, slot_map(slots), first, decode_only)], LAUNCH)
            self._kernel.launch(self._blocks, self._threads, self._shared, stream, launch, window)
        if self._small:
            self._small.restore(self, places, slots, decode_only)

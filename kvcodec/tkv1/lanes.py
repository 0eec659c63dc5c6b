"""Runs the lane decoder over packed tables, on the CPU or on a GPU."""

from typing import NamedTuple

import numpy as np

from kvcodec import _cuda
from kvcodec._native import checked, ffi, lib, pointer, struct_dtype
from kvcodec.arrays import Records, Words
from kvcodec.decoder import CpuDecoder, CudaDecoder, Decoder
from kvcodec.placement import Slots, c_slot_map, slot_map
from kvcodec.threads import Progress, in_order, split
from kvcodec.tkv1.tables import Packed, padded

WARP, LAUNCH = struct_dtype("Tkv1Warp"), struct_dtype("Tkv1Launch")
BLOCKS_PER_PROCESSOR = 2  # with WARPS_PER_BLOCK, as in the kernel's launch bounds
WARPS_PER_BLOCK = 16
_RESERVED_BYTES = 1024  # of shared memory, which the driver takes from each block


def lane_decoder(packed: Packed, places: int, device: str, threads: int) -> Decoder:
    return CpuLanes(packed, threads) if device == "cpu" else CudaLanes(packed, places, device)


class CpuLanes(CpuDecoder):
    def __init__(self, packed: Packed, threads: int) -> None:
        super().__init__(threads)
        self._arrays = (packed.stream(), *packed.small_tables)
        self._tables = ffi.new("Tkv1Tables*", [pointer(array) for array in self._arrays])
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

        for done, status in enumerate(in_order(decode, self._jobs, self.threads), 1):
            self.record(*status)
            if progress:
                progress(done, len(self._jobs))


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
    blocks = []
    large, small = 0, len(needs) - 1
    while large <= small:  # the largest warps that fit, then the smallest in what is left
        block: list[tuple[int, int, int]] = []
        used = 0
        while large <= small and len(block) < most and used + needs[small] <= room:
            if used + needs[large] <= room:
                warp, large = large, large + 1
            else:
                warp, small = small, small - 1
            block.append((32 * warp, min(len(order) - 32 * warp, 32), used))
            used += needs[warp]
        blocks.append(block)
    width = max(map(len, blocks), default=1)
    warps = np.array([block + [(0, 0, 0)] * (width - len(block)) for block in blocks], WARP)
    return Schedule(order, warps.reshape(-1, width), 4 * min(room, sum(needs[:width])))


class CudaLanes(CudaDecoder):
    def __init__(self, packed: Packed, places: int, device: str) -> None:
        super().__init__(device, places)
        gpu = _cuda.gpu(device)
        defines = (f"PLACES={self.capacity}",)
        self._kernel = _cuda.kernel(device, "tkv1_decode.cu", "tkv1_decode", defines)
        stream, at = self.allocate(packed.stream_bytes).zero_().data_ptr(), 0
        for segment in packed.segments:
            _cuda.copy_to_device(device, stream + at, segment, self.enter_stream())
            at += padded(len(segment))
        shared = gpu.shared_per_processor // BLOCKS_PER_PROCESSOR - _RESERVED_BYTES
        order, warps, self._shared = schedule(packed, gpu.processors, shared)
        self._blocks, self._threads = len(warps), 32 * warps.shape[1]
        *tables, warps_at, order_at = self.upload([*packed.small_tables, warps, order])
        scratch = self.allocate(4 * packed.scratch_words).data_ptr()
        self._addresses = ((stream, *tables), warps_at, order_at, scratch, self.status.data_ptr())
        self.wait()  # the caller may now change or free its bytes

    def run(
        self, places: Records, slots: Slots | None, decode_only: bool, progress: Progress | None
    ) -> None:
        stream = self.enter_stream()
        for first, window in self.windows(places) if self._blocks else ():
            launch = np.array([(*self._addresses, slot_map(slots), first, decode_only)], LAUNCH)
            self._kernel.launch(self._blocks, self._threads, self._shared, stream, launch, window)

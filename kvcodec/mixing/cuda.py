"""The stages of mixing on a GPU: kernels, and torch's matrix products between them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import cast

import torch

from kvcodec.container.writer import Payload
from kvcodec.mixing.products import add_product, product
from kvcodec.mixing.stages import Batch, Matrix, Stages
from kvcodec.mixing.tables import BLOCK, REFLECTORS, STRIP, Layers
from kvcodec.runtime import cuda
from kvcodec.runtime.arithmetic import ceil_div, round_up
from kvcodec.runtime.arrays import Records, address_of, as_tensor
from kvcodec.runtime.device import DeviceBytes, DeviceWork
from kvcodec.runtime.native import lib
from kvcodec.tkv2 import family
from kvcodec.tkv2.batching import mixed_decoding_grid

_KERNELS = {
    lib.MIX_GATHER: ("encode", "gather"),
    lib.MIX_FIND_BASIS: ("encode", "find_basis"),
    lib.MIX_BUILD_BASIS: ("basis", "build_basis"),
    lib.MIX_QUANTISE: ("encode", "quantise"),
    lib.MIX_ENCODE_TILES: ("encode", "encode_tiles"),
    lib.MIX_WRITE_NOTES: ("encode", "write_notes"),
    lib.MIX_PACK: ("encode", "pack"),
    lib.MIX_DECODE_TILES: ("decode", "decode_tiles"),
    lib.MIX_STORE: ("decode", "store"),
    lib.MIX_BUILD_FACTORS: ("basis", "build_factors"),
    lib.MIX_UNMIX_AND_STORE: ("decode", "unmix_and_store"),
}
_WARPS, _BLOCK_WARPS = 8, 32  # in a thread block, if a task takes a warp or the whole block
_ROW_WARPS = 20  # nearly all that a processor holds of the kernels that gather and store
_COLUMN_BYTES = 4 * BLOCK
# The dynamic shared memory of the stages whose tasks take a thread block each.
_BLOCK_TASKS = {
    lib.MIX_FIND_BASIS: (REFLECTORS + 1) * _COLUMN_BYTES,
    lib.MIX_BUILD_BASIS: REFLECTORS * _COLUMN_BYTES,
    lib.MIX_BUILD_FACTORS: REFLECTORS * _COLUMN_BYTES,
    lib.MIX_PACK: 0,
}
_SHARED_TILE_BYTES = 2 * (BLOCK + REFLECTORS) * (STRIP + 8)  # as in gpu/mixing/unmix.cuh


class CudaStages(Stages):
    item, basis_elements = 2, BLOCK * BLOCK

    def __init__(self, gpu: DeviceWork, *, lasting: bool) -> None:
        """If `lasting`, all memory lasts as long as `gpu`, and may be used on any stream."""
        self.gpu, self.device, self._card = gpu, gpu.device, cuda.gpu(gpu.device)
        self._allocate = gpu.allocate if lasting else gpu.temporary
        self.row_tasks = self._card.processors * _ROW_WARPS
        self.stream: int = gpu.stream.cuda_stream

    def kernel(self, stage: int) -> cuda.Kernel:
        """Compiles and loads the kernel, if this is its first use."""
        file, name = _KERNELS[stage]
        defines = self.gpu.defines if file == "decode" else ("PLACES=1",)
        return cuda.kernel(self.device, f"mixing/{file}.cu", f"mix_{name}", defines)

    @contextmanager
    def working(self) -> Iterator[None]:
        """The buffers may have been made in inference mode, and can then only be changed in it."""
        with torch.inference_mode(), torch.cuda.device(self.gpu.index), cuda.Current(self.device):
            yield

    def buffer(self, size: int) -> Matrix:
        return self._allocate(round_up(size, 8))

    def elements(self, count: int) -> Matrix:
        return self._allocate(2 * count).view(torch.float16)

    def floats(self, buffer: Matrix) -> Matrix:
        return as_tensor(buffer).view(torch.float32)

    def stride_for(self, columns: int) -> int:
        return round_up(columns, 64)  # so that rows start on a cache line

    def upload(self, tables: Sequence[Records]) -> list[int]:
        return self.gpu.upload(tables)

    def overwrite(self, buffer: Matrix, table: Records) -> None:
        self.gpu.overwrite(as_tensor(buffer), table)

    def fetch(self, buffer: Matrix) -> Callable[[], Records]:
        return self.gpu.fetch(as_tensor(buffer)).result

    def payload(self, buffer: Matrix, size: int) -> Payload:
        return DeviceBytes(as_tensor(buffer), size, self.gpu.stream)

    def run(self, stage: int, launch: Records, tasks: int, places: Records | None = None) -> None:
        if stage in _BLOCK_TASKS:
            grid = cuda.Grid(tasks, _BLOCK_WARPS * cuda.WARP_THREADS, _BLOCK_TASKS[stage])
        elif stage == lib.MIX_UNMIX_AND_STORE:
            grid = cuda.Grid(tasks // _WARPS, _WARPS * cuda.WARP_THREADS, _SHARED_TILE_BYTES)
        elif stage == lib.MIX_DECODE_TILES:
            grid = mixed_decoding_grid(tasks, family.decoding_table(False).nbytes, self._card)
        else:  # Few tasks are spread over all processors, since each is bound by its latency.
            blocks = max(ceil_div(tasks, _WARPS), min(tasks, self._card.processors))
            grid = cuda.Grid(blocks, _WARPS * cuda.WARP_THREADS)
        if places is None:
            self.kernel(stage).launch(grid, self.stream, launch)
        else:
            self.gpu.launch_for(places, self.kernel(stage), grid, self.stream, launch)

    def build_bases(self, batch: Batch) -> None:
        units, target = ceil_div(batch.height, _BLOCK_WARPS), {"data": address_of(batch.bases)}
        batch.run(lib.MIX_BUILD_BASIS, units=units, target=target)

    def mix(self, batch: Batch, source: Matrix, target: Matrix, *, inverse: bool) -> None:
        height = batch.height
        strides = (height * height, 1, height) if inverse else (height * height, height, 1)
        bases = cast(torch.Tensor, batch.bases).as_strided((batch.count, height, height), strides)
        product(bases, _by_block(batch, source), _by_block(batch, target))

    def can_fuse(self, layers: Layers, height: int) -> bool:
        return layers.is_regular and height == BLOCK

    def add_to_gram(self, batch: Batch, rows: Matrix, gram: Matrix, share: float) -> None:
        each = _by_block(batch, rows)
        add_product(each, each.mT, _by_block(batch, gram)[..., : batch.height], share)


def _by_block(batch: Batch, matrix: Matrix) -> torch.Tensor:
    rows, (stride, _) = cast(torch.Tensor, matrix), cast(torch.Tensor, matrix).stride()
    strides = (
        (stride, batch.count * stride, 1) if batch.by_row else (batch.height * stride, stride, 1)
    )
    return rows.as_strided((batch.count, batch.height, rows.shape[1]), strides)

"""Chooses how gpu/attention/tiles.cuh cuts attention into thread blocks, tiles and splits.

The defaults come from benchmarks/attention_sweep.py. Nothing here needs a GPU.
"""

from typing import NamedTuple

from kvcodec.attention.formats import Format, kernel_defines
from kvcodec.attention.slabs import SLAB_TOKENS
from kvcodec.attention.smoothing import header_bytes
from kvcodec.errors import KVCodecError, brief
from kvcodec.runtime.arithmetic import ceil_div
from kvcodec.runtime.cuda import WARP_THREADS, Gpu, Grid, Launch
from kvcodec.runtime.native import lib

STRIP_ROWS = 16  # the rows of one MMA
MAX_SPLITS = 128  # More splits would fill a large GPU with fewer heads, but lengthen the merge.
_BUSY_WARPS = 8  # This many keep an SM busy; splitting the keys for more only lengthens the merge.
_MANY_SPLITS = 64  # From here on, filling the GPU lengthens the merge by more than it saves.
_RESERVED_SHARED = 1024  # The driver takes these bytes of shared memory in each thread block.
# An SM has four partitions. The warps of one share 512 registers a lane, and each may have 255.
_SM_PARTITIONS, _PARTITION_REGISTERS, _MAX_REGISTERS = 4, 512, 255
# A thread is allowed this many registers beside its accumulators. With fewer, more thread blocks
# would fit an SM, but the compiler might spill.
_OTHER_REGISTERS = 88


class Tiling(NamedTuple):
    """Overrides how the GPU cuts up attention. A field of 0 keeps its default.

    With the same `keys` and `splits`, all tilings give the same bits. The CPU ignores a tiling.

    Attributes:
        warps: the warps in a thread block: 1, 2, 4 or 8.
        strips: the strips of 16 query rows that each warp takes: 1 or 2.
        keys: the keys in a tile: 16, 32 or 64.
        stages: the tiles in shared memory at once, as stages of the cp.async pipeline: 2 to 4.
        expand: where a tile is dequantised: in each warp's REGISTERS, or once in SHARED memory.
        splits: how many thread blocks share a sequence's keys (split-KV): up to 1,024.
    """

    warps: int = 0
    strips: int = 0
    keys: int = 0
    stages: int = 0
    expand: int = 0
    splits: int = 0


REGISTERS, SHARED = 1, 2
_CHOICES = ((1, 2, 4, 8), (1, 2), (16, 32, 64), (2, 3, 4), (REGISTERS, SHARED), range(1, 1025))


def check_tiling(tiling: object) -> Tiling:
    """Returns a checked copy, so that the cache of plans never holds the caller's object."""
    if not isinstance(tiling, Tiling):
        raise KVCodecError(f"tiling must be a Tiling, not {brief(tiling)}")
    for name, value, choices in zip(Tiling._fields, tiling, _CHOICES, strict=True):
        if type(value) is not int or (value and value not in choices):
            raise KVCodecError(f"a tiling's {name} must be in {choices}, not {brief(value)}")
    return Tiling(*tiling)


class TileKernel(NamedTuple):
    """One compiled variant of the loop over tiles, and the shape of its thread blocks."""

    defines: tuple[str, ...]
    threads: int
    shared: int  # bytes
    rows: int  # query rows
    busy_blocks: int  # This many thread blocks keep the whole GPU busy.
    full_blocks: int  # This many fit the GPU at once, in multiples of an SM's partitions.

    def splits(self, heads: int, rows: int, *, exact_copies: bool) -> int:
        """Returns as many splits of the keys as keep the GPU busy, for `rows` to each KV head.

        In a decoding step, the thread blocks of the exact copies end early. On a GPU with room to
        spare, that leaves some partitions with more long blocks than others, and the step waits
        for those. So such a step fills the GPU instead.
        """
        blocks_per_split = heads * ceil_div(rows, self.rows)
        splits = self.busy_blocks // blocks_per_split
        if exact_copies and rows <= STRIP_ROWS and splits < _MANY_SPLITS:
            splits = max(splits, self.full_blocks // blocks_per_split)
        return max(1, min(splits, MAX_SPLITS))

    def launch(self, heads: int, splits: int, rows: int) -> Launch:
        grid = Grid(heads * splits * ceil_div(rows, self.rows), self.threads, self.shared)
        return Launch("attention/tiles.cu", "attend_tiles", self.defines, grid)


def tiles_for(
    gpu: Gpu, dim: int, formats: tuple[Format, Format], rows: int, given: Tiling, *, anchored: bool
) -> TileKernel:
    """Chooses the kernel for `rows` query rows to each KV head, where `given` leaves it open."""
    if rows <= STRIP_ROWS:  # A decoding step's rows fit one warp, which has nobody to share with.
        default = Tiling(warps=1, strips=1, keys=32, stages=2, expand=REGISTERS)
    else:  # A second strip needs rows to fill it, and registers for its output.
        strips = 2 if rows > 4 * STRIP_ROWS and 2 * dim <= lib.MAX_HEAD_DIM else 1
        expand = REGISTERS if all(each.width == 16 for each in formats) else SHARED
        default = Tiling(warps=4, strips=strips, keys=64, stages=2, expand=expand)
    warps, strips, keys, stages, expand, _ = (a or b for a, b in zip(given, default, strict=True))
    block_rows = warps * strips * STRIP_ROWS
    # These are the bytes of one token's key and value, in their formats and in fp16.
    quantised, fp16 = sum(each.row_bytes(dim) for each in formats), 2 * 2 * dim

    def shared_bytes(keys: int) -> int:
        """Mirrors the layout at the top of tiles.cuh. A query is fp16, with two f32 factors."""
        tiles = keys * (stages * quantised + (fp16 if expand == SHARED else 0))
        tiles += stages * header_bytes(dim) if anchored else 0
        return block_rows * (2 * dim + 8) + max(tiles, SLAB_TOKENS * fp16)

    # A default tile shrinks until two thread blocks fit an SM.
    min_keys = given.keys or SLAB_TOKENS
    while keys > min_keys and 2 * shared_bytes(keys) > gpu.shared_per_processor:
        keys //= 2
    shared = shared_bytes(keys)
    if shared > gpu.shared_per_block or strips * dim > lib.MAX_HEAD_DIM:
        raise KVCodecError(f"{given} is too large for this GPU at dim {dim}; take smaller tiles")
    accumulators = strips * STRIP_ROWS * (dim + keys) // WARP_THREADS  # the output and the logits
    registers = min(accumulators + _OTHER_REGISTERS, _MAX_REGISTERS)
    by_registers = _SM_PARTITIONS * (_PARTITION_REGISTERS // registers) // warps
    resident = min(by_registers, gpu.shared_per_processor // (shared + _RESERVED_SHARED))
    defines = (
        *kernel_defines(dim, formats),
        f"ANCHORED={int(anchored)}",
        f"WARPS={warps}",
        f"STRIPS={strips}",
        f"TILE_KEYS={keys}",
        f"STAGES={stages}",
        f"EXPAND_IN_SHARED={int(expand == SHARED)}",
        f"RESIDENT_BLOCKS={resident}",
    )
    return TileKernel(
        defines,
        threads=WARP_THREADS * warps,
        shared=shared,
        rows=block_rows,
        busy_blocks=min(resident, _BUSY_WARPS // warps) * gpu.processors,
        full_blocks=resident // _SM_PARTITIONS * _SM_PARTITIONS * gpu.processors,
    )

"""How attention is cut into thread blocks. The defaults come from benchmarks/attention_sweep.py."""

from typing import NamedTuple

from kvcodec.attention.formats import FORMATS
from kvcodec.attention.pages import PAGE
from kvcodec.errors import KVCodecError, brief
from kvcodec.runtime.cuda import Gpu, Launch

_MOST_SPLITS = 128
_BUSY_WARPS = 8  # on each processor; more only lengthen the merge
_RESERVED_SHARED = 1024  # the driver's, in each block


class Tiling(NamedTuple):
    """Overrides the GPU's choices; 0 leaves one as it is. The CPU ignores it.

    With the same `keys` and `splits`, all tilings give the same bits.
    """

    warps: int = 0  # in a block: 1, 2, 4 or 8
    strips: int = 0  # of 16 rows, for each warp: 1 or 2
    keys: int = 0  # in a tile: 16, 32 or 64
    stages: int = 0  # tiles in shared memory at once: 2 to 4
    expand: int = 0  # REGISTERS: by each warp as it goes. SHARED: once for the block
    splits: int = 0  # of a sequence's keys


REGISTERS, SHARED = 1, 2
_CHOICES = ((1, 2, 4, 8), (1, 2), (16, 32, 64), (2, 3, 4), (REGISTERS, SHARED), range(1, 1025))


def check_tiling(tiling: Tiling) -> None:
    if not isinstance(tiling, Tiling):
        raise KVCodecError(f"tiling must be a Tiling, not {brief(tiling)}")
    for name, value, choices in zip(Tiling._fields, tiling, _CHOICES, strict=True):
        if type(value) is not int or (value and value not in choices):
            raise KVCodecError(f"a tiling's {name} must be in {choices}, not {brief(value)}")


class Tiles(NamedTuple):
    defines: tuple[str, ...]
    threads: int
    shared: int
    rows: int  # in a block
    slots: int  # blocks that keep the GPU busy

    def splits(self, heads: int, rows: int) -> int:
        """As many as fill the GPU once."""
        return max(1, min(self.slots // (heads * -(-rows // self.rows)), _MOST_SPLITS))

    def launch(self, columns: int, rows: int) -> Launch:
        """A column is one part of one KV head's keys."""
        shape = columns * -(-rows // self.rows), self.threads, self.shared
        return Launch("attention/tiles.cu", "attend_tiles", self.defines, *shape)


def tiles_for(gpu: Gpu, dim: int, formats: tuple[int, int], rows: int, given: Tiling) -> Tiles:
    """For `rows` queries to each KV head."""
    if rows <= 16:
        chosen = Tiling(1, 1, 32, 2, REGISTERS)
    else:
        wide = rows > 64 and dim <= 128
        chosen = Tiling(4, 2 if wide else 1, 64, 2, SHARED if any(formats) else REGISTERS)
    warps, strips, keys, stages, expand, _ = (a or b for a, b in zip(given, chosen, strict=True))
    coded, halves = sum(FORMATS[each].row_bytes(dim) for each in formats), 4 * dim

    def shared() -> int:
        tiles = keys * (stages * coded + (halves if expand == SHARED else 0))
        return warps * strips * 16 * (2 * dim + 8) + max(tiles, PAGE * halves)

    while not given.keys and keys > PAGE and 2 * shared() > gpu.shared_per_processor:
        keys //= 2
    if shared() > gpu.shared_per_block or strips * dim > 256:
        raise KVCodecError(f"{given} is too large for this GPU at dim {dim}; take smaller tiles")
    registers = min(strips * (dim + keys) // 2 + 88, 255)
    resident = min(
        4 * (512 // registers) // warps, gpu.shared_per_processor // (shared() + _RESERVED_SHARED)
    )
    values = {
        "DIM": dim,
        "KEY_FORMAT": formats[0],
        "VALUE_FORMAT": formats[1],
        "WARPS": warps,
        "STRIPS": strips,
        "TILE_KEYS": keys,
        "STAGES": stages,
        "SHARE_KEYS": int(expand == SHARED),
        "RESIDENT": resident,
    }
    defines = tuple(f"{name}={value}" for name, value in values.items())
    slots = min(resident, _BUSY_WARPS // warps) * gpu.processors
    return Tiles(defines, 32 * warps, shared(), 16 * warps * strips, slots)

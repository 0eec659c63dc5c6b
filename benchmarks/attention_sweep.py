"""Times tilings of attention, in ms. `attention/tiling.py` takes its defaults from this."""

from itertools import product

from attention_workload import NEW, Workload

from kvcodec.attention import Tiling
from kvcodec.attention.tiling import REGISTERS, SHARED

DECODE = [Tiling(1, 1, *rest, REGISTERS) for rest in product((32, 64), (2, 3, 4))]
DECODE.append(Tiling(1, 1, 32, 2, SHARED))
PREFILL = [
    Tiling(warps, strips, keys, 2, expand)
    for warps, strips, keys, expand in product((4, 8), (1, 2), (32, 64), (REGISTERS, SHARED))
]
SWEEPS = [  # batch, new tokens, format, tilings, splits
    (8, 1, "q8", DECODE, (6, 8, 12, 16, 24, 32)),
    (8, 1, "q4", DECODE, (8, 12, 16, 24, 32, 48)),
    (1, 1, "q4", DECODE, (33, 64, 99, 128, 198, 256)),
    (1, NEW, "q4_0", PREFILL, (1, 2, 3, 4)),
]

if __name__ == "__main__":
    for batch, new, format, tilings, splits in SWEEPS:
        work = Workload(batch, new)
        caches = work.caches(format=format)
        print(f"\n{format}, batch {batch}, {new} new tokens")
        print("warps strips keys stages expand    | splits", *(f"{n:7}" for n in splits))
        for tiling in tilings:
            work.check(caches, tiling=tiling)
            times = [work.time_ours(caches, 3, tiling=tiling._replace(splits=n)) for n in splits]
            where = "shared" if tiling.expand == SHARED else "registers"
            shape = "{:5} {:6} {:4} {:6}".format(*tiling)
            print(f"{shape} {where:9} |       ", *(f"{1e3 * each:7.4f}" for each in times))

"""Times tilings of attention, in ms. `attention/tiling.py` takes its defaults from this."""

from itertools import product

from attention_workload import NEW, Workload

from kvcodec.attention import Tiling
from kvcodec.attention.tiling import REGISTERS, SHARED

DECODE = [
    Tiling(warps=1, strips=1, keys=keys, stages=stages, expand=REGISTERS)
    for keys, stages in product((32, 64), (2, 3, 4))
]
DECODE.append(Tiling(warps=1, strips=1, keys=32, stages=2, expand=SHARED))
PREFILL = [
    Tiling(warps=warps, strips=strips, keys=keys, stages=2, expand=expand)
    for warps, strips, keys, expand in product((4, 8), (1, 2), (32, 64), (REGISTERS, SHARED))
]
SMOOTHED = {"format": "q4", "smooth": True, "sinks": 32, "recent": 64}  # as in transformers
SWEEPS = [  # batch, new tokens, the cache's settings, tilings, splits
    (8, 1, {"format": "q8"}, DECODE, (6, 8, 12, 16, 24, 32)),
    (8, 1, {"format": "q4"}, DECODE, (8, 12, 16, 24, 32, 48)),
    (8, 1, SMOOTHED, DECODE, (8, 12, 16, 20, 24, 32)),
    (1, 1, {"format": "q4"}, DECODE, (33, 64, 99, 128, 198, 256)),
    (1, NEW, {"format": "q4_0"}, PREFILL, (1, 2, 3, 4)),
]

if __name__ == "__main__":
    for batch, new, settings, tilings, splits in SWEEPS:
        work = Workload(batch, new)
        caches = work.caches(**settings)
        print(f"\n{settings}, batch {batch}, {new} new tokens")
        print("warps strips keys stages expand    | splits", *(f"{n:7}" for n in splits))
        for tiling in tilings:
            work.check(caches, settings.get("sinks", 0), settings.get("recent", 0), tiling=tiling)
            tried = [tiling._replace(splits=n) for n in splits]
            times = [work.time_ours(caches, repeats=3, tiling=each) for each in tried]
            where = "shared" if tiling.expand == SHARED else "registers"
            shape = "{:5} {:6} {:4} {:6}".format(*tiling)
            print(f"{shape} {where:9} |       ", *(f"{1e3 * each:7.4f}" for each in times))

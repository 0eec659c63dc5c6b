"""Prints how much of the GPU's limits each of the coders' kernels uses, from Nsight Compute.

Needs `ncu`, and the right to read the GPU's counters. Usage: python benchmarks/kernel_limits.py

Times and instructions are sums over all launches. Both codecs run `tkv2_measure` and
`tkv2_tabulate`, so those count twice.
"""

import csv
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import numpy as np

SAMPLE = Path(__file__).parent.parent / "samples/smollm2-135m.safetensors"
LAYERS, TOKENS = 32, 8192
VALUES = 2 * LAYERS * TOKENS * 8 * 128
NANOSECONDS, WARP_INSTRUCTIONS = "gpu__time_duration.sum", "smsp__inst_executed.sum"
SHARES = {
    "issue slots": "sm__issue_active.avg.pct_of_peak_sustained_elapsed",
    "integer pipe": "sm__inst_executed_pipe_alu.avg.pct_of_peak_sustained_elapsed",
    "memory": "gpu__dram_throughput.avg.pct_of_peak_sustained_elapsed",
}


def workload():
    """Encodes the cache of `kvcodec bench` with each codec, and decodes it into pages."""
    import kvcodec
    from kvcodec.bench.gpu import GpuBench
    from kvcodec.bench.workload import grown

    bench = GpuBench(grown(kvcodec.load(SAMPLE), LAYERS, TOKENS, "cuda"))
    for codec in ("tkv2", "tkv1"):
        data = kvcodec.compress(bench.cache, codec=codec)
        ready = kvcodec.plan(data, verify=False)
        ready.run(*bench.pages, slots=bench.slots)
        ready.check()


def launches_by_kernel():
    metrics = [NANOSECONDS, WARP_INSTRUCTIONS, *SHARES.values()]
    command = ["ncu", "--clock-control=none", "--kernel-name=regex:^tkv", "--csv", "--page=raw"]
    command += ["--print-units=base", f"--metrics={','.join(metrics)}"]
    command += [sys.executable, __file__, "workload"]
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    _units, *rows = csv.DictReader(line for line in output.splitlines() if line.startswith('"'))
    launches = defaultdict(list)
    for row in rows:
        launches[row["Kernel Name"]].append([float(row[m].replace(",", "")) for m in metrics])
    return launches


def report():
    print("kernel", "launches", "ms", "instructions a value", *SHARES, sep=" | ")
    for kernel, launches in launches_by_kernel().items():
        nanoseconds, instructions, *shares = np.array(launches).T
        totals = f"{nanoseconds.sum() / 1e6:.2f}", f"{32 * instructions.sum() / VALUES:.1f}"
        means = (f"{np.average(share, weights=nanoseconds):.0f}%" for share in shares)
        print(kernel, len(launches), *totals, *means, sep=" | ")


if __name__ == "__main__":
    workload() if sys.argv[1:] == ["workload"] else report()

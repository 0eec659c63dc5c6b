"""Runs the attention kernels' own source on CPU tensors, so that tests without a GPU reach it."""

import ctypes
import re
import subprocess
import tempfile
from functools import cache, partial
from pathlib import Path

import numpy as np
import torch

from kvcodec.runtime import cuda

FLAGS = [
    *("-std=c++20", "-O1", "-march=native", "-shared", "-fPIC", "-w", "-fno-gnu-unique"),
    *("-ffp-contract=off", "-fno-strict-aliasing", "-U_FORTIFY_SOURCE", "-fcf-protection=none"),
]
GUARD = 4096  # bytes after shared memory that must stay as they are


@cache
def available():
    """Returns whether there is a g++ that can compile device.h."""
    probe = "_Float16 half; auto bits = __builtin_bit_cast(short, half);"
    try:
        return not subprocess.run(
            ["g++", *FLAGS, "-fsyntax-only", "-xc++", "-"], input=probe, text=True
        ).returncode
    except FileNotFoundError:
        return False


@cache
def library(folder, file, defines):
    """Compiles a kernel file for the CPU. Each kernel NAME becomes a function `run_NAME`."""
    names = re.findall(
        r"(?:^KERNEL|__global__ void(?: __launch_bounds__\(.*\)\n)?) +(?!__)(\w+)\(",
        (folder / file).read_text(),
        re.MULTILINE,
    )
    source = f'#include "{Path(__file__).with_name("device.h")}"\n#include "{folder / file}"\n'
    source += "".join(f"ENTRY({name})\n" for name in names)
    with tempfile.TemporaryDirectory() as scratch:
        out = Path(scratch) / "kernels.so"
        macros = [f"-D{each}" for each in defines]
        command = ["g++", *FLAGS, f"-I{folder}", *macros, "-xc++", "-", "-o", out]
        subprocess.run(command, input=source, text=True, check=True)
        return ctypes.CDLL(str(out))


class ErrorFlag:
    """Stands in for `launcher.ErrorFlag`, and checks that no kernel sets it after `record`."""

    def __init__(self):
        self._word, self._recorded = torch.zeros(1, dtype=torch.int32), None
        self.address, self.clear = self._word.data_ptr(), self._word.zero_

    def record(self):
        self._recorded = bool(self._word)

    def is_set(self):
        assert self._recorded == bool(self._word)
        return self._recorded


class Launcher:
    """Stands in for `attention.launcher.Launcher`, as a GPU with two SMs."""

    gpu, capturing = cuda.Gpu(None, 90, 2, 228 << 10, 227 << 10), False

    def bind(self, launches, *parameters):
        return partial(self.launch, launches, *parameters)

    def launch(self, launches, *parameters):
        for file, name, defines, grid in launches:
            self._run(file, name, defines, *grid, parameters)

    def _run(self, file, name, defines, blocks, threads, size, parameters):
        run = getattr(library(cuda.source_folder(), file, defines), f"run_{name}")
        run.restype = ctypes.c_bool
        shared = torch.zeros(size + GUARD, dtype=torch.uint8)
        addresses = np.array([ctypes.addressof(each) for each in parameters], np.uint64)
        pointers = [ctypes.c_void_p(each) for each in (shared.data_ptr(), addresses.ctypes.data)]
        assert blocks > 0
        assert run(blocks, threads, pointers[0], size, pointers[1]), "a warp's lanes diverged"
        assert not shared[size:].any(), "a write beyond shared memory"

    def error_flag(self):
        return None if self.capturing else ErrorFlag()

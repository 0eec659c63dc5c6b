"""Kernels that start before the one ahead of them is complete (gpu/common/early_start.cuh)."""

import re
import shutil
from functools import cache

import pytest
import torch
from support.caches import moved, real

import kvcodec
from kvcodec import KVCache
from kvcodec.runtime import cuda

LET_NEXT_KERNEL_IN = 'asm volatile("griddepcontrol.launch_dependents;");'
DAWDLE = "for (long long start = clock64(); clock64() - start < 2000000;) {}"


@pytest.mark.parametrize(
    ("architecture", "starts_early", "function"),
    [(90, True, "cuLaunchKernelEx"), (89, True, "cuLaunchKernel"), (90, False, "cuLaunchKernel")],
)
def test_only_a_kernel_that_waits_is_started_early(
    architecture, starts_early, function, monkeypatch
):
    calls = []
    monkeypatch.setattr(cuda, "_call", lambda called, *_: calls.append(called.__name__) or 0)
    monkeypatch.setattr(cuda, "_module", lambda *_: None)
    monkeypatch.setattr(cuda, "gpu", lambda _: cuda.Gpu(None, architecture, 1, 1, 1))
    monkeypatch.setattr(cuda._bindings()[0], "cuCtxPopCurrent", lambda: None)
    cuda.Kernel("cuda:0", "a.cu", "a", (), starts_early).launch(cuda.Grid(1, 32), 0)
    assert calls[-1] == function


@pytest.mark.gpu
def test_the_encoders_kernels_wait_for_slow_ones_ahead_of_them(tmp_path, monkeypatch):
    if torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("no kernel starts early on this GPU")
    shutil.copytree(cuda.source_folder(), tmp_path / "gpu")
    path = tmp_path / "gpu/tkv2/encode.cu"
    opening, before_work = r"(?m)^(KERNEL| +tkv2_pack)\(.* \{$", r"scratches\[\];|await_\w+\(\);"
    source, kernels = re.subn(opening, rf"\g<0> {LET_NEXT_KERNEL_IN}", path.read_text())
    assert kernels == 4
    path.write_text(re.sub(before_work, rf"\g<0> {DAWDLE}", source))
    monkeypatch.setattr(cuda, "source_folder", lambda: tmp_path / "gpu")
    for name in ("kernel", "_module"):
        monkeypatch.setattr(cuda, name, cache(getattr(cuda, name).__wrapped__))

    # Each turn finds the last one's tables in its buffers. Its values are smaller, or a tile that
    # was coded with those would outgrow its room and be coded again, which would hide the fault.
    for turn in range(4):
        on_host = KVCache([real(2, 700, 64) / 2**turn])
        on_gpu = moved(on_host, "cuda")
        torch.cuda._sleep(100_000_000)  # until all four kernels are queued
        assert kvcodec.compress(on_gpu) == kvcodec.compress(on_host)

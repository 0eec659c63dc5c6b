"""Compiling, which needs no GPU; and streams and graphs, which do."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from types import SimpleNamespace

import pytest
import torch
from support.caches import arrays, moved, same_bits

import kvcodec
from kvcodec import KVCache, KVCodecError
from kvcodec.attention.formats import FORMATS, kernel_defines
from kvcodec.attention.tiling import Tiling, tiles_for
from kvcodec.runtime import cuda
from kvcodec.runtime.device import PLACE_CAPACITIES
from kvcodec.runtime.native import ffi

KERNEL_FILES = sorted(f"{p.parent.name}/{p.name}" for p in cuda.source_folder().glob("*/*.cu"))
ATTENTION = {  # dim, formats, rows
    80: (80, (FORMATS[1], FORMATS[2]), 100),
    90: (128, (FORMATS[5], FORMATS[3]), 4),
    120: (256, (FORMATS[0], FORMATS[4]), 20),
}


@pytest.fixture
def kernel_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("KVCODEC_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.mark.parametrize("file", KERNEL_FILES)
@pytest.mark.parametrize(("architecture", "places"), [(80, 1), (90, 0), (120, 0)])
def test_every_kernel_compiles(file, architecture, places, kernel_cache):
    defines = (f"PLACES={PLACE_CAPACITIES[places]}",)
    if file in ("attention/tiles.cu", "attention/paged_tiles.cu"):
        gpu = cuda.Gpu(None, architecture, 100, 100 << 10, 99 << 10)
        tiles = tiles_for(gpu, *ATTENTION[architecture], Tiling(), anchored=True)
        defines = (*tiles.defines, "PHASE=0")
    if file in ("attention/rows.cu", "attention/paged_rows.cu"):
        defines = kernel_defines(*ATTENTION[architecture][:2])
    if file == "attention/repeat_kv.cu":
        defines = ("DTYPE=2", "DTYPE_BYTES=2", "GROUP=4", "WIDTH=8")
    assert cuda.compile_kernels(file, architecture, defines).startswith(b"\x7fELF")


@pytest.mark.parametrize("dim", range(16, 257, 16))
def test_default_tilings_fit_the_smallest_shared_memory(dim):
    gpu = cuda.Gpu(None, 86, 100, 100 << 10, 99 << 10)
    for *formats, rows in product(FORMATS, FORMATS, (1, 17, 65)):
        launch = tiles_for(gpu, dim, tuple(formats), rows, Tiling(), anchored=True)
        assert launch.shared <= gpu.shared_per_block
        assert launch.busy_blocks >= gpu.processors


def test_the_disk_cache_follows_headers_and_survives_damage(kernel_cache, tmp_path, monkeypatch):
    monkeypatch.setattr(cuda, "source_folder", lambda: tmp_path)
    (tmp_path / "a.cu").write_text('#include "a.h"\n__global__ void f(int* x) { *x = N; }')
    (tmp_path / "a.h").write_text("#define N 1")
    first = cuda.compile_kernels("a.cu", 90)
    (entry,) = kernel_cache.iterdir()
    written = entry.stat().st_ino
    assert (cuda.compile_kernels("a.cu", 90), entry.stat().st_ino) == (first, written)
    entry.write_bytes(entry.read_bytes()[:-1])
    assert cuda.compile_kernels("a.cu", 90) == first
    (tmp_path / "a.h").write_text("#define N missing_name")
    with pytest.raises(KVCodecError, match="missing_name"):
        cuda.compile_kernels("a.cu", 90)


def test_a_failed_compilation_is_noticed_without_its_exit_status(kernel_cache):
    before = signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # Every child then seems to succeed.
    try:
        with pytest.raises(KVCodecError, match="PLACES"):
            cuda.compile_kernels("profile/rows.cu", 90)
        assert not kernel_cache.exists()
        assert cuda.compile_kernels("common/checksums.cu", 90).startswith(b"\x7fELF")
    finally:
        signal.signal(signal.SIGCHLD, before)


@pytest.mark.parametrize("python", [None, "", "/missing/python"])
def test_a_compiler_that_cannot_start_is_explained(python, kernel_cache, monkeypatch):
    monkeypatch.setattr(sys, "executable", python)
    with pytest.raises(KVCodecError, match=r"could not be started.*sys\.executable"):
        cuda.compile_kernels("common/checksums.cu", 90)


def test_a_kernel_does_not_depend_on_what_else_the_process_has_compiled(tmp_path):
    script = """
import hashlib, sys
from cuda.bindings import nvrtc
from kvcodec.runtime.cuda import compile_kernels
if sys.argv[1] == "second":
    _, program = nvrtc.nvrtcCreateProgram(b"__global__ void f() {}", b"f.cu", 0, [], [])
    assert not nvrtc.nvrtcCompileProgram(program, 2, [b"-arch=sm_90", b"-Ofc=max"])[0]
print(hashlib.sha256(compile_kernels("profile/rows.cu", 90, ("PLACES=64",))).hexdigest())
"""
    first, second = (
        subprocess.check_output(
            [sys.executable, "-c", script, name],
            env=os.environ | {"KVCODEC_CACHE": str(tmp_path / name)},
        )
        for name in ("first", "second")
    )
    assert first == second


def test_bound_launches_run_in_their_context_and_stop_at_an_error(monkeypatch):
    log, parameter, statuses = [], ffi.new("int*", 7), iter([0, 0, 1])

    def address(pointer):
        return int(ffi.cast("uintptr_t", pointer))

    @ffi.callback(f"int(void*, {'unsigned, ' * 7}void*, void**, void**)")
    def launch(function, *rest):
        *shape, stream, parameters, _ = rest
        log.append((address(function), shape, address(stream), ffi.cast("int*", parameters[0])[0]))
        return next(statuses)

    functions = {
        b"cuLaunchKernel": launch,
        b"cuCtxPushCurrent": ffi.callback("int(void*)", lambda x: log.append(address(x)) or 0),
        b"cuCtxPopCurrent": ffi.callback("int(void**)", lambda _: log.append("pop") or 0),
    }
    driver, _ = cuda._bindings()
    monkeypatch.setattr(
        driver, "cuGetProcAddress", lambda name, *_: (0, address(functions[name]), 0)
    )
    monkeypatch.setattr(cuda, "driver_fields", cuda.driver_fields.__wrapped__)
    monkeypatch.setattr(cuda, "gpu", lambda _: cuda.Gpu(99, 90, 1, 1, 1))
    monkeypatch.setattr(
        cuda, "kernel", lambda *x: SimpleNamespace(handle=ffi.cast("void*", len(x[2])))
    )
    launches = [cuda.Launch("", "a" * n, (), cuda.Grid(10 * n, 32, 5)) for n in (1, 2)]
    bound = cuda.BoundLaunches("cuda:0", launches, [address(parameter)])
    bound(3)
    parameter[0] = 8
    with pytest.raises(KVCodecError, match="INVALID_VALUE"):
        bound(4)
    first, second = ([blocks, 1, 1, 32, 1, 1, 5] for blocks in (10, 20))
    assert log == [99, (1, first, 3, 7), (2, second, 3, 7), "pop", 99, (1, first, 4, 8), "pop"]


def test_missing_bindings_name_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    with pytest.raises(KVCodecError, match="`cuda` extra"):
        cuda.compile_kernels(KERNEL_FILES[0], 90)


@pytest.fixture
def stored(small, codec):
    data = kvcodec.compress(small, codec=codec)
    whole = kvcodec.decompress(data)
    return data, torch.stack([torch.stack(whole.keys), torch.stack(whole.values)])


@pytest.mark.gpu
def test_run_allocates_nothing_and_is_captured_in_a_graph(stored):
    data, whole = stored
    ready, slots = kvcodec.plan(data), torch.arange(256, device="cuda")
    pages = torch.zeros(2, 3, 2, 3, 256, 64, dtype=torch.bfloat16, device="cuda")
    allocations = torch.cuda.memory_stats()["allocation.all.allocated"]
    ready.run(*pages, slots=slots)
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == allocations
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        ready.run(*pages, slots=slots)
    slots += 256
    graph.replay()
    ready.check()
    assert same_bits(pages[:, :, 1], whole)
    slots += 256
    graph.replay()
    with pytest.raises(KVCodecError, match="slot"):
        ready.check()


@pytest.mark.gpu
def test_work_is_ordered_on_the_callers_stream(stored, small, codec):
    data, whole = stored
    ready, out = kvcodec.plan(data), torch.empty_like(whole, device="cuda")
    source = moved(small, "cuda")
    late = KVCache.assemble(small.layout(), lambda array: torch.zeros_like(source.array(array)))
    expected = kvcodec.compress(source, codec=codec)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        out.fill_(7)
        ready.run(*out)
        del ready
        with torch.cuda.stream(torch.cuda.default_stream()):  # would take the plan's memory over
            litter = [
                torch.full((2**n,), -1, device="cuda") for n in range(4, 20) for _ in range(4)
            ]
        snapshot = out.clone()
        out.zero_()
        for target, array in zip(arrays(late), arrays(source), strict=True):
            target.copy_(array)
        assert kvcodec.compress(late, codec=codec) == expected
        assert same_bits(snapshot, whole)
    del litter


@pytest.mark.gpu
def test_threads_may_decode_at_once(stored):
    with ThreadPoolExecutor(4) as pool:
        caches = list(pool.map(lambda _: kvcodec.decompress(stored[0], device="cuda"), range(8)))
    assert all(same_bits(torch.stack(cache.values), stored[1][1]) for cache in caches)


@pytest.mark.gpu
def test_a_destination_on_another_device_is_refused(stored):
    with pytest.raises(KVCodecError, match="is on cpu"):
        kvcodec.plan(stored[0], device="cuda").run(*stored[1])

"""Compiles the kernels in gpu/ with NVRTC for the GPU at hand, and launches them."""

import contextlib
import hashlib
import json
import os
import subprocess
import sys
import threading
from array import array
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from kvcodec.errors import KVCodecError
from kvcodec.runtime.arrays import Records
from kvcodec.runtime.atomic import atomic_file
from kvcodec.runtime.cuda_versions import (
    CudaVersion,
    missing_nvrtc,
    require_loadable,
    target_architecture,
    unusable_driver,
)
from kvcodec.runtime.native import ffi, lib

OLDEST_ARCHITECTURE = 80
WARP_THREADS = 32
_EARLY_START_ARCHITECTURE = 90  # as in gpu/common/early_start.cuh
_DIGEST_BYTES = 32  # A cubin follows its SHA-256, both from the compiler and in the disk cache.
# Unfused, so that floating-point results have the same bits as in C.
_OPTIONS = ("--std=c++17", "--fmad=false", "--generate-line-info")
_DRIVER = "cuda.bindings.driver"
_FUNCTIONS_FOR_C = {
    "push_context": b"cuCtxPushCurrent",
    "pop_context": b"cuCtxPopCurrent",
    "launch": b"cuLaunchKernel",
    "copy": b"cuMemcpyAsync",
    "synchronize": b"cuStreamSynchronize",
}
_DRIVER_API_VERSION = 12000  # that of the signatures in native/launch.h and transfers.h
_LEGACY_STREAM = 1  # CU_GET_PROC_ADDRESS_LEGACY_STREAM: stream 0 is the one that torch means by it
_loading = threading.Lock()


def source_folder() -> Path:
    """gpu/ is inside the package once installed, and beside it in a checkout."""
    package = Path(__file__).resolve().parents[1]
    return package / "gpu" if (package / "gpu").is_dir() else package.parent / "gpu"


def _bindings() -> tuple[ModuleType, ModuleType]:
    """Returns NVIDIA's bindings of the driver and of NVRTC, which have no types."""
    try:
        from cuda.bindings import driver, nvrtc
    except ImportError:
        raise KVCodecError(
            "NVIDIA's CUDA bindings are missing; install kvcodec with its `cuda` extra, "
            "or use device cpu"
        ) from None
    return driver, nvrtc


def _call(function: Any, *arguments: object) -> Any:
    """The bindings return a status and then their results. This raises for a bad status."""
    status, *results = function(*arguments)
    if status:
        raise KVCodecError(f"{function.__name__} failed with {status.name}")
    return results[0] if len(results) == 1 else results


def _driver_version() -> CudaVersion | None:
    """Returns the newest CUDA that the driver supports, or None if the bindings find no driver."""
    driver, _ = _bindings()
    try:
        return CudaVersion.of_driver(_call(driver.cuDriverGetVersion))
    except (RuntimeError, OSError, KVCodecError):
        return None


def _nvrtc_version() -> CudaVersion:
    _, nvrtc = _bindings()
    try:
        return CudaVersion(*_call(nvrtc.nvrtcVersion))
    except (RuntimeError, OSError):
        raise missing_nvrtc(_driver_version()) from None


def compile_kernels(file: str, architecture: int, defines: tuple[str, ...] = ()) -> bytes:
    """Returns the cubin of a file in gpu/, from the disk cache if it is there. It needs no GPU."""
    _, nvrtc = _bindings()
    version = _nvrtc_version()
    target = target_architecture(architecture, _call(nvrtc.nvrtcGetSupportedArchs), version)
    folder = source_folder()
    paths = sorted(folder.rglob("*.*h"))
    headers = {str(each.relative_to(folder)): each.read_text("utf-8") for each in paths}
    source = (folder / file).read_text("utf-8")
    options = [*_OPTIONS, f"--gpu-architecture=sm_{target}", *(f"-D{d}" for d in defines)]
    key = hashlib.sha256(repr((source, headers, options, version)).encode()).hexdigest()
    path = _cache_folder() / f"{Path(file).stem}-{key[:32]}.cubin"
    with contextlib.suppress(OSError):
        if _is_whole(stored := path.read_bytes()):
            return stored[_DIGEST_BYTES:]
    compiled = _compile(file, source, headers, options)
    with contextlib.suppress(OSError, KVCodecError):  # a read-only home costs time, nothing more
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_file(path) as out:
            out.write(compiled)
    return compiled[_DIGEST_BYTES:]


def _is_whole(compiled: bytes) -> bool:
    return hashlib.sha256(compiled[_DIGEST_BYTES:]).digest() == compiled[:_DIGEST_BYTES]


def _cache_folder() -> Path:
    if chosen := os.environ.get("KVCODEC_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path("~/.cache").expanduser()) / "kvcodec"


def _compile(file: str, source: str, headers: dict[str, str], options: list[str]) -> bytes:
    """Runs this process's NVRTC in a new process, for the reason that compiler.py gives."""
    from cuda.pathfinder import load_nvidia_dynamic_lib

    job = {"file": file, "source": source, "headers": headers, "options": options}
    job["library"] = load_nvidia_dynamic_lib("nvrtc").abs_path
    try:
        done = subprocess.run(
            [sys.executable or "", "-I", "-S", Path(__file__).with_name("compiler.py")],
            input=json.dumps(job).encode(),
            capture_output=True,
            env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},  # or NVRTC would start the driver
            check=False,
        )
    except OSError as error:
        raise KVCodecError(
            f"the process that compiles {file} could not be started ({error}); "
            "sys.executable must name a Python that this program may run"
        ) from None
    if not _is_whole(done.stdout):  # In a program that ignores SIGCHLD, every exit status is 0.
        reason = done.stderr.decode(errors="replace") or f"it stopped with status {done.returncode}"
        raise KVCodecError(f"NVRTC could not compile {file}:\n{reason.rstrip()}")
    return done.stdout


class Gpu(NamedTuple):
    context: Any  # the primary one, which torch uses too
    architecture: int
    processors: int
    shared_per_processor: int
    shared_per_block: int


@cache
def gpu(device: str) -> Gpu:
    driver, _ = _bindings()
    try:
        _call(driver.cuInit, 0)
    except (RuntimeError, OSError) as error:  # The bindings lack the driver, or a function of it.
        raise unusable_driver(error) from None
    handle = _call(driver.cuDeviceGet, int(device.removeprefix("cuda:")))

    def ask(name: str) -> int:
        attribute = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return _call(driver.cuDeviceGetAttribute, attribute, handle)

    major, minor = ask("COMPUTE_CAPABILITY_MAJOR"), ask("COMPUTE_CAPABILITY_MINOR")
    if 10 * major + minor < OLDEST_ARCHITECTURE:
        raise KVCodecError(f"this GPU is sm_{major}{minor}, and the kernels need sm_80; use cpu")
    return Gpu(
        context=_call(driver.cuDevicePrimaryCtxRetain, handle),
        architecture=10 * major + minor,
        processors=ask("MULTIPROCESSOR_COUNT"),
        shared_per_processor=ask("MAX_SHARED_MEMORY_PER_MULTIPROCESSOR"),
        shared_per_block=ask("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
    )


class Current:
    """Makes a device's context the thread's current one for a while, and gives the driver.

    Inside one for the same device, another costs almost nothing.
    """

    _threads = threading.local()

    def __init__(self, device: str) -> None:
        self._device, self._outer = device, getattr(self._threads, "device", None)

    def __enter__(self) -> ModuleType:
        if self._outer != self._device:
            context = gpu(self._device).context
            _call(sys.modules[_DRIVER].cuCtxPushCurrent, context)
            self._threads.device = self._device
        return sys.modules[_DRIVER]

    def __exit__(self, *_: object) -> None:
        if self._outer != self._device:
            self._threads.device = self._outer
            sys.modules[_DRIVER].cuCtxPopCurrent()


@cache
def _module(device: str, file: str, defines: tuple[str, ...]) -> object:
    cubin = compile_kernels(file, gpu(device).architecture, defines)
    with Current(device) as driver:
        status, module = driver.cuModuleLoadData(cubin)
    if status:
        if supported := _driver_version():
            require_loadable(status.name, _nvrtc_version(), supported)
        raise KVCodecError(f"cuModuleLoadData failed with {status.name}")
    return module


def copy(device: str, target: int, source: int, size: int, stream: int) -> None:
    """Queues a copy between any two addresses. The driver knows which memory each is in."""
    with Current(device) as driver:
        _call(driver.cuMemcpyAsync, target, source, size, stream)


def is_pageable(device: str, address: int) -> bool:
    """Tells whether an address is in ordinary host memory, which the driver knows nothing of."""
    with Current(device) as driver:
        kind = driver.CUpointer_attribute.CU_POINTER_ATTRIBUTE_MEMORY_TYPE
        return bool(driver.cuPointerGetAttribute(kind, address)[0])


def pin(device: str, address: int, size: int) -> None:
    """Pins host memory for every GPU. One copy must not reach into two pinned ranges."""
    with Current(device) as driver:
        _call(driver.cuMemHostRegister, address, size, driver.CU_MEMHOSTREGISTER_PORTABLE)


def unpin(device: str, address: int) -> None:
    with Current(device) as driver:
        _call(driver.cuMemHostUnregister, address)


class Grid(NamedTuple):
    """The shape of a launch."""

    blocks: int
    threads: int  # in each thread block
    shared: int = 0  # bytes of dynamic shared memory for each


class Kernel:
    """One function of a file in gpu/, loaded on a device.

    With `starts_early`, it may start before the stream's previous kernel has ended. It must then
    wait for that itself, as gpu/common/early_start.cuh describes.
    """

    def __init__(
        self, device: str, file: str, name: str, defines: tuple[str, ...], starts_early: bool
    ) -> None:
        self.device = device
        self._starts_early = starts_early and gpu(device).architecture >= _EARLY_START_ARCHITECTURE
        with _loading, Current(device) as driver:
            module = _module(device, file, defines)
            self.function = _call(driver.cuModuleGetFunction, module, name.encode())
            self.handle = ffi.cast("void*", int(self.function))
            names = driver.CUfunction_attribute
            static_size = names.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES
            max_dynamic_size = names.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            static = _call(driver.cuFuncGetAttribute, static_size, self.function)
            rest = gpu(device).shared_per_block - static  # a launch may ask for all of that
            _call(driver.cuFuncSetAttribute, self.function, max_dynamic_size, rest)

    def launch(self, grid: Grid, stream: int, *parameters: Records) -> None:
        """Queues the kernel. Each parameter is an array whose bytes are passed by value."""
        addresses = array("Q", [parameter.ctypes.data for parameter in parameters])
        table, _ = addresses.buffer_info()
        with Current(self.device) as driver:
            if self._starts_early:
                _call(driver.cuLaunchKernelEx, _early_start(grid, stream), self.function, table, 0)
            else:
                shape = (grid.blocks, 1, 1, grid.threads, 1, 1, grid.shared)
                _call(driver.cuLaunchKernel, self.function, *shape, stream, table, 0)


def _early_start(grid: Grid, stream: int) -> object:
    """Returns the configuration of what CUDA calls a programmatic dependent launch."""
    driver = sys.modules[_DRIVER]
    attribute, config = driver.CUlaunchAttribute(), driver.CUlaunchConfig()
    attribute.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    attribute.value.programmaticStreamSerializationAllowed = 1
    config.gridDimX, config.blockDimX, config.sharedMemBytes = grid
    config.gridDimY = config.gridDimZ = config.blockDimY = config.blockDimZ = 1
    config.hStream, config.attrs, config.numAttrs = driver.CUstream(stream), [attribute], 1
    return config


@cache
def kernel(
    device: str, file: str, name: str, defines: tuple[str, ...] = (), starts_early: bool = False
) -> Kernel:
    return Kernel(device, file, name, defines, starts_early)


class Launch(NamedTuple):
    file: str
    name: str
    defines: tuple[str, ...]
    grid: Grid


class BoundLaunches:
    """Kernels that take the same parameters, ready to be queued again and again.

    The parameters are read from their addresses each time, so the caller keeps them alive.
    """

    def __init__(self, device: str, launches: Sequence[Launch], addresses: Sequence[int]) -> None:
        kernels = [(kernel(device, x.file, x.name, x.defines).handle, *x.grid) for x in launches]
        self._kernels = ffi.new("KernelLaunch[]", kernels)
        self._parameters = ffi.new("uintptr_t[]", addresses)
        own = {
            "parameters": ffi.cast("void**", self._parameters),
            "kernels": self._kernels,
            "count": len(kernels),
        }
        functions = driver_fields(device, ("push_context", "pop_context", "launch"))
        self._list = ffi.new("LaunchList*", functions | own)

    def __call__(self, stream: int) -> None:
        if status := lib.launch_kernels(self._list, stream):
            require_success("cuLaunchKernel", status)


def require_success(function: str, status: int) -> None:
    """Raises for an error that the driver gave to the C code."""
    if status:
        raise KVCodecError(f"{function} failed with {_bindings()[0].CUresult(status).name}")


@cache
def driver_fields(device: str, functions: tuple[str, ...]) -> dict[str, object]:
    """Returns the device's `context` and these functions, as fields of a struct for the C code."""
    driver, _ = _bindings()
    fields = {"context": ffi.cast("void*", int(gpu(device).context))}
    for field in functions:
        name = _FUNCTIONS_FOR_C[field]
        address, _ = _call(driver.cuGetProcAddress, name, _DRIVER_API_VERSION, _LEGACY_STREAM)
        fields[field] = ffi.cast("void*", int(address))
    return fields

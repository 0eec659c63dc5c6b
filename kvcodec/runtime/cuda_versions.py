"""Says what to install when NVRTC does not fit the driver or the GPU.

The `cuda` extra brings no NVRTC, since pip cannot see the driver. Each CUDA build of torch brings
and loads one of its own CUDA version, and NVIDIA's bindings use the NVRTC that is already loaded.
So the errors here arise mostly where another NVRTC has taken its place, or where there is none.
"""

from collections.abc import Sequence
from typing import NamedTuple

from kvcodec.errors import KVCodecError

# A driver gives one of these for a cubin that it does not understand.
_IMAGE_ERRORS = {
    "CUDA_ERROR_CALL_REQUIRES_NEWER_DRIVER",
    "CUDA_ERROR_INVALID_IMAGE",
    "CUDA_ERROR_INVALID_SOURCE",
    "CUDA_ERROR_NO_BINARY_FOR_GPU",
}
_CUDA_12_PACKAGE = "nvidia-cuda-nvrtc-cu12"
_PACKAGE = "nvidia-cuda-nvrtc"  # From CUDA 13 on, the name has no suffix.


class CudaVersion(NamedTuple):
    major: int
    minor: int

    @staticmethod
    def of_driver(number: int) -> "CudaVersion":
        """Reads the result of `cuDriverGetVersion`, such as 12080 for CUDA 12.8."""
        return CudaVersion(number // 1000, number % 1000 // 10)

    def __str__(self) -> str:
        return f"{self.major}.{self.minor}"


# Earlier versions limit a kernel's parameters to 4 KB, and lack a conversion that the kernels use.
OLDEST_CUDA = CudaVersion(12, 1)


def unusable_driver(reason: object) -> KVCodecError:
    return KVCodecError(
        f"the kernels need a driver for CUDA {OLDEST_CUDA} or later ({reason}); update the driver, "
        "or use device cpu"
    )


def _package(version: CudaVersion) -> str:
    return _CUDA_12_PACKAGE if version.major == 12 else _PACKAGE


def _install_for(driver: CudaVersion) -> str:
    """Returns the command for the newest NVRTC that is no newer than the driver."""
    return f'pip install "{_package(driver)}<{driver.major}.{driver.minor + 1}"'


def missing_nvrtc(driver: CudaVersion | None) -> KVCodecError:
    if driver is None:
        remedy = "install a CUDA build of torch, which brings it"
    elif driver < OLDEST_CUDA:
        return unusable_driver(f"this one is for CUDA {driver}")
    else:
        remedy = f"for this driver of CUDA {driver}, run `{_install_for(driver)}`"
    return KVCodecError(f"the NVRTC library is missing; {remedy}, or use device cpu")


def require_loadable(error: str, nvrtc: CudaVersion, driver: CudaVersion) -> None:
    """Raises if the versions explain why the driver has refused a cubin with this error.

    A driver loads the cubins of its own major version and of earlier ones. Those of a later minor
    version normally load too, so that difference is blamed only for an error about the cubin.
    """
    if nvrtc.major > driver.major or (nvrtc > driver and error in _IMAGE_ERRORS):
        if driver < OLDEST_CUDA:
            raise unusable_driver(f"this one is for CUDA {driver}, and NVRTC is {nvrtc}")
        command = _install_for(driver)
        if _package(nvrtc) != _package(driver):  # Of two packages, the bindings take the newer.
            command = f"pip uninstall -y {_package(nvrtc)} && {command}"
        raise KVCodecError(
            f"the driver is for CUDA {driver}, and cannot load what NVRTC {nvrtc} compiles "
            f"({error}); run `{command}`, or update the driver"
        )


def target_architecture(architecture: int, known: Sequence[int], nvrtc: CudaVersion) -> int:
    """Chooses what to compile for, among the architectures that NVRTC knows.

    A GPU also runs the cubins of earlier GPUs of its major version, such as sm_100's on sm_103.
    So torch can work on a GPU that is newer than the NVRTC that it brought.
    """
    usable = [x for x in known if x // 10 == architecture // 10 and x <= architecture]
    if not usable:
        raise KVCodecError(
            f"NVRTC {nvrtc} is too old for this GPU, which is sm_{architecture}; install a build "
            f"of torch for a newer CUDA, or run `pip install --upgrade {_package(nvrtc)}`"
        )
    return max(usable)

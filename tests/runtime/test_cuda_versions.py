"""NVRTCs that do not fit the driver or the GPU. The driver and NVRTC's version are stand-ins."""

import contextlib
import re
import shlex
import tomllib

import pytest
from cuda.bindings import driver, nvrtc
from packaging.requirements import Requirement
from support.caches import ROOT

from kvcodec import KVCodecError
from kvcodec.runtime import cuda

Status = driver.CUresult
INVALID_IMAGE, OUT_OF_MEMORY = Status.CUDA_ERROR_INVALID_IMAGE, Status.CUDA_ERROR_OUT_OF_MEMORY


@pytest.fixture(autouse=True)
def _tiny_kernel(tmp_path, monkeypatch):
    (tmp_path / "a.cu").write_text("__global__ void f(int* x) { *x = __CUDA_ARCH__; }")
    monkeypatch.setattr(cuda, "source_folder", lambda: tmp_path)
    monkeypatch.setenv("KVCODEC_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def load(monkeypatch):
    """Compiles a kernel and loads it, on a machine with these versions and this answer."""

    def call(nvrtc_version, driver_version, status):
        monkeypatch.setattr(nvrtc, "nvrtcVersion", lambda: (0, *nvrtc_version))
        monkeypatch.setattr(driver, "cuDriverGetVersion", lambda: (0, driver_version))
        monkeypatch.setattr(driver, "cuModuleLoadData", lambda cubin: (status, cubin[:4]))
        monkeypatch.setattr(cuda, "gpu", lambda _: cuda.Gpu(None, 90, 1, 1, 1))
        monkeypatch.setattr(cuda, "Current", lambda _: contextlib.nullcontext(driver))
        return cuda._module.__wrapped__("cuda:0", "a.cu", ())

    return call


def not_found(*_):
    raise RuntimeError("no such library")


def command_in(refusal):
    return re.search("`(.*)`", str(refusal.value))[1]


def test_the_extra_leaves_nvrtc_to_torch_and_takes_the_bindings_that_torch_asks_for():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    lines = project["dependencies"] + project["optional-dependencies"]["cuda"]
    needs = {need.name: need for need in map(Requirement, lines)}
    assert not [name for name in needs if name.startswith(("nvidia", "cuda-toolkit"))]
    bindings = needs["cuda-bindings"]
    assert not bindings.extras  # `all` would bring an NVRTC
    assert "12.9.4" in bindings.specifier and "13.0.3" in bindings.specifier  # torch 2.10 and 2.11


@pytest.mark.parametrize("status", [INVALID_IMAGE, Status.CUDA_ERROR_UNKNOWN])
def test_cuda_13s_nvrtc_must_make_way_on_a_driver_of_cuda_12(load, status):
    with pytest.raises(KVCodecError, match=f"CUDA 12.8, .* NVRTC 13.5 .*{status.name}") as refusal:
        load((13, 5), 12080, status)
    assert command_in(refusal) == (
        'pip uninstall -y nvidia-cuda-nvrtc && pip install "nvidia-cuda-nvrtc-cu12<12.9"'
    )


@pytest.mark.parametrize(
    ("nvrtc_version", "driver_version", "versions", "requirement"),
    [
        ((12, 9), 12040, "CUDA 12.4, .* NVRTC 12.9 ", "nvidia-cuda-nvrtc-cu12<12.5"),
        ((13, 5), 13000, "CUDA 13.0, .* NVRTC 13.5 ", "nvidia-cuda-nvrtc<13.1"),
        ((14, 0), 13100, "CUDA 13.10, .* NVRTC 14.0 ", "nvidia-cuda-nvrtc<13.11"),
    ],
)
def test_a_refused_cubin_names_both_versions_and_the_command(
    load, nvrtc_version, driver_version, versions, requirement
):
    with pytest.raises(KVCodecError, match=versions) as refusal:
        load(nvrtc_version, driver_version, INVALID_IMAGE)
    assert command_in(refusal) == f'pip install "{requirement}"'


@pytest.mark.parametrize(
    ("nvrtc_version", "status"),
    [((13, 5), OUT_OF_MEMORY), ((13, 0), INVALID_IMAGE), ((12, 8), INVALID_IMAGE)],
)
def test_other_failures_are_not_blamed_on_the_versions(load, nvrtc_version, status):
    with pytest.raises(KVCodecError, match=f"^cuModuleLoadData failed with {status.name}$"):
        load(nvrtc_version, 13000, status)


@pytest.mark.parametrize("nvrtc_version", [(12, 6), (12, 9), (13, 0)])
def test_whatever_the_driver_loads_is_used(load, nvrtc_version):
    assert load(nvrtc_version, 12080, Status.CUDA_SUCCESS) == b"\x7fELF"


@pytest.mark.parametrize(
    ("number", "package", "fitting", "too_new"),
    [
        (12080, "nvidia-cuda-nvrtc-cu12", "12.8.93", "12.9.41"),
        (13000, "nvidia-cuda-nvrtc", "13.0.88", "13.1.80"),
    ],
)
def test_a_missing_nvrtc_names_the_drivers_own(monkeypatch, number, package, fitting, too_new):
    monkeypatch.setattr(nvrtc, "nvrtcVersion", not_found)
    monkeypatch.setattr(driver, "cuDriverGetVersion", lambda: (0, number))
    with pytest.raises(KVCodecError, match="NVRTC library is missing") as refusal:
        cuda.compile_kernels("a.cu", 90)
    wanted = Requirement(shlex.split(command_in(refusal))[-1])
    assert wanted.name == package
    assert list(wanted.specifier.filter([fitting, too_new])) == [fitting]


def test_no_nvrtc_is_proposed_for_a_driver_that_is_too_old(load, monkeypatch):
    with pytest.raises(KVCodecError, match="CUDA 12.1 or later .*CUDA 12.0, and NVRTC is 12.6"):
        load((12, 6), 12000, INVALID_IMAGE)
    monkeypatch.setattr(nvrtc, "nvrtcVersion", not_found)
    with pytest.raises(KVCodecError, match="CUDA 12.1 or later .this one is for CUDA 12.0"):
        cuda.compile_kernels("a.cu", 90)


def test_without_a_driver_too_the_remedy_is_torch(monkeypatch):
    monkeypatch.setattr(nvrtc, "nvrtcVersion", not_found)
    monkeypatch.setattr(driver, "cuDriverGetVersion", not_found)
    with pytest.raises(KVCodecError, match="missing; install a CUDA build of torch"):
        cuda.compile_kernels("a.cu", 90)


def test_a_driver_that_the_bindings_cannot_use_is_explained(monkeypatch):
    monkeypatch.setattr(driver, "cuInit", not_found)
    with pytest.raises(KVCodecError, match="driver for CUDA 12.1 or later .no such library"):
        cuda.gpu.__wrapped__("cuda:0")


def test_a_gpu_newer_than_nvrtc_gets_the_nearest_cubin_that_it_runs(monkeypatch):
    exact = {each: cuda.compile_kernels("a.cu", each) for each in (80, 86, 89)}
    assert len(set(exact.values())) == 3
    monkeypatch.setattr(nvrtc, "nvrtcVersion", lambda: (0, 12, 6))
    monkeypatch.setattr(nvrtc, "nvrtcGetSupportedArchs", lambda: (0, [75, 80, 86, 90]))
    assert cuda.compile_kernels("a.cu", 89) == exact[86]
    with pytest.raises(KVCodecError, match="NVRTC 12.6 is too old .* sm_120") as refusal:
        cuda.compile_kernels("a.cu", 120)
    assert command_in(refusal) == "pip install --upgrade nvidia-cuda-nvrtc-cu12"

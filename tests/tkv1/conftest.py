import ctypes
import subprocess
from types import SimpleNamespace

import pytest
from support.caches import ROOT

from kvcodec.runtime import cuda
from kvcodec.runtime.device import PLACE_CAPACITIES
from kvcodec.runtime.native import ffi, lib
from kvcodec.tkv1 import lanes
from kvcodec.tkv2.cpu import PATHS


@pytest.fixture(scope="session")
def twins(tmp_path_factory):
    """The kernels' headers, compiled as C."""
    out = tmp_path_factory.mktemp("twins") / "kernels.so"
    flags = ["-O1", "-shared", "-fPIC", "-ffp-contract=off", "-fno-strict-aliasing"]
    flags += [f"-I{cuda.source_folder()}", f"-DPLACES={PLACE_CAPACITIES[0]}"]
    subprocess.run(["cc", *flags, ROOT / "tests/tkv1/kernels.c", "-lm", "-o", out], check=True)
    return ctypes.CDLL(out)


def use_path(name, monkeypatch):
    if PATHS.index(name) > lib.best_path():
        pytest.skip(f"this processor has no {name}")
    monkeypatch.setenv("KVCODEC_CPU", name)


@pytest.fixture(params=PATHS)
def path(request, monkeypatch):
    """Each of the CPU's instruction sets."""
    use_path(request.param, monkeypatch)
    return request.param


@pytest.fixture(params=[*PATHS, "twin", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    """A device for a batch. It is "cpu" for each instruction set, and for the kernel's C twin."""
    if request.param == "cuda":
        return "cuda"
    if request.param == "twin":
        address = ctypes.cast(request.getfixturevalue("twins").tkv1_decode, ctypes.c_void_p).value
        twin = ffi.cast(ffi.typeof(lib.tkv1_decode_lanes), address)
        monkeypatch.setattr(lanes, "lib", SimpleNamespace(tkv1_decode_lanes=twin))
    else:
        use_path(request.param, monkeypatch)
    return "cpu"

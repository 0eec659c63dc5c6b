import gc
from functools import partial

import pytest
import torch
from support import emulator
from support.caches import CODECS, ROOT, SAMPLE

import kvcodec
from kvcodec import cli

# Workers take whole files in order. These take longest, so none is left to run alone at the end.
SLOWEST = [
    "calibration/test_calibration.py",
    "test_docs.py",
    "runtime/test_cuda.py",
    "test_install.py",
    "native/test_fuzz.py",
    "codec/test_properties.py",
    "attention/test_attention.py",
]


def pytest_collection_modifyitems(items):
    ranks = {ROOT / "tests" / name: rank for rank, name in enumerate(SLOWEST)}
    items.sort(key=lambda item: ranks.get(item.path, len(ranks)))
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="no CUDA device"))


def pytest_collection_finish():
    """Otherwise every full collection of garbage searches all of torch and transformers."""
    gc.collect()
    gc.freeze()


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(params=["cpu", "emulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def backend(request, monkeypatch):
    """A device for attention. When emulated it is "cpu", but calls go to the kernels' source."""
    if request.param != "emulated":
        return request.param
    if not emulator.available():
        pytest.skip("emulating the kernels needs g++ 12")
    monkeypatch.setattr("kvcodec.attention.launcher.launcher_for", lambda _: emulator.Launcher())
    return "cpu"


@pytest.fixture(params=CODECS)
def codec(request):
    return request.param


@pytest.fixture(scope="session")
def sample():
    """SmolLM2-135M's cache: 30 layers of bf16 [3, 256, 64]."""
    return kvcodec.load(SAMPLE)


@pytest.fixture
def small(sample):
    """Three of its layers."""
    return kvcodec.KVCache(sample.keys[::12], sample.values[::12], rope=sample.rope)


@pytest.fixture
def run_cli(capsys):
    """Runs a command, checks its status, and gives all that it printed."""

    def call(*arguments, status=0):
        assert cli.main(list(map(str, arguments))) == status
        return "".join(capsys.readouterr())

    return call


@pytest.fixture
def run_store(run_cli):
    return partial(run_cli, "store")


@pytest.fixture
def several_threads():
    """`make test` gives each worker one thread, which hides the faults of several."""
    before = torch.get_num_threads()
    torch.set_num_threads(4)
    yield
    torch.set_num_threads(before)


@pytest.fixture
def no_collector():
    """Whatever is freed under this fixture is freed at once, and so was in no reference cycle."""
    gc.collect()
    gc.disable()
    yield
    gc.enable()


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)

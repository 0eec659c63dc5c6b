"""The entry point, against a stand-in for the little of vLLM that it touches."""

import pkgutil
import sys
import tomllib
from types import SimpleNamespace

import pytest
from support.caches import ROOT

from kvcodec.attention import PagedCache

BACKEND = "kvcodec.integrations.vllm_attention.backend"


def load_plugins(monkeypatch, cache):
    """Calls the package's entry points twice, as vLLM may, and returns the platform."""
    platform = SimpleNamespace(get_attn_backend_cls=lambda *args, **kwargs: (args, kwargs))
    monkeypatch.setitem(sys.modules, "vllm", SimpleNamespace())
    monkeypatch.setitem(sys.modules, "vllm.config", SimpleNamespace(cache=cache))
    monkeypatch.setitem(sys.modules, "vllm.platforms", SimpleNamespace(current_platform=platform))
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    for path in 2 * list(project["entry-points"]["vllm.general_plugins"].values()):
        pkgutil.resolve_name(path)()
    return platform


@pytest.fixture
def loaded(monkeypatch):
    names = []
    cache = SimpleNamespace(
        register_kv_cache_dtype=lambda name: lambda _: names.append(name),
        is_known_kv_cache_dtype=names.__contains__,
    )
    return names, load_plugins(monkeypatch, cache).get_attn_backend_cls


def test_each_format_is_registered_once(loaded):
    assert loaded[0] == ["kvcodec", *(f"kvcodec_{format}" for format in PagedCache.FORMATS)]


def test_the_platform_still_chooses_for_other_dtypes(loaded):
    given = {"attn_selector_config": SimpleNamespace(kv_cache_dtype="fp8"), "num_heads": 3}
    assert loaded[1]("CUSTOM", **given) == (("CUSTOM",), given)
    assert BACKEND not in sys.modules


def test_the_dtype_alone_chooses_the_backend(loaded, monkeypatch):
    monkeypatch.setitem(sys.modules, BACKEND, SimpleNamespace(select_backend=lambda _: "ours"))
    assert loaded[1](None, attn_selector_config=SimpleNamespace(kv_cache_dtype="kvcodec")) == "ours"


def test_an_older_vllm_is_left_alone(monkeypatch):
    platform = load_plugins(monkeypatch, SimpleNamespace())
    assert platform.get_attn_backend_cls.__name__ == "<lambda>"

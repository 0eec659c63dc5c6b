"""The connector with the pages of kvcodec's own cache types, whose bytes it must not change."""

import pytest
import torch
from support.stores import files, flip
from support.vllm import attention, engine_config, pool, serving, settings, spec
from support.vllm_groups import QUANTISED, Engine, question

from kvcodec import KVCodecError
from kvcodec.attention import PAGE_LAYOUT_VERSION, PagedCache
from kvcodec.integrations.vllm import pages as layouts
from kvcodec.integrations.vllm.registration import Registration

DEFAULT = PagedCache.DEFAULT_FORMAT
MODEL = {"model_type": "llama", "hidden_size": 192, "num_attention_heads": 3, "rope_theta": 1e4}


@pytest.fixture
def engine(tmp_path, request):
    def start(*kinds, **options):
        options = {"cache_dtype": "kvcodec", "chunk_tokens": 128, "lossless": False} | options
        request.addfinalizer((made := Engine(tmp_path, kinds, **options)).close)
        return made

    return start


@pytest.mark.parametrize(
    ("kinds", "second", "again"),
    [
        (("quantised",), 384, 384),
        (("quantised window", "quantised", "quantised window"), 384, 384),
        (("quantised window", "quantised, two pages a block"), 384, 384),
        (("quantised", "full", "window"), 384, 384),  # as with --kv-cache-dtype-skip-layers
        (("state", "quantised"), 0, 448),
    ],
    ids=str,
)
def test_documents_and_prompts_hit_with_the_very_bytes(kinds, second, again, engine, device):
    running = engine(*kinds, device=device)
    hits = [running.answer(question(n, document=410), budget=200) for n in (1, 2, 3, 1)]
    assert hits == [0, second, 384, again]
    assert "they are quantised already" in running.shard.exact_layers


@pytest.mark.parametrize("setting", [{"bits": 2}, {"error": 0.5, "mix": True}, {"max_error": 9}])
def test_no_setting_loses_a_bit(setting, engine):
    running = engine("quantised", "quantised window", **setting)
    assert [running.answer(question(1)) for _ in range(2)] == [0, 128]


@pytest.mark.parametrize("kinds", [("quantised",), ("quantised window", "quantised")])
def test_a_hit_leaves_a_whole_page_to_compute_as_vllms_own_does(kinds, engine):
    running = engine(*kinds)
    assert [running.answer(list(range(256))) for _ in range(2)] == [0, 192]


def test_a_damaged_chunk_shortens_a_hit_and_is_stored_again(engine, tmp_path):
    running, ids = engine("quantised window", "quantised"), question(1, document=410)
    running.answer(ids)
    flip(next(path for path in files(tmp_path) if b'"start":256' in path.read_bytes()))
    assert [running.answer(ids) for _ in range(2)] == [256, 384]


def test_a_chunk_may_not_cut_a_page(engine):
    with pytest.raises(KVCodecError, match="multiple of the block size, 64"):
        engine("quantised window", "full", chunk_tokens=96)


def test_a_window_of_another_plugins_pages_is_still_a_state(engine):
    assert not engine("quantised window").settings.has_states
    assert engine("quantised window", cache_dtype="another_plugin").settings.has_states


def registered(cache_dtype, order="LBHNC", block_size=64, rows=64, rank=0, skipped=None):
    """Returns the namespace and the shard of one of two ranks. All pages are shaped alike."""
    config = engine_config(workers=2, weights="w")
    config.cache_config.cache_dtype = cache_dtype
    chosen = settings(config, spec(**QUANTISED | {"block_size": block_size}), layers=2)
    _, layers = pool(order, (2, 4, 3, rows, 46), torch.uint8, "cpu")
    served = serving(MODEL, layers, attention("KVCODEC", cache_dtype))
    if skipped is not None:
        modules = served.compilation_config.static_forward_context
        modules[list(layers)[skipped]] = attention("KVCODEC", "another_plugin")
    registration = Registration(served, "0.35.0", layers, chosen, rank)
    return registration.namespace, chosen.shard(rank, 2, stage=0, stages=1)


def test_the_keys_follow_the_format_its_version_and_the_rank(monkeypatch):
    dtypes = ["another_plugin", *(f"kvcodec_{format}" for format in PagedCache.FORMATS)]
    found = [registered(dtype) for dtype in dtypes]
    found += [registered("kvcodec", rank=1), *(registered("kvcodec", skipped=n) for n in (0, 1))]
    monkeypatch.setattr(layouts, "PAGE_LAYOUT_VERSION", PAGE_LAYOUT_VERSION + 1)
    found.append(registered("kvcodec"))
    assert len(set(found)) == len(found)


def test_engines_whose_pages_have_the_same_bytes_share_their_entries():
    alike = [{"cache_dtype": f"kvcodec_{DEFAULT}"}, {"order": "BLHNC"}, {"block_size": 128}]
    assert {registered(**{"cache_dtype": "kvcodec"} | each) for each in alike} == {
        registered("kvcodec")
    }


def test_pages_of_another_length_are_refused():
    with pytest.raises(KVCodecError, match=r"not \[pages, heads, 64, bytes\]"):
        registered("kvcodec", rows=32)

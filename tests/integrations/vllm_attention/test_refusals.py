from types import SimpleNamespace

import pytest

from kvcodec import KVCodecError
from kvcodec.integrations.vllm_attention.refusals import (
    engine_reasons,
    layer_reasons,
    refuse,
    wrapper_reasons,
)


def connector(name, *children):
    return {"kv_connector": name, "kv_connector_extra_config": {"connectors": list(children)}}


def config(
    block_size=64, unit=None, skip=(), prefix_lm=False, diffusion=False, transfer=None, writes=False
):
    drafter = SimpleNamespace(projects_context_kv=writes)
    return SimpleNamespace(
        cache_config=SimpleNamespace(
            user_specified_block_size=True,
            block_size=block_size,
            prefix_match_unit=unit,
            kv_cache_dtype_skip_layers=skip,
        ),
        model_config=SimpleNamespace(is_mm_prefix_lm=prefix_lm, is_diffusion=diffusion),
        kv_transfer_config=transfer and SimpleNamespace(**transfer),
        speculative_config=SimpleNamespace(method="some", speculator_config=drafter),
    )


OWN = connector("KVCodecConnector")


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"block_size": 192, "unit": 64},
        {"transfer": OWN},
        {"transfer": connector("MultiConnector", OWN, OWN)},
    ],
)
def test_what_can_be_served_is_not_refused(settings):
    assert engine_reasons(config(**settings)) == []


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"block_size": 96}, "--block-size must be a multiple of 64, not 96"),
        ({"unit": 32}, "--prefix-match-unit must be a multiple of 64, not 32"),
        ({"skip": ["0"]}, "--kv-cache-dtype-skip-layers"),
        ({"prefix_lm": True}, "--language-model-only"),
        ({"diffusion": True}, "not causal"),
        ({"writes": True}, "the some drafter"),
        ({"transfer": connector("NixlConnector", OWN)}, "NixlConnector"),
        (
            {
                "transfer": connector(
                    "MultiConnector", OWN, connector("MultiConnector", connector("X"))
                )
            },
            ": X may cut",
        ),
        ({"block_size": 16, "unit": 16}, "--block-size.*; --prefix-match-unit"),
    ],
)
def test_a_refusal_names_its_causes(settings, message):
    with pytest.raises(KVCodecError, match=message):
        refuse(engine_reasons(config(**settings)))


def test_a_layer_may_have_no_option_that_would_be_ignored():
    assert layer_reasons(None, {"unset": None}) == []
    alibi, option = layer_reasons([0.5], {"chunk_lookback": 0})
    assert "ALiBi" in alibi and "chunk_lookback" in option


def test_only_known_wrappers_may_change_the_builder():
    own = type("Own", (), {})
    unknown = type("StaticSinkAttentionBuilder", (own,), {})
    for base, count in ((own, 0), (unknown, 1)):
        known = type("FastPrefillAttentionBuilder", (base,), {})
        assert len(wrapper_reasons(base, own)) == len(wrapper_reasons(known, own)) == count

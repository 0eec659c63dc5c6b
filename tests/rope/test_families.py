"""`Rope.from_config`, held against the keys that a tiny model of each kind of family makes."""

import numpy as np
import pytest
import torch
import transformers
from support.families import tiny_config

from kvcodec import KVCodecError, Rope
from kvcodec.integrations import hf
from kvcodec.rope.layers import each_layer

SHIFT = 41
WINDOWS = {"layer_types": ["sliding_attention", "full_attention"] * 2}
THETAS = {"layer_rope_theta": [1000, 0, 50_000, 1000]}
MAMBA = {"layer_types": ["mamba", "attention"] * 2, "mamba_n_heads": 4, "mamba_d_state": 4}
ZAMBA = {"layers_block_type": ["mamba", "hybrid"] * 2, "n_mamba_heads": 2, "mamba_d_state": 4}
ALPHA = {"rope_type": "dynamic", "alpha": 1000.0, "factor": 1.0, "rope_theta": 1e4}
LONG = {"rope_type": "longrope", "rope_theta": 1e3, "original_max_position_embeddings": 16}
LONG |= {"short_factor": [1.5] * 12, "long_factor": [4.0] * 12, "factor": 4.0}
DBRX = {"attn_config": {"rope_theta": 1e4, "kv_n_heads": 1, "clip_qkv": 8.0}}
DBRX |= {"ffn_config": {"ffn_hidden_size": 48, "hidden_size": 48}}


def sections(*sizes):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": sizes}}


# By model type, with a word after it where a type has several cases.
CASES = {
    # Layers without RoPE
    "afmoe": {},
    "cohere2": {},
    "cohere2_moe": {"first_k_dense_replace": 1, "num_hidden_layers": 5},
    "exaone4": {},
    "exaone4 without windows": {"sliding_window": None, "layer_types": ["full_attention"] * 4},
    "exaone_moe": {},
    "flint": {},
    "granitemoehybrid with": MAMBA | {"position_embedding_type": "rope"},
    "granitemoehybrid without": MAMBA,
    "kolibri1": WINDOWS,
    "kolibri1_1": {"num_hidden_layers": 5, "index_num_heads": 1},
    "lara_mini": {},
    "muse_glimmer_text": {},
    "muse_spark_text": {},
    "smollm3": {},
    "zamba2 with": ZAMBA | {"use_mem_rope": True},
    "zamba2 without": ZAMBA,
    # Pairing and direction
    "ergo": WINDOWS,
    "ernie4_5": {},
    "ernie4_5_vl_moe_text": sections(6, 6, 4)
    | {"hidden_size": 64, "moe_intermediate_size": [8, 8]},
    "glm_ocr_text": sections(4, 4, 4),
    "llama4_text": {},
    "nanochat": {},
    # Frequencies that differ by layer, or from what the config seems to say
    "dory": {"n_input_layers": 1, "n_output_layers": 1, "n_recurrent_loops": 3} | WINDOWS,
    "gemma4_text": WINDOWS | {"global_head_dim": 64},
    "granite_swa": THETAS,
    "granitemoe_swa": THETAS,
    "hunyuan_v1_dense": {"rope_parameters": ALPHA},
    "hunyuan_v1_moe": {"rope_parameters": ALPHA},
    "phimoe": {"rope_parameters": LONG | {"short_mscale": 1.0, "long_mscale": 1.0}},
    # Which channels turn
    "dbrx": DBRX,
    "deepseek_v2": {},
    "deepseek_v3": {},
    "mimo_v2_flash": {"num_key_value_heads": 1},
    "minimax_m3_vl_text": {"rotary_dim": 8},
}


def caches_at_two_positions(config):
    """Each layer's keys and values for the same tokens, at position 0 and `SHIFT` positions on."""
    torch.manual_seed(0)
    model = getattr(transformers, type(config).__name__.replace("Config", "Model"))(config).eval()
    keyword, ids = hf.cache_keyword(model), torch.arange(3, 8)[None]
    with torch.no_grad():
        first, later = (
            model(ids, position_ids=ids - 3 + shift, use_cache=True)[keyword].layers
            for shift in (0, SHIFT)
        )
    return first, later


def assert_turned_by(rope, first, later):
    rows = first.flatten(0, 2)[:, None].numpy()
    expected = rope.rotate(rows, start=SHIFT) if rope else rows
    assert np.abs(expected.ravel() - later.flatten().numpy()).max() < 3e-4 * np.abs(rows).max()


@pytest.mark.parametrize("case", CASES)
def test_later_keys_are_the_first_ones_turned_by_the_rope(case):
    config = tiny_config(case.split()[0], **CASES[case])
    first, later = caches_at_two_positions(config)
    ropes = each_layer(Rope.from_config(config, tokens=SHIFT + 5), len(first))
    layers = zip(ropes, first, later, strict=True)
    with_keys = [each for each in layers if getattr(each[1], "keys", None) is not None]
    assert with_keys
    for rope, a, b in with_keys:
        on_values = rope is not None and rope.on_values
        assert_turned_by(None if on_values else rope, a.keys, b.keys)
        assert_turned_by(rope if on_values else None, a.values, b.values)


def test_deepseek_v4_turns_a_heads_last_channels():
    config = tiny_config("deepseek_v4", head_dim=128, o_groups=1, o_lora_rank=8, index_n_heads=2)
    first, later = caches_at_two_positions(config)
    for rope, a, b in zip(each_layer(Rope.from_config(config), 4), first, later, strict=True):
        assert_turned_by(rope, a.keys, b.keys)


PLAIN = {"hidden_size": 64, "num_attention_heads": 2, "num_hidden_layers": 4, "rope_theta": 1e4}
EVERY_OTHER = [Rope(1e4), None] * 2


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (PLAIN | {"model_type": "afmoe", "global_attn_every_n_layers": 2}, EVERY_OTHER),
        (
            PLAIN | {"model_type": "exaone4", "sliding_window": 8, "sliding_window_pattern": "LG"},
            EVERY_OTHER,
        ),
        ({"model_type": "llama4", "text_config": PLAIN}, Rope(1e4, interleaved=True)),
        (PLAIN | {"kv_channels": 64, "partial_rotary_factor": 0.5}, Rope(1e4, dim=32)),
        ({"thinker_config": {"text_config": PLAIN}}, Rope(1e4)),
        (
            PLAIN | WINDOWS | {"global_head_dim": 64, "partial_rotary_factor": 0.5},
            [Rope(1e4, dim=16), Rope(1e4, dim=32)] * 2,
        ),
    ],
)
def test_a_published_config_may_lack_what_transformers_fills_in(config, expected):
    assert Rope.from_config(config) == expected


@pytest.mark.parametrize(
    "settings",
    [
        {"model_type": "granite_swa", "layer_rope_theta": [1e4]},
        {"model_type": "muse_spark", "layer_rope_theta": 5},
        {"model_type": "dory", **WINDOWS, "n_input_layers": 0, "n_output_layers": 0}
        | {"n_recurrent_loops": 4096},
        {"model_type": "exaone4", "sliding_window_pattern": ""},
    ],
)
def test_settings_that_do_not_fit_the_layers_are_refused(settings):
    with pytest.raises(KVCodecError, match="config"):
        Rope.from_config(PLAIN | settings)

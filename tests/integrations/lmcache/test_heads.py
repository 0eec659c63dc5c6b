"""How the serde divides LMCache's rows, in models whose layers differ."""

import json

import pytest
import torch
from support.caches import ROOT, real, rms, rotated
from support.lmcache import decoded, encoded

import kvcodec
from kvcodec import KVCodecError, Rope
from kvcodec.integrations.lmcache.heads import Heads

TOKENS = 64
SLIDING, FULL = "sliding_attention", "full_attention"
GEMMA = {
    "model_type": "gemma4_text",
    "num_hidden_layers": 6,
    "layer_types": [SLIDING, SLIDING, FULL] * 2,
    "num_attention_heads": 8,
    "head_dim": 256,
    "num_key_value_heads": 4,
    "global_head_dim": 512,
    "num_global_key_value_heads": 1,
    "attention_k_eq_v": True,
    "rope_parameters": {
        SLIDING: {"rope_type": "default", "rope_theta": 1e4},
        FULL: {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.25},
    },
}
LOCAL, _, GLOBAL = Rope.from_config(GEMMA)[:3]
PLAIN = {"hidden_size": 128, "num_attention_heads": 2, "num_hidden_layers": 4, "rope_theta": 1e4}


def group_of(ropes, heads, dim, value_dim=None, *, planes=2, mean=2.0):
    """Returns a group with a layer for each RoPE.

    The keys have a mean, as a model's do, which shows their RoPE. With `mean=0` they show none.
    """
    shape = (heads, TOKENS, dim)
    keys = [real(*shape, skip=i) + mean * real(*shape, skip=99)[:, :1] for i in range(len(ropes))]
    keys = torch.stack([rotated(k, r, 512) if r else k for k, r in zip(keys, ropes, strict=True)])
    values = real(len(ropes), heads, TOKENS, value_dim or dim, skip=7)
    parts = [keys, values] if planes == 2 else [torch.cat([keys, values], -1)]
    return torch.stack(parts).transpose(2, 3).flatten(3).bfloat16()


def reading(config, *groups):
    """Returns each layer's heads, key and value dimensions, and RoPE."""
    cache = Heads(config).cache_of(groups)
    keys, values = cache.layout().arrays[::2], cache.layout().arrays[1::2]
    return [(k.heads, k.dim, v.dim, k.rope or v.rope) for k, v in zip(keys, values, strict=True)]


@pytest.fixture
def model(tmp_path):
    def saved(config):
        (tmp_path / "config.json").write_text(json.dumps(config))
        return str(tmp_path)

    return saved


@pytest.mark.parametrize("planes", [1, 2])
def test_each_group_is_stored_with_its_own_heads_and_values(model, planes):
    groups = [group_of([LOCAL] * 4, 4, 256, planes=planes)]
    groups.append(group_of([GLOBAL] * 2, 1, 512, planes=planes, mean=30))
    options = {"model": model(GEMMA), "error": 0.07, "pad": False}
    stored = encoded(options, *groups)
    cache = kvcodec.decompress(stored[16:])
    shapes = [(4, TOKENS, 256)] * 4 + [(1, TOKENS, 512)] * 2
    assert [x.shape for x in cache.keys] == [x.shape for x in cache.values] == shapes
    assert cache.rope == [LOCAL] * 4 + [GLOBAL] * 2
    # With a wrong RoPE or a wrong split, the keys' large mean would coarsen the step.
    for back, group in zip(decoded(options, stored, *groups), groups, strict=True):
        assert rms(back, group) < 0.1


@pytest.mark.parametrize(
    ("sliding_layers", "sliding_heads"),
    [([4], 4), ([4], 2), ([4], 1), ([2, 2], 4), ([2, 2], 1)],
    ids=str,
)
def test_shapes_settle_it_on_any_number_of_ranks(sliding_layers, sliding_heads):
    groups = [group_of([None] * count, sliding_heads, 256, mean=0) for count in sliding_layers]
    groups.append(group_of([None] * 2, 1, 512, mean=0))
    expected = [(sliding_heads, 256, 256, LOCAL)] * 4 + [(1, 512, 512, GLOBAL)] * 2
    assert reading(GEMMA, *groups) == expected


def test_an_object_may_hold_only_the_sliding_layers_in_several_groups():
    groups = [group_of([None] * 2, 2, 256, mean=0)] * 2
    assert reading(GEMMA, *groups) == [(2, 256, 256, LOCAL)] * 4


def test_the_other_groups_show_the_number_of_ranks():
    config = GEMMA | {"num_key_value_heads": 8, "num_global_key_value_heads": 2}
    sliding, full = group_of([None] * 2, 4, 256, mean=0), group_of([None], 1, 512, mean=0)
    assert [each[:2] for each in reading(config, sliding, full)[:2]] == [(4, 256)] * 2


@pytest.mark.parametrize(("rope", "heads", "dim"), [(LOCAL, 2, 256), (GLOBAL, 1, 512)])
@pytest.mark.parametrize("planes", [1, 2])
def test_the_keys_settle_it_where_two_kinds_have_one_shape(rope, heads, dim, planes):
    group = group_of([rope] * 2, heads, dim, planes=planes)
    assert reading(GEMMA, group) == [(heads, dim, dim, rope)] * 2


def test_layers_that_read_anothers_cache_do_not_count():
    config = GEMMA | {"num_kv_shared_layers": 3}
    assert reading(config, group_of([None] * 2, 2, 256, mean=0)) == [(2, 256, 256, LOCAL)] * 2


def test_each_layer_has_its_own_rope_and_llama_4s_is_in_halves():
    config = PLAIN | {"model_type": "llama4_text", "no_rope_layers": [1, 0, 1, 1]}
    ropes = [Rope(1e4), None, Rope(1e4), Rope(1e4)]
    assert [each[3] for each in reading(config, group_of(ropes, 2, 64, mean=0))] == ropes
    for stage in (ropes[:2], ropes[1:]):  # of a pipeline, which holds some of the layers
        assert [each[3] for each in reading(config, group_of(stage, 2, 64))] == stage


def test_narrower_values_are_padded_only_in_a_plane_of_their_own():
    config = PLAIN | {"head_dim": 192, "v_head_dim": 128}
    assert reading(config, group_of([None], 2, 192, 128, planes=1))[0][:3] == (2, 192, 128)
    assert reading(config, group_of([None], 2, 192))[0][:3] == (2, 192, 192)


@pytest.mark.parametrize("planes", [1, 2])
def test_an_mla_model_may_keep_whole_heads(planes):
    config = PLAIN | {"kv_lora_rank": 64, "qk_rope_head_dim": 32, "qk_nope_head_dim": 64}
    [(*sizes, rope)] = reading(config, group_of([None], 2, 96, planes=planes, mean=0))
    assert sizes == [2, 96, 96] and not rope.on_values
    assert [frequency > 0 for frequency in rope.frequencies] == [False] * 32 + [True] * 16
    latent = reading(config, group_of([None] * 4, 1, 64, 32, planes=1, mean=0))
    assert latent == [(1, 64, 32, Rope(1e4, interleaved=True, on_values=True))] * 4


def test_an_object_that_was_split_another_way_still_decodes(model):
    stored = (ROOT / "tests/data/golden/v1_lmcache_object_narrow_heads.bin").read_bytes()
    stored = torch.frombuffer(bytearray(stored), dtype=torch.uint8)
    groups = [torch.arange(2 * 8 * dim).view(2, 1, 8, dim).sin().bfloat16() for dim in (8, 16)]
    config = PLAIN | {"model_type": "gemma4_text", "head_dim": 8, "global_head_dim": 16}
    config |= {"num_key_value_heads": 1, "num_hidden_layers": 2, "layer_types": [SLIDING, FULL]}
    assert kvcodec.decompress(stored[16:]).keys[1].shape == (2, 8, 8)
    assert reading(config, *groups)[1][:2] == (1, 16)
    for back, group in zip(decoded({"model": model(config)}, stored, *groups), groups, strict=True):
        assert (back - group).abs().max() < 0.03


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"num_hidden_layers": 2}, "names no heads"),
        (PLAIN | {"num_key_value_heads": 10**9}, "number of heads"),
        (PLAIN | {"v_head_dim": -1}, "value dimension"),
        ({"num_attention_heads": 2, "head_dim": 0}, "key dimension"),
    ],
)
def test_impossible_heads_are_refused(config, message):
    with pytest.raises(KVCodecError, match=message):
        Heads(config)

"""`Rope.from_config`, held against the keys that transformers' own models produce."""

import numpy as np
import pytest
import torch
import transformers
from support.configs import TINY

from kvcodec import KVCodecError, Rope
from kvcodec.integrations import hf

SHORT = {"rope_theta": 1e3, "factor": 4.0, "original_max_position_embeddings": 16}


def llama(kind, **parameters):
    return "llama", {"rope_parameters": {"rope_type": kind, "rope_theta": 1e3, **parameters}}


MODELS = {
    "default": llama("default"),
    "linear": llama("linear", factor=3.0),
    "dynamic": llama("dynamic", factor=2.0),
    "llama3": llama("llama3", **SHORT, low_freq_factor=0.1, high_freq_factor=2.0),
    "yarn": llama("yarn", **SHORT),
    "longrope": llama("longrope", **SHORT, short_factor=[1.0] * 16, long_factor=[2.0, 3.0] * 8),
    "proportional": llama("proportional", partial_rotary_factor=0.5),
    "partial": ("gpt_neox", {}),
    "interleaved": ("cohere", {}),
    "partial, interleaved": ("glm4", {"head_dim": 32}),
    "gptj": ("gptj", {"rotary_dim": 8, "max_position_embeddings": 128}),
    "no setting names it": ("roformer", {"is_decoder": True, "max_position_embeddings": 128}),
    "sliding layer": ("gemma3_text", {"head_dim": 32, "layer_types": ["sliding_attention"]}),
    "full layer": ("gemma3_text", {"head_dim": 32, "layer_types": ["full_attention"]}),
    "none in this layer": ("smollm3", {"no_rope_layers": [0]}),
    "none on full attention": ("cohere2", {"layer_types": ["full_attention"]}),
    "latent": ("deepseek_v3", {"kv_lora_rank": 16, "q_lora_rank": 16, "first_k_dense_replace": 1}),
}


@pytest.mark.parametrize(("model_type", "settings"), MODELS.values(), ids=MODELS)
def test_undoing_rope_makes_a_repeated_token_constant(model_type, settings):
    config = transformers.AutoConfig.for_model(model_type, **TINY | settings)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    past = transformers.DynamicCache(config=config)
    with torch.no_grad():
        model(torch.full((1, 100), 5), **{hf.cache_keyword(model): past})
    cache = hf.from_transformers(past, config)
    for array in cache.layout().arrays:
        x = cache.array(array).numpy()
        x = array.rope.rotate(x, inverse=True) if array.rope else x
        assert np.abs(x - x[..., :1, :]).max() < 1e-4 * np.abs(x).max()


def test_scales_layers_and_older_configs():
    old = TINY | {"rope_theta": 1e6, "rope_scaling": {"type": "yarn", "factor": 4.0}}
    assert Rope.from_config(old).scale == pytest.approx(1 + 0.1 * np.log(4))
    assert Rope.from_config(TINY | {"rotary_emb_base": 1e4, "rotary_pct": 0.25}) == Rope(1e4, dim=8)
    assert Rope.from_config(transformers.GPT2Config()) is None
    ropes = Rope.from_config(transformers.Gemma3Config())
    assert ropes[:6] == [Rope(1e4)] * 5 + [Rope(1e6)]
    with pytest.raises(KVCodecError, match="cannot read"):
        Rope.from_config({"rope_theta": 1e4})


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"theta": 0},
        {"theta": float("inf")},
        {"theta": 1e4, "frequencies": [1]},
        {"theta": 1e4, "dim": 3},
        {"frequencies": [float("nan")]},
        {"frequencies": 1},
    ],
    ids=str,
)
def test_bad_ropes(arguments):
    with pytest.raises(KVCodecError):
        Rope(**arguments)

"""The connector on models whose keys vLLM orders or rotates unlike transformers."""

import json
from contextlib import closing

import numpy as np
import pytest
import torch
import transformers
from support.caches import ROOT, rms, rotated
from support.families import tiny_config
from support.vllm import attention, engine_config, pool, serving, settings, spec

import kvcodec
from kvcodec import KVCodecError, Rope
from kvcodec.evaluation.model import Model
from kvcodec.integrations.vllm.registration import Registration
from kvcodec.integrations.vllm.weights import Weights
from kvcodec.integrations.vllm.worker import Worker
from kvcodec.store import stored_profile

LAYERS, TOKENS = 4, 64
PLAIN = {"hidden_size": 64, "num_attention_heads": 2, "num_hidden_layers": 4, "rope_theta": 1e4}
LATENT = PLAIN | {"kv_lora_rank": 32, "qk_rope_head_dim": 16, "qk_nope_head_dim": 16}
WINDOWS = {"layer_types": ["sliding_attention", "full_attention"] * 2, "sliding_window": 8}
HALVES, NEIGHBOURS = Rope(1e4), Rope(1e4, interleaved=True)
# Each case has a model's config, whether its pages are latents, and the release's namespace for it.
RELEASED = json.loads((ROOT / "tests/data/golden/vllm_namespaces.json").read_text())


def registered(described, *, latent=False, native=True, heads=2, dim=32, **options):
    """Returns the `Registration` and the settings of an engine with this model config."""
    if latent:
        dims = {name: described[name] for name in ("kv_lora_rank", "qk_rope_head_dim")}
        heads, width, module = 1, sum(dims.values()), attention("FLASHMLA", **dims)
    else:
        width, module = 2 * dim, attention()
    layer = spec(num_kv_heads=heads, head_size=dim, head_size_v=dim)
    chosen = settings(engine_config(weights="w", chunk_tokens=TOKENS, **options), layer, LAYERS)
    _, layers = pool("LBNHC", (LAYERS, 8, heads, 16, width), torch.bfloat16, "cpu")
    config = serving(described, layers, module, native=native, latent=latent)
    return Registration(config, "0.35.0", layers, chosen), chosen


@pytest.mark.parametrize(
    ("described", "engine", "expected"),
    [
        (
            PLAIN | {"model_type": "llama4_text", "no_rope_layers": [1, 1, 1, 0]},
            {},
            [HALVES] * 3 + [None],
        ),
        (PLAIN | {"model_type": "llama4_text"}, {"native": False}, [NEIGHBOURS] * 4),
        (
            PLAIN | {"model_type": "muse_spark_text", "layer_rope_theta": [1e4, 0, 1e4, 500]},
            {},
            [NEIGHBOURS, None, NEIGHBOURS, Rope(500, interleaved=True)],
        ),
        (PLAIN | {"model_type": "flint", "no_rope_layer_indices": [0]}, {}, [None] + [HALVES] * 3),
        (PLAIN | WINDOWS | {"model_type": "exaone4"}, {}, [HALVES, None] * 2),
        (PLAIN | {"model_type": "glm4"}, {}, [NEIGHBOURS] * 4),
        (
            PLAIN
            | {"model_type": "dory", "num_hidden_layers": 2, "n_recurrent_loops": 2}
            | {"no_rope_layers": [1, 0]},
            {},
            [HALVES, None] * 2,
        ),
        (LATENT, {"latent": True}, [Rope(1e4, interleaved=True, on_values=True)] * 4),
        (LATENT, {"latent": True, "native": False}, [Rope(1e4, on_values=True)] * 4),
        (LATENT | {"model_type": "minicpm3"}, {}, [None] * 4),
        ({"rope_theta": 1e4}, {}, [None] * 4),
    ],
)
def test_the_pages_have_the_rope_of_the_code_that_fills_them(described, engine, expected):
    assert registered(described, **engine)[0].pages.cache.rope == expected


def test_whole_keys_of_an_mla_model_rotate_in_their_last_channels():
    keys, values = registered(LATENT)[0].pages.cache.layout(slots=1).arrays[:2]
    x = torch.randn(2, 9, 32)
    expected = torch.cat([x[..., :16], rotated(x[..., 16:], NEIGHBOURS)], -1)
    assert torch.allclose(rotated(x, keys.rope), expected) and values.rope is None


@pytest.mark.parametrize("case", RELEASED)
def test_namespaces_are_those_of_the_release_whatever_the_rope(case):
    own = RELEASED[case]
    assert registered(own["config"], latent=own["latent"])[0].namespace == own["namespace"]


def test_pages_that_no_spec_describes_are_refused_unless_they_are_another_layers():
    _, layers = pool("LBNHC", (LAYERS, 8, 3, 16, 128), torch.bfloat16, "cpu")
    config, chosen = serving(PLAIN, layers, attention()), settings(engine_config(weights="w"))
    with pytest.raises(KVCodecError, match=r"layers\.3.*would leave them empty"):
        Registration(config, "0.35.0", layers, chosen)
    *_, third, fourth = layers
    assert (
        len(
            Registration(
                config, "0.35.0", layers | {fourth: layers[third]}, chosen
            ).pages.cache.keys
        )
        == 3
    )


def by_bytes(text, **_):
    """Stands in for a tokenizer."""
    return transformers.BatchEncoding({"input_ids": torch.tensor([list(text.encode())])})


def to_halves(x):
    return torch.cat([x[..., 0::2], x[..., 1::2]], -1)


def to_neighbours(x):
    return torch.stack(x.chunk(2, -1), -1).flatten(-2)


def unchanged(x):
    return x


@pytest.mark.parametrize(
    ("model_type", "engine", "of_keys", "of_values"),
    [
        ("llama4_text", {}, to_halves, unchanged),
        ("llama4_text", {"native": False}, unchanged, unchanged),
        ("deepseek_v3", {"latent": True}, unchanged, to_neighbours),
        ("deepseek_v2", {"latent": True}, unchanged, unchanged),
    ],
)
def test_a_profile_does_for_vllms_pages_what_it_does_in_transformers(
    model_type, engine, of_keys, of_values, tmp_path
):
    torch.manual_seed(0)
    config = tiny_config(model_type, max_position_embeddings=160, initializer_range=0.15)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    text = (ROOT / "samples/prompt.txt").read_text()
    profile = kvcodec.calibrate(model, by_bytes, [text], preset="small", windows=4)
    profile.save(tmp_path / "profile")
    cache = Model(model, by_bytes).prefill(by_bytes(text).input_ids[:, :TOKENS])
    data = kvcodec.compress(cache, profile=profile)
    expected = kvcodec.decompress(data, profile=profile)

    def in_vllm(cache):
        return [*map(of_keys, cache.keys), *map(of_values, cache.values)]

    options = {"profile": str(tmp_path / "profile"), "url": (tmp_path / "kv").as_uri()}
    registration, chosen = registered(config.to_dict(), **engine, **options)
    pages = registration.pages.cache
    for view, rows in zip([*pages.keys, *pages.values], in_vllm(cache), strict=True):
        view[:4] = rows[0].unflatten(1, (4, 16)).transpose(0, 1)
    with closing(Worker(chosen, registration, "shard", Weights([]))) as worker:
        worker.store.put(range(TOKENS), pages, slots=np.arange(TOKENS))
        worker.store.flush()
        restored = worker.store.get(range(TOKENS))
    # The store's copy has vLLM's order already, and must find the same entries when it is given.
    stored_profile(tmp_path / "kv").save(tmp_path / "profile")
    again, _ = registered(config.to_dict(), **engine, **options)
    assert again.options.profile.hash == registration.options.profile.hash
    arrays = zip([*restored.keys, *restored.values], in_vllm(expected), in_vllm(cache), strict=True)
    for back, as_in_transformers, original in arrays:
        # Sums in another order round a few coefficients the other way.
        assert rms(back, as_in_transformers) < 0.3 * rms(as_in_transformers, original)

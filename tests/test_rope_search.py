import numpy as np
import pytest
import torch
from support.caches import rotated

from kvcodec import KVCache, Rope
from kvcodec.rope_search import checked_rope, find_rope


@pytest.fixture(scope="module")
def plain(sample):
    """Eight layers of real keys, with RoPE undone."""
    turned = (keys.float().numpy() for keys in sample.keys[8:16])
    return [torch.from_numpy(sample.rope.rotate(x, inverse=True)).float() for x in turned]


def turned(plain, ropes, start=0):
    ropes = ropes if isinstance(ropes, list) else [ropes] * len(plain)
    return KVCache([rotated(x, r, start) if r else x for x, r in zip(plain, ropes, strict=True)])


@pytest.mark.parametrize("tokens", [24, 256])
def test_smollm2s_is_found(sample, tokens, device):
    keys = [x[:, :tokens].to(device) for x in sample.keys]
    assert find_rope(KVCache(keys)).rope == sample.rope


@pytest.mark.parametrize(
    "rope",
    [
        None,
        Rope(1e4, interleaved=True),
        Rope(1.5e5),
        Rope(1e7),
        Rope(1e4, dim=16),
        Rope(1e4, dim=32, interleaved=True),
        [Rope(1e4)] * 5 + [Rope(1e6)] + [Rope(1e4)] * 2,
        ([Rope(5e6)] * 3 + [None]) * 2,
    ],
    ids=lambda rope: str(rope)[:70],
)
def test_usual_bases_pairings_and_patterns_of_layers(plain, rope):
    assert find_rope(turned(plain, rope, start=777)).rope == rope


@pytest.mark.parametrize(
    "scaling",
    [
        {"rope_type": "linear", "factor": 8},
        {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4},
    ],
    ids=lambda scaling: scaling["rope_type"],
)
def test_scaled_ropes_of_long_caches(plain, scaling):
    scaling = scaling | {"original_max_position_embeddings": 8192}
    rope = Rope.from_config({"head_dim": 64, "rope_theta": 5e5, "rope_scaling": scaling})
    assert find_rope(turned([x[:1].repeat(1, 40, 1) for x in plain[:2]], rope)).rope == rope


def test_a_latent_caches_is_on_its_values(plain, sample):
    latents = [x.transpose(0, 1).flatten(1)[None] for x in sample.values[:8]]
    cache = KVCache(latents, turned([x[:1] for x in plain], Rope(1e4)).keys)
    assert find_rope(cache).rope == Rope(1e4, on_values=True)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("shape", [(1, 13, 4), (2, 40, 16), (8, 300, 64), (2, 3, 64), (1, 50, 7)])
def test_none_is_found_in_noise_constants_or_nan(shape):
    noise = np.random.default_rng(0).standard_normal((3, *shape), np.float32)
    for x in (noise, noise * 1e37, noise * 0, noise * 0 + 3, noise * np.nan):
        assert find_rope(KVCache(x)).rope is None


def test_a_given_rope_gets_the_pairing_of_the_keys(sample):
    assert checked_rope(sample, Rope(1e5, interleaved=True)) == (Rope(1e5), True)
    assert checked_rope(sample, Rope(1e5)) == (Rope(1e5), True)
    assert not checked_rope(sample, Rope(100))[1]

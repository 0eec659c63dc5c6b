"""Prompt caches that mlx-lm wrote: see saved/mlx-lm/make.py."""

import pytest
import safetensors.torch
import torch
from support.caches import ROOT, rms, same_bits

from kvcodec import KVCodecError, Rope, load
from kvcodec.files import compress_file, decompress_file

FILES = ROOT / "tests/data/saved/mlx-lm"
pytestmark = pytest.mark.parametrize("version", ["0.31.3", "0.32.2"])


def test_unused_rows_are_left_out_and_rings_are_put_in_order(version, sample):
    cache = load(FILES / f"plain-{version}.safetensors")
    assert (cache.start, cache.metadata) == ([0, 16, 0], {"model": "SmolLM2"})
    for layer, start in enumerate(cache.start):
        assert torch.equal(cache.keys[layer][0], sample.keys[layer][:1, start:40])
        assert torch.equal(cache.values[layer][0], sample.values[layer][:1, start:40])


def test_a_cache_with_more_to_it_is_not_taken_out(version):
    with pytest.raises(KVCodecError, match="QuantizedKVCache"):
        load(FILES / f"mixed-{version}.safetensors")


@pytest.mark.parametrize("name", ["plain", "mixed"])
def test_there_and_back(version, name, tmp_path):
    path, packed, out = FILES / f"{name}-{version}.safetensors", tmp_path / "a.kvc", tmp_path / "b"
    compress_file(path, packed, lossless=True)
    decompress_file(packed, out)
    assert out.read_bytes() == path.read_bytes()

    assert compress_file(path, packed).info.rope == Rope(1e5)
    decompress_file(packed, out)
    before, after = map(safetensors.torch.load_file, (path, out))
    changed = {name for name in before if not same_bits(before[name], after[name])}
    assert changed == {"0.0", "0.1", "2.0", "2.1"} | ({"1.0", "1.1"} if name == "plain" else set())
    for each in changed:
        assert rms(before[each], after[each]) < 0.08 * before[each].float().std()
        assert not after[each][:, :, 40:].any()

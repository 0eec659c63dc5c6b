"""Windows, states and exact rows in files."""

import pytest
import torch
from support.caches import assert_same, rms
from support.feeding import feed
from support.groups import assert_same_exact, grouped
from support.hybrids import hybrid
from support.models import prompt

import kvcodec
from kvcodec import KVCodecError, cli
from kvcodec.files import compress_file, decompress_file
from kvcodec.integrations import hf


@pytest.fixture
def cache():
    made = grouped(list(range(1, 41)), wrapped=True, states=True, rows=4)
    patterns = torch.arange(-(2**15), 2**15, 7).short()  # Some are NaNs that differ in their bits.
    made.states |= {"bf16": patterns.view(torch.bfloat16), "fp8": patterns.view(torch.float8_e5m2)}
    made.states |= {"flags": patterns > 0, "none": torch.empty(2, 0)}
    return made


@pytest.mark.parametrize("suffix", ["safetensors", "npz", "kvc"])
def test_save_and_load_keep_all_groups(cache, suffix, tmp_path):
    kvcodec.save(cache, tmp_path / f"a.{suffix}", **({"lossless": True} if suffix == "kvc" else {}))
    back = kvcodec.load(tmp_path / f"a.{suffix}")
    assert_same(back, cache)
    assert_same_exact(back, cache)


@pytest.mark.parametrize("suffix", ["safetensors", "npz"])
def test_a_compressed_file_has_its_states_once_and_gives_them_to_any_format(
    cache, suffix, tmp_path
):
    source, packed = tmp_path / f"a.{suffix}", tmp_path / "a.kvc"
    kvcodec.save(cache, source)
    assert compress_file(source, packed, lossless=True).info.origin.frame_bytes < 1500
    decompress_file(packed, tmp_path / "original")
    assert (tmp_path / "original").read_bytes() == source.read_bytes()
    compress_file(source, packed)
    for name in ("b.safetensors", "b.npz"):
        decompress_file(packed, tmp_path / name)
    for name in ("a.kvc", "b.safetensors", "b.npz"):
        back = kvcodec.load(tmp_path / name)
        assert_same_exact(back, cache)
        assert back.window == cache.window
        assert 0 < rms(back.keys[0], cache.keys[0]) < 0.1


def test_an_npy_file_does_not_drop_states(tmp_path):
    with pytest.raises(KVCodecError, match="states or exact rows"):
        kvcodec.save(grouped([1, 2], states=True), tmp_path / "a.npy")


def test_info_lists_the_groups(cache, tmp_path, capsys):
    kvcodec.save(cache, tmp_path / "a.kvc")
    assert not cli.main(["info", str(tmp_path / "a.kvc")])
    lines = {line.split()[0]: line for line in capsys.readouterr().out.splitlines()}
    assert "12" in lines["window"]
    assert "6 arrays without loss" in lines["states"]
    assert "[1, 10, 5] uint8" in lines["rows"]


@pytest.mark.parametrize("family", ["gemma3_text", "qwen3_5_text", "falcon_h1"])
def test_a_model_goes_on_from_what_torch_saved(family, tmp_path):
    model, ids = hybrid(family), prompt(40)
    past = feed(model, ids[:, :30])[1]
    torch.save(past, tmp_path / "a.pt")
    compress_file(tmp_path / "a.pt", tmp_path / "a.kvc", lossless=True)
    back = kvcodec.load(tmp_path / "a.kvc")
    assert back.window == hf.from_transformers(past, model.config).window
    found = feed(model, ids[:, 30:], hf.to_transformers(back, model.config))[0]
    assert torch.equal(found, feed(model, ids[:, 30:], past)[0])

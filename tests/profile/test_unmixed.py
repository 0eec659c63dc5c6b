"""What was stored with a profile before tokens were mixed still opens, and still hits."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from support.caches import ROOT, arrays, moved, pieces_of, resealed
from support.calibration import error_between, sliced
from support.tkv2_reference import decode_array
from torch.utils._python_dispatch import TorchDispatchMode

import kvcodec
from kvcodec import KVCodecError, PrefixStore, Profile, decompress
from kvcodec.profile import unmixed
from kvcodec.profile.prediction import LayerRows, rows_width

GOLDEN = ROOT / "tests/data/golden/profile_v1"


@pytest.fixture(scope="module")
def deep():
    """Four layers predict each of its 14. The second chunk keeps fewer axes than the first."""
    chunks = [(GOLDEN / f"deep-{number}.kvc").read_bytes() for number in range(2)]
    return Profile.load(GOLDEN / "deep.safetensors"), chunks


def reference(data, profile):
    """docs/formats/profile.md in f64, on top of TKV2's reference."""
    header, pieces = pieces_of(data)
    matrices, rows, out = profile.matrices("cpu", torch.float64), [], []
    for layer, array in enumerate(header.coded.layout.arrays):
        table, end = header.first_pieces[layer : layer + 2]
        coefficients = decode_array(
            array, header.piece_tokens, pieces[table], pieces[table + 1 : end]
        )
        reduce, expand = (matrix.numpy() for matrix in matrices[layer])
        earlier = np.concatenate([coefficients[..., :0], *rows[-profile.depth :]], 2)
        inputs = np.concatenate([earlier @ reduce, coefficients], 2)[..., : len(expand)]
        rows.append(inputs @ expand[: inputs.shape[2]])
    x = np.concatenate(rows, 2) * header.transform.step + profile.mean("cpu").numpy()
    if not header.layout.start:
        x[:, 0] = np.frombuffer(pieces[-1], "<f2")
    for array in profile.layout.arrays:
        own, x = np.split(x, [array.heads * array.dim], 2)
        own = own.reshape(-1, array.heads, array.dim).swapaxes(0, 1)
        out.append(torch.from_numpy(array.rope.rotate(own, start=header.layout.start)))
    return torch.stack(out)


def test_the_golden_profile_still_opens(device):
    profile = Profile.load(GOLDEN / "profile.safetensors")
    back = kvcodec.load(GOLDEN / "cache.kvc", profile=profile, device=device)
    assert error_between(back, kvcodec.load(GOLDEN / "decoded.safetensors")) < 2e-3


@pytest.mark.parametrize("group", [4, 5, 7, 14])
def test_chunks_ranges_and_layers_decode_like_the_reference(deep, group, device, monkeypatch):
    profile, chunks = deep
    assert len({pieces_of(chunk)[0].transform.axes for chunk in chunks}) == 2
    monkeypatch.setattr(unmixed, "_GROUP_LAYERS", group)
    expected = torch.cat([reference(chunk, profile) for chunk in chunks], 2)
    for t0, t1, layers in [(0, 40, range(14)), (7, 30, [12, 3])]:
        back = decompress(chunks, profile=profile, tokens=(t0, t1), layers=layers, device=device)
        gaps = torch.stack(arrays(back)).cpu() - expected[list(layers), :, t0:t1]
        assert gaps.abs().max() < (1e-4 if device == "cpu" else 0.02)


def test_damage_is_found_without_the_profile(deep, device):
    profile, (data, _) = deep
    assert kvcodec.verify(data) == profile.hash
    with pytest.raises(KVCodecError, match="checksum"):
        kvcodec.verify(data[:-1] + bytes([data[-1] ^ 1]))
    header, pieces = pieces_of(data)
    with pytest.raises(KVCodecError, match="wrong size"):
        decompress(resealed(header, [*pieces[:-1], pieces[-1][2:]]), profile=profile, device=device)


def test_an_fp8_scale_is_applied_once(deep, device):
    profile, (data, _) = deep
    header, pieces = pieces_of(data)
    keys = tuple(form._replace(dtype="float8_e4m3fn") for form in header.layout.keys)
    attributes = header.layout.attributes._replace(key_scale=0.25)
    layout = replace(header.layout, keys=keys, attributes=attributes)
    scaled = resealed(replace(header, layout=layout), pieces)
    got, expected = (
        decompress(each, profile=profile, dtype="f32", device=device) for each in (scaled, data)
    )
    assert error_between(got, expected) < 1e-3


def test_a_released_stores_entries_hit_together_with_new_ones(tmp_path, device):
    shutil.copytree(GOLDEN / "store", tmp_path / "store")
    cache, ids = sliced(kvcodec.load(GOLDEN / "decoded.safetensors"), 0, 24), list(range(24))
    url, profile = (tmp_path / "store").as_uri(), GOLDEN / "profile.safetensors"
    with PrefixStore(url, "golden", chunk_tokens=8, profile=profile) as store:
        assert store.lookup(ids) == 16
        old = store.get(ids, device=device)
        assert store.put(ids, moved(cache, device)) == 8
        back = store.get(ids, device=device)
    assert error_between(sliced(back, 0, 16), old) < 0.01
    assert error_between(sliced(back, 16, 24), sliced(cache, 16, 24)) < 1.5 * error_between(
        old, sliced(cache, 0, 16)
    )


class CopiesOutOfOrder(TorchDispatchMode):
    """Copies a matrix's later columns before its earlier ones, as a GPU may."""

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        if function is not torch.ops.aten.copy_.default:
            return function(*arguments, **options or {})
        target, source = arguments
        for to, of in reversed(list(zip(target.chunk(8, 1), source.chunk(8, 1), strict=True))):
            to.copy_(of)
        return target


@pytest.mark.parametrize("group", [1, 3, 5, 7])
def test_the_layers_that_predict_a_group_move_to_the_front_whole(deep, group):
    """In groups of under eight, where the four go overlaps where they come from."""
    profile, whole = deep[0], torch.randn(3, 14 * 16)
    rows = LayerRows(profile, "cpu", torch.empty(3, rows_width(profile, group, 14)))
    for first in range(0, 14, group):
        with CopiesOutOfOrder():
            rows.begin(first)
        earliest, end = max(first - 4, 0), min(first + group, 14)
        assert rows.of(earliest, first).equal(whole[:, 16 * earliest : 16 * first])
        rows.of(first, end)[:] = whole[:, 16 * first : 16 * end]

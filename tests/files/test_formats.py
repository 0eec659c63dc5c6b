"""Other programs' files: found by their names and axes, and given back as they were."""

import json
import zipfile

import numpy as np
import pytest
import safetensors.torch
import torch
from support.caches import arrays, real, rms, same_bits

import kvcodec
from kvcodec import KVCodecError, load
from kvcodec.files import compress_file, decompress_file, verify_file

LAYERS = 11  # so that 10 must not sort before 2
STACK = real(LAYERS, 2, 1, 3, 20, 16)  # layers, kv, batch, heads, tokens, dim
SIDE = {"input_ids": torch.arange(20)[None], "hidden": real(1, 20, 48), "step": torch.tensor(0.5)}


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def named(keys, values, stack=STACK):
    return {
        pattern.format(layer): stack[layer, kind].clone()
        for layer in range(len(stack))
        for kind, pattern in enumerate((keys, values))
    }


def write(tensors, format="safetensors", metadata=None):
    if format == "safetensors":
        safetensors.torch.save_file(tensors, "in", metadata)
    elif format == "torch":
        torch.save(tensors, "in")
    else:
        with open("in", "wb") as file:  # noqa: PTH123
            if format == "npy":
                np.save(file, tensors)
            else:
                getattr(np, format)(file, **{name: np.asarray(x) for name, x in tensors.items()})


def there_and_back(**options):
    packed = compress_file("in", "in.kvc", **options)
    verify_file("in.kvc")
    assert decompress_file("in.kvc", "out", device=options.get("device", "cpu")).restored
    return packed


def assert_is_the_stack(cache, stack=STACK):
    assert torch.equal(torch.stack(arrays(cache)).reshape(stack.shape).float(), stack.float())
    assert cache.keys[0].shape[-3:] == stack.shape[-3:]


def assert_near(a, b):
    assert (a.dtype, a.shape) == (b.dtype, b.shape)
    assert 0.02 < rms(a, b) < 0.1


@pytest.mark.parametrize(
    ("keys", "values"),
    [
        ("layers.{}.keys", "layers.{}.values"),
        ("past_key_values.{}.key", "past_key_values.{}.value"),
        ("past_key_values.{}.0", "past_key_values.{}.1"),
        ("present.{}.key", "present.{}.value"),
        ("k_{}", "v_{}"),
        ("K{}", "V{}"),
        ("key_cache.{}", "value_cache.{}"),
        ("KEY_CACHE.{}", "VALUE_CACHE.{}"),
        ("Layer{:03}/keyCache", "Layer{:03}/valueCache"),
        ("gpt2.h.{}.attn.kcache", "gpt2.h.{}.attn.vcache"),
        ("kv_cache_k_l{}", "kv_cache_v_l{}"),
        ("{}.0", "{}.1"),
    ],
)
@pytest.mark.parametrize("format", ["safetensors", "savez"])
@pytest.mark.filterwarnings("error")
def test_the_names_that_people_use(keys, values, format):
    write(dict(sorted(named(keys, values).items())) | SIDE, format)
    assert_is_the_stack(load("in"))


@pytest.mark.parametrize(
    ("tensors", "options"),
    [
        ({"cache": STACK}, {}),
        ({"cache": STACK[:, :, 0]}, {}),
        ({"cache": STACK.transpose(0, 1)}, {}),
        ({"keys": STACK[:, 0], "values": STACK[:, 1]}, {}),
        ({f"present.{i}": STACK[i] for i in range(LAYERS)}, {}),
        ({"k": STACK[:, 0, 0], "v": STACK[:, 1, 0]}, {"axes": "layers,heads,tokens,dim"}),
        (named("k{}", "v{}", STACK.transpose(3, 4)), {"axes": "batch, tokens, heads, dim"}),
        (named("k{}", "v{}", STACK.transpose(4, 5)), {"axes": "BHDS"}),
        ({"x": STACK[:, :, 0].permute(3, 0, 1, 2, 4).flatten(3)}, {"axes": "tlkd", "heads": 3}),
        (named("a{}", "b{}"), {"keys": "a*", "values": "B*"}),
    ],
)
@pytest.mark.filterwarnings("error")
def test_stacks_and_other_axes(tensors, options, tmp_path):
    tensors = {name: x.contiguous().clone() for name, x in tensors.items()}
    write(tensors)
    assert_is_the_stack(load("in", **options))
    assert there_and_back(**options).info.ratio > 4
    for name, x in safetensors.torch.load_file("out").items():
        assert_near(x, tensors[name])


def test_a_file_may_name_its_axes():
    write(named("k{}", "v{}", STACK.transpose(3, 4).contiguous()), metadata={"layout": "BSHD"})
    assert_is_the_stack(load("in"))
    assert "[batch, tokens, heads, dim]" in there_and_back().reading


@pytest.mark.parametrize(
    ("tensors", "flag"),
    [
        (named("self.{}.k", "self.{}.v") | named("cross.{}.k", "cross.{}.v"), "ambiguous.*--keys"),
        (named("k_{}", "v_{}") | {"K_3": STACK[0, 0].clone()}, "ambiguous.*--keys"),
        (named("a{}", "b{}"), "ambiguous.*--keys"),
        ({f"arr_{i}": STACK[i, 0].clone() for i in range(4)}, "ambiguous.*--keys.*--axes"),
        (named("l{}.h0.k", "l{}.h1.k"), "several numbers.*--keys"),
        ({"v_0": STACK[0, 0].clone()}, "no keys.*--keys"),
        ({"k_0": STACK[0, 0].clone(), "v_0": STACK[0, 1].mT.contiguous()}, "--axes"),
        ({"cache": STACK[None].clone()}, "--axes"),
        ({"k_0": STACK[0, 0].to(torch.int8)}, "holds no cache"),
    ],
)
def test_what_is_ambiguous_names_the_flag_that_settles_it(tensors, flag):
    write(tensors)
    with pytest.raises(KVCodecError, match=flag):
        compress_file("in", "out")


@pytest.mark.parametrize(
    ("tensors", "doubt"),
    [
        ({"cache": STACK[:2]}, "--axes"),
        ({"cache": STACK[:, 0, 0]}, "--axes"),
        ({"k": real(1, 200, 2, 8), "v": real(1, 200, 2, 8)}, "--axes"),
        ({"k": real(1, 30, 12, 8), "v": real(1, 30, 12, 8)}, "--axes"),
        ({"kv_cache": real(2, 40, 192)}, "--axes"),
        ({"k_3": STACK[0, 0], "k_7": STACK[1, 0]}, "from 3 to 7"),
    ],
)
def test_a_guess_is_never_silent(tensors, doubt):
    write({name: x.contiguous().clone() for name, x in tensors.items()})
    assert doubt in " ".join(compress_file("in", "out").doubts)
    with pytest.warns(UserWarning, match="^in: ") as caught:
        load("in")
    assert doubt in str(caught[0].message)


def header_of(path):
    data = path.read_bytes()
    return data[: 8 + int.from_bytes(data[:8], "little")]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
def test_safetensors_keep_names_order_types_metadata_and_other_tensors(dtype, device, tmp_path):
    tensors = named("k_{}", "v_{}", STACK.to(dtype))
    write(tensors | SIDE | {"odd": torch.tensor([True] * 3)}, metadata={"z": "é", "a": "1"})
    assert "4 other tensors" in there_and_back(device=device).reading
    assert header_of(tmp_path / "out") == header_of(tmp_path / "in")
    back = safetensors.torch.load_file("out")
    assert all(same_bits(back[name], x) for name, x in SIDE.items())
    for name, x in tensors.items():
        assert_near(back[name], x)
    assert kvcodec.load("in.kvc").metadata == {"z": "é", "a": "1"}


def unaligned(path):
    """With a header as other writers make them: spaced, and of any length."""
    header, data = header_of(path), path.read_bytes()
    text = json.dumps(json.loads(header[8:]), indent=1).encode()
    text += b" " * (len(text) % 2 == 0)
    path.write_bytes(len(text).to_bytes(8, "little") + text + data[len(header) :])


SPOILT = STACK.clone()
SPOILT[0, 0, 0, 0, 0, :3] = torch.tensor([torch.nan, torch.inf, -0.0])


@pytest.mark.parametrize(
    ("content", "format", "ratio"),
    [
        (named("k_{}", "v_{}", SPOILT.bfloat16()) | SIDE, "safetensors", 1.1),
        (named("k_{}", "v_{}", SPOILT.to(torch.float8_e5m2)), "safetensors", 0.7),
        (named("k_{}", "v_{}", SPOILT.half()), "unaligned", 1),
        (named("k_{}", "v_{}", SPOILT.half()) | SIDE, "savez", 1),
        (named("k_{}", "v_{}", SPOILT.bfloat16()) | SIDE, "torch", 1.1),
        (SPOILT.numpy(), "npy", 1),
        (SPOILT.numpy().astype(">f2"), "npy", 0.9),
        (np.asfortranarray(SPOILT.numpy()), "npy", 1),
        (SPOILT.double().numpy(), "npy", 2),
        (SPOILT.double().numpy() / 3, "npy", 1),
        (SPOILT[..., :0, :].numpy(), "npy", 0),
    ],
)
def test_lossless_is_byte_for_byte(content, format, ratio, tmp_path):
    write(content, format.replace("unaligned", "safetensors"))
    if format == "unaligned":
        unaligned(tmp_path / "in")
    assert there_and_back(lossless=True).info.ratio > ratio
    assert (tmp_path / "out").read_bytes() == (tmp_path / "in").read_bytes()


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("dtype", ["<f4", ">f4", ">f2", ">f8"])
def test_npy_keeps_its_order_and_byte_order(order, dtype):
    write(x := STACK.numpy().astype(dtype, order=order), "npy")
    assert_is_the_stack(load("in"), torch.from_numpy(x.astype("f4")))
    assert there_and_back().info.bits_per_value < 7
    back = np.load("out")
    assert (back.dtype, back.shape, back.strides) == (x.dtype, x.shape, x.strides)
    assert 0.02 < np.std(back - x, dtype="f8") < 0.1


def test_npy_of_two_untyped_bytes_is_bf16():
    write(STACK.bfloat16().view(torch.int16).numpy().view("V2"), "npy")
    assert_is_the_stack(load("in"), STACK.bfloat16())


@pytest.mark.parametrize("format", ["savez", "savez_compressed"])
def test_npz_keeps_its_entries(format, tmp_path):
    tensors = named("v_{}", "k_{}", STACK.half())
    others = {"prompt": np.array("é"), "objects": np.array([{}]), "ids": np.arange(3, dtype=">u2")}
    write(others | tensors, format)
    there_and_back()
    with zipfile.ZipFile("in") as a, zipfile.ZipFile("out") as b:
        entries = [[(m.filename, m.compress_type) for m in each.infolist()] for each in (a, b)]
        assert entries[0] == entries[1]
        assert all(a.read(f"{name}.npy") == b.read(f"{name}.npy") for name in others)
    for name, x in tensors.items():
        assert_near(torch.from_numpy(np.load("out")[name]), x)


def test_torch_tuples_come_back_with_all_around_them():
    fused = STACK[:, :, 0].permute(0, 3, 1, 2, 4).contiguous()  # keys and values share a storage
    past = tuple(tuple(layer[:, kind].transpose(0, 1)[None] for kind in (0, 1)) for layer in fused)
    write({"past_key_values": past, "note": ["text", 3, None], **SIDE}, "torch")
    assert_is_the_stack(load("in"))
    assert there_and_back().info.ratio > 3.5
    back = torch.load("out", weights_only=True)
    assert zipfile.ZipFile("out").testzip() is None
    assert back["note"] == ["text", 3, None]
    assert all(same_bits(back[name], x) for name, x in SIDE.items())
    assert type(back["past_key_values"]) is type(back["past_key_values"][0]) is tuple
    for ours, theirs in zip(sum(back["past_key_values"], ()), sum(past, ()), strict=True):
        assert_near(ours, theirs)


@pytest.mark.parametrize("static", [False, True])
def test_a_saved_transformers_cache_continues(static):
    from transformers import DynamicCache, Gemma3ForCausalLM, Gemma3TextConfig, StaticCache

    from kvcodec.integrations import hf

    sizes = {"hidden_size": 32, "intermediate_size": 32, "head_dim": 16, "vocab_size": 50}
    types = {"layer_types": ["sliding_attention", "full_attention"], "num_hidden_layers": 2}
    config = Gemma3TextConfig(sliding_window=8, **sizes, **types)
    model, ids = Gemma3ForCausalLM(config).eval().requires_grad_(False), torch.randint(50, (1, 21))

    def logits(past, tokens=slice(20, 21)):
        return model(ids[:, tokens], **{hf.cache_keyword(model): past}).logits

    past = StaticCache(config, 64) if static else DynamicCache(config=config)
    logits(past, slice(20))
    if static:
        past.layers[1].keys[..., 40:, :] = torch.nan  # unused, so it must not be refused
    torch.save(past, "in")
    there_and_back(error=0.001)
    restored = torch.load("out", weights_only=False)
    assert restored.layers[1].keys.isnan().any() == static
    for each in (past, restored):
        each.layers[1].keys.nan_to_num_()
    expected = logits(past)
    assert type(restored) is type(past)
    for each in (restored, *(hf.to_transformers(load(name), config) for name in ("in", "in.kvc"))):
        assert torch.allclose(logits(each), expected, atol=1e-3)


def test_a_pickle_that_would_run_code_is_refused(tmp_path):
    class Trap:
        def __reduce__(self):
            return open, ("sprung", "w")

    class TorchTrap:
        def __reduce__(self):
            return torch.save, (1, "sprung")

    for trap, cause in [(Trap(), "could run code"), (TorchTrap(), "weights_only")]:
        write([(STACK[0, 0], STACK[0, 1]), trap], "torch")
        with pytest.raises(KVCodecError, match=cause):
            load("in")
    assert not (tmp_path / "sprung").exists()


def test_fp8_with_scales_beside_it_stays_in_its_file():
    write(named("k_{}", "v_{}", STACK.to(torch.float8_e4m3fn)) | {"k_scale": torch.tensor(2.0)})
    there_and_back()
    for refused in (load, lambda name: decompress_file(name, "x.npz")):
        with pytest.raises(KVCodecError, match="need scales"):
            refused("in.kvc")


def test_bits_count_the_frame_too(tmp_path):
    write(named("k_{}", "v_{}") | SIDE)
    there_and_back(bits=6)
    assert 5.9 < 8 * (tmp_path / "in.kvc").stat().st_size / STACK.numel() <= 6


@pytest.mark.parametrize("format", ["safetensors", "npy"])
def test_large_files_pass_through_small_windows(format, codec, monkeypatch, tmp_path):
    x = real(3, 2, 1, 2, 2100, 8).half()
    write(named("k{}", "v{}", x) if format == "safetensors" else x.numpy().astype(">f2"), format)
    errors = there_and_back(codec=codec).errors
    whole = (tmp_path / "out").read_bytes()
    monkeypatch.setattr("kvcodec.codec.sections._SECTION_BYTES", 20_000)
    monkeypatch.setattr("kvcodec.files.regions._VALUES_AT_A_TIME", 1500)
    assert there_and_back(codec=codec).errors == pytest.approx(errors)
    assert (tmp_path / "out").read_bytes() == whole
    assert_is_the_stack(load("out"), torch.stack(arrays(load("in.kvc"))).view(x.shape))
    decompress_file("in.kvc", "part.npz", tokens=(250, 1030))
    assert_is_the_stack(
        load("part.npz"), torch.stack(arrays(load("out"))).view(x.shape)[..., 250:1030, :]
    )

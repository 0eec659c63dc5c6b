"""Axes that a file does not name: its shapes and numbers settle them, or a doubt says so."""

import pytest
import safetensors.torch
import torch
from support.caches import arrays, rms

from kvcodec import KVCodecError, load
from kvcodec.files import compress_file, decompress_file


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def stack_of(cache, tokens=80):
    """`[layers, kv, heads, tokens, dim]`, from the first layer, whose values are tiny, on."""
    layers = [torch.stack([cache.keys[i], cache.values[i]]) for i in (0, 3, 5, 8, 11)]
    return torch.stack(layers)[..., :tokens, :]


def noise(tokens=200, heads=3):
    x = torch.randn(5, 2, heads, tokens, 64)
    x[:, 1] *= 0.1
    return x.bfloat16()


def each_layer(x, order):
    """With a batch axis, as axis 0 of `order`."""
    return {
        f"{name}_{layer}": x[layer, kind][None].permute(order)
        for layer in range(len(x))
        for kind, name in enumerate("kv")
    }


def tokens_first(x):
    return x.transpose(-3, -2)


# What each makes of a stack, and how many of its layers that holds.
FORMS = {
    "batch, tokens, heads, dim": (lambda x: each_layer(x, (0, 2, 1, 3)), 5),
    "tokens, batch, heads, dim": (lambda x: each_layer(x, (2, 0, 1, 3)), 5),
    "layers, kv, tokens, heads, dim": (lambda x: {"chunk": tokens_first(x)}, 5),
    "kv, layers, tokens, heads, dim": (lambda x: {"chunk": tokens_first(x).transpose(0, 1)}, 5),
    "kv, tokens, heads, dim": (lambda x: {f"l{i}": tokens_first(y) for i, y in enumerate(x)}, 5),
    "tokens, kv, heads, dim": (lambda x: {"kv_cache": x[0].permute(2, 0, 1, 3)}, 1),
    "kv, batch, heads, tokens, dim": (lambda x: {"present": x[0, :, None]}, 1),
    "kv, tokens, dim": (lambda x: {"kv_cache": tokens_first(x[0]).flatten(2)}, 1),
    "tokens, heads, kv*dim": (lambda x: {"kv_cache": torch.cat([*tokens_first(x[0])], -1)}, 1),
    "heads, tokens, kv*dim": (lambda x: {"x": torch.cat([*x[0]], -1)}, 1),
    "tokens, kv*heads, dim": (lambda x: {"x": x[0].permute(2, 0, 1, 3).flatten(1, 2)}, 1),
    "tokens, heads*kv, dim": (lambda x: {"x": x[0].permute(2, 1, 0, 3).flatten(1, 2)}, 1),
}


def write(tensors):
    safetensors.torch.save_file({name: x.contiguous().clone() for name, x in tensors.items()}, "in")


def assert_holds(cache, stack):
    assert cache.keys[0].shape[-3:] == stack.shape[-3:]
    assert torch.equal(torch.stack(arrays(cache)).reshape(stack.shape), stack)


def assert_each_array_keeps_its_own_error(stack, axes):
    decompress_file("in.kvc", "out")
    back = load("out", axes=axes, heads=stack.shape[2])
    for ours, theirs in zip(arrays(back), stack.flatten(0, 1), strict=True):
        assert 0 < rms(ours, theirs) < 0.08 * theirs.float().std()


@pytest.mark.parametrize("axes", FORMS)
@pytest.mark.parametrize("tokens", [80, 20])
@pytest.mark.filterwarnings("error")
def test_a_models_numbers_settle_the_axes(axes, tokens, sample):
    (form, layers), stack = FORMS[axes], stack_of(sample, tokens)
    write(form(stack))
    assert_holds(load("in"), stack[:layers])


@pytest.mark.parametrize("axes", FORMS)
def test_noise_goes_by_its_shape_and_sizes_and_says_so(axes):
    (form, layers), stack = FORMS[axes], noise()
    write(form(stack))
    packed = compress_file("in", "in.kvc", rope=None, heads=3)
    assert f"[{axes}]" in packed.reading
    assert f"may not be [{axes}]; --axes" in packed.doubts[0]
    assert packed.info.ratio > 3
    assert_each_array_keeps_its_own_error(stack[:layers], axes)


@pytest.mark.filterwarnings("error")
def test_keys_may_have_their_tokens_last(sample):
    write(each_layer(stack := stack_of(sample), (0, 1, 3, 2)))
    assert_holds(load("in"), stack)


@pytest.mark.parametrize(
    ("form", "axes"),
    [
        (lambda x: {"keys": x[:, 0], "values": x[:, 1]}, "layers, heads, tokens, dim"),
        (lambda x: {"c": tokens_first(x).flatten(3).transpose(0, 1)}, "kv, layers, tokens, dim"),
        (lambda x: {"c": tokens_first(x).flatten(3)}, "layers, kv, tokens, dim"),
    ],
)
def test_layers_are_not_taken_for_a_batch_or_for_heads(form, axes, sample):
    write(form(stack := stack_of(sample)))
    assert f"[{axes}]" in compress_file("in", "in.kvc").reading
    assert_each_array_keeps_its_own_error(stack, axes)


@pytest.mark.parametrize(
    ("batch", "repeats", "tokens"), [(3, 1, 60), (12, 1, 7), (6, 1, 1), (1, 16, 9), (1, 2, 3)]
)
@pytest.mark.filterwarnings("error")
def test_the_usual_order_stands_with_many_heads_or_sequences(batch, repeats, tokens, sample):
    def batched(x):
        sequences = [x[:, 20 * i + 1 : 20 * i + 1 + tokens] for i in range(batch)]
        return torch.stack(sequences).repeat_interleave(repeats, 1)

    write({"k": (keys := batched(sample.keys[5])), "v": batched(sample.values[5])})
    assert torch.equal(load("in").keys[0], keys)


@pytest.mark.filterwarnings("error")
def test_keys_alone_are_not_split_though_their_halves_differ_in_size(sample):
    keys = sample.keys[5].clone()
    keys[..., 32:] *= 8  # as in Pythia's later layers
    write({"x": keys})
    assert torch.equal(load("in").keys[0], keys)


@pytest.mark.parametrize("axes", ["heads, tokens, kv*dim", "kv, tokens, dim"])
def test_small_values_are_found_though_a_bias_makes_them_like_keys(axes, sample):
    stack = stack_of(sample)
    stack[:, 1] += 0.05 * torch.randn(3, 1, 64)
    (tensor,) = FORMS[axes][0](stack).values()
    write({"x": tensor})  # a name that gives no clue
    with pytest.warns(UserWarning, match="--axes"):
        assert_holds(load("in"), stack[:1])


def test_small_values_are_found_behind_a_batch_of_one():
    write({"x": (stack := noise())[:, None]})
    assert "[layers, batch, kv, heads, tokens, dim]" in compress_file("in", "in.kvc").reading
    assert_each_array_keeps_its_own_error(stack, "layers,batch,kv,heads,tokens,dim")


@pytest.mark.parametrize("hints", [{"axes": "tokens,heads,dim"}, {"keys": "kv_cache"}])
def test_values_in_what_the_user_calls_keys_are_pointed_out(hints):
    write(FORMS["tokens, heads, kv*dim"][0](noise()))
    doubts = compress_file("in", "in.kvc", rope=None, **hints).doubts
    assert "use --axes 'tokens,heads,kv*dim'" in doubts[-1]


def test_a_name_for_keys_and_values_is_heeded_where_the_numbers_are_silent():
    write({"kv_cache": (x := torch.randn(200, 3, 128))})
    with pytest.warns(UserWarning, match="--axes"):
        assert torch.equal(load("in").values[0], x[..., 64:].transpose(0, 1))


@pytest.mark.parametrize("shape", [(200, 1, 576), (200, 576)])
def test_a_latent_cache_has_no_values(shape):
    write({"kv_cache": torch.randn(shape)})
    with pytest.warns(UserWarning, match="settles it"):
        cache = load("in")
    assert (cache.keys[0].shape, cache.values) == ((1, 200, 576), None)


def test_an_odd_axis_cannot_hold_keys_and_values():
    write({"x": torch.randn(20, 3, 15)})
    with pytest.raises(KVCodecError, match=r"is not \[tokens, heads, kv\*dim\]"):
        load("in", axes="tokens,heads,2*dim")


def test_numbers_that_are_not_finite_do_not_sway_the_guess(sample):
    stack = stack_of(sample)
    stack[..., 50:, :] = torch.nan
    write(FORMS["tokens, heads, kv*dim"][0](stack))
    packed = compress_file("in", "in.kvc", lossless=True)
    assert ("[tokens, heads, kv*dim]" in packed.reading, packed.doubts) == (True, [])

"""The connector's worker on plain tensors that are laid out as vLLM's pages are."""

import time
from contextlib import closing
from types import SimpleNamespace as Fields

import numpy as np
import pytest
import torch
from support.caches import real, rms, rotated, same_bits
from support.vllm import (
    MEMORY_ORDERS,
    attention,
    engine_config,
    names,
    pool,
    settings,
    shard_of,
    spec,
    start_worker,
)

from kvcodec import KVCodecError, Rope
from kvcodec.integrations.vllm.identity import Prompt
from kvcodec.integrations.vllm.messages import Jobs, Load, Loaded, Save

LAYERS, BLOCKS, TOKENS = 3, 20, 128
PROMPT = Prompt(np.arange(TOKENS), "")
# The prompt is saved from the first of these lists of blocks, and loaded into the second.
FROM, TO = [5, 2, 9, 1, 7, 3, 8, 4], [19, 11, 14, 10, 17, 12, 16, 13]
ROPE = Rope(1e5)


def rows(heads=3, width=128, dtype=torch.bfloat16):
    return real(LAYERS, heads, TOKENS, width).to(dtype)


def places(pages, blocks, block_size=16):
    """Returns each token's page and row, as vLLM's block tables have them."""
    page_size = pages.shape[2]
    split = block_size // page_size
    table = torch.tensor([block * split + part for block in blocks for part in range(split)])
    tokens = torch.arange(len(blocks) * block_size)
    return table[tokens // page_size].to(pages.device), (tokens % page_size).to(pages.device)


def write(layers, blocks, data, block_size=16):
    for pages, layer in zip(layers.values(), data, strict=True):
        page, row = places(pages, blocks, block_size)
        pages[page, :, row] = layer.view(pages.dtype).transpose(0, 1).to(pages.device)


def read(layers, blocks, block_size=16):
    found = []
    for pages in layers.values():
        page, row = places(pages, blocks, block_size)
        found.append(pages[page, :, row].transpose(0, 1).cpu())
    return torch.stack(found)


def views(layers, layer=None, module=None, rope=ROPE):
    return shard_of(layers, layer, module, rope).cache


def worker_on(layers, layer=None, module=None, **options):
    chosen = settings(engine_config(chunk_tokens=64, **options), layer)
    return closing(start_worker(chosen, shard_of(layers, layer, module, ROPE)))


def save(worker, blocks):
    worker.after_forward(Jobs(saves=[Save(0, 0, 0, TOKENS, [blocks])], new_prompts={0: PROMPT}))


def loaded(worker, blocks, start=0):
    worker.before_forward(Jobs(loads=[Load("request", PROMPT, [blocks], start, TOKENS)]))
    for _ in range(30_000):
        if done := worker.take_loaded():
            return done[0]
        time.sleep(0.001)
    raise TimeoutError


def copy(worker, source=FROM, destination=TO, start=0):
    save(worker, source)
    worker.store.flush()
    assert loaded(worker, destination, start) == Loaded("request", [], start_over=False)


@pytest.mark.parametrize("padding", [0, 40])
@pytest.mark.parametrize("order", MEMORY_ORDERS)
def test_every_memory_order_is_restored_and_no_other_byte_changes(order, padding, device):
    shape, data = (LAYERS, BLOCKS, 3, 16, 128), rows()
    raw, layers = pool(order, shape, torch.bfloat16, device, padding)
    expected, its_layers = pool(order, shape, torch.bfloat16, "cpu", padding)
    write(layers, FROM, data)
    write(its_layers, FROM, data)
    write(its_layers, TO[3:], data[:, :, 48:])
    with worker_on(layers, lossless=True) as worker:
        copy(worker, start=48)
    assert torch.equal(raw.cpu(), expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_large_keys_do_not_coarsen_narrower_values(dtype, device):
    keys, values = rotated(20 * real(LAYERS, 2, TOKENS, 192), ROPE), real(LAYERS, 2, TOKENS, 128)
    _, layers = pool("LBNHC", (LAYERS, BLOCKS, 2, 16, 320), dtype, device)
    write(layers, FROM, torch.cat([keys, values], -1).to(dtype))
    layer = spec(num_kv_heads=2, head_size=192, head_size_v=128)
    with worker_on(layers, layer, attention("FLASH_ATTN_DIFFKV")) as worker:
        copy(worker)
    back = read(layers, TO)
    assert 0.02 < rms(back[..., :192], keys) / 20 < 0.08
    assert 0.02 < rms(back[..., 192:], values) < 0.08


def test_a_block_may_be_several_pages(device):
    _, layers = pool("LBNHC", (LAYERS, BLOCKS, 3, 16, 128), torch.bfloat16, device)
    write(layers, [3, 1], rows(), 64)
    with worker_on(layers, spec(block_size=64), lossless=True) as worker:
        copy(worker, [3, 1], [2, 4])
    assert same_bits(read(layers, [2, 4], 64), rows())


@pytest.mark.parametrize("lossless", [True, False])
@pytest.mark.parametrize(
    ("name", "dtype"), [("fp8", torch.float8_e4m3fn), ("fp8_e5m2", torch.float8_e5m2)]
)
def test_fp8_pages_are_bytes_with_a_scale(name, dtype, lossless, device):
    _, layers = pool("LBHNC", (LAYERS, BLOCKS, 3, 16, 128), torch.uint8, device)
    data = rows(dtype=dtype)
    write(layers, FROM, data)
    module = attention("FLASHINFER", name, _k_scale_float=0.25, _v_scale_float=3.0)
    with worker_on(layers, module=module, lossless=lossless) as worker:
        copy(worker)
    back = read(layers, TO).view(dtype)
    assert same_bits(back, data) if lossless else 0 < rms(back.float(), data.float()) < 0.12


@pytest.mark.parametrize("backend", ["TRITON_FLASH_ATTN", "TRITON_FLASHINFER"])
def test_backends_that_pair_triton_with_another_kernel_have_its_pages(backend):
    _, layers = pool("LBNHC", (LAYERS, BLOCKS, 3, 16, 128), torch.bfloat16, "cpu")
    paired, triton = (views(layers, module=attention(name)) for name in (backend, "TRITON_ATTN"))
    arrays = zip(paired.keys + paired.values, triton.keys + triton.values, strict=True)
    assert all(one.is_set_to(other) for one, other in arrays)


def test_mla_has_one_latent_with_its_rotated_key_last(device):
    latent = real(LAYERS, 1, TOKENS, 512)
    key = rotated(real(LAYERS, 1, TOKENS, 64) + 50, Rope(1e5, interleaved=True))
    _, layers = pool("LBNHC", (LAYERS, BLOCKS, 1, 16, 576), torch.float16, device, padding=64)
    write(layers, FROM, torch.cat([latent, key], -1).half())
    layer = spec("MLAAttentionSpec", num_kv_heads=1, head_size=576, head_size_v=0)
    module = attention("FLASHMLA", kv_lora_rank=512, qk_rope_head_dim=64)
    with worker_on(layers, layer, module) as worker:
        copy(worker)
    back = read(layers, TO)
    assert rms(back[..., :512], latent) < 0.08
    assert rms(back[..., 512:], key) < 0.08  # with the wrong RoPE, the constant would be spread


def cpu_attention(keys_transposed):
    def update(_, key, value, pages, slots):
        _, heads, size, width = pages.shape
        flat, channel = pages.view(len(pages), heads, -1), torch.arange(width // 2)
        for token, slot in enumerate(slots.tolist()):
            page, row = divmod(slot, size)
            in_rows = row * len(channel) + channel
            flat[page, :, channel * size + row if keys_transposed else in_rows] = key[token]
            flat[page, :, size * len(channel) + in_rows] = value[token]

    return attention("CPU_ATTN", impl=Fields(do_kv_cache_update=update))


def test_the_cpu_keeps_a_heads_keys_by_channel_and_then_its_values():
    _, layers = pool("LBHNC", (LAYERS, BLOCKS, 3, 16, 128), torch.bfloat16, "cpu")
    module, data = cpu_attention(keys_transposed=True), rows()
    for pages, layer in zip(layers.values(), data, strict=True):
        page, row = places(pages, FROM)
        key, value = layer.transpose(0, 1).chunk(2, -1)
        module.impl.do_kv_cache_update(None, key, value, pages, page * 16 + row)
    with worker_on(layers, module=module, lossless=True) as worker:
        copy(worker)
        stored = worker.store.get(PROMPT.tokens, salt="")
    assert same_bits(torch.cat([torch.stack(stored.keys), torch.stack(stored.values)], -1), data)
    assert all(same_bits(pages[TO], pages[FROM]) for pages in layers.values())


@pytest.mark.parametrize(
    ("width", "dtype", "module", "message"),
    [
        (128, torch.bfloat16, attention("NEW_ATTN"), "backend is NEW_ATTN"),
        (72, torch.uint8, attention(kv_cache_dtype="nvfp4"), "hold nvfp4"),
        (136, torch.uint8, attention("TRITON_ATTN", "fp8_per_token_head"), "hold fp8_per_token"),
        (128, torch.int16, attention(), "hold auto as torch.int16"),
        (136, torch.bfloat16, attention(), "not [pages, 3, a divisor of 16, 128]"),
        (128, torch.bfloat16, cpu_attention(keys_transposed=False), "packs them in its own way"),
    ],
)
@pytest.mark.parametrize("order", ["LBHNC", "LHBNC"])
def test_unknown_layouts_are_stored_as_they_are(width, dtype, module, message, order, device):
    if device != "cpu" and hasattr(module, "impl"):
        pytest.skip("this is the CPU's backend")
    raw, layers = pool(order, (LAYERS, BLOCKS, 3, 16, width), dtype, device, padding=8)
    raw.random_()
    expected = {name: pages.clone() for name, pages in layers.items()}
    for pages in expected.values():
        pages[TO[3:]] = pages[FROM[3:]]
    [(reason, listed)] = shard_of(layers, module=module).exact_layers.items()
    assert message in reason
    assert listed == names(LAYERS)
    with worker_on(layers, module=module) as worker:  # The setting is the lossy default.
        copy(worker, start=48)
    assert all(same_bits(layers[name], expected[name]) for name in layers)


@pytest.mark.parametrize("shape", [(BLOCKS, 3, 12, 128), (BLOCKS, 3, 16, 128, 1)])
def test_pages_whose_blocks_cannot_be_told_are_refused(shape):
    with pytest.raises(KVCodecError, match=r"cannot find the blocks of model\.layers\.0"):
        views({names(1)[0]: torch.zeros(shape)})


def test_fp8_scales_are_those_of_the_layer_and_a_latent_has_one():
    _, layers = pool("LBHNC", (1, BLOCKS, 3, 16, 128), torch.uint8, "cpu")
    given = {"_k_scale_float": 0.25, "_v_scale_float": 3.0}
    plain = views(layers, module=attention("FLASHINFER", "fp8", **given))
    given |= {"kv_lora_rank": 64, "qk_rope_head_dim": 64}
    latent = views(layers, module=attention("FLASHMLA", "fp8", **given))
    assert plain.key_scale + plain.value_scale == [0.25, 3.0]
    assert latent.key_scale + latent.value_scale == [0.25, 0.25]


def test_a_draft_layer_beyond_the_models_gets_no_rope():
    _, layers = pool("LBHNC", (LAYERS, 2, 3, 16, 128), torch.bfloat16, "cpu")
    assert views(layers, rope=[None, ROPE]).rope == [None, ROPE, None]


def test_layers_are_in_the_models_order_and_shared_pages_count_once():
    _, layers = pool("LBHNC", (12, 2, 3, 16, 128), torch.bfloat16, "cpu")
    starts = [pages.data_ptr() for pages in layers.values()]
    layers[names(12)[11]] = layers[names(12)[10]]
    ropes = [Rope(10.0 + index) for index in range(12)]
    cache = views(dict(reversed(layers.items())), rope=ropes)
    assert [keys.data_ptr() for keys in cache.keys] == starts[:11]
    assert cache.rope == ropes[:11]


@pytest.mark.gpu
def test_saves_and_loads_keep_their_place_in_a_busy_stream():
    _, layers = pool("LBNHC", (LAYERS, BLOCKS, 3, 16, 128), torch.bfloat16, "cuda")
    _, computed = pool("LBNHC", (LAYERS, BLOCKS, 3, 16, 128), torch.bfloat16, "cuda")
    write(computed, FROM, rows())
    with worker_on(layers, lossless=True) as worker:
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(200_000_000)
            for name, pages in layers.items():
                pages.copy_(computed[name])
            save(worker, FROM)
            while not worker.take_report().released:  # until then, the scheduler holds the blocks
                time.sleep(0.001)
            for pages in layers.values():
                pages.zero_()
            worker.store.flush()
            torch.cuda._sleep(200_000_000)
            for pages in layers.values():  # the last owner's final writes
                pages.fill_(1)
            assert loaded(worker, TO) == Loaded("request", [], start_over=False)
    torch.cuda.synchronize()
    assert same_bits(read(layers, TO), rows())

"""Times restoring with a profile on a GPU, at Llama-3-8B's shape, beside copying the raw cache.

Usage: python benchmarks/profile_speed.py PROFILE...    (profiles of SmolLM2-135M)

No model of that size is needed. A layer is made of several copies of a real SmolLM2 layer, each at
other tokens, and the real profile is widened to match. So the rate and the share of axes in use are
real ones. A random rotation then mixes the copies, since products with many zeros would run faster.
"""

import sys
from functools import partial
from pathlib import Path

import torch

import kvcodec
from kvcodec.bench.timing import Result, gpu_time, wall_time
from kvcodec.bench.workload import DIM, HEADS, ROPE
from kvcodec.profile.rows import rows_of

SAMPLE = Path(__file__).parent.parent / "samples/smollm2-135m.safetensors"
LAYERS, TOKENS, FEATURES = 32, 8192, 2 * HEADS * DIM


def widened(small):
    """Returns a cache of Llama-3-8B's shape, and a profile for it that is made from `small`."""
    real = kvcodec.load(SAMPLE)
    matrices, analysis = small.matrices("cuda:0", torch.float32), small.analysis("cuda:0")
    width, mean = small.columns[1], small.mean("cuda:0").split(small.columns[1])
    copies, rest = divmod(FEATURES, width)
    tokens = torch.arange(TOKENS, device="cuda")
    tensors, rotations, layers = {"mean": torch.zeros(LAYERS * FEATURES)}, [], []
    for layer in range(LAYERS):
        own = layer if layer < len(matrices) else layer - small.depth - 2  # there are only 30
        x = torch.cat(
            [rows_of(real.keys[own], real.rope, 0), rows_of(real.values[own], None, 0)], 2
        )
        x = x[0, 4:].cuda() - mean[own]
        parts = [x[(tokens + 37 * copy) % len(x)] for copy in range(copies + 1)]
        # What is left over holds a further copy's leading coefficients, unpredicted.
        (reduce, expand), rank, axes = matrices[own], matrices[own].rank, matrices[own].axes
        parts[-1] = (parts[-1] @ analysis[own])[:, ::3][:, :rest] * 0.01
        wide_axes = torch.block_diag(*[axes] * copies, 0.02 * torch.eye(rest, device="cuda"))
        ranks = torch.cat([torch.arange(width).repeat(copies), 3 * torch.arange(rest)])
        rotation = torch.linalg.qr(torch.randn(FEATURES, FEATURES, device="cuda")).Q
        wide_rank = rank * FEATURES // width // 8 * 8
        mixing = torch.linalg.qr(torch.randn(wide_rank, wide_rank, device="cuda")).Q
        spare = torch.zeros(rest, wide_rank - copies * rank, device="cuda")
        earlier = zip(rotations[-small.depth :], reduce.split(width), strict=False)
        blocks = [before.T @ torch.block_diag(*[part] * copies, spare) for before, part in earlier]
        predict = mixing.T @ torch.block_diag(*[expand[:rank]] * copies, spare.T)
        wide_expand = torch.cat([predict, wide_axes[ranks.argsort()]]) @ rotation
        tensors[f"layers.{layer}.reduce"] = (torch.cat([mixing[:0], *blocks]) @ mixing).half().cpu()
        tensors[f"layers.{layer}.expand"] = wide_expand.half().cpu()
        rotations.append(rotation)
        layers.append(
            (torch.cat(parts, 1) @ rotation).view(TOKENS, 2, HEADS, DIM).permute(1, 2, 0, 3)
        )
    # Un-rotating backwards from position 0 is rotating.
    backwards = kvcodec.Rope(frequencies=-ROPE.pairs(DIM)[2])
    keys = [
        rows_of(k, backwards, 0).view(TOKENS, HEADS, DIM).transpose(0, 1).bfloat16()
        for k, _ in layers
    ]
    cache = kvcodec.KVCache(keys, [values.bfloat16() for _, values in layers], rope=ROPE)
    description = {"version": 1, "model": "widened", "preset": small.preset, "depth": small.depth}
    description |= {"cache": cache.layout().to_json(), "curve": [[small.step_for(0.004), 0.004]]}
    return cache, kvcodec.Profile(description, tensors)


print(torch.cuda.get_device_name())
for path in sys.argv[1:]:
    cache, profile = widened(kvcodec.Profile.load(path))
    result = partial(Result, "", values=cache.layout().size)
    data = torch.frombuffer(
        bytearray(kvcodec.compress(cache, profile=profile)), dtype=torch.uint8
    ).pin_memory()
    pool = torch.full(
        (2, LAYERS, TOKENS // 16, 16, HEADS, DIM), torch.nan, device="cuda"
    ).bfloat16()
    pages = [list(kind) for kind in pool.transpose(3, 4)]
    slots = (16 * torch.randperm(TOKENS // 16)[:, None] + torch.arange(16)).flatten().cuda()
    restore = partial(kvcodec.decompress_into, data, *pages, slots=slots, profile=profile)
    restore()
    expected = kvcodec.decompress(data, profile=profile, tokens=(1000, 1064))  # on the CPU, in f32
    got = pool.flatten(2, 3)[0, :, slots[1000:1064]].transpose(1, 2).float().cpu()
    gaps = (got - torch.stack(expected.keys)).flatten(1).norm(dim=1) / got.flatten(1).norm(dim=1)
    assert gaps.max() < 0.01 and pool.isfinite().all()
    print(profile)

    ready, host = kvcodec.plan(data, profile=profile), pool.cpu().pin_memory()
    timings = {
        "raw bf16 from pinned memory": wall_time(partial(pool.copy_, host)),
        "decompress_into from pinned memory, verify=False": wall_time(
            partial(restore, verify=False), 9
        ),
        "decompress_into from pinned memory": wall_time(restore, 9),
        "decoding alone": gpu_time(partial(ready.run, *pages, slots=slots)),
        "compress": wall_time(partial(kvcodec.compress, cache, profile=profile), 2),
    }
    for name, seconds in timings.items():
        print(result(name, seconds, size=None if "raw" in name else len(data)))

"""Widens a small model's real cache, and its profile, to Llama-3-8B's shape.

No model of that size is needed. A layer is made of several copies of a real layer at the same
tokens. So a chunk holds distinct real tokens, which resemble each other just as the real ones do,
and the rate and the share of axes in use stay those of the real model.
"""

import json

import torch

import kvcodec
from kvcodec.bench.workload import DIM, HEADS, ROPE
from kvcodec.calibration.rows import rows_of

FEATURES = 2 * HEADS * DIM


def real_cache(model, texts, tokens):
    """Returns the cache of one prompt, in which each text has an equal share."""
    ids = torch.cat([model.tokens(text)[:, : -(-tokens // len(texts))] for text in texts], 1)
    if ids.shape[1] < tokens:
        raise SystemExit(f"the texts have only {ids.shape[1]} of the {tokens} tokens")
    return model.prefill(ids[:, :tokens])


def _rotation(size, device):
    return torch.linalg.qr(torch.randn(size, size, device=device)).Q


def widened(real, small, layers, device):
    """Returns a cache of so many wide layers, and a profile for it that is made from `small`.

    A random rotation mixes the copies, since products with many zeros would run faster.
    """
    count, width = len(real.keys), small.columns[1]
    copies, rest = divmod(FEATURES, width)
    matrices, mean = small.matrices(device, torch.float32), small.mean(device).split(width)
    rows = [
        torch.cat([rows_of(keys, real.rope, 0), rows_of(values, None, 0)], 2)[0].to(device) - centre
        for keys, values, centre in zip(real.keys, real.values, mean, strict=True)
    ]
    # The features that are left over hold some of a further copy's coefficients, unpredicted.
    spare_axes = torch.arange(rest) * width // max(rest, 1)
    order = torch.cat([torch.arange(width).repeat(copies), spare_axes]).argsort(stable=True)
    tensors, rotations, wide = {"mean": torch.zeros(layers * FEATURES)}, [], []
    for layer in range(layers):
        # Beyond the real layers, the last ones come again, without those that predict them.
        own = layer if layer < count else count - 1 - (layer - count) % (count - small.depth)
        (reduce, expand), rank, axes = matrices[own], matrices[own].rank, matrices[own].axes
        earlier = torch.cat([rows[own][:, :0], *rows[max(own - small.depth, 0) : own]], 1)
        missed = rows[own] - earlier @ reduce @ expand[:rank]
        x = rows[own] if layer < count else missed
        spare = 0.05 * (missed @ axes.inverse())[:, spare_axes]
        wide_axes = torch.block_diag(*[axes] * copies, 0.05 * torch.eye(rest, device=device))
        rotation, wide_rank = _rotation(FEATURES, device), rank * FEATURES // width // 8 * 8
        inner = _rotation(wide_rank, device)
        unused = torch.zeros(rest, wide_rank - copies * rank, device=device)
        parts = zip(rotations[-small.depth :], reduce.split(width), strict=False)
        blocks = [each.T @ torch.block_diag(*[part] * copies, unused) for each, part in parts]
        wide_reduce = torch.cat([inner[:0], *blocks]) @ inner
        predict = inner.T @ torch.block_diag(*[expand[:rank]] * copies, unused.T)
        if layer >= count:
            predict = 1e-3 * predict
        tensors[f"layers.{layer}.reduce"] = wide_reduce.half().cpu()
        tensors[f"layers.{layer}.expand"] = (
            (torch.cat([predict, wide_axes[order]]) @ rotation).half().cpu()
        )
        rotations.append(rotation)
        features = torch.cat([*[x] * copies, spare], 1) @ rotation
        wide.append(features.view(-1, 2, HEADS, DIM).permute(1, 2, 0, 3))
    # Un-rotating backwards from position 0 is rotating.
    backwards = kvcodec.Rope(frequencies=-ROPE.pairs(DIM)[2])
    keys = [
        rows_of(k, backwards, 0).view(-1, HEADS, DIM).transpose(0, 1).bfloat16() for k, _ in wide
    ]
    cache = kvcodec.KVCache(keys, [values.bfloat16() for _, values in wide], rope=ROPE)

    description = json.loads(small._description.text) | {"cache": cache.layout().to_json()}
    if network := small.importance("cpu"):
        first = torch.from_numpy(network.first).to(device).split(width)
        parts = [
            rotations[n][:width].T @ part
            for n, part in zip(small.sampled_layers, first, strict=True)
        ]
        tensors["importance.first"] = torch.cat(parts).half().cpu()
        for name in ("bias", "last"):
            tensors[f"importance.{name}"] = torch.from_numpy(getattr(network, name)).half()
    return cache, kvcodec.Profile(description, tensors)

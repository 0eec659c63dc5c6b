"""Shortens, reorders and copies a layer's cache, with torch's own operations on either device."""

import torch
from torch import Tensor

from kvcodec.attention import ops
from kvcodec.attention.formats import FP16_MAX
from kvcodec.attention.layer import Layer
from kvcodec.attention.slabs import SLAB_TOKENS
from kvcodec.attention.smoothing import PAGE_TOKENS
from kvcodec.runtime.arithmetic import ceil_div


def truncate(layer: Layer, lengths: list[int]) -> None:
    """Keeps each sequence's first tokens, and refills its ring if the cut reaches beyond it."""
    for sequence, ring_start in enumerate(layer.sequences[:, 1].tolist()):
        length = lengths[sequence]
        needed = max(length - layer.spec.recent, 0)
        refill_exact(layer, sequence, max(needed, layer.spec.sinks), min(ring_start, length))
        layer.sequences[sequence, 0], layer.sequences[sequence, 1] = length, min(ring_start, needed)


def drop_first(layer: Layer, lengths: list[int], counts: list[int]) -> None:
    """Drops each sequence's first `counts` tokens, which are whole pages, and moves the rest up.

    The tokens that come first then get exact copies of what a query reads of them now.
    """
    sinks, ring = layer.spec.sinks, layer.spec.ring
    for count in set(counts) - {0}:
        chosen = [sequence for sequence, each in enumerate(counts) if each == count]
        longest = max(lengths[sequence] for sequence in chosen)
        index = torch.tensor(chosen, device=layer.exact.device)
        new_sinks = ops.dequantize(layer, count, min(count + sinks, longest), torch.float16)
        for kind, copies in enumerate(new_sinks):
            layer.exact[index, :, kind, : copies.shape[2]] = copies[index]
        if ring:
            layer.exact[index, :, :, sinks:] = layer.exact[index, :, :, sinks:].roll(-count, 3)
        sizes = SLAB_TOKENS, SLAB_TOKENS, PAGE_TOKENS
        for tensor, size in zip((*layer.slabs, layer.headers), sizes, strict=True):
            kept = tensor[index, :, count // size : ceil_div(longest, size)]
            tensor[index, :, : kept.shape[2]] = kept
        layer.sequences[index] = (layer.sequences[index] - count).clamp(min=0)


def refill_exact(layer: Layer, sequence: int, t0: int, t1: int) -> None:
    """Replaces the lost exact copies of the positions `[t0, t1)` with their dequantised values."""
    if t0 < t1:
        index = layer.exact_index(torch.arange(t0, t1, device=layer.exact.device))
        for kind in range(2):
            x = layer.unsmooth(layer.read(sequence, kind, t0, t1), sequence, kind)
            layer.exact[sequence, :, kind][:, index] = x.clamp(-FP16_MAX, FP16_MAX).half()


def select(layer: Layer, indices: Tensor) -> Layer:
    """Returns a layer of the sequences at `indices`. At the same batch size, it is `layer`."""
    target = layer if len(indices) == layer.spec.batch else empty_like(layer, batch=len(indices))
    for new, old in zip(_batched_tensors(target), _batched_tensors(layer), strict=True):
        new.copy_(old[indices])
    target.refusals.copy_(layer.refusals)
    return target


def copy_into(target: Layer, source: Layer) -> Layer:
    """Fills and returns `target`, which has the source's settings and room for its tokens."""
    for new, old in zip(_batched_tensors(target), _batched_tensors(source), strict=True):
        common = tuple(map(slice, map(min, new.shape, old.shape)))
        new[common] = old[common]
    target.refusals.copy_(source.refusals)
    return target


def empty_like(layer: Layer, **changes: int) -> Layer:
    """Returns an empty layer on the same device, with these fields of its spec changed."""
    return Layer.allocate(layer.spec._replace(**changes), layer.exact.device)


def _batched_tensors(layer: Layer) -> tuple[Tensor, ...]:
    """Returns the tensors whose first axis is the batch."""
    return (*layer.slabs, layer.exact, layer.means, layer.headers, layer.sequences)

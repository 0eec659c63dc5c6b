"""Cuts, reorders and grows a layer's cache, with torch's own operations on either device."""

import torch
from torch import Tensor

from kvcodec.attention.formats import HALF_MAX
from kvcodec.attention.layer import Layer


def truncate(layer: Layer, lengths: list[int]) -> None:
    for sequence, (_, oldest) in enumerate(layer.sequences.tolist()):
        length = lengths[sequence]
        needed = max(length - layer.recent, 0)
        copy_from_blocks(layer, sequence, max(needed, layer.sinks), min(oldest, length))
        layer.sequences[sequence, 0], layer.sequences[sequence, 1] = length, min(oldest, needed)


def copy_from_blocks(layer: Layer, sequence: int, t0: int, t1: int) -> None:
    """Stands in for exact copies that are lost."""
    if t0 < t1:
        slots = layer.slots(torch.arange(t0, t1, device=layer.exact.device))
        for kind in range(2):
            x = layer.unsmoothed(layer.coded(sequence, kind, t0, t1), sequence, kind)
            layer.exact[sequence, :, kind][:, slots] = x.clamp(-HALF_MAX, HALF_MAX).half()


def selected(layer: Layer, indices: Tensor) -> Layer:
    target = layer if len(indices) == layer.batch else resized(layer, len(indices), layer.capacity)
    for new, old in zip(_by_sequence(target), _by_sequence(layer), strict=True):
        new.copy_(old[indices])
    target.refusals.copy_(layer.refusals)
    return target


def grown(layer: Layer, capacity: int) -> Layer:
    target = resized(layer, layer.batch, capacity)
    copy_contents(layer, target)
    return target


def copy_contents(source: Layer, target: Layer) -> None:
    """Into a layer with the same settings, and at least the capacity."""
    for new, old in zip(_by_sequence(target), _by_sequence(source), strict=True):
        new[tuple(map(slice, old.shape))] = old
    target.refusals.copy_(source.refusals)


def resized(layer: Layer, batch: int, capacity: int) -> Layer:
    """An empty layer with the same settings."""
    shape, device = (batch, layer.heads, capacity, layer.dim), str(layer.exact.device)
    return Layer.allocate(shape, layer.formats, layer.sinks, layer.recent, layer.smooth, device)


def _by_sequence(layer: Layer) -> tuple[Tensor, ...]:
    """The tensors whose first axis is the batch."""
    return (*layer.pages, layer.exact, layer.means, layer.sequences)

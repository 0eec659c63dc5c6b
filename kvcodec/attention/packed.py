"""Exports and imports a layer in each format's usual packing; see docs/formats/attention.md."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn.functional import pad

from kvcodec.attention import editing
from kvcodec.attention.formats import FP16_MAX
from kvcodec.attention.layer import KINDS, Layer
from kvcodec.attention.slabs import read_rows, write_rows
from kvcodec.attention.smoothing import PAGE_TOKENS, split_headers
from kvcodec.errors import KVCodecError, brief, whole_number
from kvcodec.runtime.arithmetic import ceil_div

_OPTIONAL = ("lengths", "sinks", "recent", "anchors", "gains")


def export(layer: Layer, lengths: list[int]) -> dict[str, Tensor]:
    """Returns all that the next query reads. What lies beyond a sequence's length is zero."""
    spec, longest, device = layer.spec, max(lengths), layer.exact.device
    ends = torch.tensor(lengths, device=device)
    tensors = {"lengths": ends}
    unused = (torch.arange(longest, device=device) >= ends[:, None])[:, None, :, None]
    for kind, (name, format) in enumerate(zip(KINDS, spec.formats, strict=True)):
        rows = read_rows(layer.slabs[kind], format, kind, spec.dim, 0, longest)
        for suffix, part in format.pack(rows.masked_fill(unused, 0), spec.dim).items():
            tensors[name + suffix] = part.contiguous()
    for name, positions in _exact_positions(layer, ends).items():
        index = layer.exact_index(positions.clamp(min=0))[:, None, None, :, None]
        copies = layer.exact.take_along_dim(index, 3)
        tensors[name] = copies.masked_fill((positions < 0)[:, None, None, :, None], 0)
    if spec.warmup:
        tensors["means"] = layer.means.masked_fill((ends < spec.warmup)[:, None, None, None], 0)
        anchors, gains = split_headers(layer.headers[:, :, : ceil_div(longest, PAGE_TOKENS)])
        anchors = _used_anchors(layer, anchors, ends)
        if anchors.any():  # Without them, the export is one of version 1.
            gains = gains.flatten(2)[:, :, :longest].masked_fill(unused[..., 0], 0)
            gains[:, :, : spec.warmup] = 0
            tensors |= {"anchors": anchors, "gains": gains}
    return tensors


def load(layer: Layer, tensors: Mapping[str, Tensor]) -> None:
    """Replaces a layer's contents. A new layer is filled first, so a refusal changes nothing."""
    spec, longest, device = layer.spec, _check_shapes(layer, tensors), layer.exact.device
    given = {name: tensor.detach().to(device) for name, tensor in tensors.items()}
    lengths = given["lengths"].tolist() if "lengths" in given else [longest] * spec.batch
    ends = torch.tensor([whole_number("a length", n, 0, longest) for n in lengths], device=device)
    new = editing.empty_like(layer, capacity=longest)
    if spec.warmup:
        new.means.copy_(_finite("means", given["means"]))
    if "anchors" in given:
        anchors, gains = split_headers(new.headers)
        anchors.copy_(_finite("anchors", _used_anchors(layer, given["anchors"], ends)))
        gains.copy_(pad(given["gains"], (0, -longest % PAGE_TOKENS)).reshape(gains.shape))
    for sequence, length in enumerate(lengths):
        first = min(spec.warmup, length)  # The warm-up's tokens have exact copies, but no codes.
        for kind, (name, format) in enumerate(zip(KINDS, spec.formats, strict=True)):
            parts = [given[key] for key in (name, f"{name}.scales") if key in given]
            rows = format.unpack([part[sequence, :, first:length] for part in parts])
            _finite(name, format.decode(rows, spec.dim))
            write_rows(new.slabs[kind][sequence], format, kind, spec.dim, first, rows)
        # Another program's tensors may have no exact copies. Those that are given overwrite these.
        editing.refill_exact(new, sequence, 0, min(spec.sinks, length))
        editing.refill_exact(new, sequence, max(length - spec.recent, spec.sinks), length)
    for name, positions in _exact_positions(layer, ends).items():
        for sequence, copies in enumerate(given.get(name, ())):
            held = positions[sequence] >= 0
            index = layer.exact_index(positions[sequence, held])
            new.exact[sequence][:, :, index] = _finite(name, copies[:, :, held])
    new.sequences.copy_(torch.stack([ends, (ends - spec.recent).clamp(min=0)], 1))
    editing.copy_into(layer, new)


def _used_anchors(layer: Layer, anchors: Tensor, ends: Tensor) -> Tensor:
    """Returns the anchors, with zeros for the pages in which a sequence has no quantised key."""
    firsts = torch.arange(anchors.shape[2], device=ends.device) * PAGE_TOKENS
    unused = firsts.clamp(min=layer.spec.warmup) >= ends[:, None]
    return anchors.masked_fill(unused[:, None, :, None], 0)


def _exact_positions(layer: Layer, ends: Tensor) -> dict[str, Tensor]:
    """Returns the positions `[batch, tokens]` of the sinks and recent tokens, with -1 for none."""
    sinks = torch.arange(layer.spec.sinks, device=ends.device)
    recent = ends[:, None] + torch.arange(-layer.spec.recent, 0, device=ends.device)
    both = {"sinks": sinks.where(sinks < ends[:, None], -1), "recent": recent.clamp(min=-1)}
    return {name: positions for name, positions in both.items() if positions.shape[1]}


def _finite(name: str, x: Tensor) -> Tensor:
    if not (x.abs() <= FP16_MAX).all():
        raise KVCodecError(f"the packed {name} hold NaN, or a value beyond fp16's range")
    return x


def _check_shapes(layer: Layer, tensors: Mapping[str, Tensor]) -> int:
    """Compares the tensors with those of an empty export, and returns their number of tokens."""
    if not isinstance(tensors, Mapping):
        raise KVCodecError(f"expected a dict of tensors, not {type(tensors).__name__}")
    empty = export(layer, [0] * layer.spec.batch)
    if layer.spec.warmup:
        anchors, gains = split_headers(layer.headers[:, :, :0])
        empty |= {"anchors": anchors, "gains": gains.flatten(2)}
    needed = set(empty) - set(_OPTIONAL) | ({"sinks"} if layer.spec.warmup else set())
    if layer.spec.warmup and ("anchors" in tensors or "gains" in tensors):
        needed |= {"anchors", "gains"}
    if not needed <= set(tensors) <= set(empty):
        raise KVCodecError(
            f"this cache needs tensors {sorted(needed)} and takes {sorted(set(empty) - needed)} "
            f"too, but got {brief(list(tensors))}; make it with the settings of the export"
        )
    longest = tensors["keys"].shape[2] if getattr(tensors["keys"], "ndim", 0) > 2 else 0
    for name, tensor in tensors.items():
        shape, dtype = list(empty[name].shape), empty[name].dtype
        if name.startswith((*KINDS, "gains")):
            shape[2] = longest
        if name == "anchors":
            shape[2] = ceil_div(longest, PAGE_TOKENS)
        if not isinstance(tensor, Tensor) or (list(tensor.shape), tensor.dtype) != (shape, dtype):
            raise KVCodecError(f"{name} must be a tensor {shape} of {dtype}")
    if longest > (capacity := layer.spec.capacity):
        raise KVCodecError(f"{longest} tokens exceed the capacity of {capacity}; call reserve")
    return longest

"""Exports and imports a layer in each format's usual packing; see docs/formats/attention.md."""

from collections.abc import Mapping

import torch
from torch import Tensor

from kvcodec.attention import editing
from kvcodec.attention.formats import BLOCK_CHANNELS, FP16_MAX, Format, pack_nibbles, unpack_nibbles
from kvcodec.attention.layer import KINDS, Layer
from kvcodec.attention.pages import read_rows, write_rows
from kvcodec.errors import KVCodecError, brief, whole_number

_OPTIONAL = ("lengths", "sinks", "recent")


def export(layer: Layer, lengths: list[int]) -> dict[str, Tensor]:
    """Returns all that the next query reads. What lies beyond a sequence's length is zero."""
    spec, longest, device = layer.spec, max(lengths), layer.exact.device
    ends = torch.tensor(lengths, device=device)
    tensors = {"lengths": ends}
    unused = (torch.arange(longest, device=device) >= ends[:, None])[:, None, :, None]
    for kind, (name, format) in enumerate(zip(KINDS, spec.formats, strict=True)):
        rows = read_rows(layer.pages[kind], format, kind, spec.dim, 0, longest)
        for suffix, part in _pack(format, rows.masked_fill(unused, 0), spec.dim).items():
            tensors[name + suffix] = part.contiguous()
    for name, positions in _exact_positions(layer, ends).items():
        index = layer.exact_index(positions.clamp(min=0))[:, None, None, :, None]
        copies = layer.exact.take_along_dim(index, 3)
        tensors[name] = copies.masked_fill((positions < 0)[:, None, None, :, None], 0)
    if spec.warmup:
        tensors["means"] = layer.means.masked_fill((ends < spec.warmup)[:, None, None, None], 0)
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
    for sequence, length in enumerate(lengths):
        first = min(spec.warmup, length)  # The warm-up's tokens have exact copies, but no codes.
        for kind, (name, format) in enumerate(zip(KINDS, spec.formats, strict=True)):
            parts = [given[key] for key in (name, f"{name}.scales") if key in given]
            rows = _unpack(format, [part[sequence, :, first:length] for part in parts])
            _finite(name, format.decode(rows, spec.dim))
            write_rows(new.pages[kind][sequence], format, kind, spec.dim, first, rows)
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
    needed = set(empty) - set(_OPTIONAL) | ({"sinks"} if layer.spec.warmup else set())
    if not needed <= set(tensors) <= set(empty):
        raise KVCodecError(
            f"this cache needs tensors {sorted(needed)} and takes {sorted(set(empty) - needed)} "
            f"too, but got {brief(list(tensors))}; make it with the settings of the export"
        )
    longest = tensors["keys"].shape[2] if getattr(tensors["keys"], "ndim", 0) > 2 else 0
    for name, tensor in tensors.items():
        shape, dtype = list(empty[name].shape), empty[name].dtype
        if name.startswith(KINDS):
            shape[2] = longest
        if not isinstance(tensor, Tensor) or (list(tensor.shape), tensor.dtype) != (shape, dtype):
            raise KVCodecError(f"{name} must be a tensor {shape} of {dtype}")
    if longest > (capacity := layer.spec.capacity):
        raise KVCodecError(f"{longest} tokens exceed the capacity of {capacity}; call reserve")
    return longest


def _pack(format: Format, rows: Tensor, dim: int) -> dict[str, Tensor]:
    """Returns the rows as the tensors of an export, by the suffix of each tensor's name."""
    if not format.scales:
        return {"": rows.contiguous().view(torch.float16)}
    codes, scales = format.split(rows, dim)
    if format.name == "q8":
        return {"": codes.view(torch.int8), ".scales": scales[..., 0]}
    if format.name == "q4":
        return {"": codes, ".scales": scales}
    parts = []  # A block of ggml's is its scale, then its first half in the low nibbles.
    for index, block in enumerate(unpack_nibbles(codes).split(BLOCK_CHANNELS, -1)):
        low, high = block.chunk(2, -1)
        parts += [scales[..., index, :].view(torch.uint8), low | high << 4]
    return {"": torch.cat(parts, -1)}


def _unpack(format: Format, parts: list[Tensor]) -> Tensor:
    """Returns the rows for the tensors that `_pack` made."""
    if format.name != "q4_0":
        return torch.cat([part.flatten(2).contiguous().view(torch.uint8) for part in parts], -1)
    blocks = parts[0].split(2 + BLOCK_CHANNELS // 2, -1)
    codes = torch.cat([half for b in blocks for half in (b[..., 2:] & 15, b[..., 2:] >> 4)], -1)
    return torch.cat([pack_nibbles(codes), *(b[..., :2] for b in blocks)], -1)

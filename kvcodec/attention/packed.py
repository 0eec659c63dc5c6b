"""A layer's contents in each format's usual packing, as docs/formats/attention.md lists them."""

from collections.abc import Mapping

import torch
from torch import Tensor

from kvcodec.attention import editing
from kvcodec.attention.formats import BLOCK, HALF_MAX, Format, nibbles
from kvcodec.attention.layer import KINDS, WARMUP_TOKENS, Layer
from kvcodec.attention.pages import read_rows, write_rows
from kvcodec.errors import KVCodecError, brief, whole_number

_OPTIONAL = ("lengths", "sinks", "recent")


def export(layer: Layer, lengths: list[int]) -> dict[str, Tensor]:
    longest, device = max(lengths), layer.exact.device
    ends = torch.tensor(lengths, device=device)
    tensors = {"lengths": ends}
    unused = (torch.arange(longest, device=device) >= ends[:, None])[:, None, :, None]
    for kind, (name, format) in enumerate(zip(KINDS, layer.formats, strict=True)):
        rows = read_rows(layer.pages[kind], format, kind, layer.dim, 0, longest)
        for suffix, part in _packed(format, rows.masked_fill(unused, 0), layer.dim).items():
            tensors[name + suffix] = part.contiguous()
    for name, positions in _copied(layer, ends).items():
        slots = layer.slots(positions.clamp(min=0))[:, None, None, :, None]
        copies = layer.exact.take_along_dim(slots, 3)
        tensors[name] = copies.masked_fill((positions < 0)[:, None, None, :, None], 0)
    if layer.smooth:
        tensors["means"] = layer.means.masked_fill((ends < WARMUP_TOKENS)[:, None, None, None], 0)
    return tensors


def load(layer: Layer, tensors: Mapping[str, Tensor]) -> None:
    """Fills a scratch layer first, so that a refusal leaves this one as it was."""
    longest = _check_forms(layer, tensors)
    given = {name: tensor.detach().to(layer.exact.device) for name, tensor in tensors.items()}
    lengths = given["lengths"].tolist() if "lengths" in given else [longest] * layer.batch
    new, ends = (
        editing.resized(layer, layer.batch, longest),
        layer.sequences.new_tensor(
            [whole_number("a length", length, 0, longest) for length in lengths], dtype=torch.int64
        ),
    )
    if layer.smooth:
        new.means.copy_(_finite("means", given["means"]))
    for sequence, length in enumerate(lengths):
        first = min(WARMUP_TOKENS if layer.smooth else 0, length)
        for kind, (name, format) in enumerate(zip(KINDS, layer.formats, strict=True)):
            parts = [
                given[key][sequence, :, first:length]
                for key in (name, f"{name}.scales")
                if key in given
            ]
            rows = _rows(format, parts)
            _finite(name, format.decode(rows, layer.dim))
            write_rows(new.pages[kind][sequence], format, kind, layer.dim, first, rows)
        editing.copy_from_blocks(new, sequence, 0, min(layer.sinks, length))
        editing.copy_from_blocks(new, sequence, max(length - layer.recent, layer.sinks), length)
    for name, positions in _copied(layer, ends).items():
        for sequence, (copies, at) in enumerate(zip(given.get(name, ()), positions, strict=False)):
            new.exact[sequence][:, :, layer.slots(at[at >= 0])] = _finite(
                name, copies[:, :, at >= 0]
            )
    new.sequences.copy_(torch.stack([ends, (ends - layer.recent).clamp(min=0)], 1))
    editing.copy_contents(new, layer)


def _copied(layer: Layer, ends: Tensor) -> dict[str, Tensor]:
    """`[batch, tokens]`: the positions of the sinks and of the recent tokens, or -1."""
    sinks = torch.arange(layer.sinks, device=ends.device)
    recent = ends[:, None] + torch.arange(-layer.recent, 0, device=ends.device)
    both = {"sinks": sinks.where(sinks < ends[:, None], -1), "recent": recent.clamp(min=-1)}
    return {name: positions for name, positions in both.items() if positions.shape[1]}


def _finite(name: str, x: Tensor) -> Tensor:
    if not (x.abs() <= HALF_MAX).all():
        raise KVCodecError(f"the packed {name} hold NaN, or a value beyond fp16's range")
    return x


def _check_forms(layer: Layer, tensors: Mapping[str, Tensor]) -> int:
    """Holds the tensors against those of an empty export. Gives how many tokens they have."""
    if not isinstance(tensors, Mapping):
        raise KVCodecError(f"expected a dict of tensors, not {type(tensors).__name__}")
    empty = export(layer, [0] * layer.batch)
    needed = set(empty) - set(_OPTIONAL) | ({"sinks"} if layer.smooth else set())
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
    if longest > layer.capacity:
        raise KVCodecError(
            f"{longest} tokens exceed the capacity of {layer.capacity}; call reserve"
        )
    return longest


def _packed(format: Format, rows: Tensor, dim: int) -> dict[str, Tensor]:
    """By the suffix of each tensor's name."""
    if not format.scales:
        return {"": rows.contiguous().view(torch.float16)}
    codes, scales = format.split(rows, dim)
    if format.name == "q8":
        return {"": codes.view(torch.int8), ".scales": scales[..., 0]}
    if format.name == "q4":
        return {"": codes, ".scales": scales}
    parts = []
    for index, block in enumerate(nibbles(codes).split(BLOCK, -1)):
        low, high = block.chunk(2, -1)
        parts += [scales[..., index, :].view(torch.uint8), low | high << 4]
    return {"": torch.cat(parts, -1)}


def _rows(format: Format, parts: list[Tensor]) -> Tensor:
    """The reverse of `_packed`."""
    if format.name != "q4_0":
        return torch.cat([part.flatten(2).contiguous().view(torch.uint8) for part in parts], -1)
    blocks = parts[0].split(2 + BLOCK // 2, -1)
    codes = torch.cat([half for b in blocks for half in (b[..., 2:] & 15, b[..., 2:] >> 4)], -1)
    return torch.cat([codes[..., ::2] | codes[..., 1::2] << 4, *(b[..., :2] for b in blocks)], -1)

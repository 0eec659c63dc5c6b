"""Restores quantised caches from compressed bytes, and compresses them again."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Unpack

import torch

from kvcodec import codec
from kvcodec.attention.cache import QuantizedCache
from kvcodec.cache import KVCache
from kvcodec.codec.compression import Options
from kvcodec.codec.slices import slices
from kvcodec.coding.profile_argument import ProfileArgument, checked_transform
from kvcodec.container.selection import Selection
from kvcodec.errors import KVCodecError, whole_number
from kvcodec.rope import Rope
from kvcodec.rope.layers import each_layer

if TYPE_CHECKING:
    from kvcodec.runtime.arrays import Buffer

_SLICES = 32  # A slice in f32 then takes a sixteenth of the cache in bf16, or else one piece.
_MIN_SLICE_VALUES = 1 << 18  # Smaller slices would save little memory, and take more calls.


def restore(
    data: "Buffer | Sequence[Buffer]",
    *,
    capacity: int | None = None,
    device: torch.types.Device = "cpu",
    profile: ProfileArgument = None,
    verify: bool = True,
    keep_last: Sequence[int | None] | None = None,
    **settings: Any,
) -> list[QuantizedCache]:
    """Returns a `QuantizedCache` for each layer, filled a slice at a time.

    Args:
        data: compressed bytes, or a list of consecutive chunks.
        capacity: the most tokens of a sequence; by default, just those that are stored.
        keep_last: for each layer, how many of its last tokens to restore, or None for all. A layer
            with a number has room for just those.
        settings: `format`, `sinks`, `recent` and `smooth`, as for `QuantizedCache`.
    """
    selection, profile = Selection(data), checked_transform(profile)
    if any(header.exact for header in selection.headers):
        raise KVCodecError(
            "the cache has states or exact rows, which a quantised cache cannot hold"
        )
    layout = selection.result(None)
    count = len(layout.keys)
    keep_last = [None] * count if keep_last is None else keep_last
    if not isinstance(keep_last, Sequence) or len(keep_last) != count:
        raise KVCodecError(f"keep_last must be a list with an entry for each of {count} layers")
    layers, starts, total_values = [], each_layer(layout.attributes.start, count), 0
    for index, (keys, last) in enumerate(zip(layout.keys, keep_last, strict=True)):
        values = layout.values[index] if layout.values else None
        if values is None or values.shape != keys.shape:
            raise KVCodecError(
                f"layer {index} needs keys and values of one shape to be attended to"
            )
        batch, heads, tokens, dim = (1, *keys.shape)[-4:]
        room = kept = tokens
        if last is not None:
            room = kept = min(whole_number("an entry of keep_last", last, 0, 1 << 31), tokens)
        elif capacity is not None:
            room = whole_number("capacity", capacity, tokens, 1 << 31)
        layers.append(QuantizedCache(batch, heads, dim, room, device=device, **settings))
        layers[-1].start = starts[index] + tokens - kept
        total_values += 2 * batch * heads * kept * dim
    firsts = [layer.start for layer in layers]
    for each in slices(selection, firsts, max(total_values // _SLICES, _MIN_SLICE_VALUES)):
        part = codec.decompress(
            each.chunks,
            tokens=each.tokens,
            layers=each.layers,
            device=device,
            dtype="f32",
            profile=profile,
            verify=verify,
        )
        _append(part, [layers[index] for index in each.layers])
        del part  # This frees the slice before the next one is made.
    return layers


def _append(part: KVCache[torch.Tensor], layers: list[QuantizedCache]) -> None:
    """Adds a decoded slice to its layers, without the tokens that come before their `start`."""
    starts = each_layer(part.start, len(layers))
    for layer, start, *pair in zip(layers, starts, part.keys, part.values or (), strict=True):
        batched = (x if x.ndim == 4 else x[None] for x in pair if x is not None)
        layer.append(*(x[:, :, max(layer.start - start, 0) :] for x in batched))


def to_cache(
    layers: QuantizedCache | Sequence[QuantizedCache],
    *,
    rope: Rope | Sequence[Rope | None] | None = None,
    window: int | Sequence[int | None] | None = None,
    metadata: Mapping[str, object] | None = None,
    dtype: torch.dtype = torch.float16,
    sequence: int | None = None,
) -> KVCache[torch.Tensor]:
    """Dequantises the layers: all sequences, which must be equally long, or just `sequence`.

    `rope`, `window` and `metadata` are as for `KVCache`.
    """
    layers = [layers] if isinstance(layers, QuantizedCache) else layers
    if not isinstance(layers, Sequence) or not all(isinstance(x, QuantizedCache) for x in layers):
        raise KVCodecError("expected a QuantizedCache, or a list with one for each layer")
    keys, values, starts = [], [], []
    for layer in layers:
        spans = list(zip(layer.starts, layer.lengths, strict=True))
        if sequence is None and len(set(spans)) > 1:
            raise KVCodecError("the sequences differ in length; name one with sequence=")
        start, length = spans[whole_number("sequence", sequence or 0, 0, layer.batch - 1)]
        k, v = layer.dequantize(dtype=dtype, tokens=(0, length))
        keys.append(k if sequence is None else k[sequence, None].clone())
        values.append(v if sequence is None else v[sequence, None].clone())
        starts.append(start)
    first = starts if any(starts) else 0
    return KVCache(keys, values, rope=rope, start=first, window=window, metadata=metadata)


def compress(
    layers: QuantizedCache | Sequence[QuantizedCache],
    *,
    rope: Rope | Sequence[Rope | None] | None = None,
    window: int | Sequence[int | None] | None = None,
    metadata: Mapping[str, object] | None = None,
    sequence: int | None = None,
    **options: Unpack[Options],
) -> bytes:
    """Runs `kvcodec.compress` on `to_cache(layers)`. Its loss adds to that of quantisation."""
    cache = to_cache(layers, rope=rope, window=window, metadata=metadata, sequence=sequence)
    return codec.compress(cache, **options)

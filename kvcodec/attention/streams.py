"""Restores quantised caches from compressed bytes, and compresses them again."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Unpack

import torch

from kvcodec import codec
from kvcodec.attention.cache import QuantizedCache
from kvcodec.cache import KVCache
from kvcodec.codec.compression import Options
from kvcodec.coding.profile_argument import ProfileArgument, checked_transform
from kvcodec.container.selection import Selection
from kvcodec.errors import KVCodecError, whole_number
from kvcodec.rope import Rope
from kvcodec.rope.layers import each_layer

if TYPE_CHECKING:
    from kvcodec.runtime.arrays import Buffer

_SLICES = 32  # A slice in f32 then takes at most a sixteenth of the cache's memory in bf16.
_MIN_SLICE_TOKENS = 64  # Smaller slices would save little memory, and take more calls.


def restore(
    data: "Buffer | Sequence[Buffer]",
    *,
    capacity: int | None = None,
    device: torch.types.Device = "cpu",
    profile: ProfileArgument = None,
    verify: bool = True,
    **settings: Any,
) -> list[QuantizedCache]:
    """Returns a `QuantizedCache` for each layer, filled a slice of tokens at a time.

    Args:
        data: compressed bytes, or a list of consecutive chunks.
        capacity: the most tokens of a sequence; by default, just those that are stored.
        settings: `format`, `sinks`, `recent` and `smooth`, as for `QuantizedCache`.
    """
    selection, profile = Selection(data), checked_transform(profile)
    if any(header.exact for header in selection.headers):
        raise KVCodecError(
            "the cache has states or exact rows, which a quantised cache cannot hold"
        )
    layout = selection.result(None)
    layers, starts = [], each_layer(layout.attributes.start, len(layout.keys))
    for index, keys in enumerate(layout.keys):
        values = layout.values[index] if layout.values else None
        if values is None or values.shape != keys.shape:
            raise KVCodecError(
                f"layer {index} needs keys and values of one shape to be attended to"
            )
        batch, heads, tokens, dim = (1, *keys.shape)[-4:]
        room = tokens if capacity is None else whole_number("capacity", capacity, tokens, 1 << 31)
        layers.append(QuantizedCache(batch, heads, dim, room, device=device, **settings))
        layers[-1].start = starts[index]
    # A slice's share of the tokens is rounded down to a power of two.
    size = max(_MIN_SLICE_TOKENS, 1 << (layout.tokens // _SLICES).bit_length() >> 1)
    for t0 in range(0, layout.tokens, size):
        wanted = t0, min(t0 + size, layout.tokens)
        part = codec.decompress(
            data, device=device, dtype="f32", tokens=wanted, profile=profile, verify=verify
        )
        for layer, *pair in zip(layers, part.keys, part.values or (), strict=True):
            layer.append(*(x if x.ndim == 4 else x[None] for x in pair if x is not None))
        del part, pair  # This frees the slice before the next one is made.
    return layers


def to_cache(
    layers: QuantizedCache | Sequence[QuantizedCache],
    *,
    rope: Rope | Sequence[Rope | None] | None = None,
    metadata: Mapping[str, object] | None = None,
    dtype: torch.dtype = torch.float16,
    sequence: int | None = None,
) -> KVCache[torch.Tensor]:
    """Dequantises the layers: all sequences, which must be equally long, or just `sequence`."""
    layers = [layers] if isinstance(layers, QuantizedCache) else layers
    if not isinstance(layers, Sequence) or not all(isinstance(x, QuantizedCache) for x in layers):
        raise KVCodecError("expected a QuantizedCache, or a list with one for each layer")
    keys, values = [], []
    for layer in layers:
        lengths = layer.lengths
        if sequence is None and len(set(lengths)) > 1:
            raise KVCodecError("the sequences differ in length; name one with sequence=")
        length = lengths[whole_number("sequence", sequence or 0, 0, layer.batch - 1)]
        k, v = layer.dequantize(dtype=dtype, tokens=(0, length))
        keys.append(k if sequence is None else k[sequence, None].clone())
        values.append(v if sequence is None else v[sequence, None].clone())
    starts = [layer.start for layer in layers]
    return KVCache(keys, values, rope=rope, start=starts if any(starts) else 0, metadata=metadata)


def compress(
    layers: QuantizedCache | Sequence[QuantizedCache],
    *,
    rope: Rope | Sequence[Rope | None] | None = None,
    metadata: Mapping[str, object] | None = None,
    sequence: int | None = None,
    **options: Unpack[Options],
) -> bytes:
    """Runs `kvcodec.compress` on `to_cache(layers)`. Its loss adds to that of quantisation."""
    cache = to_cache(layers, rope=rope, metadata=metadata, sequence=sequence)
    return codec.compress(cache, **options)

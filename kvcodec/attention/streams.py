"""Between quantised caches and compressed bytes."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Unpack

import torch

from kvcodec import codec
from kvcodec.attention.cache import QuantizedCache
from kvcodec.cache import KVCache
from kvcodec.codec.compression import Options
from kvcodec.container.selection import Selection
from kvcodec.errors import KVCodecError, whole_number
from kvcodec.rope import Rope
from kvcodec.rope.layers import each_layer

if TYPE_CHECKING:
    from kvcodec.profile import Profile

_SLICES = 32  # so a slice in f32 is a sixteenth of the cache in bf16
_LEAST_SLICE = 64


def restore(
    data: Any,
    *,
    capacity: int | None = None,
    device: object = "cpu",
    profile: "Profile | None" = None,
    verify: bool = True,
    **settings: Any,
) -> list[QuantizedCache]:
    """A `QuantizedCache` for each layer, filled a slice of tokens at a time.

    Args:
        data: compressed bytes, or a list of consecutive chunks.
        capacity: by default, just the tokens that are stored.
        settings: `format`, `sinks`, `recent` and `smooth`, as for `QuantizedCache`.
    """
    layout = Selection(data).result(None)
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
    size = max(_LEAST_SLICE, 1 << (layout.tokens // _SLICES).bit_length() >> 1)
    for t0 in range(0, layout.tokens, size):
        tokens_at_hand = t0, min(t0 + size, layout.tokens)
        part = codec.decompress(
            data, device=device, dtype="f32", tokens=tokens_at_hand, profile=profile, verify=verify
        )
        for layer, *pair in zip(layers, part.keys, part.values or (), strict=True):
            layer.append(*(x if x.ndim == 4 else x[None] for x in pair))
        del part, pair  # before the next slice is made
    return layers


def to_cache(
    layers: QuantizedCache | Sequence[QuantizedCache],
    *,
    rope: Rope | Sequence[Rope | None] | None = None,
    metadata: Mapping[str, Any] | None = None,
    dtype: torch.dtype = torch.float16,
    sequence: int | None = None,
) -> KVCache:
    """The layers dequantised: all sequences, which must be equally long, or just `sequence`."""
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
    metadata: Mapping[str, Any] | None = None,
    sequence: int | None = None,
    **options: Unpack[Options],
) -> bytes:
    """`kvcodec.compress` of `to_cache`. Its loss comes on top of the blocks'."""
    cache = to_cache(layers, rope=rope, metadata=metadata, sequence=sequence)
    return codec.compress(cache, **options)

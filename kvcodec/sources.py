"""A cache's arrays as the encoders read them."""

import math
from typing import Any, NamedTuple

import numpy as np

from kvcodec._native import checked, lib, pointer
from kvcodec.arrays import Array, Floats
from kvcodec.cache import KVCache
from kvcodec.errors import KVCodecError
from kvcodec.layout import ArrayLayout, Layout
from kvcodec.placement import PLACE, Slots, c_slot_map, on_host, pairs_of, place_of
from kvcodec.rate import SINKS, TOKEN_CAP, capped_spread


class Source(NamedTuple):
    layout: ArrayLayout
    array: Array
    slots: Slots | None

    @property
    def sinks(self) -> int:
        return max(SINKS - self.layout.start, 0)

    def unrotated(self) -> tuple[Floats, float]:
        """f32 `[heads, tokens, 2 * pairs]`, pairs' first channels first, and its largest size."""
        layout = self.layout
        array, slots = on_host(self.array, self.slots)
        pairs = pairs_of(layout.rope, layout.dim)
        place = np.array([place_of(array, paged=slots is not None)], PLACE)
        out = np.empty((layout.heads, layout.tokens, 2 * len(pairs)), np.float32)
        rows = (pointer(place), c_slot_map(slots), pointer(pairs), len(pairs), layout.start)
        if checked(lib.gather_rows(*rows, layout.heads, layout.tokens, pointer(out))):
            raise KVCodecError("the slots changed while the cache was being read")
        peak = float(np.maximum(out.max(initial=0), -out.min(initial=0)))
        if not math.isfinite(peak):
            head, token, _ = np.unravel_index(np.isfinite(out).argmin(), out.shape)
            raise self.not_finite(int(head), int(token))
        return out, peak

    def not_finite(self, head: int, token: int) -> KVCodecError:
        sequence, head = divmod(head, self.layout.shape[-3])
        where = f"sequence {sequence}, " * (len(self.layout.shape) == 4)
        return KVCodecError(
            f"NaN or infinity in layer {self.layout.layer}, {where}head {head}, token {token} of "
            f"the {self.layout.kind}; lossy modes need finite values"
        )

    def spread(self, x: Floats) -> float:
        """What `error` is a share of, for `x` from `unrotated`."""
        heads, tokens, width = x.shape
        counted = np.arange(tokens) >= self.sinks
        if counted.sum() < 2:
            body = x[:, counted] if counted.any() else x
            if not body.size:
                return 0.0
            squares = np.square(body, dtype=np.float64).mean(1)[:, : self.layout.dim]
            return capped_spread(np.zeros(1), squares.reshape(-1))
        mean, variance = np.empty((2, heads, width))
        distance = np.empty(tokens)
        for _ in range(2):
            results = map(pointer, (counted, mean, variance, distance))
            lib.measure_rows(pointer(x), heads, tokens, width, *results)
            ordinary = counted & (distance <= TOKEN_CAP**2 * np.median(distance[counted]))
            if ordinary.sum() == counted.sum():
                break
            counted = ordinary
        real = slice(self.layout.dim)  # an odd width is padded at the end
        return capped_spread(mean[:, real], variance[:, real].reshape(-1))


def sources_of(cache: KVCache, slots: Any) -> tuple[Layout, list[Source]]:
    if not isinstance(cache, KVCache):
        raise KVCodecError(
            f"expected a KVCache, not {type(cache).__name__}; "
            "for a transformers cache, see kvcodec.integrations.hf"
        )
    slot_map = None if slots is None else Slots.on("cpu", slots, lowest=0)
    layout = cache.layout(None if slot_map is None else len(slot_map.array))
    sources = [Source(array, cache.array(array), slot_map) for array in layout.arrays]
    for source in sources if slot_map else ():
        source.slots.check_within(source.array, source.layout.name)  # type: ignore[union-attr]
    return layout, sources

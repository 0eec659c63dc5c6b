"""A cache's arrays as the encoders read them."""

import functools
from typing import Any, NamedTuple, NoReturn

import numpy as np

from kvcodec._native import checked, lib, pointer
from kvcodec.arrays import Array, Floats, device_of
from kvcodec.cache import KVCache
from kvcodec.errors import KVCodecError
from kvcodec.layout import ArrayLayout, Layout
from kvcodec.placement import PLACE, Slots, c_slot_map, pairs_of, place_of
from kvcodec.rate import SINKS


class Source(NamedTuple):
    layout: ArrayLayout
    array: Array
    slots: Slots | None

    @property
    def sinks(self) -> int:
        return max(SINKS - self.layout.start, 0)

    def on_host(self) -> "Source":
        """A source that C can read. Of pages on a GPU, only the rows in use are copied."""
        array = self.array
        if isinstance(array, np.ndarray):
            readable = array.dtype.isnative and array.flags.aligned
            return (
                self
                if readable
                else self._replace(array=array.astype(array.dtype.newbyteorder("=")))
            )
        if array.is_cpu:
            return self
        if self.slots is not None:
            Slots.on("cpu", self.slots.array, lowest=0).check_within(array, self.layout.name)
            rows, page_size = self.slots.array, array.shape[2]
            array = array.detach()[rows // page_size, :, rows % page_size].transpose(0, 1)
        return Source(self.layout, array.detach().cpu(), None)

    def unrotated(self) -> Floats:
        """f32 `[heads, tokens, 2 * pairs]`, with the pairs' first channels first."""
        layout, array, slots = self.on_host()
        pairs = pairs_of(layout.rope, layout.dim)
        place = np.array([place_of(array, paged=slots is not None)], PLACE)
        out = np.empty((layout.heads, layout.tokens, 2 * len(pairs)), np.float32)
        rows = (pointer(place), c_slot_map(slots), pointer(pairs), len(pairs), layout.start)
        if checked(lib.gather_rows(*rows, layout.heads, layout.tokens, pointer(out))):
            raise KVCodecError("the slots changed while the cache was being read")
        return out

    def refuse_not_finite(self) -> NoReturn:
        x = self._replace(layout=self.layout._replace(rope=None)).unrotated()
        head, token, _ = np.unravel_index(np.isfinite(x).argmin(), x.shape)
        sequence, head = divmod(head, self.layout.shape[-3])
        where = f"sequence {sequence}, " * (len(self.layout.shape) == 4)
        raise KVCodecError(
            f"NaN or infinity in layer {self.layout.layer}, {where}head {head}, token {token} of "
            f"the {self.layout.kind}; only lossless mode keeps those"
        )


def sources_of(cache: KVCache, slots: Any) -> tuple[Layout, list[Source]]:
    if not isinstance(cache, KVCache):
        raise KVCodecError(
            f"expected a KVCache, not {type(cache).__name__}; "
            "for a transformers cache, see kvcodec.integrations.hf"
        )
    if slots is None:
        layout = cache.layout()
        return layout, [Source(array, cache.array(array), None) for array in layout.arrays]
    slots_on = functools.cache(lambda device: Slots.on(device, slots, lowest=0))
    layout = cache.layout(len(slots_on(device_of(cache.keys[0])).array))
    sources = []
    for array in layout.arrays:
        pages = cache.array(array)
        slots_on(device_of(pages)).check_within(pages, array.name)
        sources.append(Source(array, pages, slots_on(device_of(pages))))
    return layout, sources

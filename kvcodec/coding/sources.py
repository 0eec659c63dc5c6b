"""A cache's arrays as the encoders read them."""

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple, NoReturn

import numpy as np

from kvcodec.cache import KVCache, require_cache
from kvcodec.coding.placement import PLACE, Slots, pairs_of, place_of, slot_map
from kvcodec.coding.rate import SINKS
from kvcodec.errors import KVCodecError
from kvcodec.layout import ArrayLayout, Layout
from kvcodec.runtime.arrays import (
    Array,
    Floats,
    Halves,
    Records,
    SlotMap,
    as_tensor,
    device_of,
    element_bytes,
)
from kvcodec.runtime.native import checked, lib, pointer

if TYPE_CHECKING:
    import torch


class Survey(NamedTuple):
    """What measuring an array found. Every lossy path goes by it."""

    spread: float  # what `error` is a share of
    peaks: Halves  # [heads, tokens]: each row's largest magnitude, rounded up
    sizes: Halves  # [heads, tokens]: the sum of the largest magnitudes in each four channels
    small_limits: Floats  # for each head, the size below which a row is small


class Source(NamedTuple):
    """One array to be coded. With `slots`, it is a pool of pages."""

    layout: ArrayLayout
    array: Array
    slots: Slots | None

    @property
    def own_slots(self) -> Slots | None:
        """The slots of its layer alone."""
        return None if self.slots is None else self.slots.of_layer(self.layout.layer)

    @property
    def sinks(self) -> int:
        """How many of its leading tokens are at the first positions."""
        return max(SINKS - self.layout.start, 0)

    def on_host(self) -> "Source":
        """Returns a source that C can read. Of pages on a GPU, only the rows in use are copied."""
        array = self.array
        if isinstance(array, np.ndarray):
            if array.dtype.isnative and array.flags.aligned:
                return self
            return self._replace(array=array.astype(array.dtype.newbyteorder("=")))
        return self if array.is_cpu else self.on("cpu")

    def on(self, device: str) -> "Source":
        """Returns the source itself if it is on this device, and otherwise a copy of its rows."""
        if device_of(self.array) == device:
            return self
        return Source(self.layout, self.dense().to(device), None)

    def dense(self) -> "torch.Tensor":
        """Returns the array with its tokens in order, which takes a copy if it is a pool."""
        array = as_tensor(self.array)
        if (slots := self.own_slots) is None:
            return array
        Slots.on("cpu", slots.array, lowest=0).check_within(array, self.layout.name)
        rows, page_size = as_tensor(slots.array), array.shape[2]
        return array[rows // page_size, :, rows % page_size].transpose(0, 1)

    @property
    def place(self) -> Records:
        """A Place struct, for use with `own_slots`."""
        return np.array([place_of(self.array, paged=self.slots is not None)], PLACE)

    def unrotated(self) -> Floats:
        """Undoes RoPE, into f32 `[heads, tokens, 2 * pairs]` with the first channels first."""
        host = self.on_host()
        layout, place, slots = host.layout, host.place, host.own_slots
        pairs = pairs_of(layout.rope, layout.dim)
        out = np.empty((layout.heads, layout.tokens, 2 * len(pairs)), np.float32)
        rows = (pointer(place), slot_map(slots), pointer(pairs), len(pairs), layout.start)
        if checked(lib.gather_rows(*rows, layout.heads, layout.tokens, pointer(out))):
            raise KVCodecError("the slots changed while the cache was being read")
        return out

    def elements(self, t0: int, t1: int) -> bytes:
        """Returns tokens `[t0, t1)` as `[heads, tokens, dim]`, bit for bit."""
        own = self.own_slots
        rows = self.array[..., t0:t1, :] if own is None else self._gathered(own, t0, t1)
        return element_bytes(rows).tobytes()

    def _gathered(self, own: Slots, t0: int, t1: int) -> Array:
        """Copies rows of pages to the host. The slots were checked when the array was measured."""
        array = self.array if isinstance(self.array, np.ndarray) else self.array.detach()
        slots = own.array if isinstance(own.array, np.ndarray) else own.array.cpu().numpy()
        pages, rows = np.divmod(slots[t0:t1].astype(np.int64), array.shape[2])
        indices = np.stack(np.broadcast_arrays(pages, np.arange(self.layout.heads)[:, None], rows))
        if isinstance(array, np.ndarray):
            return array[tuple(indices)]
        import torch

        return array[torch.from_numpy(indices).to(array.device).unbind()].cpu()

    def refuse_not_finite(self) -> NoReturn:
        x = self._replace(layout=self.layout._replace(rope=None)).unrotated()
        head, token, _ = np.unravel_index(np.isfinite(x).argmin(), x.shape)
        sequence, head = divmod(head, self.layout.shape[-3])
        where = f"sequence {sequence}, " if len(self.layout.shape) == 4 else ""
        raise KVCodecError(
            f"NaN or infinity in layer {self.layout.layer}, {where}head {head}, token {token} of "
            f"the {self.layout.kind}; only lossless mode keeps those"
        )


def source_places(sources: Sequence[Source]) -> Records:
    """Returns the Place structs of sources on one device, for use with their common `slots`."""
    slots = sources[0].slots
    places = np.array([place_of(each.array, paged=slots is not None) for each in sources], PLACE)
    if slots is not None and slots.layers:
        places["shift"] = [slots.shift(each.layout.layer) for each in sources]
    return places


def sources_of(cache: KVCache, slots: SlotMap | None) -> tuple[Layout, list[Source]]:
    """Checks a caller's cache and slots, and returns the arrays in the order of storage."""
    require_cache(cache)
    if slots is None:
        layout = cache.layout()
        return layout, [Source(array, cache.array(array), None) for array in layout.arrays]
    # Each device gets the slots once. An array's own `device` is quicker to ask than its name.
    slots_on = functools.cache(lambda device: Slots.on(str(device), slots, lowest=0))
    first = slots_on(cache.keys[0].device)
    first.require_layers(len(cache.keys))
    layout = cache.layout(first.tokens)
    sources = []
    for array in layout.arrays:
        pages = cache.array(array)
        if (own := slots_on(pages.device)).highest is not None:  # else the kernel checks them
            own.check_within(pages, array.name, array.layer)
        sources.append(Source(array, pages, own))
    return layout, sources

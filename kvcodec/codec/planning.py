"""A decode that is prepared once and can then run many times."""

from collections.abc import Sequence
from typing import Any

from kvcodec.coding.decoder import Decoder
from kvcodec.coding.destinations import places_for, refuse_shared, unstored
from kvcodec.coding.placement import Slots
from kvcodec.container.selection import Selection
from kvcodec.runtime.arrays import Array
from kvcodec.runtime.threads import Progress


class Plan:
    """Compressed bytes that are parsed, checked and on their device. `kvcodec.plan` makes one."""

    def __init__(self, selection: Selection, decoder: Decoder, device: str) -> None:
        self.device = device
        self._extent, self._decoder = selection.extent, decoder
        self._checksums = [stored.checksums for stored in selection.containers]

    @property
    def tokens(self) -> int:
        """How many tokens were selected."""
        return self._extent.t1 - self._extent.t0

    def run(
        self,
        keys: Sequence[Array] | None = None,
        values: Sequence[Array | None] | None = None,
        *,
        slots: Any = None,
        decode_only: bool = False,
        progress: Progress | None = None,
    ) -> None:
        """Decodes into the caller's tensors. Call `check` before trusting them.

        `keys` and `values` have a tensor for each selected layer, or for each of the cache's.
        A tensor holds just the selected tokens, or has room for all of the cache's, in which case
        the selected ones go to their own rows. The same goes for the length of `slots`.

        On a GPU this queues work on the current stream. It neither allocates nor waits, provided
        that `slots` is already there, so it can be captured in a CUDA graph. Keep the plan and
        the slots for as long as the graph.
        With `decode_only`, all the work is done but nothing is stored, and no tensors are needed.
        """
        if decode_only:
            places, slot_map = unstored(self._extent), None
        else:
            slot_map = None if slots is None else Slots.on(self.device, slots, lowest=-1)
            places = places_for(self._extent, self.device, keys, values, slot_map)
            refuse_shared(self._extent, self._checksums, places)
        self._decoder.run(places, slot_map, bool(decode_only), progress)

    def check(self) -> int:
        """Waits for the runs so far, and raises if one met a bad stream or slot.

        Returns the sum, modulo 2^32, of the f32 bit patterns that decode-only runs produced.
        """
        return self._decoder.check()

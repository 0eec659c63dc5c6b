"""A decode that is prepared once and can then run many times."""

from kvcodec.codec.parts import decoder_for
from kvcodec.coding.decoder import Destination
from kvcodec.coding.destinations import Layers, places_for, refuse_shared
from kvcodec.coding.options import DecodingOptions
from kvcodec.coding.placement import Slots, nowhere
from kvcodec.coding.protocols import ModelTransform
from kvcodec.container.selection import Selection
from kvcodec.runtime.arrays import SlotMap
from kvcodec.runtime.threads import Progress


class Plan:
    """Compressed bytes that are parsed, checked and on their device. `kvcodec.plan` makes one.

    Attributes:
        device: where it decodes.
        tokens: how many tokens were selected.
    """

    def __init__(
        self, selection: Selection, profile: ModelTransform | None, options: DecodingOptions
    ) -> None:
        self.device, self.tokens = options.device, selection.tokens
        self._decoder = decoder_for(selection, profile, options)
        self._checksums = [stored.checksums for stored in selection.containers]
        self._selection, selection.containers = selection, []  # the caller may free its bytes

    def run(
        self,
        keys: Layers | None = None,
        values: Layers | None = None,
        *,
        slots: SlotMap | None = None,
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
            destination = Destination(nowhere(len(self._selection.arrays)), decode_only=True)
        else:
            slot_map = None if slots is None else Slots.on(self.device, slots, lowest=-1)
            places = places_for(self._selection, self.device, keys, values, slot_map)
            refuse_shared(self._selection, self._checksums, places)
            destination = Destination(places, slot_map)
        self._decoder.run(destination, progress)

    def check(self) -> int:
        """Waits for the runs so far, and raises if one met a bad stream or slot.

        Returns the sum, modulo 2^32, of the f32 bit patterns that decode-only runs produced.
        """
        return self._decoder.check()

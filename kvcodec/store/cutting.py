"""Cuts the cache that a `put` was given into the caches that entries hold, and compresses them."""

import contextlib
import copy
from collections.abc import Generator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING

import numpy as np

from kvcodec.cache import ExactArray, KVCache, keys_and_values, require_cache
from kvcodec.codec.chunks import ChunkCompression, Room, compress_whole
from kvcodec.coding.options import CodingOptions
from kvcodec.coding.placement import Slots, cut_slots, each_layers_slots, is_for_each_layer
from kvcodec.coding.sources import Source
from kvcodec.errors import KVCodecError
from kvcodec.layout import EXACT_ROWS, STATES, ArrayLayout, ExactLayout
from kvcodec.rope.layers import each_layer, of_layers
from kvcodec.runtime.arrays import Array, SlotMap, as_tensor
from kvcodec.runtime.picked import PickedRows
from kvcodec.store.entry import Entry
from kvcodec.store.groups import without_tokens
from kvcodec.store.keys import Chain
from kvcodec.store.loading import checked_slots, chunk_in, signature_of
from kvcodec.store.saving import Encode, Needed
from kvcodec.store.stack import TierStack

if TYPE_CHECKING:
    import torch

_PER_LAYER = ("keys", "values", "rope", "start", "key_scale", "value_scale", "window")


class Chunker:
    """Makes entries of a cache, which must be one sequence that ends where the `chain` does."""

    def __init__(
        self,
        cache: KVCache,
        slots: SlotMap | None,
        chain: Chain,
        options: CodingOptions,
        stack: TierStack,
    ) -> None:
        self._known_headers, self._chain_tokens = stack.headers, chain.tokens
        require_cache(cache)
        self._slots: SlotMap | None = None
        count = None
        if slots is not None:
            self._slots, count = checked_slots(slots, len(cache.keys))
        self.cache, self._size, self._options = cache, chain.chunk_tokens, options
        self.layout, self._exact = cache.layout(count), cache.exact_layouts()
        for array in self.layout.arrays:
            if array.sequences > 1:
                raise KVCodecError(
                    "a store takes one sequence at a time, but the cache is a batch; "
                    "for pages, pass slots"
                )
            if (end := array.start + array.tokens) != chain.tokens:
                names = "token ids; pass the ids"
                if chain.ids is None:
                    names = "tokens in the hashes' chunks; pass whole chunks, and their hashes"
                raise KVCodecError(
                    f"{array.name} end at position {end}, but there are {chain.tokens} {names} "
                    "from position 0 to the cache's end"
                )

    @property
    def prefix_bytes(self) -> int:
        """About the uncompressed size of the whole prefix, from position 0 on."""
        own = self.layout.nbytes * self._chain_tokens // max(self.layout.tokens, 1)
        return own + sum(array.nbytes for array in self._exact)

    @cached_property
    def firsts(self) -> list[int]:
        """For each layer, the position from which on the cache has all its rows.

        In a layer with a window, a slot of -1 stands for a token that has left it.
        """
        layers = len(self.cache.keys)
        firsts = list(each_layer(self.layout.attributes.start, layers))
        if self._slots is not None:
            maps = each_layers_slots(self._slots, layers)
            gone: dict[int, int] = {}  # by the identity of a map, which many layers share
            for layer, window in enumerate(each_layer(self.layout.attributes.window, layers)):
                if window and id(own := maps[layer]) not in gone:
                    gone[id(own)] = _after_last_gap(Slots.on("cpu", own, lowest=-1).array)
                firsts[layer] += gone[id(maps[layer])] if window else 0
        return firsts

    @cached_property
    def first_exact_row(self) -> int:
        """The position from which on the cache has all its exact rows."""
        missing = [
            _after_last_gap(picked.rows) * array.tokens_per_row(self.layout.tokens)
            for array in self._rows
            if isinstance(picked := self.cache.exact_array(array), PickedRows)
        ]
        return self.layout.start + max(missing, default=0)

    @property
    def _rows(self) -> list[ExactLayout]:
        return [array for array in self._exact if array.kind == EXACT_ROWS]

    def needed(self, keys: list[bytes], start: int, layers: list[int] | None) -> list[Needed]:
        """Describes the entry under each key, counting chunks from position 0.

        Those from position `start` on can be made from the cache, and hold the given `layers`, or
        all if that is None. Earlier ones can only be found, and hold all layers.
        """
        of_all, of_some, needed = signature_of(self.layout), signature_of(self.layout, layers), []
        starts = {key: index * self._size for index, key in enumerate(keys)}
        encode = self.chunk_encoder(starts, layers)
        for key, t0 in starts.items():
            opener = partial(chunk_in, start=t0, tokens=self._size)
            if t0 >= start:
                needed.append(Needed(key, encode, opener, of_some))
            else:
                needed.append(Needed(key, None, opener, of_all))
        return needed

    def chunk_encoder(self, starts: dict[bytes, int], layers: list[int] | None) -> Encode:
        """Returns what makes the chunks at `starts`, with these layers or else with all."""
        return partial(self._encode_chunks, starts, layers)

    def _encode_chunks(
        self, starts: dict[bytes, int], layers: list[int] | None, keys: list[bytes], room: Room
    ) -> Generator[Entry, None, None]:
        size, positions = self._size, [starts[key] for key in keys]
        cache, slots = self._aligned(positions[0], positions[-1] + size, layers)
        chunks = ChunkCompression(cache, slots, size, self._options, self._known_headers)
        raw_bytes = self._raw_bytes([0] * len(self.cache.keys), size, layers)
        with contextlib.closing(chunks.buffers(positions, room)) as buffers:
            for buffer, key in zip(buffers, keys, strict=False):
                yield Entry.made(key, buffer, tokens=size, raw_bytes=raw_bytes)

    def encode_stretch(
        self, t0: int, t1: int, keys: list[bytes], room: Room
    ) -> Generator[Entry, None, None]:
        """Makes an entry of all that the layers have of positions `[t0, t1)`."""
        firsts = self.firsts_within(t0, t1)
        if set(firsts) == {t0}:
            cache, slots = self._aligned(t0, t1, None)
        else:
            cache, slots = self._ragged(firsts, t0, t1), None
        is_outermost = t0 == 0 or t1 == self.layout.ends[0]
        cache.metadata = {"starts": firsts, "metadata": self.cache.metadata if is_outermost else {}}
        # A few tokens cannot pay for their tables out of `bits`, so they get the default setting.
        options = replace(self._options, bits=None)
        if (buffer := compress_whole(cache, options, room, slots)) is not None:
            raw_bytes = self._raw_bytes([first - t0 for first in firsts], t1 - t0, None)
            yield Entry.made(keys[0], buffer, t1 - t0, raw_bytes)

    def firsts_within(self, t0: int, t1: int) -> list[int]:
        return [min(max(first, t0), t1) for first in self.firsts]

    def encode_states(self, keys: list[bytes], room: Room) -> Generator[Entry, None, None]:
        end, states = self.layout.ends[0], self.cache.states
        buffer = without_tokens(room, self._options.threads, start=end, states=states)
        if buffer is not None:
            raw_bytes = sum(array.nbytes for array in self._exact if array.kind == STATES)
            yield Entry.made(keys[0], buffer, tokens=0, raw_bytes=raw_bytes)

    def _aligned(
        self, t0: int, t1: int, layers: list[int] | None
    ) -> tuple[KVCache, SlotMap | None]:
        """Returns a view of positions `[t0, t1)` of some layers, all of which have those."""
        cache, slots = copy.copy(self.cache), self._slots  # A copy skips the constructor's checks.
        cache.states, cache.exact_rows, cache.start = {}, self._exact_rows(t0, t1), t0
        starts = each_layer(self.layout.attributes.start, len(cache.keys))
        if slots is not None:
            slots = cut_slots(slots, t0 - starts[0], t1 - starts[0])
        else:
            _cut_arrays(cache, starts, t0, t1)
        if layers is None:
            return cache, slots
        if self._options.profile:
            return self._with_zeros(cache, slots, layers, t1 - t0)
        for name in _PER_LAYER:
            setattr(cache, name, of_layers(getattr(cache, name), layers))
        return cache, [slots[layer] for layer in layers] if is_for_each_layer(slots) else slots

    def _with_zeros(
        self, cache: KVCache, slots: SlotMap | None, layers: list[int], tokens: int
    ) -> tuple[KVCache, SlotMap | None]:
        """A profile codes all layers together, so zeros stand in for all but `layers`."""

        def array_or_zeros(array: ArrayLayout) -> Array:
            if array.layer in layers:
                return cache.array(array)
            zero = as_tensor(self.cache.array(array)[..., :0, :]).new_zeros(array.dim)
            return zero.expand(1, array.heads, tokens, array.dim)

        padded = copy.copy(cache)
        padded.keys, padded.values = keys_and_values(self.layout, array_or_zeros)
        if slots is not None:
            maps = each_layers_slots(slots, len(cache.keys))
            anywhere = np.zeros(tokens, np.int64)
            slots = [own if layer in layers else anywhere for layer, own in enumerate(maps)]
        return padded, slots

    def _ragged(self, firsts: list[int], t0: int, t1: int) -> KVCache:
        """Returns each layer from its first position to `t1`. For a profile, zeros fill up."""

        is_padded = self._options.profile is not None
        slots = None if self._slots is None else Slots.on("cpu", self._slots, lowest=-1)

        def rows(array: ArrayLayout) -> "torch.Tensor":
            own = slice(max(firsts[array.layer] - array.start, 0), max(t1 - array.start, 0))
            held = as_tensor(self.cache.array(array))
            if slots is None:
                held = held[..., own, :]
            else:
                picked = Slots.on("cpu", slots.of_layer(array.layer).array[own], lowest=0)
                held = Source(array, held, picked).dense()
            if not is_padded:
                return held
            padded = held.new_zeros(*held.shape[:-2], t1 - t0, array.dim)
            padded[..., firsts[array.layer] - t0 :, :] = held
            return padded

        attributes = self.layout.attributes._replace(start=t0 if is_padded else firsts)
        arrays = keys_and_values(self.layout, rows)
        return KVCache(*arrays, **attributes._asdict(), exact_rows=self._exact_rows(t0, t1))

    def _exact_rows(self, t0: int, t1: int) -> dict[str, ExactArray]:
        first = self.layout.start
        return self.cache.exact_rows_within(t0 - first, t1 - first, self.layout.tokens)

    def _raw_bytes(self, skipped: Sequence[int], tokens: int, layers: list[int] | None) -> int:
        """Returns the size of so many tokens, of which each layer lacks its `skipped` first."""
        arrays = (a for a in self.layout.arrays if layers is None or a.layer in layers)
        own = sum(a._replace(tokens=tokens - skipped[a.layer]).nbytes for a in arrays)
        return own + sum(array.nbytes for array in self._rows) * tokens // self.layout.tokens


def _cut_arrays(cache: KVCache, starts: list[int], t0: int, t1: int) -> None:
    """Cuts a cache to positions `[t0, t1)`, in place. Layers that lack them are left unusable."""
    rows = [slice(max(t0 - start, 0), max(t1 - start, 0)) for start in starts]
    cache.keys = [keys[..., own, :] for keys, own in zip(cache.keys, rows, strict=True)]
    if cache.values is not None:
        pairs = zip(cache.values, rows, strict=True)
        cache.values = [None if values is None else values[..., own, :] for values, own in pairs]


def _after_last_gap(numbers: Array) -> int:
    """Returns how many of these slots or rows come up to and with the last that is -1."""
    (gaps,) = (np.asarray(numbers) < 0).nonzero()
    return int(gaps[-1]) + 1 if len(gaps) else 0

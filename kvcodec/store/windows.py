"""Stores wrapped caches that do not declare their windows, in release 0.1.0's manner.

Without the windows' sizes, nothing tells which other lengths the rows could serve, so such a cache
can be continued from its own length only. hits.py serves caches that do declare them.

It takes three kinds of entry:

- A *part* holds one chunk of the full-attention layers, those without a window.
- One *window* entry holds the sliding layers, and the full layers' rows after their last whole
  chunk. It is lossless, because each turn of a conversation stores some of those rows again.
- A *mark* is empty. It tells a look-up in which chunks to try the key of every length.
"""

import itertools
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from functools import partial

from kvcodec import codec
from kvcodec.cache import KVCache
from kvcodec.codec.chunks import Room, compress_whole
from kvcodec.coding.options import CodingOptions
from kvcodec.container import Container
from kvcodec.errors import DamagedDataError, KVCodecError, damaged
from kvcodec.layout import ArrayLayout, Layout
from kvcodec.rope.layers import each_layer
from kvcodec.store.cutting import Chunker
from kvcodec.store.entry import Entry
from kvcodec.store.keys import CHUNK, MARK, PART, WINDOW, Chain, label
from kvcodec.store.loading import Restored, decode_keywords, decode_leading, signature_of
from kvcodec.store.saving import Inventory, Needed, encode_mark
from kvcodec.store.stack import Fetched, TierStack
from kvcodec.store.statistics import log
from kvcodec.store.tiers.protocol import PrefixUse
from kvcodec.store.waves import WAVE_CHUNKS, asks_in_waves, count_leading
from kvcodec.store.writing import TierWriter


def has_undeclared_windows(cache: KVCache) -> bool:
    """Tells whether a cache marks wrapped windows as programs for release 0.1.0 do.

    They give a list of starts, and no `window`. A cache that has anything newer is never read so.
    """
    is_newer = cache.window is not None or cache.states or cache.exact_rows
    return not is_newer and isinstance(cache.start, list) and any(cache.start)


def _full_layers(starts: list[int]) -> list[int]:
    return [layer for layer, start in enumerate(starts) if not start]


@dataclass
class Windows:
    """Saves, finds and restores the wrapped caches of one prefix and shard."""

    writer: TierWriter
    options: CodingOptions
    chain: Chain
    shard: bytes

    @property
    def stack(self) -> TierStack:
        return self.writer.stack

    def inventory(self, chunker: Chunker) -> Inventory:
        """Checks the entries that make a cache a hit. Earlier turns' chunks serve as parts."""
        cache, layout, length = chunker.cache, chunker.layout, self.chain.tokens
        full = _full_layers(each_layer(cache.start, len(cache.keys)))
        if full and self.options.profile and self.options.profile.couples_arrays:
            raise KVCodecError(
                "a profile codes all layers together, but this cache's sliding windows have "
                "wrapped; give their sizes as the cache's window="
            )
        mark, key = self._mark_and_window_keys(length)
        encode, opener = partial(self._encode_window, cache), partial(self._window_in, length)
        window = Needed(key, encode, opener, signature_of(layout))
        last = [Needed(mark, encode_mark), window]
        # A whole chunk cannot be made again, as the windows have slid past it. If the first attempt
        # finds one damaged and removes it, the second has parts serve from there on.
        for _ in range(2):
            keys, whole_chunks = self._part_keys(length, full)
            parts = chunker.needed(keys, start=whole_chunks * self.chain.chunk_tokens, layers=full)
            inventory = Inventory(self.writer, parts + last, layout.nbytes)
            if inventory.absent.isdisjoint(keys[:whole_chunks]):
                break
        return inventory

    def _encode_window(
        self, cache: KVCache, keys: list[bytes], room: Room
    ) -> Generator[Entry, None, None]:
        layout, boundary = cache.layout(), self.chain.chunks * self.chain.chunk_tokens
        rest = KVCache.assemble(
            layout, lambda array: cache.array(array)[..., 0 if array.start else boundary :, :]
        )
        starts = each_layer(cache.start, len(cache.keys))
        rest.start = [start or boundary for start in starts]
        rest.metadata = {"starts": starts, "metadata": cache.metadata}
        options = CodingOptions(lossless=True, threads=self.options.threads)
        if (buffer := compress_whole(rest, options, room)) is not None:
            yield Entry.made(keys[0], buffer, self.chain.tokens - boundary, rest.nbytes)

    def _part_keys(self, length: int, full: list[int]) -> tuple[list[bytes], int]:
        """Returns the keys that serve the `full` layers, and how many of them are whole chunks'."""
        chunks = length // self.chain.chunk_tokens if full else 0
        layers = label("layers", full)  # They vary with the length, as larger windows wrap later.
        whole = self.chain.keys(CHUNK, self.shard, 0, chunks)
        held = count_leading(self.stack, whole)
        return whole[:held] + self.chain.keys(PART, self.shard + layers, held, chunks), held

    def _mark_and_window_keys(self, length: int) -> list[bytes]:
        chunks = length // self.chain.chunk_tokens
        window = self.chain.keys_by_length(WINDOW, self.shard, chunks)[length]
        return [*self.chain.keys(MARK, self.shard, chunks, chunks + 1), window]

    def lengths(self, above: int, end: int) -> Iterator[int]:
        """Yields the lengths in `(above, end]` that have a window entry, longest first.

        With object storage, it tries only the last chunks. Nothing tells where else a mark may be,
        so every prompt that misses would cost a request for each of its chunks.
        """
        first, last = above // self.chain.chunk_tokens, end // self.chain.chunk_tokens
        if asks_in_waves(self.stack):
            first = max(first, last - WAVE_CHUNKS)
        marks = self.chain.keys(MARK, self.shard, first, last + 1) if above < end else []
        for chunks, marked in reversed(list(enumerate(self.stack.holds(marks), first))):
            if marked:
                keys = self.chain.keys_by_length(WINDOW, self.shard, chunks)
                lengths = [length for length in reversed(keys) if above < length <= end]
                yield from itertools.compress(lengths, self.stack.holds([keys[n] for n in lengths]))

    def is_complete(self, length: int) -> bool:
        """Tells whether the window at this length is sound, and all its parts are held."""
        if not (opened := self._open_window(length)):
            return False
        _, layout = opened
        keys, _ = self._part_keys(length, _full_layers(layout.attributes.metadata["starts"]))
        return count_leading(self.stack, keys) == len(keys)

    def _open_window(self, length: int) -> tuple[list[Fetched], Layout] | None:
        """Returns the mark and the window entry, and the latter's layout, or None for a miss."""
        if len(fetched := [*self.stack.fetch(self._mark_and_window_keys(length))]) == 2:
            try:
                return fetched, self._window_in(length, fetched[1].entry).header.layout
            except DamagedDataError as error:
                self.stack.discard(fetched[1], error)
        return None

    def _window_in(self, length: int, entry: Entry) -> Container:
        """Returns the entry's .kvc, which is damaged unless it is a window of this length."""
        boundary = length - length % self.chain.chunk_tokens
        if stored := entry.container:
            layout = stored.header.layout
            match layout.attributes.metadata:
                case {"starts": list(starts), "metadata": dict()}:
                    ends = {array.start + array.tokens for array in layout.arrays}
                    firsts = [start or boundary for start in starts]
                    if firsts == layout.attributes.start and ends == {length}:
                        return stored
        raise damaged("it is not the window that its key stands for")

    def restore(self, length: int, device: str) -> Restored | None:
        """Joins the window at this length to its parts. Returns None if any cannot serve."""
        import torch

        if not (opened := self._open_window(length)):
            return None
        (mark, last), layout = opened
        starts = layout.attributes.metadata["starts"]
        full = _full_layers(starts)
        keys, whole_chunks = self._part_keys(length, full)
        if len(fetched := [*self.stack.fetch(keys)]) < len(keys):
            return None
        expected = signature_of(layout, full)
        for index, each in enumerate(fetched):
            if stored := each.entry.container:  # `decode_leading` discards an entry without one.
                layers = full if index < whole_chunks else None
                if signature_of(stored.header.layout, layers) != expected:
                    self.stack.suspects.remember(each.key)
                    log.warning("a window differs from chunk %d in shape, dtype or scale", index)
                    return None

        # Whole chunks have more layers than parts do, so the two are decoded apart.
        size, decoded = self.chain.chunk_tokens, []
        decode = partial(codec.decompress, device=device, **decode_keywords(self.options))
        for first, end, layers in ((0, whole_chunks, full), (whole_chunks, len(keys), None)):
            run, decode_run = fetched[first:end], partial(decode, layers=layers)
            decoded.append(decode_leading(self.stack, run, first * size, size, decode_run))
            if len(run) < end - first:
                return None
        if not (rest := decode_leading(self.stack, [last], layout.start, layout.tokens, decode)):
            return None

        def joined(array: ArrayLayout) -> torch.Tensor:
            if array.layer not in full:
                return rest.array(array)
            in_parts = array._replace(layer=full.index(array.layer))
            shape = (*array.shape[:-2], -1, array.dim)  # Parts may differ in having a batch axis.
            earlier = [cache.array(in_parts).view(shape) for cache in decoded if cache]
            with torch.autocast(torch.device(device).type, enabled=False):  # It refuses some types.
                return torch.cat([*earlier, rest.array(array)], -2)

        cache = KVCache.assemble(layout, joined)
        cache.start, cache.metadata = list(starts), cache.metadata["metadata"]
        use = PrefixUse([*keys, mark.key, last.key])
        self.writer.record_hits([*fetched, mark, last], use)
        self.writer.refresh(use, list(use.keys), verified={})
        return cache

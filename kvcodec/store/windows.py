"""Caches whose sliding windows have wrapped, and so can go on from one length only.

The layers without a window are stored by the chunk, as parts. One further entry has the windows,
and the other layers' rows beyond their last whole chunk. It is lossless, because each turn of a
conversation stores some of those rows again. A mark tells a look-up in which chunks to try every
length.
"""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from kvcodec import codec
from kvcodec.cache import KVCache
from kvcodec.coding.options import CodingOptions
from kvcodec.container import Container
from kvcodec.errors import DamagedDataError, KVCodecError, damaged
from kvcodec.layout import ArrayLayout, Layout
from kvcodec.rope.layers import each_layer
from kvcodec.store.chunks import chunk_in, cut, decode_leading, signature_of
from kvcodec.store.entry import Entry
from kvcodec.store.keys import CHUNK, MARK, PART, Chain, label
from kvcodec.store.stack import Found, Stack
from kvcodec.store.survey import Wanted

_log = logging.getLogger("kvcodec.store")


def has_wrapped(cache: KVCache) -> bool:
    return isinstance(cache.start, list) and any(cache.start)


def _full_layers(starts: list[int]) -> list[int]:
    return [layer for layer, start in enumerate(starts) if not start]


@dataclass
class Windows:
    stack: Stack
    options: CodingOptions
    chain: Chain
    shard: bytes

    def wanted(self, cache: KVCache) -> list[Wanted]:
        """The entries that make `cache` a hit. Whole chunks from earlier turns serve as parts."""
        chain, span = self.chain, self.chain.chunk_tokens
        starts = each_layer(cache.start, len(cache.keys))
        full = _full_layers(starts)
        if full and self.options.profile:
            raise KVCodecError(
                "a profile codes all layers together, but this cache's sliding windows have "
                "wrapped; use a store without a profile"
            )

        def part(key: bytes, chunk: int) -> Entry:
            return Entry.coded(
                key, cut(cache, chunk * span, (chunk + 1) * span, full), span, self.options
            )

        keys, whole = self._parts(chain.tokens, full)
        layout, wanted = cache.layout(), []
        of_all, of_parts = signature_of(layout), signature_of(layout, full)
        for chunk, key in enumerate(keys):
            opener = partial(chunk_in, start=chunk * span, tokens=span)
            if chunk < whole:  # it cannot be made again, as the windows have slid past it
                wanted.append(Wanted(key, None, opener, of_all))
            else:
                wanted.append(Wanted(key, partial(part, key, chunk), opener, of_parts))
        mark, key = self._last_keys(chain.tokens)
        window = partial(self._window, key, cache)
        return [
            *wanted,
            Wanted(mark, partial(Entry.sealed, mark)),
            Wanted(key, window, partial(self._window_in, chain.tokens), of_all),
        ]

    def _window(self, key: bytes, cache: KVCache) -> Entry:
        layout, boundary = cache.layout(), self.chain.chunks * self.chain.chunk_tokens
        rest = KVCache.assemble(
            layout, lambda array: cache.array(array)[..., 0 if array.start else boundary :, :]
        )
        starts = each_layer(cache.start, len(cache.keys))
        rest.start = [start or boundary for start in starts]
        rest.metadata = {"starts": starts, "metadata": cache.metadata}
        options = CodingOptions(lossless=True, threads=self.options.threads)
        return Entry.coded(key, rest, self.chain.tokens - boundary, options)

    def _parts(self, length: int, full: list[int]) -> tuple[list[bytes], int]:
        """The keys that serve the `full` layers, and how many of those are of whole chunks."""
        chunks = length // self.chain.chunk_tokens if full else 0
        which = self.shard + label("layers", full)  # larger windows wrap later
        whole = self.chain.keys(CHUNK, self.shard, 0, chunks)
        held = self.stack.leading(whole)
        return whole[:held] + self.chain.keys(PART, which, held, chunks), held

    def _last_keys(self, length: int) -> list[bytes]:
        chunk = length // self.chain.chunk_tokens
        key = dict(self.chain.windows(self.shard, chunk))[length]
        return [*self.chain.keys(MARK, self.shard, chunk, chunk + 1), key]

    def lengths(self, above: int, end: int) -> Iterator[int]:
        """Those in `(above, end]` that have a window, longest first."""
        first, last = above // self.chain.chunk_tokens, end // self.chain.chunk_tokens
        marks = self.chain.keys(MARK, self.shard, first, last + 1) if above < end else []
        for chunk, marked in reversed(list(enumerate(self.stack.holds(marks), first))):
            if marked:
                keys = {n: k for n, k in self.chain.windows(self.shard, chunk) if above < n <= end}
                held = zip(keys, self.stack.holds(list(keys.values())), strict=True)
                yield from reversed([length for length, there in held if there])

    def is_complete(self, length: int) -> bool:
        """Whether the parts that its window needs are there too."""
        if not (opened := self._open(length)):
            return False
        keys, _ = self._parts(length, _full_layers(opened[1].attributes.metadata["starts"]))
        return self.stack.leading(keys) == len(keys)

    def _open(self, length: int) -> tuple[list[Found], Layout] | None:
        found = self.stack.fetch(self._last_keys(length))
        if len(found) < 2:
            return None
        try:
            return found, self._window_in(length, found[1].entry).header.layout
        except DamagedDataError as error:
            self.stack.discard(found[1], error)
            return None

    def _window_in(self, length: int, entry: Entry) -> Container:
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

    def restore(self, length: int, device: str) -> tuple[KVCache, list[Found]] | None:
        import torch

        if not (opened := self._open(length)):
            return None
        (last, layout), span = opened, self.chain.chunk_tokens
        starts = layout.attributes.metadata["starts"]
        full = _full_layers(starts)
        keys, whole = self._parts(length, full)
        found = self.stack.fetch(keys)
        if len(found) < len(keys):
            return None
        expected = signature_of(layout, full)
        for chunk, each in enumerate(found):
            if stored := each.entry.container:  # `decode_leading` discards one that has none
                if signature_of(stored.header.layout, full if chunk < whole else None) != expected:
                    self.stack.suspect(each.key)
                    _log.warning("a window differs from chunk %d in shape, dtype or scale", chunk)
                    return None

        def decode(data: Any, layers: list[int] | None = None) -> KVCache:
            return codec.decompress(
                data,
                device=device,
                layers=layers,
                profile=self.options.profile,
                verify=False,
                threads=self.options.threads,
            )

        positions, pieces = range(0, length, span), []
        for first, end, layers in ((0, whole, full), (whole, len(keys), None)):
            if run := found[first:end]:
                decode_run = partial(decode, layers=layers)
                pieces.append(decode_leading(self.stack, run, positions[first:], decode_run))
                if len(run) < end - first:
                    return None

        def joined(array: ArrayLayout) -> Any:
            if array.layer not in full:
                return rest.array(array)
            within = array._replace(layer=full.index(array.layer))
            shape = (*array.shape[:-2], -1, array.dim)  # with or without a batch axis
            earlier = [piece.array(within).view(shape) for piece in pieces if piece]
            with torch.autocast(torch.device(device).type, enabled=False):  # it refuses some types
                return torch.cat([*earlier, rest.array(array)], -2)

        try:
            rest = decode(last[1].entry.container)
        except KVCodecError:
            if fault := last[1].entry.decoding_fault():
                self.stack.discard(last[1], fault)
                return None
            raise
        cache = KVCache.assemble(layout, joined)
        cache.start, cache.metadata = list(starts), cache.metadata["metadata"]
        return cache, found + last

"""Lists the entries that make a cache with layer groups, or with a tail, a hit.

hits.py explains their kinds.
"""

from functools import partial

from kvcodec.coding.options import CodingOptions
from kvcodec.store.cutting import Chunker
from kvcodec.store.entry import Entry
from kvcodec.store.groups import Groups
from kvcodec.store.hits import Survey, description_key, firsts_in, states_in, stretch_in
from kvcodec.store.keys import CHUNK, EDGE, PART, STATE, TAIL, TAIL_MARK, Chain
from kvcodec.store.loading import chunk_in, signature_of
from kvcodec.store.saving import Inventory, Needed, encode_mark
from kvcodec.store.writing import TierWriter


class Needs:
    """What one `put` should leave in the store.

    Args:
        tail: whether to keep the tokens after the last whole chunk, even if a hit could end there.
    """

    def __init__(
        self,
        writer: TierWriter,
        options: CodingOptions,
        chain: Chain,
        shard: bytes,
        chunker: Chunker,
        groups: Groups,
        *,
        tail: bool,
    ) -> None:
        self._writer, self._chain, self._shard = writer, chain, shard
        self._chunker, self._groups, self._size = chunker, groups, chain.chunk_tokens
        self._boundary = chain.chunks * self._size
        slid = zip(
            chunker.firsts, groups.firsts_needed(self._boundary), groups.windows, strict=True
        )
        has_slid_past = any(window and first > needed for first, needed, window in slid)
        self._keeps_tail = tail or has_slid_past or bool(chunker.cache.states)
        self._signature = signature_of(chunker.layout)
        self._part_signature = signature_of(
            chunker.layout, None if options.profile else groups.full_layers
        )
        # No entry can be made of earlier positions, since it would lack a layer without a window.
        full_firsts = (chunker.firsts[layer] for layer in groups.full_layers)
        self._first = max(chunker.first_exact_row if groups.rows else 0, 0, *full_firsts)

    def inventory(self) -> Inventory:
        """Checks the entries, and removes those that must be replaced."""
        chain = self._chain
        # The first attempt may find damage in an entry that this cache is too short to make again.
        # The second then lists the smaller entry that it can make.
        for _ in range(2):
            chunks = range(chain.chunks)
            survey = Survey(self._writer.stack, chain, self._shard, self._groups, chunks)
            needed = [self._description(), *self._chunks(survey), *self._end(survey)]
            inventory = Inventory(self._writer, needed, self._chunker.prefix_bytes)
            if all(each.encode or each.key not in inventory.absent for each in needed):
                break
        return inventory

    def _description(self) -> Needed:
        def is_same(entry: Entry) -> bool:
            stored = Groups.described_by(entry, self._size)
            self._groups.require_may_replace(stored)
            return stored == self._groups

        key = description_key(self._chain, self._shard)
        return Needed(key, self._groups.entries, suffices=is_same)

    def _chunks(self, survey: Survey) -> list[Needed]:
        """Lists for each chunk the fullest entry that is stored or can be made."""
        size, chunker, full = self._size, self._chunker, self._groups.full_layers
        starts = {key: n * size for keys in survey.keys.values() for n, key in enumerate(keys)}
        wholes, parts = (chunker.chunk_encoder(starts, layers) for layers in (None, full))
        needed = []
        for chunk in range(self._chain.chunks):
            start, end = chunk * size, (chunk + 1) * size
            made, opener = (
                self._kind_that_can_be_made(start, end),
                partial(chunk_in, start=start, tokens=size),
            )
            kinds = (
                kind for kind in (CHUNK, EDGE, PART) if kind == made or survey.has(kind, chunk)
            )
            if (kind := next(kinds, None)) is None:
                continue
            key = survey.keys[kind][chunk]
            if kind == EDGE:
                needed.append(self._stretch(key, start, end, can_be_made=made == EDGE))
            elif kind == PART:
                needed.append(Needed(key, parts if made else None, opener, self._part_signature))
            else:
                needed.append(
                    Needed(key, wholes if made == CHUNK else None, opener, self._signature)
                )
        return needed

    def _kind_that_can_be_made(self, start: int, end: int) -> bytes | None:
        if start < self._first:
            return None
        pairs = zip(self._chunker.firsts, self._groups.windows, strict=True)
        sliding = [first for first, window in pairs if window]
        if max(sliding, default=0) <= start:
            return CHUNK
        if min(sliding) < end:
            return EDGE
        return PART if self._groups.full_layers else None

    def _stretch(self, key: bytes, start: int, end: int, *, can_be_made: bool) -> Needed:
        """Describes an edge or a tail. A stored one is replaced if this cache has earlier rows."""
        boundary, layers = start - start % self._size, len(self._groups.windows)
        opener = partial(stretch_in, layers=layers, boundary=boundary, end=end)
        if not can_be_made:
            return Needed(key, None, opener, self._signature)

        def has_as_much(entry: Entry) -> bool:
            pairs = zip(
                firsts_in(opener(entry)), self._chunker.firsts_within(start, end), strict=True
            )
            return all(stored <= own for stored, own in pairs)

        encode = partial(self._chunker.encode_stretch, start, end)
        return Needed(key, encode, opener, self._signature, has_as_much)

    def _end(self, survey: Survey) -> list[Needed]:
        """Lists what going on from the cache's very end takes beside the chunks."""
        chain, length, needed = self._chain, self._chain.tokens, []
        if self._keeps_tail and length > self._boundary:
            (mark,) = chain.keys(TAIL_MARK, survey.shard, chain.chunks, chain.chunks + 1)
            needed = [Needed(mark, encode_mark), *self._tails(survey)]
        if self._chunker.cache.states and length:
            key = chain.keys_by_length(STATE, survey.shard, chain.chunks)[length]
            needed.append(
                Needed(key, self._chunker.encode_states, partial(states_in, length=length))
            )
        return needed

    def _tails(self, survey: Survey) -> list[Needed]:
        """Adds only the tokens after the longest stored tail, which are not yet in any."""
        chain, length = self._chain, self._chain.tokens
        tails, needed = (
            survey.stored_lengths(TAIL, chain.chunks),
            self._groups.firsts_needed(length),
        )
        chains = (survey.tail_ending(end, tails, needed) for end in reversed(tails))
        earlier = next(filter(None, chains), [])
        stored = [
            self._stretch(each.key, each.start, each.end, can_be_made=False) for each in earlier
        ]
        start = earlier[-1].end if earlier else self._boundary
        if start == length or start < self._first:
            return stored
        key = chain.keys_by_length(TAIL, survey.shard, chain.chunks)[length]
        # One that is stored under this key begins after a tail that is gone.
        new = self._stretch(key, start, length, can_be_made=True)
        return [*stored, new._replace(suffices=lambda _: length not in tails)]

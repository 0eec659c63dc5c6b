"""Finds the longest length that every layer group can serve, and the entries that serve it.

Take chunks of 256 tokens, a window of 300, and a prompt that was put when its 1,100 tokens had
wrapped. A hit of 1,100 needs the sliding layers from position 801 on, and has these stretches:

    positions    entry   holds
    0 to 768     parts   the layers without a window
    768 to 1024  edge    those too, and the sliding layers from position 801 on
    1024 to 1100 tail    all layers

A whole chunk can stand in for a part or an edge. With states, a hit also needs the state entry of
its very length. docs/formats/store.md has the keys.
"""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import compress
from typing import NamedTuple

from kvcodec.container import Container
from kvcodec.errors import DamagedDataError, damaged
from kvcodec.layout import STATES
from kvcodec.runtime.arithmetic import ceil_div
from kvcodec.store.entry import Entry
from kvcodec.store.groups import Groups
from kvcodec.store.keys import CHUNK, DESCRIPTION, EDGE, PART, STATE, TAIL, TAIL_MARK, Chain, label
from kvcodec.store.stack import TierStack
from kvcodec.store.waves import WAVE_CHUNKS, asks_in_waves


class Stretch(NamedTuple):
    """An entry with keys and values, for positions `[start, end)`.

    Attributes:
        kind: CHUNK, PART, EDGE or TAIL.
        firsts: where each layer's rows begin, if the entry had to be read to learn that.
    """

    kind: bytes
    key: bytes
    start: int
    end: int
    firsts: list[int] | None = None


class Hit(NamedTuple):
    """The entries that make a cache of `length` tokens. Its last stretch may reach further."""

    length: int
    stretches: list[Stretch]
    mark: bytes | None  # the key of the mark that led to it
    state: bytes | None


def description_key(chain: Chain, shard: bytes) -> bytes:
    return chain.keys(DESCRIPTION, shard, 0, 1)[0]


def stored_groups(stack: TierStack, chain: Chain, shard: bytes) -> Groups | None:
    """Reads the description of the layer groups. Returns None if no tier can give it."""
    for fetched in stack.fetch([description_key(chain, shard)]):
        try:
            return Groups.described_by(fetched.entry, chain.chunk_tokens)
        except DamagedDataError as error:
            stack.discard(fetched, error)
    return None


def stretch_in(entry: Entry, layers: int, boundary: int, end: int) -> Container:
    """Returns the .kvc of an edge or a tail, which lies within `[boundary, end)` and ends there."""
    if stored := entry.container:
        layout = stored.header.layout
        match layout.attributes.metadata:
            case {"starts": list(firsts), "metadata": dict()} if (
                len(firsts) == len(layout.keys) == layers
                and all(type(first) is int for first in firsts)
                and boundary <= layout.start <= min(firsts) < end
                and all(array.start <= firsts[array.layer] <= end for array in layout.arrays)
                and set(layout.ends) == {end}
            ):
                return stored
    raise damaged("it holds other positions than its key stands for")


def firsts_in(stored: Container) -> list[int]:
    """Returns where each layer's rows begin in an edge or a tail. A profile has padded them."""
    return stored.header.layout.attributes.metadata["starts"]


def states_in(entry: Entry, length: int) -> Container:
    if stored := entry.container:
        layout, kinds = stored.header.layout, {array.kind for array in stored.header.exact}
        if (layout.start, layout.tokens, kinds) == (length, 0, {STATES}):
            return stored
    raise damaged("it is not the states that its key stands for")


class Survey:
    """What the tiers hold of one prefix and shard, for chunks `[first, end)`, asked for once.

    It asks when it first needs to know: for all chunks, or of object storage for a wave of them.

    Args:
        shard: the store's own, which the `groups` may add to.
        failed: keys that are to count as absent.
    """

    def __init__(
        self,
        stack: TierStack,
        chain: Chain,
        shard: bytes,
        groups: Groups,
        chunks: range,
        failed: frozenset[bytes] = frozenset(),
    ) -> None:
        self._stack, self._chain, self._groups = stack, chain, groups
        self.shard, self._size, self._chunks = groups.shard(shard), chain.chunk_tokens, chunks
        self._read: dict[bytes, Stretch | None] = {}
        self.keys = {CHUNK: chain.keys(CHUNK, self.shard, 0, chunks.stop)}
        if any(groups.windows):
            part_shard = self.shard + label("layers", groups.full_layers)
            self.keys[PART] = chain.keys(PART, part_shard, 0, chunks.stop)
            self.keys[EDGE] = chain.keys(EDGE, self.shard, 0, chunks.stop)
        self._in_waves = asks_in_waves(stack)
        self._wave_chunks = WAVE_CHUNKS if self._in_waves else max(len(chunks), 1)
        self._is_held: dict[bytes, bool] = dict.fromkeys(failed, False)

    def has(self, kind: bytes, chunk: int) -> bool:
        keys = self.keys.get(kind, [])
        if chunk not in self._chunks or chunk >= len(keys):
            return False
        if keys[chunk] not in self._is_held:
            wave = [n for n in self._wave_of(chunk) if n < len(keys)]
            held = self._holding([self.keys[CHUNK][n] for n in wave])
            if kind != CHUNK:  # A whole chunk stands in for the others.
                lacking = [n for n in wave if n == chunk or self.keys[CHUNK][n] not in held]
                self._holding([self.keys[k][n] for n in lacking for k in (PART, EDGE)])
        return self._is_held[keys[chunk]]

    def _wave_of(self, chunk: int) -> range:
        first = chunk - (chunk - self._chunks.start) % self._wave_chunks
        return range(first, min(first + self._wave_chunks, self._chunks.stop))

    def any_entry(self, chunk: int) -> bytes | None:
        """Returns the kind of an entry that has this chunk of the layers without a window."""
        return next((kind for kind in (CHUNK, PART, EDGE) if self.has(kind, chunk)), None)

    @cached_property
    def reach(self) -> int:
        """The number of the first chunk that no entry has."""
        return next((n for n in self._chunks if not self.any_entry(n)), self._chunks.stop)

    def best(self, start: int, end: int) -> Hit | None:
        """Returns the longest hit whose length is in `(start, end]`."""
        if self._in_waves:  # Asking for these together saves a short prompt a round trip.
            wave = self._wave_of(self._chunks.start)
            self._holding([*self.keys[CHUNK][wave.start : wave.stop], *self._end_keys(wave)])
        last = (
            min(self.reach + 1, self._chunks.stop)
            if self._groups.full_layers
            else self._chunks.stop
        )
        for chunk, mark, is_marked in self._marks_before(last):
            tails = self.stored_lengths(TAIL, chunk) if is_marked else {}
            for length, state in self._lengths_in(chunk, tails, end, is_marked=is_marked):
                if start < length and (stretches := self._serving(length, start, tails)):
                    is_inside = stretches[-1].kind == TAIL or (state and length % self._size)
                    return Hit(length, stretches, mark if is_inside else None, state)
        return None

    def _end_keys(self, chunks: range) -> list[bytes]:
        """Returns the keys of the chunks' marks, and of the states at their ends."""
        kinds = [TAIL_MARK] if self._chain.ids is not None else []
        kinds += [STATE] if self._groups.has_states else []
        span = (self.shard, chunks.start, chunks.stop)
        return [key for kind in kinds for key in self._chain.keys(kind, *span)]

    def _marks_before(self, last: int) -> Iterator[tuple[int, bytes, bool]]:
        """Yields the chunks backwards, each with its mark's key and whether that is held."""
        for first in reversed(range(self._chunks.start, last, self._wave_chunks)):
            chunks = range(first, min(first + self._wave_chunks, last))
            held = self._holding(self._end_keys(chunks))
            marks = self._chain.keys(TAIL_MARK, self.shard, chunks.start, chunks.stop)
            for chunk, mark in reversed(list(zip(chunks, marks, strict=True))):
                yield chunk, mark, mark in held

    def stored_lengths(self, kind: bytes, chunk: int) -> dict[int, bytes]:
        """Returns the keys of the tails or states that end inside a chunk, by rising length."""
        keys = self._chain.keys_by_length(kind, self.shard, chunk)
        del keys[chunk * self._size]
        held = self._holding(list(keys.values()))
        return {length: key for length, key in keys.items() if key in held}

    def _lengths_in(
        self, chunk: int, tails: dict[int, bytes], end: int, *, is_marked: bool
    ) -> Iterator[tuple[int, bytes | None]]:
        """Yields where in a chunk a hit might end, longest first, and the state's key there."""
        first, last = chunk * self._size, (chunk + 1) * self._size
        if self._groups.has_states:
            states = self.stored_lengths(STATE, chunk) if is_marked else {}
            for key in self._chain.keys(STATE, self.shard, chunk, chunk + 1):
                states |= {last: key} if self._holding([key]) else {}
            yield from (each for each in reversed(states.items()) if each[0] <= end)
            return
        step = math.lcm(*(array.tokens_per_row(self._size) for array in self._groups.rows))
        ends = [*tails, last] if self.any_entry(chunk) else list(tails)
        lengths = sorted({min(each, end) // step * step for each in ends}, reverse=True)
        yield from ((length, None) for length in lengths if length > first)

    def _serving(self, length: int, start: int, tails: dict[int, bytes]) -> list[Stretch]:
        """Returns the stretches for positions `[start, length)`, or none if one is missing."""
        needed = [max(first, start) for first in self._groups.firsts_needed(length)]
        last = ceil_div(length, self._size) - 1
        if whole := self._chunk_serving(last, needed):
            stretches = [whole]
        else:
            longer = (self.tail_ending(end, tails, needed) for end in tails if end >= length)
            stretches = [each for each in next(filter(None, longer), []) if each.start < length]
        if not stretches:
            return []
        earlier = []
        for chunk in reversed(range(min(needed) // self._size, last)):  # A window fails soonest.
            if not (stretch := self._chunk_serving(chunk, needed)):
                return []
            earlier.append(stretch)
        return earlier[::-1] + stretches

    def _chunk_serving(self, chunk: int, needed: list[int]) -> Stretch | None:
        """Returns an entry that has this chunk of each layer, from the `needed` position on."""
        start, end = chunk * self._size, (chunk + 1) * self._size
        if self.has(CHUNK, chunk):
            return Stretch(CHUNK, self.keys[CHUNK][chunk], start, end)
        if self.has(PART, chunk) and min(compress(needed, self._groups.windows)) >= end:
            return Stretch(PART, self.keys[PART][chunk], start, end)
        if self.has(EDGE, chunk) and (edge := self._opened(EDGE, self.keys[EDGE][chunk], end)):
            edge = edge._replace(start=start)
            return edge if covers(edge, needed) else None
        return None

    def tail_ending(self, end: int, tails: dict[int, bytes], needed: list[int]) -> list[Stretch]:
        """Returns the tails from the last chunk's end to `end`, or none if one is missing.

        Each tail begins where an earlier one ends, so that no token is in two of them.
        """
        stretches: list[Stretch] = []
        while end % self._size and end > min(needed):
            tail = self._opened(TAIL, tails[end], end) if end in tails else None
            if not tail or not covers(tail, needed):
                return []
            stretches.insert(0, tail)
            end = tail.start
        return stretches

    def _opened(self, kind: bytes, key: bytes, end: int) -> Stretch | None:
        """Reads an edge or a tail, since its key does not tell where its layers begin."""
        if key not in self._read:
            self._read[key], boundary = None, (end - 1) // self._size * self._size
            for fetched in self._stack.fetch([key]):
                try:
                    stored = stretch_in(fetched.entry, len(self._groups.windows), boundary, end)
                    firsts = firsts_in(stored)
                    self._read[key] = Stretch(kind, key, min(firsts), end, firsts)
                except DamagedDataError as error:
                    self._stack.discard(fetched, error)
        return self._read[key]

    def _holding(self, keys: Sequence[bytes]) -> set[bytes]:
        if unasked := [key for key in keys if key not in self._is_held]:
            self._is_held.update(zip(unasked, self._stack.holds(unasked), strict=True))
        return {key for key in keys if self._is_held[key]}


def covers(stretch: Stretch, needed: list[int]) -> bool:
    """Tells whether a stretch has all of its positions that each layer needs."""
    assert stretch.firsts is not None
    pairs = zip(stretch.firsts, needed, strict=True)
    return all(first <= max(need, stretch.start) for first, need in pairs)

"""Looks up and loads one prefix, by whichever kinds of entry the store has of it."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, TypeVar

from kvcodec.coding.options import CodingOptions
from kvcodec.runtime.arithmetic import ceil_div
from kvcodec.store import loading
from kvcodec.store.groups import Groups
from kvcodec.store.hits import Hit, Survey, description_key, stored_groups
from kvcodec.store.keys import CHUNK, Chain
from kvcodec.store.loading import Fill, NewTensors, Restored, decode_leading
from kvcodec.store.restoring import CallersTensors, NewCache, Receiver, Restoring
from kvcodec.store.sources import Sources
from kvcodec.store.tiers.protocol import PrefixUse
from kvcodec.store.waves import held_nearer, holds_until_gap
from kvcodec.store.windows import Windows
from kvcodec.store.writing import TierWriter

R = TypeVar("R", bound=Receiver)


class _Found(NamedTuple):
    """What the first question to the tiers tells of one shard."""

    shard: bytes
    groups: Groups | None  # None if only whole chunks of all tokens are to be found
    chunks: int  # where the first of those is missing


@dataclass
class PrefixReader:
    """Serves one call about positions `[start, end)` of the prefix whose keys are `chain`.

    Attributes:
        sources: where the entries that a load has decoded came from.
        expected: the position that the load set out to reach.
    """

    writer: TierWriter
    options: CodingOptions
    gpu_bytes: int
    chain: Chain
    start: int
    end: int
    sources: Sources = field(default_factory=Sources, init=False)
    expected: int = field(default=0, init=False)
    _hit: Hit | None = field(default=None, init=False)  # the last that a look-up found in groups

    def __post_init__(self) -> None:
        self.writer = self.writer.noting(self.sources)

    @property
    def _chunks(self) -> range:
        size = self.chain.chunk_tokens
        return range(self.start // size, ceil_div(self.end, size))

    def lookup(self, shards: Sequence[bytes]) -> int:
        """Returns the longest length that all the shards can serve."""
        longest, stored = [self._longest(each) for each in self._find(shards)], self.end
        # A shard with states may be unable to serve the shorter length of another.
        while len(lengths := {within(stored) for within in longest}) > 1:
            stored = min(lengths)
        (stored,) = lengths
        first, *others = windows = [self._windows(shard) for shard in shards]
        for length in first.lengths(stored, self.end):
            everywhere = all(length in w.lengths(length - 1, length) for w in others)
            if everywhere and all(w.is_complete(length) for w in windows):
                return length
        return stored

    def locate(self, shard: bytes) -> Sources:
        """Looks up one shard, and tells which tiers would give its hit."""
        length, size = self.lookup([shard]), self.chain.chunk_tokens
        if self._hit:
            ends = {min(each.end, length): each.key for each in self._hit.stretches}
        else:
            keys = self.chain.keys(CHUNK, shard, 0, ceil_div(length, size))
            ends = {min((number + 1) * size, length): key for number, key in enumerate(keys)}
        if length:  # An undeclared window's entry counts for the last tier.
            ends.setdefault(length, description_key(self.chain, shard))
        return Sources(dict(zip(ends, self.writer.stack.tiers_of([*ends.values()]), strict=True)))

    def branch_point(self, shard: bytes) -> int:
        ((_, groups, chunks),) = self._find([shard])
        if groups:
            chunks = self._survey(shard, groups).reach
        return min(chunks, self.end // self.chain.chunk_tokens) * self.chain.chunk_tokens

    def get(self, shard: bytes, device: str) -> tuple[Restored | None, int]:
        """Returns the longest hit in new tensors, and its length."""
        ((_, groups, chunks),), cache, reached = self._find([shard]), None, 0
        if groups is None:
            tensors = NewTensors(device, self.options, self.gpu_bytes)
            cache = tensors.first(reached := self._load_chunks(shard, chunks, device, tensors.fill))
        else:
            new = partial(NewCache, groups, chunk_tokens=self.chain.chunk_tokens, device=device)
            if done := self._load_groups(shard, groups, new):
                restoring, receiver = done
                if not (restoring.metadata or groups.full_layers):  # No window reaches position 0.
                    restoring.metadata = self._metadata(groups.shard(shard))
                cache, reached = (
                    receiver.cache(restoring.last, restoring.metadata),
                    restoring.length,
                )
        windows = self._windows(shard)
        for length in windows.lengths(reached, self.end):
            if restored := windows.restore(length, device):
                return restored, length
        return cache, reached

    def get_into(self, shard: bytes, tensors: CallersTensors) -> int:
        """Restores the longest hit into the caller's tensors. Returns the position reached."""
        ((_, groups, chunks),) = self._find([shard])
        if groups:
            tensors.check(groups)
            done = self._load_groups(shard, groups.as_asked(tensors.windows), lambda _: tensors)
            return done[0].length if done else self.start
        if tensors.wants_exact:  # Plain chunks would leave those unfilled.
            return self.start
        fill = partial(tensors.destinations.fill, options=self.options, gpu_bytes=self.gpu_bytes)
        return self._load_chunks(shard, chunks, tensors.device, fill)

    def _find(self, shards: Sequence[bytes]) -> list[_Found]:
        """Asks for the descriptions and plain chunks together, which is one trip to a server."""
        stack, chain, chunks = self.writer.stack, self.chain, self._chunks
        runs = [chain.keys(CHUNK, shard, chunks.start, chunks.stop) for shard in shards]
        descriptions = [description_key(chain, shard) for shard in shards]
        # A description could only add a tail to a hit that has all the whole chunks.
        near = held_nearer(stack, runs, descriptions) if chunks.stop <= chain.chunks else None
        counts, described = near or holds_until_gap(stack, runs, descriptions)
        found = []
        for shard, count, is_described in zip(shards, counts, described, strict=True):
            groups = stored_groups(stack, chain, shard) if is_described else None
            found.append(_Found(shard, groups, chunks.start + count))
        return found

    def _longest(self, found: _Found) -> Callable[[int], int]:
        """Returns what gives one shard's longest hit of at most some length."""
        if found.groups is None:
            return partial(min, found.chunks * self.chain.chunk_tokens)
        survey = self._survey(found.shard, found.groups)

        def longest(end: int) -> int:
            self._hit = survey.best(0, end)
            return self._hit.length if self._hit else 0

        return longest

    def _survey(
        self, shard: bytes, groups: Groups, failed: frozenset[bytes] = frozenset()
    ) -> Survey:
        return Survey(self.writer.stack, self.chain, shard, groups, self._chunks, failed)

    def _metadata(self, shard: bytes) -> dict[str, Any]:
        """Returns the metadata in the first chunk, if that is stored."""
        for fetched in self.writer.stack.fetch(self.chain.keys(CHUNK, shard, 0, 1)):
            if stored := fetched.entry.container:
                return stored.header.layout.attributes.metadata
        return {}

    def _windows(self, shard: bytes) -> Windows:
        return Windows(self.writer, self.options, self.chain, shard)

    def _load_chunks(self, shard: bytes, chunks: int, device: str, fill: Fill) -> int:
        """Has plain chunks decoded as they arrive, up to number `chunks` or the first that fails.

        Returns the position that was reached.
        """
        stack, size, first = self.writer.stack, self.chain.chunk_tokens, self._chunks.start
        if self.start == self.end or chunks == first:
            return self.start
        if device != "cpu":
            stack.pool.pin(device)
        keys, done, last = self.chain.keys(CHUNK, shard, 0, chunks), first, None
        use, gpu_bytes = PrefixUse(keys), None if device == "cpu" else self.gpu_bytes
        self.expected = min(self.end, len(keys) * size)
        decode = partial(fill, start=self.start, end=self.expected)
        with contextlib.closing(stack.fetch(keys[first:])) as fetched:
            for group in loading.groups(fetched, first, self.options, gpu_bytes):
                count = len(group)
                decode_leading(stack, group, done * size, size, decode, after=last)
                self.writer.record_hits(group, use)  # Those that cannot serve have been dropped.
                done += len(group)
                if len(group) < count:
                    break
                last = group[-1].entry.container
                group.clear()  # The next reads can have its buffers.
        if done > first:
            self.writer.refresh(use, keys[first:done], verified={})
        return max(min(done * size, self.end), self.start)

    def _load_groups(
        self, shard: bytes, groups: Groups, receiver_for: Callable[[int], R]
    ) -> tuple[Restoring, R] | None:
        """Restores the longest hit. If an entry fails, it tries the longest hit without it."""
        failed: frozenset[bytes] = frozenset()
        size, description = self.chain.chunk_tokens, description_key(self.chain, shard)
        while hit := (survey := self._survey(shard, groups, failed)).best(self.start, self.end):
            own = [*(each.key for each in hit.stretches), *filter(None, (hit.mark, hit.state))]
            # The caller has the chunks before `start`, but a later load will need them again.
            use = PrefixUse([description, *survey.keys[CHUNK][: self._chunks.start], *own])
            receiver, self.expected = receiver_for(hit.length), max(self.expected, hit.length)
            given = (self.options, self.gpu_bytes, groups, size, hit, self.start, receiver)
            restoring = Restoring(self.writer, *given)
            if (key := restoring.run(use)) is None:
                if (
                    len(self.writer.stack.tiers) > 1
                ):  # The other entries were promoted as they came.
                    for fetched in self.writer.stack.fetch(
                        [description, *filter(None, [hit.mark])]
                    ):
                        self.writer.promote(fetched, use)
                self.writer.refresh(use, [description, *own], verified={})
                return restoring, receiver
            self.writer.stack.suspects.remember(key)
            failed |= {key}
        return None

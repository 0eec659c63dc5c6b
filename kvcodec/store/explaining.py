"""Finds out why a prefix misses, or hits only in part."""

import contextlib
import math
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Literal, TypeAlias

from kvcodec.coding.options import CodingOptions
from kvcodec.errors import KVCodecError
from kvcodec.store.entry import label_in
from kvcodec.store.groups import Groups
from kvcodec.store.hits import Survey, description_key, stored_groups
from kvcodec.store.keys import STATE, TAIL, WINDOW, Chain, Method
from kvcodec.store.labels import Model
from kvcodec.store.reading import PrefixReader
from kvcodec.store.stack import TierStack
from kvcodec.store.tiers.protocol import SharedTier, batches

Reason: TypeAlias = Literal[
    "hit",
    "too short",
    "never stored",
    "evicted",
    "bypassed",
    "another setting",
    "another profile",
    "damaged",
    "unreachable",
    "no state",
]
# Keys are random, so a tier's first entries are a fair sample. One of this size all but surely has
# every setting that 0.2% of the entries have.
_SAMPLE_ENTRIES, _SAMPLE_BATCH = 4096, 128
_RESAMPLE_SECONDS = 300
_MAX_METHODS = 64  # Each costs a look-up.


@dataclass(frozen=True)
class Explanation:
    """Why a prompt hits as far as it does.

    Attributes:
        reason: "hit" if the store has all its whole chunks, and otherwise why the hit ends.
        tokens: the length of the hit.
        detail: the same in a sentence, with what could be done about it.
    """

    reason: Reason
    tokens: int
    detail: str

    def __str__(self) -> str:
        return f"{self.reason}: {self.detail}"

    def to_dict(self) -> dict[str, str | int]:
        return asdict(self)


class Explainer:
    """Explains the misses of one store object, whose own entries are made by `method`.

    Attributes:
        groups: those of the latest cache that was put, which stand in for an evicted description.
    """

    def __init__(
        self, stack: TierStack, namespace: object, shard: bytes, model: Model, method: Method
    ) -> None:
        self._stack, self._namespace, self._shard = stack, namespace, shard
        self._model, self._method = model, method
        # Entries without a label can only be found by trying what they most likely have.
        usual = (CodingOptions(), CodingOptions(lossless=True))
        self._methods = {Method.of(options, method.chunk_tokens) for options in usual}
        self.groups = Groups(windows=(None,), has_states=False, rows=())
        self._has_seen_all, self._next_sample = False, -math.inf

    def explain(self, reader: PrefixReader) -> Explanation:
        """Explains the look-up that `reader` stands for."""
        stack, chain, size = self._stack, reader.chain, self._method.chunk_tokens
        hit = reader.lookup([self._shard])
        wanted = min(chain.chunks * size, reader.end)
        if hit and hit >= wanted:
            return Explanation("hit", hit, f"the store has {hit:,} of the {chain.tokens:,} tokens")
        rest = f"the chunk at token {hit:,}"
        if down := self._unreachable(chain):
            return Explanation("unreachable", hit, f"{down} does not answer, and may have {rest}")

        groups = stored_groups(stack, chain, self._shard) or self.groups
        survey = Survey(stack, chain, self._shard, groups, range(chain.chunks))
        keys = list(self._keys_after(hit, chain, survey, groups))
        absent = [key for key, there in zip(keys, stack.holds(keys), strict=True) if not there]
        if not stack.suspects.isdisjoint(absent):
            return Explanation("damaged", hit, f"{rest} failed to load; the next save replaces it")
        if stack.stored.among(absent):
            return Explanation("evicted", hit, f"{rest} was stored, but is evicted or removed")
        if stack.offered.among(absent):
            detail = f"{rest} was put, but its save was dropped or is still under way"
            return Explanation("never stored", hit, detail)
        if groups.full_layers and any(map(survey.any_entry, range(survey.reach, chain.chunks))):
            return Explanation("evicted", hit, f"{rest} is gone, although later ones are stored")
        if (reach := min(survey.reach * size, wanted)) > hit:
            kind = "state" if groups.has_states else "sliding window"
            detail = f"{reach:,} tokens are stored, but no {kind} to go on from after {hit:,}"
            return Explanation("no state", hit, detail)
        return self._under_another_method(reader, hit) or self._nothing_stored(hit, wanted)

    def _unreachable(self, chain: Chain) -> str:
        keys = [description_key(chain, self._shard)]
        down = [t for t in self._stack.tiers if t.call(partial(t.tier.holds, keys)) is None]
        return " and ".join(each.tier.name for each in down)

    def _keys_after(
        self, hit: int, chain: Chain, survey: Survey, groups: Groups
    ) -> Iterator[bytes]:
        """Yields the keys of all entries that could make the hit longer."""
        first = hit // chain.chunk_tokens
        for keys in survey.keys.values():
            yield from keys[first:]
        # A key for each token is too much to ask the tiers for, so only the known ones count.
        kinds = {TAIL: survey.shard, WINDOW: self._shard}
        kinds |= {STATE: survey.shard} if groups.has_states else {}
        by_length = [
            key
            for kind, shard in kinds.items()
            for chunk in range(first, chain.chunks + 1)
            for length, key in chain.keys_by_length(kind, shard, chunk).items()
            if length > hit
        ]
        yield from self._stack.stored.among(by_length)
        # All of a salt's prompts share the description, so it counts only if it alone is missing.
        if survey.reach * chain.chunk_tokens > hit:
            yield from self._stack.stored.among([description_key(chain, self._shard)])

    def _under_another_method(self, reader: PrefixReader, hit: int) -> Explanation | None:
        own, hits = self._method, {}
        for method in self._other_methods():
            if chain := reader.chain.under(method.root(self._namespace), method.chunk_tokens):
                hits[method] = replace(reader, chain=chain).lookup([self._shard])
        other = max(hits, key=hits.__getitem__, default=None)
        if other is None or hits[other] <= hit:
            return None
        detail = f"{hits[other]:,} tokens are stored with {other}, but this store has {own}"
        is_profile = other.profile != own.profile
        return Explanation("another profile" if is_profile else "another setting", hit, detail)

    def _other_methods(self) -> list[Method]:
        """Returns those that the model's entries have. A large store is only sampled, at times."""
        if time.monotonic() >= self._next_sample:
            self._has_seen_all = True
            for each in self._stack.tiers:
                if isinstance(each.tier, SharedTier):
                    try:
                        self._has_seen_all &= self._sample(each.tier)
                    except OSError:  # A tier that cannot be listed is not down for loads.
                        self._has_seen_all = False
            if not self._has_seen_all:
                self._next_sample = time.monotonic() + _RESAMPLE_SECONDS
        return sorted(self._methods.copy() - {self._method}, key=str)

    def _sample(self, tier: SharedTier) -> bool:
        """Notes the methods in a tier's labels. Returns whether it has read them all."""
        deadline, count = time.monotonic() + self._stack.timeout, 0
        for keys in batches((each.key for each in tier.listing()), _SAMPLE_BATCH):
            if count >= _SAMPLE_ENTRIES or time.monotonic() > deadline:
                return False
            count += len(keys)
            for key, header in zip(keys, tier.headers(keys), strict=True):
                with contextlib.suppress(KVCodecError):
                    label = label_in(key, header or b"")
                    if label and label.model.id == self._model.id:
                        if len(self._methods) < _MAX_METHODS:
                            self._methods.add(label.method)
        return True

    def _nothing_stored(self, hit: int, wanted: int) -> Explanation:
        size = self._method.chunk_tokens
        if not wanted:
            detail = f"it fills no chunk of {size:,} tokens, and no tail of it is stored"
            return Explanation("too short", hit, detail)
        detail = (
            f"no tier has the chunk at token {hit:,} for this model and salt, nor has this store "
            "seen it since it was opened"
        )
        if not self._has_seen_all:
            detail += "; only a sample of the other settings was tried"
        return Explanation("never stored", hit, detail)

"""Cuts a cache into chunks, and writes those that a prefix needs in order to be whole."""

import contextlib
import copy
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from kvcodec.cache import KVCache, require_cache
from kvcodec.coding.options import CodingOptions
from kvcodec.container import Container
from kvcodec.errors import DamagedDataError, KVCodecError
from kvcodec.rope.layers import each_layer, of_layers
from kvcodec.runtime.arrays import Array, SlotMap
from kvcodec.store.entry import Entry, EntryHeader
from kvcodec.store.keys import Chain
from kvcodec.store.loading import Signature, chunk_in, flat_slots, signature_of
from kvcodec.store.stack import Fetched, TierStack
from kvcodec.store.tiers.protocol import PrefixUse, Tier

# A cache up to this size, uncompressed, has entries that even a server gives in milliseconds.
SMALL_CACHE_BYTES = 32 << 20


class Needed(NamedTuple):
    """One of the entries that must be stored for a cache to be a hit.

    Attributes:
        encode: makes the entry. It is None if the cache lacks the entry's rows.
        open: returns a stored entry's .kvc, and raises if that is not what the key stands for.
        signature: what that .kvc's signature should be. A mark has neither this nor `open`.
    """

    key: bytes
    encode: Callable[[], Entry] | None
    open: Callable[[Entry], Container] | None = None
    signature: Signature | None = None


class Chunker:
    """Cuts the cache that a `put` was given into chunks, and compresses them.

    It refuses a cache that is not a single sequence that ends where the `chain` does.
    """

    def __init__(
        self, cache: KVCache, slots: SlotMap | None, chain: Chain, options: CodingOptions
    ) -> None:
        self._slots = None if slots is None else flat_slots(slots)
        require_cache(cache)
        self.cache, self._size, self._options = cache, chain.chunk_tokens, options
        self.layout = cache.layout(None if self._slots is None else len(self._slots))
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

    def needed(self, keys: list[bytes], start: int, layers: list[int] | None) -> list[Needed]:
        """Describes the entry under each key, counting chunks from position 0.

        Those from position `start` on can be made from the cache, and hold the given `layers`, or
        all if that is None. Earlier ones can only be found, and hold all layers.
        """
        of_all, of_some, needed = signature_of(self.layout), signature_of(self.layout, layers), []
        for index, key in enumerate(keys):
            t0 = index * self._size
            opener = partial(chunk_in, start=t0, tokens=self._size)
            encode = partial(self._encode, key, t0, layers) if t0 >= start else None
            needed.append(Needed(key, encode, opener, of_some if encode else of_all))
        return needed

    def _encode(self, key: bytes, t0: int, layers: Sequence[int] | None) -> Entry:
        """Compresses the chunk that starts at `t0`. Only the first chunk takes the metadata."""
        cache, layers = self.cache, layers or range(len(self.cache.keys))
        starts = each_layer(cache.start, len(cache.keys))

        def rows(array: Array, layer: int) -> Array:  # Pages stay whole, since the slots pick rows.
            row = t0 - starts[layer]
            return array[..., row : row + self._size, :] if self._slots is None else array

        view = copy.copy(cache)  # This skips the constructor's checks, which compression repeats.
        view.keys = [rows(cache.keys[i], i) for i in layers]
        if (values := cache.values) is not None:
            view.values = [None if (array := values[i]) is None else rows(array, i) for i in layers]
        for name in ("rope", "key_scale", "value_scale"):
            setattr(view, name, of_layers(getattr(cache, name), layers))
        view.start, view.metadata = t0, {} if t0 else cache.metadata
        slots = None if self._slots is None else self._slots[t0 - self.layout.start :][: self._size]
        return Entry.encoded(key, view, self._options, tokens=self._size, slots=slots)


class Inventory:
    """Checks the `needed` entries in order, and removes the stored ones that must be replaced.

    An entry that is there may still be damaged, unreadable, or of another dtype or scale, and only
    reading it tells. Engines put a prompt again after every hit, and cannot wait for a long one to
    be read twice. So a small cache's entries are all read, but a large cache's only from the first
    that is missing, that this store has not written or read, or that a load has failed on. A load
    that meets damage thus leads the next `put` to it, and to any damage beyond it.

    Attributes:
        absent: the keys of the entries that are to be written.
    """

    def __init__(self, stack: TierStack, needed: Sequence[Needed], cache_bytes: int) -> None:
        self._stack, self._needed, small = stack, needed, cache_bytes <= SMALL_CACHE_BYTES
        self._keys = keys = [each.key for each in needed]
        self.absent = {key for key, held in zip(keys, stack.holds(keys), strict=True) if not held}
        self._verified: dict[bytes, Tier] = {}  # where each sound entry was read
        self._differing: dict[bytes, EntryHeader] = {}  # sound, but of another signature
        self._some_agree = False

        after_a_gap = False
        for each in needed[0 if small else self._count_trusted() :]:
            self._examine(each, decode=small and after_a_gap)
            after_a_gap = after_a_gap or each.key in self.absent
        if self._differing:
            self._resolve_differences()

    def complete(self, device: str) -> int:
        """Refreshes the stored entries, and compresses and queues the absent ones.

        It stops early if the queue stays full. Returns how many tokens it has queued.
        """
        use, count, saved = PrefixUse(self._keys, device), self._stack.counters.add, 0
        held = [key for key in self._keys if key not in self.absent]
        self._stack.refresh(use, held, sound=self._verified)
        for each in self._needed:
            if each.encode and each.key in self.absent:
                if not self._stack.save(each.key, entry := each.encode(), use):
                    break
                *_, tokens, raw = entry.header
                count(tokens_stored=tokens, bytes_stored=entry.size, raw_bytes_stored=raw)
                saved += tokens
        return saved

    def _count_trusted(self) -> int:
        """Returns how many leading entries of a large cache need no further reading."""
        for count, key in enumerate(self._keys):
            if key in self.absent or key in self._stack.suspects or key not in self._stack.trusted:
                if not count:
                    return 0
                self._examine(self._needed[0], decode=False)  # New entries must agree with it.
                return count if self._some_agree else 1
        return len(self._keys)

    def _examine(self, needed: Needed, *, decode: bool) -> None:
        """Reads one entry. With `decode`, it also finds bad streams that no load has reached."""
        if needed.key in self.absent or not (fetched := self._stack.examine(needed.key)):
            self.absent.add(needed.key)
        elif isinstance(fetched, Fetched):
            try:
                self._compare(needed, fetched, decode=decode)
            except DamagedDataError as error:
                self._stack.discard(fetched, error)
                self.absent.add(needed.key)

    def _compare(self, needed: Needed, fetched: Fetched, *, decode: bool) -> None:
        """Records a stored entry as verified or as differing, or raises its damage."""
        if needed.open:
            if signature_of(needed.open(fetched.entry).header.layout) != needed.signature:
                self._differing[needed.key] = fetched.entry.header
                return
            self._some_agree = True
        damage = None
        with contextlib.suppress(KVCodecError, MemoryError):  # The streams then go unchecked.
            damage = fetched.entry.find_damage() if decode else None
        if damage:
            raise damage
        if fetched.tier:
            self._verified[needed.key] = fetched.tier

    def _resolve_differences(self) -> None:
        """Keeps a prefix that is wholly of another signature. In a mixed one, this cache wins."""
        if self._keys[0] in self._differing and not self._some_agree:
            if any(each.encode and each.key in self.absent for each in self._needed):
                raise KVCodecError(
                    "the start of this prefix is stored with other shapes, dtypes or fp8 scales, "
                    "so this cache cannot continue it; keep those the same, or name them in salt="
                )
            return
        for key, header in self._differing.items():
            self._stack.remove_copies(key, header)
            self.absent.add(key)

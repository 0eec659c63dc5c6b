"""Cuts a cache into chunks, and writes those that a prefix needs in order to be whole."""

import contextlib
import copy
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from functools import partial
from itertools import groupby
from typing import NamedTuple, TypeAlias

from kvcodec.cache import KVCache, require_cache
from kvcodec.codec.chunks import ChunkCompression, Room
from kvcodec.coding.options import CodingOptions
from kvcodec.container import Container
from kvcodec.errors import DamagedDataError, KVCodecError
from kvcodec.rope.layers import of_layers
from kvcodec.runtime.arrays import SlotMap
from kvcodec.store.entry import HEADER_BYTES, Entry, EntryHeader
from kvcodec.store.guard import GuardedTier
from kvcodec.store.keys import Chain
from kvcodec.store.loading import Signature, chunk_in, flat_slots, signature_of
from kvcodec.store.stack import Fetched, TierStack
from kvcodec.store.tiers.protocol import PrefixUse
from kvcodec.store.writing import Backlog, TierWriter

# It yields the entries of some keys in order, and stops early if there is no room for one.
Encode: TypeAlias = Callable[[list[bytes], Room], Generator[Entry, None, None]]
# A cache up to this size, uncompressed, has entries that even a server gives in milliseconds.
SMALL_CACHE_BYTES = 32 << 20
# A GPU codes this much in about 30 ms, but only while no writing thread competes for the GIL.
_BURST_BYTES = 1 << 30


class Needed(NamedTuple):
    """One of the entries that must be stored for a cache to be a hit.

    Attributes:
        encode: makes the entry, together with others that have the same `encode`. It is None if
            the cache lacks the entry's rows.
        open: returns a stored entry's .kvc, and raises if that is not what the key stands for.
        signature: what that .kvc's signature should be. A mark has neither this nor `open`.
    """

    key: bytes
    encode: Encode | None
    open: Callable[[Entry], Container] | None = None
    signature: Signature | None = None


class Chunker:
    """Cuts the cache that a `put` was given into chunks, and compresses them.

    It refuses a cache that is not a single sequence that ends where the `chain` does.
    """

    def __init__(
        self,
        cache: KVCache,
        slots: SlotMap | None,
        chain: Chain,
        options: CodingOptions,
        stack: TierStack,
    ) -> None:
        self._known_headers = stack.headers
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
        starts = {key: index * self._size for index, key in enumerate(keys)}
        encode = partial(self._encode, starts, layers)
        for key, t0 in starts.items():
            opener = partial(chunk_in, start=t0, tokens=self._size)
            if t0 >= start:
                needed.append(Needed(key, encode, opener, of_some))
            else:
                needed.append(Needed(key, None, opener, of_all))
        return needed

    def _encode(
        self, starts: dict[bytes, int], layers: list[int] | None, keys: list[bytes], room: Room
    ) -> Generator[Entry, None, None]:
        cache = copy.copy(self.cache)  # It skips the constructor's checks, which follow anyway.
        if layers:
            for name in ("keys", "values", "rope", "start", "key_scale", "value_scale"):
                setattr(cache, name, of_layers(getattr(cache, name), layers))
        size = self._size
        chunks = ChunkCompression(cache, self._slots, size, self._options, self._known_headers)
        with contextlib.closing(chunks.buffers([starts[key] for key in keys], room)) as buffers:
            for buffer, key in zip(buffers, keys, strict=False):
                yield Entry.made(key, buffer, tokens=size, raw_bytes=chunks.raw_bytes)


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

    def __init__(self, writer: TierWriter, needed: Sequence[Needed], prefix_bytes: int) -> None:
        """`prefix_bytes` is the uncompressed size of the prefix, from position 0 on."""
        self._writer, self._stack, self._needed = writer, writer.stack, needed
        self._keys = keys = [each.key for each in needed]
        self._use, held = PrefixUse(keys), self._stack.holds(keys)
        self.absent = {key for key, there in zip(keys, held, strict=True) if not there}
        self._verified: dict[bytes, GuardedTier] = {}  # where each sound entry was read
        self._differing: dict[bytes, EntryHeader] = {}  # sound, but of another signature
        self._some_agree = False

        small, after_a_gap = prefix_bytes <= SMALL_CACHE_BYTES, False
        for each in needed[0 if small else self._count_trusted() :]:
            # A prompt that is put step by step must not be read again at each step.
            if small or each.encode or each is needed[0] or not self._is_trusted(each.key):
                self._examine(each, decode=small and after_a_gap)
            after_a_gap = after_a_gap or each.key in self.absent
        if self._differing:
            self._resolve_differences()

    def complete(self, device: str, gpu_bytes: int, *, may_wait: bool) -> int:
        """Refreshes the stored entries, and compresses and saves the absent ones.

        It stops early if no tier takes more. Returns how many tokens it has handed to the tiers.
        If it `may_wait`, it lastly waits for a slow tier to queue what the others have taken.
        """
        writer, use = self._writer, self._use
        writer.refresh(use, [key for key in self._keys if key not in self.absent], self._verified)
        new = [each for each in self._needed if each.encode and each.key in self.absent]
        if not new or not writer.has_room_for(use):
            writer.note_unsaved(len(new))
            return 0
        pool, burst_bytes = self._stack.pool, 0
        if device != "cpu":
            pool.pin(device)
            burst_bytes = min(_BURST_BYTES, pool.limit // 3)
        room = Room(partial(writer.allocate, use=use), HEADER_BYTES, gpu_bytes)
        entries = tokens = size = 0
        backlog = Backlog() if may_wait else None
        with contextlib.ExitStack() as lastly:
            if backlog:
                lastly.callback(writer.work_off, backlog, use)
            encoded = lastly.enter_context(contextlib.closing(_encoded(new, room)))
            for key, entry in _in_bursts(encoded, burst_bytes):
                if not writer.save(key, entry, use, backlog):
                    return tokens
                entries, tokens, size = entries + 1, tokens + entry.tokens, size + entry.size
                if writer.is_refused(use):
                    break
        if device != "cpu":
            writer.keep_spare(size)
        writer.note_unsaved(len(new) - entries)
        return tokens

    def _is_trusted(self, key: bytes) -> bool:
        stack = self._stack
        return key in stack.trusted and key not in stack.suspects and key not in self.absent

    def _count_trusted(self) -> int:
        """Returns how many leading entries of a large cache need no further reading."""
        for count, key in enumerate(self._keys):
            if not self._is_trusted(key):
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
        if fetched.source:
            self._verified[needed.key] = fetched.source
            self._writer.promote(fetched, self._use)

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


def _encoded(needed: list[Needed], room: Room) -> Generator[tuple[bytes, Entry], None, None]:
    """Makes the entries in order, up to the first for which there is no room."""
    for encode, alike in groupby(needed, lambda each: each.encode):
        assert encode is not None
        keys = [each.key for each in alike]
        with contextlib.closing(encode(keys, room)) as entries:
            for key in keys:
                if not (entry := next(entries, None)):
                    return
                yield key, entry


def _in_bursts(encoded: Iterator[tuple[bytes, Entry]], size: int) -> Iterator[tuple[bytes, Entry]]:
    """Holds entries back until they have `size` bytes, or there are no more."""
    held: deque[tuple[bytes, Entry]] = deque()
    held_bytes = 0
    try:
        for key, entry in encoded:
            held.append((key, entry))
            held_bytes += entry.size
            if held_bytes >= size:
                while held:
                    yield held.popleft()
                held_bytes = 0
    except KVCodecError:  # The chunks before a bad one are still saved.
        yield from held
        raise
    yield from held

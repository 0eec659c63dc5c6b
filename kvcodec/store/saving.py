"""Finds out which of the entries that a prefix needs are missing, and writes those."""

import contextlib
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from functools import partial
from itertools import groupby
from typing import Literal, NamedTuple, TypeAlias

from kvcodec.codec.chunks import Room
from kvcodec.container import Container
from kvcodec.errors import DamagedDataError, KVCodecError
from kvcodec.runtime.threads import in_order
from kvcodec.store.entry import HEADER_BYTES, Entry, EntryHeader
from kvcodec.store.guard import GuardedTier
from kvcodec.store.labels import Label
from kvcodec.store.loading import Signature, signature_of
from kvcodec.store.stack import Fetched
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
        signature: what that .kvc's signature should be, if it has keys and values.
        suffices: tells whether a stored entry holds enough, where its key does not settle that.
            One that does not is replaced.
    """

    key: bytes
    encode: Encode | None
    open: Callable[[Entry], Container] | None = None
    signature: Signature | None = None
    suffices: Callable[[Entry], bool] | None = None


def encode_mark(keys: list[bytes], room: Room) -> Generator[Entry, None, None]:
    if (buffer := room.allocate(room.margin)) is not None:
        yield Entry.made(keys[0], buffer)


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

        # New entries must agree with the first that has keys and values.
        self._anchor = next((each for each in needed if each.signature), None)

        small = prefix_bytes <= SMALL_CACHE_BYTES
        trusted = 0 if small else self._count_trusted()
        # A prompt that is put step by step must not be read again at each step.
        to_read = [each for each in needed[:trusted] if each.suffices] + [
            each
            for each in needed[trusted:]
            if small or each.encode or each is self._anchor or not self._is_trusted(each.key)
        ]
        self._examine(to_read, decode_after_gap=small)
        if self._differing:
            self._resolve_differences()

    def complete(
        self, label_for: Callable[[bytes], Label], device: str, gpu_bytes: int, *, may_wait: bool
    ) -> int:
        """Refreshes the stored entries, and compresses and saves the absent ones.

        It stops early if no tier takes more. Returns how many tokens it has handed to the tiers.
        If it `may_wait`, it lastly waits for a slow tier to queue what the others have taken.
        """
        writer, use = self._writer, self._use
        writer.refresh(use, [key for key in self._keys if key not in self.absent], self._verified)
        new = [each for each in self._needed if each.encode and each.key in self.absent]
        self._stack.offered.add(each.key for each in new)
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
                entry.set_label(key, label_for(key))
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
                if self._anchor is None or count <= (index := self._needed.index(self._anchor)):
                    return count
                self._examine([self._anchor], decode_after_gap=False)
                return count if self._some_agree else index + 1
        return len(self._keys)

    def _examine(self, needed: Sequence[Needed], *, decode_after_gap: bool) -> None:
        """Reads entries in order. Decoding those after a gap finds damage that no load reaches."""
        held = [each.key for each in needed if each.key not in self.absent]
        threads = self._stack.read_ahead.requests_in_flight(len(held))
        reads = in_order(self._stack.examine, held, threads)
        with contextlib.closing(reads):
            decode = False
            for each in needed:
                if each.key not in self.absent:
                    self._judge(each, next(reads), decode=decode)
                decode = decode or (decode_after_gap and each.key in self.absent)

    def _judge(
        self, needed: Needed, fetched: Fetched | Literal["unknown"] | None, *, decode: bool
    ) -> None:
        if fetched is None:
            self.absent.add(needed.key)
        elif isinstance(fetched, Fetched):
            try:
                self._compare(needed, fetched, decode=decode)
            except DamagedDataError as error:
                self._stack.discard(fetched, error)
                self.absent.add(needed.key)

    def _compare(self, needed: Needed, fetched: Fetched, *, decode: bool) -> None:
        """Records a stored entry as verified or as differing, or raises its damage."""
        stored = needed.open(fetched.entry) if needed.open else None
        if needed.suffices and not needed.suffices(fetched.entry):
            self._stack.remove_copies(needed.key, fetched.entry.header)
            self.absent.add(needed.key)
            return
        if stored and needed.signature:
            if signature_of(stored.header.layout) != needed.signature:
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
        if self._anchor and self._anchor.key in self._differing and not self._some_agree:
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

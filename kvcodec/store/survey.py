"""Finds out which entries a `put` must write for its prefix to be whole.

An entry that is there may still be damaged, unreadable, or of another dtype or scale, and only
reading it tells. Engines put a prompt again after every hit, and cannot wait for a second reading
of a long one. So a small cache's entries are all read, but a large cache's only from the first that
is missing, that this store has not written or read, or that a load has failed on. A load that meets
damage thus leads the next `put` to it, and to any damage beyond it.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import NamedTuple

from kvcodec.container import Container
from kvcodec.errors import DamagedDataError, KVCodecError
from kvcodec.store.chunks import Signature, signature_of
from kvcodec.store.entry import Entry, Head
from kvcodec.store.stack import Found, Held, Stack
from kvcodec.store.tiers.protocol import Tier

SMALL_CACHE_BYTES = 32 << 20  # raw; reading that much takes milliseconds, even from a server


class Wanted(NamedTuple):
    """One of the entries that make a cache a hit.

    Attributes:
        make: codes it. None if the cache lacks its rows.
        open: gives a stored entry's .kvc, and raises if that is not what the key stands for.
        signature: of what `make` would code. A mark has neither this nor `open`.
    """

    key: bytes
    make: Callable[[], Entry] | None
    open: Callable[[Entry], Container] | None = None
    signature: Signature | None = None


class Survey:
    """Goes through the `wanted` entries, head first, and removes those that are to be replaced.

    Attributes:
        lacking: those that are not stored, head first.
        held: the others.
    """

    def __init__(self, stack: Stack, wanted: Sequence[Wanted], cache_bytes: int) -> None:
        keys, small = [each.key for each in wanted], cache_bytes <= SMALL_CACHE_BYTES
        self._stack = stack
        self._absent = {key for key, held in zip(keys, stack.holds(keys), strict=True) if not held}
        self._differing: dict[bytes, Head] = {}  # sound, but not to be joined with this cache's
        self._some_agree = False
        self._examined: dict[bytes, Tier] = {}  # where each sound one was read

        after_a_gap = False
        for each in wanted[0 if small else self._count_trusted(wanted) :]:
            self._examine(each, decode=small and after_a_gap)
            after_a_gap = after_a_gap or each.key in self._absent
        if self._differing:
            self._settle_differences(wanted)
        self.lacking = [each for each in wanted if each.key in self._absent]
        stored = [key for key in keys if key not in self._absent]
        self.held = Held(stored, at_hand={}, examined=self._examined)

    def _count_trusted(self, wanted: Sequence[Wanted]) -> int:
        """How many leading entries of a large cache need no further reading."""
        for count, each in enumerate(wanted):
            if each.key in self._absent or not self._stack.is_trusted(each.key):
                if not count:
                    return 0
                self._examine(wanted[0], decode=False)  # what is added must agree with the head
                return count if self._some_agree else 1
        return len(wanted)

    def _examine(self, wanted: Wanted, decode: bool) -> None:
        """With `decode` it also finds bad streams, which a load that ended earlier has not met."""
        if wanted.key in self._absent:
            return
        found = self._stack.examine(wanted.key)
        if found is None:
            self._absent.add(wanted.key)
        elif isinstance(found, Found):
            try:
                self._compare(wanted, found, decode)
            except DamagedDataError as error:
                self._stack.discard(found, error)
                self._absent.add(wanted.key)

    def _compare(self, wanted: Wanted, found: Found, decode: bool) -> None:
        if wanted.open:
            if signature_of(wanted.open(found.entry).header.layout) != wanted.signature:
                self._differing[wanted.key] = found.entry.head
                return
            self._some_agree = True
        fault = None
        with contextlib.suppress(KVCodecError, MemoryError):  # it then goes unchecked
            fault = found.entry.decoding_fault() if decode else None
        if fault:
            raise fault
        if found.tier:
            self._examined[wanted.key] = found.tier

    def _settle_differences(self, wanted: Sequence[Wanted]) -> None:
        """A sound prefix with another signature is kept. In a mixed one, this cache's wins."""
        if wanted[0].key in self._differing and not self._some_agree:
            if any(each.make and each.key in self._absent for each in wanted):
                raise KVCodecError(
                    "the start of this prefix is stored with other shapes, dtypes or fp8 scales, "
                    "so this cache cannot continue it; keep those the same, or name them in salt="
                )
            return
        for key, head in self._differing.items():
            self._stack.remove_copies(key, head)
            self._absent.add(key)

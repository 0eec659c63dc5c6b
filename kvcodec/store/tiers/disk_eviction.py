"""Which of a directory's entries to evict next.

One listing serves many evictions, since what was written or used since is younger anyway. It is
kept in arrays, because sorting or freeing an object for each file would hold the GIL for long.
"""

import array
import bisect
import contextlib
import threading
import time
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvcodec.store.tiers.protocol import Listed, eviction_order

# A listing keeps this many candidates, and is renewed at this age. Higher values save listings, but
# take memory, and notice later that old files were copied in.
_MAX_CANDIDATES, _RENEWAL_SECONDS = 1 << 16, 300
_RENEWAL_SHARE = 0.75  # It is also renewed when this much is used up. The rest lasts meanwhile.
_KEY_BYTES = 32
_MAX_NS = 2**63 - 1  # A file's time may be beyond an int64.


def _clamped(time_ns: int) -> int:
    return max(-_MAX_NS, min(time_ns, _MAX_NS))


class Candidate(NamedTuple):
    """An entry to evict, unless it has been used since it was listed."""

    key: bytes
    used_ns: int | None  # None if it is to go even then

    def is_unused(self, modified_ns: int) -> bool:
        return self.used_ns in (None, _clamped(modified_ns))


class Candidates:
    """The least recently used entries, in order. Threads share them, and one lists at a time."""

    def __init__(self, listing: Callable[[], Iterable[Listed]]) -> None:
        self._listing = listing
        self._listing_lock = threading.RLock()
        self._lock = threading.Lock()  # for the fields below, and never held over a system call
        self._keys, self._times = np.empty((0, _KEY_BYTES), np.uint8), np.empty(0, np.int64)
        self._next, self._listed_at = 0, 0.0

    def pop(self) -> Candidate | None:
        with self._lock:
            if (candidate := self._first()) is not None:
                self._next += 1
            return candidate

    def _first(self) -> Candidate | None:
        if self._next == len(self._times):
            return None
        return Candidate(self._keys[self._next].tobytes(), int(self._times[self._next]))

    def skip_to(self, is_wanted: Callable[[Candidate], bool]) -> bool:
        """Drops the candidates before the first that is wanted. Returns False if none is."""
        while True:
            with self._lock:
                candidate = self._first()
            if candidate is None:
                return False
            if is_wanted(candidate):
                return True
            with self._lock:
                if self._first() == candidate:
                    self._next += 1

    def listed_among(self, keys: Iterable[bytes]) -> list[Candidate]:
        """Returns those that the last listing has, even if they were used or passed over since."""
        listed = {row.tobytes() for row in self._keys}
        return [Candidate(key, used_ns=None) for key in keys if key in listed]

    def refill(self) -> bool:
        """Lists the files, unless another thread just has. Returns whether this thread did."""
        with self._listing_lock:
            if self._next < len(self._times):
                return False
            self.count()
            return True

    def renew_if_due(self) -> None:
        """Lists the files before the candidates run out, so that other threads need not wait."""
        if not self._listing_lock.acquire(blocking=False):
            return
        try:
            old = time.monotonic() - self._listed_at > _RENEWAL_SECONDS
            if old or self._next > _RENEWAL_SHARE * len(self._times):
                with contextlib.suppress(OSError):  # The write that needs them will report it.
                    self.count()
        finally:
            self._listing_lock.release()

    def count(self) -> int:
        """Lists the files, picks new candidates, and returns the bytes in use."""
        with self._listing_lock:
            all_keys, all_times, used = bytearray(), array.array("q"), 0
            for used_ns, key, size in self._listing():
                all_keys += key
                all_times.append(_clamped(used_ns))
                used += size
            times = np.frombuffer(all_times, np.int64)
            chosen = _in_eviction_order(times)[:_MAX_CANDIDATES]
            keys = np.frombuffer(all_keys, np.uint8).reshape(-1, _KEY_BYTES).take(chosen, axis=0)
            times = times.take(chosen)
            with self._lock:
                self._keys, self._times = keys, times
                self._next, self._listed_at = 0, time.monotonic()
            return used

    def clear(self) -> None:
        with self._lock:
            self._keys, self._times, self._next = self._keys[:0].copy(), self._times[:0].copy(), 0


def _in_eviction_order(times: NDArray[np.int64]) -> NDArray[np.intp]:
    """Returns the indices that sort `times` as `eviction_order` does: future ones come first."""
    rank, ascending = eviction_order(), times.argsort()

    def is_future(position: int) -> bool:
        is_past, _ = rank(Listed(used_ns=int(times[ascending[position]]), key=b"", size=0))
        return not is_past

    return np.roll(ascending, -bisect.bisect_left(range(len(times)), True, key=is_future))

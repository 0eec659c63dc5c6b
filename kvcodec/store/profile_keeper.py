"""Sees to it that a tier has a copy of the profile without which its entries cannot be read."""

import math
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from itertools import zip_longest

from kvcodec.coding.protocols import ModelTransform
from kvcodec.store.save_queue import Job, SaveQueue
from kvcodec.store.stack import TierStack
from kvcodec.store.statistics import Counters, log
from kvcodec.store.tiers.protocol import MAX_PROFILE_BYTES, PART_BYTES, SharedTier

_CHECK_SECONDS = 60  # A store in use looks this often whether the copy is still there.
_RETRY_SECONDS = 600  # An attempt that fails may have moved gigabytes, so the next waits longer.


class ProfileKeeper:
    """Writes one profile to one tier, and again if the copy goes.

    It has a thread of its own, and does not go through the tier's guard, so that a slow or failed
    copy holds up no entry.
    """

    def __init__(
        self, digest: str, file: Sequence[memoryview], tier: SharedTier, counters: Counters
    ) -> None:
        self._digest, self._file, self._tier, self._counters = digest, file, tier, counters
        self._size = sum(map(len, file))
        self._queue, self._lock = SaveQueue(), threading.Lock()
        self._next_check = -math.inf  # by the monotonic clock
        self._used_since_check = self._has_failed = False
        self._is_sound = False  # whether this object has written the copy, or compared all of it

    def note_use(self) -> None:
        """Tells it that entries were saved or loaded. It returns at once."""
        with self._lock:
            is_due = time.monotonic() >= self._next_check
            self._used_since_check = not is_due
            if is_due:
                self._next_check = time.monotonic() + _CHECK_SECONDS
        if is_due:
            self._queue.submit(Job(self._check, size=1))  # It is refused while one is under way.

    def flush(self) -> None:
        self._queue.flush()

    def close(self) -> None:
        """Checks once more, so that a server counts the copy as used after its last entry.

        A copy that has failed gets a last try.
        """
        self.flush()
        if self._used_since_check or self._has_failed:
            self._used_since_check = False
            self._check()

    def _check(self) -> None:
        try:
            if not self._is_there():
                self._is_sound = False
                self._write()
            self._is_sound, self._has_failed = True, False
        except (OSError, MemoryError) as error:
            self._has_failed = True
            with self._lock:
                self._next_check = time.monotonic() + _RETRY_SECONDS
            self._counters.add(self._tier.name, errors=1)
            log.warning(
                "%s may have no copy of profile %s, so keep its file: %s",
                self._tier.name,
                self._digest,
                error,
            )

    def _is_there(self) -> bool:
        copies = self._tier.profiles
        if copies.size(self._digest) != self._size:
            return False
        if self._is_sound:
            return True
        pairs = zip_longest(copies.read(self._digest), _parts(self._file))
        return all(stored == own for stored, own in pairs)

    def _write(self) -> None:
        if not self._tier.can_write():
            raise OSError("it takes no writes")
        if self._size > MAX_PROFILE_BYTES:
            raise OSError(f"a copy may have at most {MAX_PROFILE_BYTES >> 30} GiB")
        self._tier.profiles.write(self._digest, self._size, _parts(self._file))


def keepers_for(profile: ModelTransform | None, stack: TierStack) -> list[ProfileKeeper]:
    """Returns a keeper for each tier that outlives the process."""
    if profile is None:
        return []
    from kvcodec.profile import Profile  # It imports torch, which a store without one need not.

    if not isinstance(profile, Profile):
        return []
    shared = [each.tier for each in stack.tiers if isinstance(each.tier, SharedTier)]
    file = profile.file_buffers() if shared else []
    return [ProfileKeeper(profile.hash, file, tier, stack.counters) for tier in shared]


def _parts(buffers: Iterable[memoryview]) -> Iterator[bytes]:
    """Cuts the buffers' bytes into parts of `PART_BYTES`, and a last one that may be shorter."""
    part = bytearray()
    for buffer in buffers:
        while buffer:
            room = PART_BYTES - len(part)
            part += buffer[:room]
            buffer = buffer[room:]
            if len(part) == PART_BYTES:
                yield bytes(part)
                part.clear()
    if part:
        yield bytes(part)

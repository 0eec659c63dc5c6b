"""The tier in a directory, which any number of processes may share.

Each entry is a file, whose modification time is that of its last use. Readers take no lock.
Writers fill their files side by side, and lock only to rename them and to update the bytes in use
in a ledger. There is no index to go stale: whoever finds the ledger in doubt counts the files.
"""

# Paths are strings here, since pathlib costs more than most of these system calls.
# ruff: noqa: PTH104, PTH106, PTH112, PTH116

import contextlib
import errno
import os
import re
import stat
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import TypeAlias

from kvcodec.errors import KVCodecError
from kvcodec.runtime.arithmetic import round_up
from kvcodec.store.entry import HEADER_BYTES, MAX_BYTES, Entry
from kvcodec.store.tiers.disk_eviction import Candidate, Candidates
from kvcodec.store.tiers.disk_profiles import DiskProfiles
from kvcodec.store.tiers.disk_sharing import Ledger, Record, make_shared_folder
from kvcodec.store.tiers.disk_transit import Transit, discard
from kvcodec.store.tiers.protocol import (
    Allocate,
    Listed,
    PrefixUse,
    ReadResult,
    SharedTier,
    Usage,
    unpooled,
)

_FILE_NAME = re.compile(r"([0-9a-f]{64})\.kvs")
_ALLOCATION_BYTES = 4096  # File systems commonly allocate in units of this size.
_DIRECTORY_ENTRY_BYTES = 128  # Each file is charged this much for its name.
_CANDIDATES_PER_LOCK = 16  # A write that needs more lets other writers in between.
_MAX_LISTINGS = 8  # A write gives up if others have taken all the room that so many listings found.
_SWEEP_SECONDS = 1  # A writer looks this often for what killed ones have left.
_DISK_FULL = (errno.ENOSPC, errno.EDQUOT)
_RETRIES_WHEN_FULL = 4  # Each evicts, so this bounds what is lost to a disk that stays full.
_Victims: TypeAlias = Iterator[Candidate]  # what a write may evict, in order
# A step under the lock, which gets what `_locked` yields. It returns None if it must evict more.
_Attempt: TypeAlias = Callable[[Record, list[str], _Victims], bool | None]


def _cost(size: int) -> int:
    return round_up(size, _ALLOCATION_BYTES) + _DIRECTORY_ENTRY_BYTES


def _can_add_files(folder: Path) -> bool:
    """Tells whether files can be made in a directory, which may itself have to be made first."""
    while not os.access(f"{folder}/", os.W_OK | os.X_OK):
        if os.path.lexists(folder) or folder == folder.parent:
            return False
        folder = folder.parent
    return True


class DiskTier(SharedTier):
    """Keeps each entry in `folder/entries/<key in hex>.kvs`."""

    def __init__(self, folder: Path, max_bytes: int | None, timeout: float, create: bool) -> None:
        self._folder = folder = folder.absolute()
        self.name = f"file://{folder}"
        self._entries = folder / "entries"
        self._prefix = f"{self._entries}/"
        self._ledger = Ledger(folder, self._entries, max_bytes, timeout)
        self._transit, self._candidates = Transit(folder), Candidates(self.listing)
        self._created_for: tuple[int, int] | None = None  # the folder's mode and group at the time
        self._next_sweep = 0.0
        try:
            if create:
                self._create()
        except OSError as error:
            if error.errno not in _DISK_FULL:  # On a full disk, each write tries again.
                raise KVCodecError(f"cannot keep a store in {folder}: {error.strerror}") from None

    def require_store(self) -> None:
        if not os.path.isdir(self._entries):
            raise KVCodecError(f"{self._folder} is not a store's directory")

    def _create(self) -> None:
        self._folder.mkdir(0o700, parents=True, exist_ok=True)  # A cache gives its prompt away.
        make_shared_folder(self._entries, self._folder.stat())

    @property
    def profiles(self) -> DiskProfiles:
        return DiskProfiles(self._folder, self._folder_status)

    def _folder_status(self) -> os.stat_result:
        """Also makes the directories anew if they were deleted, or opened to a group."""
        with contextlib.suppress(FileNotFoundError):
            status = os.stat(self._folder)
            if (status.st_mode, status.st_gid) == self._created_for:
                return status
        self._create()
        status = os.stat(self._folder)
        self._created_for = status.st_mode, status.st_gid
        return status

    def _path(self, key: bytes) -> str:
        return f"{self._prefix}{key.hex()}.kvs"

    def holds(self, keys: Sequence[bytes]) -> list[bool]:
        return [os.access(self._path(key), os.F_OK) for key in keys]

    def read(
        self, keys: Sequence[bytes], allocate: Allocate = unpooled, max_bytes: int = MAX_BYTES
    ) -> list[ReadResult]:
        results: list[ReadResult] = []
        for key in keys:
            try:
                results.append(self._read(key, allocate, max_bytes))
            except (OSError, MemoryError) as error:
                results.append(error.with_traceback(None))  # It would keep `results` alive.
        return results

    def headers(self, keys: Sequence[bytes]) -> list[bytes | None]:
        starts = self.read(keys, max_bytes=HEADER_BYTES)
        return [bytes(each) if isinstance(each, memoryview | bytes) else None for each in starts]

    def _read(self, key: bytes, allocate: Allocate, max_bytes: int) -> memoryview | bytes | None:
        """Returns the start of a file, or None if there is none. A pipe or a device is empty."""
        try:
            descriptor = os.open(self._path(key), os.O_RDONLY | os.O_NONBLOCK)
        except FileNotFoundError:
            return None
        try:
            status = os.fstat(descriptor)
            if not stat.S_ISREG(status.st_mode):
                return b""
            if status.st_size > MAX_BYTES:  # Its header tells a later version from damage.
                max_bytes = HEADER_BYTES
            data, done = allocate(min(status.st_size, max_bytes)).data, 0
            while done < len(data) and (count := os.readv(descriptor, [data[done:]])):
                done += count
            return data[:done]
        finally:
            os.close(descriptor)

    def touch(self, use: PrefixUse) -> None:
        for key in reversed(use.keys):
            used_ns, path = use.time_ns(key), self._path(key)
            try:
                os.utime(path, ns=(used_ns, used_ns))
            except PermissionError:  # Only its owner may choose the time.
                with contextlib.suppress(OSError):  # It is not ours to write.
                    os.utime(path)
            except OSError:  # It is evicted, or the disk is read-only.
                continue

    def can_write(self) -> bool:
        try:
            fits = _cost(HEADER_BYTES) <= self._ledger.writable_budget()
        except OSError:
            return False
        return fits and _can_add_files(self._folder) and _can_add_files(self._entries)

    def write(self, key: bytes, entry: Entry, use: PrefixUse) -> bool:
        path, cost = self._path(key), _cost(entry.size)
        budget = self._ledger.writable_budget()
        if os.access(path, os.F_OK):
            return True
        if cost > budget:
            return False
        if time.monotonic() >= self._next_sweep:
            self._sweep()
        used_ns, retries, evicted = use.time_ns(key), 0, self.evicted
        while True:
            folder = self._folder_status()
            try:
                with self._transit.incoming([entry.data.data], used_ns, folder) as incoming:
                    stored = self._publish(incoming, cost, key, use, folder)
                break
            except OSError as error:
                # On a full disk, old entries give way. One that a reader has open frees nothing.
                retry = error.errno in _DISK_FULL and retries < _RETRIES_WHEN_FULL
                if not retry or not self._free(cost, key, use, folder):
                    raise
                retries += 1
        if self.evicted > evicted:
            self._candidates.renew_if_due()
        return stored

    def _publish(
        self, incoming: str, cost: int, key: bytes, use: PrefixUse, folder: os.stat_result
    ) -> bool:
        """Makes room in the budget, and renames a written file. Returns False if there is none."""
        path = self._path(key)

        def attempt(record: Record, outgoing: list[str], victims: _Victims) -> bool | None:
            if os.access(path, os.F_OK):  # Another writer was faster.
                return True
            if cost > record.budget:
                return False
            self._evict(record, record.used + cost - record.budget, victims, outgoing)
            if record.is_wrong or record.used + cost > record.budget:
                return None
            os.rename(incoming, path)
            record.account(cost)
            return True

        return self._until_decided(attempt, key, use, folder)

    def _free(self, size: int, key: bytes, use: PrefixUse, folder: os.stat_result) -> bool:
        """Evicts `size` bytes for an entry, whatever the budget. Returns False if it cannot."""

        def attempt(record: Record, outgoing: list[str], victims: _Victims) -> bool | None:
            nonlocal size
            if size > record.used:
                return False
            size -= self._evict(record, size, victims, outgoing)
            return True if size <= 0 else None

        self._sweep()
        return self._until_decided(attempt, key, use, folder)

    def _until_decided(
        self, attempt: _Attempt, key: bytes, use: PrefixUse, folder: os.stat_result
    ) -> bool:
        """Repeats an attempt under the lock, and finds it more to evict without the lock.

        Other prefixes' entries go first, and then this prefix's later ones, which may have been
        written sooner. Those are picked by key from a listing that is up to date: an older one
        lacks some, and their own writers pass over them among the candidates.
        """
        listings, turnover_when_listed = 0, None

        def has_listed_enough(record: Record) -> bool:
            """If nothing has come or gone since a listing, another will not help."""
            return record.turnover == turnover_when_listed or listings == _MAX_LISTINGS

        while True:
            listed = islice(iter(self._candidates.pop, None), _CANDIDATES_PER_LOCK)
            victims = (each for each in listed if each.key not in use.keys)
            with self._locked(folder) as (record, outgoing):
                if (outcome := attempt(record, outgoing, victims)) is not None:
                    return outcome
            if record.is_wrong or self._candidates.skip_to(partial(self._may_evict, use)):
                continue
            if has_listed_enough(record):
                later = self._candidates.listed_among(use.keys_after(key))
                with self._locked(folder) as (record, outgoing):
                    if has_listed_enough(record):
                        return bool(attempt(record, outgoing, iter(later)))
            if self._candidates.refill():
                listings = 1 if outgoing else listings + 1
                turnover_when_listed = record.turnover

    def _may_evict(self, use: PrefixUse, candidate: Candidate) -> bool:
        if candidate.key in use.keys:
            return False
        try:
            return candidate.is_unused(os.lstat(self._path(candidate.key)).st_mtime_ns)
        except OSError:
            return False

    def _evict(self, record: Record, size: int, victims: _Victims, outgoing: list[str]) -> int:
        """Evicts `victims` until `size` bytes are freed. Returns how many bytes were."""
        before = record.used
        while before - record.used < size and (victim := next(victims, None)):
            path = self._path(victim.key)
            with contextlib.suppress(OSError):  # One that cannot go must not shield the others.
                if victim.is_unused((status := os.lstat(path)).st_mtime_ns):
                    self._take_out(record, path, status, outgoing)
                    self.evicted += 1
        return before - record.used

    def remove(self, keys: Sequence[bytes]) -> None:
        with self._locked(self._folder_status()) as (record, outgoing):
            for path in map(self._path, keys):
                with contextlib.suppress(FileNotFoundError):
                    self._take_out(record, path, os.lstat(path), outgoing)

    def _take_out(
        self, record: Record, path: str, status: os.stat_result, outgoing: list[str]
    ) -> None:
        if stat.S_ISDIR(status.st_mode):  # It was never counted.
            os.rmdir(path)
        else:
            self._transit.take_out(path, outgoing)
            record.account(-_cost(status.st_size))

    @contextlib.contextmanager
    def _locked(self, folder: os.stat_result) -> Iterator[tuple[Record, list[str]]]:
        """Keeps other writers out. Yields the record, and a list of files to discard afterwards."""
        outgoing: list[str] = []
        try:
            with self._ledger.transaction(folder, self._count) as record:
                yield record, outgoing
        finally:
            for path in outgoing:
                discard(path)

    def _count(self) -> int:
        """Returns the bytes in use. A ledger in doubt suggests a deletion or a killed writer."""
        self._create()
        self._sweep()
        return self._candidates.count()

    def _sweep(self) -> None:
        self._next_sweep = time.monotonic() + _SWEEP_SECONDS
        self._transit.sweep()

    def remove_leftovers(self) -> None:
        with contextlib.suppress(OSError):  # The directory is not ours to change.
            self._ledger.writable_budget()
            self._sweep()

    def listing(self) -> Iterator[Listed]:
        with os.scandir(self._entries) as files:
            for file in files:
                name = _FILE_NAME.fullmatch(file.name)
                if name and not file.is_dir(follow_symlinks=False):
                    try:
                        status = file.stat(follow_symlinks=False)
                    except PermissionError:  # That goes for all files, and is no empty store.
                        raise
                    except OSError:  # It is gone, or its inode is unreadable.
                        continue
                    key, size = bytes.fromhex(name[1]), _cost(status.st_size)
                    yield Listed(used_ns=status.st_mtime_ns, key=key, size=size)

    def usage(self) -> Usage:
        return self._ledger.usage()

    def close(self) -> None:
        self._candidates.clear()

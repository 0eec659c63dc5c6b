"""The tier in a directory, which any number of processes may share.

Each entry is a file, whose modification time is that of its last use. Readers take no lock.
Writers hold a lock, and keep the bytes in use in a ledger. There is no index to go stale: whoever
finds the ledger in doubt counts the files again.
"""

import contextlib
import errno
import heapq
import os
import re
import stat
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from kvcodec.errors import KVCodecError
from kvcodec.runtime.arithmetic import round_up
from kvcodec.store.entry import HEADER_BYTES, MAX_BYTES, Entry
from kvcodec.store.tiers.disk_sharing import Ledger, Record, share_like_folder
from kvcodec.store.tiers.protocol import (
    Allocate,
    Listed,
    PrefixUse,
    ReadResult,
    SharedTier,
    eviction_order,
    unpooled,
)

_FILE_NAME = re.compile(r"([0-9a-f]{64})\.kvs")
_ALLOCATION_BYTES = 4096  # File systems commonly allocate in units of this size.
_DIRECTORY_ENTRY_BYTES = 128  # Each file is charged this much for its name.
# A count of the files remembers this many eviction candidates, and for this long. Higher values
# save counts, but take memory, and notice later that files were deleted.
_MAX_CANDIDATES, _CANDIDATE_SECONDS = 1 << 16, 300
_DISK_FULL = (errno.ENOSPC, errno.EDQUOT)
_RETRIES_WHEN_FULL = 4  # Each evicts, so this bounds what is lost to a disk that stays full.


def _cost(size: int) -> int:
    return round_up(size, _ALLOCATION_BYTES) + _DIRECTORY_ENTRY_BYTES


class DiskTier(SharedTier):
    """Keeps each entry in `folder/entries/<key in hex>.kvs`."""

    def __init__(self, folder: Path, max_bytes: int | None, timeout: float, create: bool) -> None:
        self._folder = folder = folder.absolute()
        self.name = f"file://{folder}"
        self._entries = folder / "entries"
        self._incoming, self._prefix = folder / "kvcodec.incoming", f"{self._entries}/"
        self._ledger = Ledger(folder, self._entries, max_bytes, timeout)
        self._candidates: list[Listed] = []  # for eviction, as of the last count; oldest last
        self._counted_at = 0.0
        try:
            if create:
                self._create()
            elif not self._entries.is_dir():
                raise KVCodecError(f"{folder} is not a store's directory")
        except OSError as error:
            if error.errno not in _DISK_FULL:  # On a full disk, each write tries again.
                raise KVCodecError(f"cannot keep a store in {folder}: {error.strerror}") from None

    def _create(self) -> None:
        self._folder.mkdir(0o700, parents=True, exist_ok=True)  # A cache gives its prompt away.
        self._entries.mkdir(exist_ok=True)
        with contextlib.suppress(OSError):  # It is a link, whose target is not ours to change.
            descriptor = os.open(self._entries, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            try:
                share_like_folder(descriptor, self._folder)
            finally:
                os.close(descriptor)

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

    def headers(self, keys: Sequence[bytes]) -> list[bytes]:
        starts = self.read(keys, max_bytes=HEADER_BYTES)
        return [bytes(start) for start in starts if isinstance(start, memoryview)]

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
            used_ns = use.time_ns(key)
            with contextlib.suppress(OSError):  # It is evicted, or is not ours to write.
                try:
                    os.utime(self._path(key), ns=(used_ns, used_ns))
                except PermissionError:  # Only its owner may choose the time.
                    os.utime(self._path(key))

    def can_write(self) -> bool:
        folder = self._entries
        while not os.path.lexists(folder):  # A write makes what is missing.
            folder = folder.parent
        return os.access(folder, os.W_OK | os.X_OK) and self._ledger.admits(_cost(HEADER_BYTES))

    def write(self, key: bytes, entry: Entry, use: PrefixUse) -> bool:
        cost = _cost(entry.size)
        with self._locked() as record:
            if self.holds([key])[0]:
                return True
            if cost > record.budget or not self._shrink(record, record.budget - cost, use):
                return False
            # On a full disk, old entries give way. One that a reader has open frees no room yet.
            for retries in range(_RETRIES_WHEN_FULL + 1):
                try:
                    self._publish(key, entry, use.time_ns(key))
                    break
                except OSError as error:
                    retry = error.errno in _DISK_FULL and retries < _RETRIES_WHEN_FULL
                    smaller = record.used - cost
                    if not retry or smaller < 0 or not self._shrink(record, smaller, use):
                        raise
            record.used += cost
            return True

    def _publish(self, key: bytes, entry: Entry, used_ns: int) -> None:
        """Writes a file and renames it. It needs no fsync, as a torn entry fails its checksum."""
        try:
            with self._incoming.open("xb") as file:
                share_like_folder(file.fileno(), self._folder)
                file.write(entry.data.data)
            os.utime(self._incoming, ns=(used_ns, used_ns))
            self._incoming.replace(self._path(key))
        except OSError:
            self._incoming.unlink(missing_ok=True)
            raise

    def remove(self, keys: Sequence[bytes]) -> None:
        with self._locked() as record:
            for key in keys:
                self._unlink(record, key)

    def _unlink(self, record: Record, key: bytes, unless_used_since: int | None = None) -> bool:
        """Removes an entry, and returns whether it did."""
        path = Path(self._path(key))
        with contextlib.suppress(FileNotFoundError):
            status = path.lstat()
            if unless_used_since in (None, status.st_mtime_ns):
                if stat.S_ISDIR(status.st_mode):  # It was never counted.
                    path.rmdir()
                    return True
                path.unlink()
                record.used -= _cost(status.st_size)
                if record.used < 0:  # The file has grown since it was counted.
                    record.used = self._count()
                return True
        return False

    def _shrink(self, record: Record, size: int, use: PrefixUse) -> bool:
        """Evicts until at most `size` bytes are in use. Returns False if it cannot.

        One count serves many evictions, since what was written or used since is younger anyway.
        """
        if time.monotonic() - self._counted_at > _CANDIDATE_SECONDS:
            self._candidates = []
        just_counted = False  # If nothing could go since a count, another will not help.
        while record.used > size:
            if not self._candidates:
                if just_counted:
                    return False
                record.used, just_counted = self._count(), True
                continue
            used_ns, key, _ = self._candidates.pop()
            with contextlib.suppress(OSError):  # A file that cannot go must not shield the others.
                if key not in use.keys and self._unlink(record, key, used_ns):
                    self.evicted += 1
                    just_counted = False
        return True

    def _count(self) -> int:
        """Lists the files, picks candidates for eviction, and returns the bytes in use."""
        listed = list(self.listing())
        self._candidates = heapq.nsmallest(_MAX_CANDIDATES, listed, eviction_order())[::-1]
        self._counted_at = time.monotonic()
        return sum(each.size for each in listed)

    def listing(self) -> Iterator[Listed]:
        with os.scandir(self._entries) as files:
            for file in files:
                name = _FILE_NAME.fullmatch(file.name)
                if name and not file.is_dir(follow_symlinks=False):
                    with contextlib.suppress(OSError):  # It is gone, or its inode is unreadable.
                        status = file.stat(follow_symlinks=False)
                        key, size = bytes.fromhex(name[1]), _cost(status.st_size)
                        yield Listed(used_ns=status.st_mtime_ns, key=key, size=size)

    def budget(self) -> int:
        return self._ledger.budget()

    @contextlib.contextmanager
    def _locked(self) -> Iterator[Record]:
        """Keeps other writers out, and removes the partial file that a killed one has left."""
        self._create()  # The directory may have been deleted, or opened to a group.
        with self._ledger.transaction(self._count) as record:
            self._incoming.unlink(missing_ok=True)
            yield record

    def close(self) -> None:
        self._candidates = []

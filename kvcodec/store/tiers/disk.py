"""The tier in a directory, which any number of processes may share.

Each entry is a file, whose modification time is that of its last use. Readers take no lock.
Writers take turns, and keep the bytes in use in a ledger. There is no index to go stale: whoever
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
from typing import Any

import numpy as np

from kvcodec.errors import KVCodecError
from kvcodec.store.entry import HEAD_BYTES, MAX_BYTES, Entry
from kvcodec.store.tiers.disk_ledger import Balance, Ledger
from kvcodec.store.tiers.disk_permissions import share_like_folder
from kvcodec.store.tiers.protocol import Listed, SharedTier, Use, eviction_order

_NAME = re.compile(r"([0-9a-f]{64})\.kvs")
_BLOCK, _NAME_BYTES = 4096, 128
_CANDIDATES, _CANDIDATE_SECONDS = 1 << 16, 300
_FULL = (errno.ENOSPC, errno.EDQUOT)
_EVICTIONS_WHEN_FULL = 4


def _cost(size: int) -> int:
    return -(-size // _BLOCK) * _BLOCK + _NAME_BYTES


class DiskTier(SharedTier):
    def __init__(self, folder: Path, max_bytes: int | None, timeout: float, create: bool) -> None:
        self._folder = folder = folder.absolute()
        self.name = f"file://{folder}"
        self._entries = folder / "entries"
        self._incoming, self._prefix = folder / "kvcodec.incoming", f"{self._entries}/"
        self._ledger = Ledger(folder, self._entries, max_bytes, timeout)
        self._oldest: list[Listed] = []  # as of the last count; the very oldest is last
        self._counted = 0.0
        try:
            if create:
                self._create()
            elif not self._entries.is_dir():
                raise KVCodecError(f"{folder} is not a store's directory")
        except OSError as error:
            if error.errno not in _FULL:
                raise KVCodecError(f"cannot keep a store in {folder}: {error.strerror}") from None

    def _create(self) -> None:
        self._folder.mkdir(0o700, parents=True, exist_ok=True)  # a cache gives its prompt away
        self._entries.mkdir(exist_ok=True)
        with contextlib.suppress(OSError):  # it is a link, whose target is not ours to change
            descriptor = os.open(self._entries, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            try:
                share_like_folder(descriptor, self._folder)
            finally:
                os.close(descriptor)

    def _path(self, key: bytes) -> str:
        return f"{self._prefix}{key.hex()}.kvs"

    def holds(self, keys: Sequence[bytes]) -> list[bool]:
        return [os.access(self._path(key), os.F_OK) for key in keys]

    def read(self, keys: Sequence[bytes]) -> list[Any]:
        found = []
        for key in keys:
            try:
                found.append(self._read(key, MAX_BYTES))
            except (OSError, MemoryError) as error:
                found.append(error.with_traceback(None))  # which would keep the others alive
        return found

    def heads(self, keys: Sequence[bytes]) -> list[bytes | None]:
        heads: list[bytes | None] = [None] * len(keys)
        for index, key in enumerate(keys):
            with contextlib.suppress(OSError):
                if (data := self._read(key, HEAD_BYTES)) is not None:
                    heads[index] = bytes(data)
        return heads

    def _read(self, key: bytes, most: int) -> Any:
        try:
            descriptor = os.open(self._path(key), os.O_RDONLY | os.O_NONBLOCK)
        except FileNotFoundError:
            return None
        try:
            status = os.fstat(descriptor)
            if not stat.S_ISREG(status.st_mode):
                return b""
            if status.st_size > MAX_BYTES:  # its head tells a later version from damage
                most = HEAD_BYTES
            data, done = np.empty(min(status.st_size, most), np.uint8), 0
            while done < len(data) and (count := os.readv(descriptor, [data[done:].data])):
                done += count
            return data[:done]
        finally:
            os.close(descriptor)

    def touch(self, use: Use) -> None:
        for key in reversed(use.keys):
            stamp = use.wall_stamp(key)
            with contextlib.suppress(OSError):  # it is evicted, or not ours to write
                try:
                    os.utime(self._path(key), ns=(stamp, stamp))
                except PermissionError:  # only its owner may choose the time
                    os.utime(self._path(key))

    def write(self, key: bytes, entry: Entry, use: Use) -> bool:
        cost = _cost(entry.size)
        with self._turn() as balance:
            if self.holds([key])[0]:
                return True
            if cost > balance.budget or not self._shrink(balance, balance.budget - cost, use):
                return False
            self._publish_in_place_of_others(balance, key, entry, use)
            balance.used += cost
            return True

    def _publish_in_place_of_others(
        self, balance: Balance, key: bytes, entry: Entry, use: Use
    ) -> None:
        """On a full disk, old entries give way. One that a reader has open frees no room yet."""
        for evictions in range(_EVICTIONS_WHEN_FULL + 1):
            try:
                return self._publish(key, entry, use.wall_stamp(key))
            except OSError as error:
                smaller = balance.used - _cost(entry.size)
                hopeless = error.errno not in _FULL or evictions == _EVICTIONS_WHEN_FULL
                if hopeless or smaller < 0 or not self._shrink(balance, smaller, use):
                    raise

    def _publish(self, key: bytes, entry: Entry, stamp: int) -> None:
        """Without fsync: what a power cut tears fails its checksum."""
        try:
            with self._incoming.open("xb") as file:
                share_like_folder(file.fileno(), self._folder)
                file.write(entry.data.data)
            os.utime(self._incoming, ns=(stamp, stamp))
            self._incoming.replace(self._path(key))
        except OSError:
            self._incoming.unlink(missing_ok=True)
            raise

    def remove(self, keys: Sequence[bytes]) -> None:
        with self._turn() as balance:
            for key in keys:
                self._unlink(balance, key)

    def _unlink(self, balance: Balance, key: bytes, unless_used_since: int | None = None) -> bool:
        path = Path(self._path(key))
        with contextlib.suppress(FileNotFoundError):
            status = path.lstat()
            if unless_used_since in (None, status.st_mtime_ns):
                if stat.S_ISDIR(status.st_mode):  # it was never counted
                    path.rmdir()
                    return True
                path.unlink()
                balance.used -= _cost(status.st_size)
                if balance.used < 0:  # the file has grown since it was counted
                    balance.used = self._count()
                return True
        return False

    def _shrink(self, balance: Balance, size: int, use: Use) -> bool:
        """One count serves many evictions: what was written or used since is younger anyway."""
        if time.monotonic() - self._counted > _CANDIDATE_SECONDS:  # files may have been deleted
            self._oldest = []
        fruitless = False
        while balance.used > size:
            if not self._oldest:
                if fruitless:
                    return False
                balance.used, fruitless = self._count(), True
                continue
            stamp, key, _ = self._oldest.pop()
            with contextlib.suppress(OSError):  # a file that cannot go must not shield the others
                if key not in use.keys and self._unlink(balance, key, stamp):
                    self.evicted += 1
                    fruitless = False
        return True

    def _count(self) -> int:
        listed = list(self.listing())
        self._oldest = heapq.nsmallest(_CANDIDATES, listed, eviction_order())[::-1]
        self._counted = time.monotonic()
        return sum(each.size for each in listed)

    def listing(self) -> Iterator[Listed]:
        with os.scandir(self._entries) as files:
            for file in files:
                if (name := _NAME.fullmatch(file.name)) and not file.is_dir(follow_symlinks=False):
                    with contextlib.suppress(OSError):  # it is gone, or its inode is unreadable
                        status = file.stat(follow_symlinks=False)
                        key = bytes.fromhex(name[1])
                        yield Listed(status.st_mtime_ns, key, _cost(status.st_size))

    def budget(self) -> int:
        return self._ledger.budget()

    @contextlib.contextmanager
    def _turn(self) -> Iterator[Balance]:
        self._create()  # it may have been deleted, or opened to a group
        with self._ledger.turn(self._count) as balance:
            self._incoming.unlink(missing_ok=True)
            yield balance

    def close(self) -> None:
        self._oldest = []

"""The tier in a directory, which any number of processes may share.

Each entry is a file, whose modification time is that of its last use. Readers take no lock.
Writers take turns, and keep the bytes in use in a ledger. There is no index to go stale: whoever
finds that a writer did not finish counts the files again.
"""

import contextlib
import errno
import fcntl
import heapq
import os
import re
import stat
import struct
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from kvcodec.errors import KVCodecError
from kvcodec.store.entry import HEAD_BYTES, MAX_BYTES, Entry
from kvcodec.store.tier import Listed, SharedTier, Use

DEFAULT_BYTES = 64 << 30
_LEDGER = struct.Struct("<8sQQ")  # state, bytes in use, budget
_SETTLED, _CHANGING = b"KVSLEDG1", b"KVSLEDG?"
_LATER_STATE = re.compile(rb"KVSLEDG[2-9]")
_NAME = re.compile(r"([0-9a-f]{64})\.kvs")
_BLOCK, _NAME_BYTES = 4096, 128
_CANDIDATES, _CANDIDATE_SECONDS = 1 << 16, 300
_FULL = (errno.ENOSPC, errno.EDQUOT)
_EVICTIONS_WHEN_FULL = 4


@dataclass
class _Ledger:
    used: int
    budget: int


def _cost(size: int) -> int:
    return -(-size // _BLOCK) * _BLOCK + _NAME_BYTES


class DiskTier(SharedTier):
    def __init__(self, folder: Path, max_bytes: int | None, timeout: float, create: bool) -> None:
        self._folder = folder = folder.absolute()
        self.name = f"file://{folder}"
        self._entries, self._ledger = folder / "entries", folder / "kvcodec.ledger"
        self._incoming, self._prefix = folder / "kvcodec.incoming", f"{self._entries}/"
        self._max_bytes, self._timeout = max_bytes, timeout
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

    def _path(self, key: bytes) -> str:
        return f"{self._prefix}{key.hex()}.kvs"

    def holds(self, keys: Sequence[bytes]) -> list[bool]:
        return [os.access(self._path(key), os.F_OK) for key in keys]

    def read(self, keys: Sequence[bytes]) -> list[Any]:
        return [self._read(key, MAX_BYTES) for key in keys]

    def heads(self, keys: Sequence[bytes]) -> list[bytes | None]:
        found = (self._read(key, HEAD_BYTES) for key in keys)
        return [None if data is None else bytes(data) for data in found]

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
        for key, stamp in use.stamps.items():
            with contextlib.suppress(OSError):  # evicted, or another user's
                os.utime(self._path(key), ns=(stamp, stamp))

    def write(self, key: bytes, entry: Entry, use: Use) -> bool:
        cost = _cost(entry.size)
        with self._turn() as ledger:
            if self.holds([key])[0]:
                return True
            if cost > ledger.budget or not self._shrink(ledger, ledger.budget - cost, use):
                return False
            self._publish_in_place_of_others(ledger, key, entry, use)
            ledger.used += cost
            return True

    def _publish_in_place_of_others(
        self, ledger: _Ledger, key: bytes, entry: Entry, use: Use
    ) -> None:
        """On a full disk, old entries give way. One that a reader has open frees no room yet."""
        for evictions in range(_EVICTIONS_WHEN_FULL + 1):
            try:
                return self._publish(key, entry, use.stamps[key])
            except OSError as error:
                smaller = ledger.used - _cost(entry.size)
                hopeless = error.errno not in _FULL or evictions == _EVICTIONS_WHEN_FULL
                if hopeless or smaller < 0 or not self._shrink(ledger, smaller, use):
                    raise

    def _publish(self, key: bytes, entry: Entry, stamp: int) -> None:
        """Without fsync: what a power cut tears fails its checksum."""
        try:
            with self._incoming.open("xb") as file:
                file.write(entry.data.data)
            os.utime(self._incoming, ns=(stamp, stamp))
            self._incoming.replace(self._path(key))
        except OSError:
            self._incoming.unlink(missing_ok=True)
            raise

    def remove(self, keys: Sequence[bytes]) -> None:
        with self._turn() as ledger:
            for key in keys:
                self._unlink(ledger, key)

    def _unlink(self, ledger: _Ledger, key: bytes, unless_used_since: int | None = None) -> bool:
        path = Path(self._path(key))
        with contextlib.suppress(FileNotFoundError):
            status = path.lstat()
            if unless_used_since in (None, status.st_mtime_ns):
                path.unlink()
                ledger.used = max(ledger.used - _cost(status.st_size), 0)
                return True
        return False

    def _shrink(self, ledger: _Ledger, size: int, use: Use) -> bool:
        """One count serves many evictions: what was written or used since is younger anyway."""
        if time.monotonic() - self._counted > _CANDIDATE_SECONDS:  # files may have been deleted
            self._oldest = []
        fruitless = False
        while ledger.used > size:
            if not self._oldest:
                if fruitless:
                    return False
                ledger.used, fruitless = self._count(), True
                continue
            stamp, key, _ = self._oldest.pop()
            if key not in use.stamps and self._unlink(ledger, key, stamp):
                self.evicted += 1
                fruitless = False
        return True

    def _count(self) -> int:
        listed = list(self.listing())
        self._oldest = heapq.nsmallest(_CANDIDATES, listed)[::-1]
        self._counted = time.monotonic()
        return sum(each.size for each in listed)

    def listing(self) -> Iterator[Listed]:
        with os.scandir(self._entries) as files:
            for file in files:
                if (name := _NAME.fullmatch(file.name)) and not file.is_dir(follow_symlinks=False):
                    with contextlib.suppress(FileNotFoundError):
                        status = file.stat(follow_symlinks=False)
                        key = bytes.fromhex(name[1])
                        yield Listed(status.st_mtime_ns, key, _cost(status.st_size))

    def budget(self) -> int:
        """This object's own, or else the last writer's."""
        if self._max_bytes is not None:
            return self._max_bytes
        with contextlib.suppress(OSError, struct.error), self._ledger.open("rb") as file:
            state, _, budget = _LEDGER.unpack(file.read(_LEDGER.size))
            if state in (_SETTLED, _CHANGING):
                return int(budget)
        return DEFAULT_BYTES

    @contextlib.contextmanager
    def _turn(self) -> Iterator[_Ledger]:
        if not self._entries.is_dir():
            self._create()
        descriptor = os.open(self._ledger, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
        try:
            self._lock(descriptor)
            state, used, _ = _LEDGER.unpack(os.read(descriptor, _LEDGER.size).ljust(_LEDGER.size))
            if _LATER_STATE.fullmatch(state):
                raise OSError(
                    f"its ledger is of version {state[-1:].decode()}, so only a newer kvcodec may "
                    f"change it; if none uses the directory, delete {self._ledger.name}"
                )
            self._incoming.unlink(missing_ok=True)
            ledger = _Ledger(used if state == _SETTLED else self._count(), self.budget())

            def record(state: bytes) -> None:
                os.pwrite(descriptor, _LEDGER.pack(state, ledger.used, ledger.budget), 0)

            record(_CHANGING)
            try:
                yield ledger
            except OSError:  # it is still right, and a full disk must not cost a count each time
                record(_SETTLED)
                raise
            record(_SETTLED)
        finally:
            fcntl.flock(descriptor, fcntl.LOCK_UN)  # closing would leave it to a forked child
            os.close(descriptor)

    def _lock(self, descriptor: int) -> None:
        deadline = time.monotonic() + self._timeout
        while True:
            with contextlib.suppress(BlockingIOError):
                return fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if time.monotonic() > deadline:
                raise TimeoutError(f"another writer has held its lock for {self._timeout:g} s")
            time.sleep(0.0005)

    def close(self) -> None:
        self._oldest = []

"""A directory's ledger: the file on which writers take turns, and which has the bytes in use.

Counting the entries takes long, so the ledger's figure is used for as long as nothing but writers
that finished their turns has changed the directory. docs/formats/store.md has its bytes.
"""

import contextlib
import fcntl
import os
import re
import struct
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from kvcodec.container import checksum
from kvcodec.store.tiers.disk_permissions import share_like_folder

DEFAULT_BYTES = 64 << 30
_RECORD = struct.Struct("<8sQQQQ")
_SHORT_RECORD_BYTES = 24  # release 0.1.0 writes only the first three fields
_SETTLED, _CHANGING = b"KVSLEDG1", b"KVSLEDG?"
_LATER_STATE = re.compile(rb"KVSLEDG[2-9]")
# The seal misses a file that changes in place, or arrives during a turn. This bounds how long for.
_RECOUNT_SECONDS = 3600
_BACKDATING_NS = 2 * 10**9  # the coarsest tick of any file system's clock


class _Record(NamedTuple):
    state: bytes
    used: int
    budget: int
    counted_at: int  # in seconds since 1970
    seal: int

    @staticmethod
    def read(descriptor: int) -> "_Record":
        data = os.pread(descriptor, _RECORD.size, 0)
        if len(data) < _SHORT_RECORD_BYTES and not _LATER_STATE.match(data):
            data = b""
        return _Record(*_RECORD.unpack(data.ljust(_RECORD.size, b"\0")))


@dataclass
class Balance:
    """In bytes. A writer keeps `used` up to date during its turn."""

    used: int
    budget: int


class Ledger:
    """That of the store in `folder`, whose entries are in `entries`."""

    def __init__(self, folder: Path, entries: Path, max_bytes: int | None, timeout: float) -> None:
        self._folder, self._entries, self._path = folder, entries, folder / "kvcodec.ledger"
        self._max_bytes, self._timeout = max_bytes, timeout

    def budget(self) -> int:
        """This object's own, or else the last writer's."""
        if self._max_bytes is not None:
            return self._max_bytes
        with contextlib.suppress(OSError), self._path.open("rb") as file:
            record = _Record.read(file.fileno())
            if record.state in (_SETTLED, _CHANGING):
                return record.budget
        return DEFAULT_BYTES

    @contextlib.contextmanager
    def turn(self, count: Callable[[], int]) -> Iterator[Balance]:
        """Keeps other writers out. `count` gives the bytes in use, if the ledger's are in doubt."""
        with self._locked() as descriptor:
            state, used, _, counted_at, seal = _Record.read(descriptor)
            if _LATER_STATE.match(state):
                raise OSError(
                    f"its ledger is of version {state[-1:].decode()}, so only a newer kvcodec may "
                    f"change it; if none uses the directory, delete {self._path.name}"
                )
            now = max(int(time.time()), 0)
            recent = abs(now - counted_at) < _RECOUNT_SECONDS
            if not (state == _SETTLED and recent and seal == self._seal(used)):
                used, counted_at = count(), now
            balance = Balance(used, self.budget())

            def record(state: bytes, seal: int) -> None:
                fields = _Record(state, balance.used, balance.budget, counted_at, seal)
                os.pwrite(descriptor, _RECORD.pack(*fields), 0)

            def settle() -> None:
                self._backdate_entries()
                record(_SETTLED, self._seal(balance.used))

            record(_CHANGING, 0)
            try:
                yield balance
            except OSError:  # it is still right, and a full disk must not cost a count each time
                settle()
                raise
            settle()

    def _seal(self, used: int) -> int:
        """Differs once a file has come or gone, or if the ledger is damaged or another store's."""
        status = self._entries.stat()
        facts = f"{used} {status.st_ino} {status.st_mtime_ns} {status.st_ctime_ns}"
        return checksum(facts.encode())

    def _backdate_entries(self) -> None:
        """Or a file that arrives within the same tick of the clock would leave the time as is."""
        earlier = time.time_ns() - _BACKDATING_NS
        with contextlib.suppress(PermissionError):  # only the owner may
            os.utime(self._entries, ns=(earlier, earlier))

    @contextlib.contextmanager
    def _locked(self) -> Iterator[int]:
        descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(os.close, descriptor)
            share_like_folder(descriptor, self._folder)
            self._lock(descriptor)
            # Closing alone would leave the lock to a forked child.
            cleanup.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)
            yield descriptor

    def _lock(self, descriptor: int) -> None:
        deadline = time.monotonic() + self._timeout
        while True:
            with contextlib.suppress(BlockingIOError):
                return fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if time.monotonic() > deadline:
                raise TimeoutError(f"another writer has held its lock for {self._timeout:g} s")
            time.sleep(0.0005)

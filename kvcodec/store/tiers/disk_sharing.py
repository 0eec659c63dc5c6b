"""How processes and users share a store's directory: the writers' lock, the ledger, and modes.

The ledger is the file that writers lock, and it records the bytes in use. Counting the entries
takes long, so its figure is used for as long as only completed transactions have changed the
directory. docs/formats/store.md has its bytes.
"""

import contextlib
import fcntl
import os
import re
import stat
import struct
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from kvcodec.container import checksum

DEFAULT_BYTES = 64 << 30
_RECORD = struct.Struct("<8sQQQQ")  # the fields of Record
_SHORT_RECORD_BYTES = 24  # Release 0.1.0 writes only the first three fields.
_SETTLED, _CHANGING = b"KVSLEDG1", b"KVSLEDG?"
_LATER_STATE = re.compile(rb"KVSLEDG[2-9]")
# The seal misses a file that changes in place, or arrives during a transaction. A periodic
# count bounds how long the figure can then be wrong.
_RECOUNT_SECONDS = 3600
_BACKDATING_NS = 2 * 10**9  # This is the coarsest tick of any file system's clock.
_LOCK_POLL_SECONDS = 0.0005  # flock has no timeout, so a waiting writer polls.


@dataclass
class Record:
    """The ledger's fields. A writer keeps `used` up to date during its transaction."""

    state: bytes
    used: int  # in bytes, like the budget
    budget: int
    counted_at: int  # in seconds since 1970
    seal: int

    @staticmethod
    def read(descriptor: int) -> "Record":
        """A new or torn ledger reads as all zeros, which is no valid state."""
        data = os.pread(descriptor, _RECORD.size, 0)
        if len(data) < _SHORT_RECORD_BYTES and not _LATER_STATE.match(data):
            data = b""
        return Record(*_RECORD.unpack(data.ljust(_RECORD.size, b"\0")))

    def write(self, descriptor: int, state: bytes, seal: int) -> None:
        os.pwrite(descriptor, _RECORD.pack(state, self.used, self.budget, self.counted_at, seal), 0)


class Ledger:
    """The ledger of the store in `folder`, whose files are in `entries`."""

    def __init__(self, folder: Path, entries: Path, max_bytes: int | None, timeout: float) -> None:
        self._folder, self._entries, self._path = folder, entries, folder / "kvcodec.ledger"
        self._max_bytes, self._timeout = max_bytes, timeout

    def budget(self) -> int:
        """Returns the budget that this object was given, or else the last writer's."""
        if self._max_bytes is not None:
            return self._max_bytes
        with contextlib.suppress(OSError), self._path.open("rb") as file:
            record = Record.read(file.fileno())
            if record.state in (_SETTLED, _CHANGING):
                return record.budget
        return DEFAULT_BYTES

    def admits(self, cost: int) -> bool:
        """Tells, without the lock, whether the ledger is ours to change, and `cost` bytes fit."""
        try:
            descriptor = os.open(self._path, os.O_RDWR | os.O_NOFOLLOW)
        except FileNotFoundError:
            return cost <= self.budget()
        except OSError:
            return False
        try:
            return not _LATER_STATE.match(Record.read(descriptor).state) and cost <= self.budget()
        finally:
            os.close(descriptor)

    @contextlib.contextmanager
    def transaction(self, count: Callable[[], int]) -> Iterator[Record]:
        """Keeps other writers out while the caller changes the directory and the record.

        `count` is called for the bytes in use if the ledger's figure is in doubt.
        """
        with self._locked() as descriptor:
            record = Record.read(descriptor)
            if _LATER_STATE.match(state := record.state):
                raise OSError(
                    f"its ledger is of version {state[-1:].decode()}, so only a newer kvcodec may "
                    f"change it; if none uses the directory, delete {self._path.name}"
                )
            now = max(int(time.time()), 0)
            recent = abs(now - record.counted_at) < _RECOUNT_SECONDS
            if not (state == _SETTLED and recent and record.seal == self._seal(record.used)):
                record.used, record.counted_at = count(), now
            record.budget = self.budget()
            record.write(descriptor, _CHANGING, seal=0)
            try:
                yield record
            except OSError:  # The figure is still right, and a full disk must not force counts.
                self._settle(descriptor, record)
                raise
            self._settle(descriptor, record)

    def _settle(self, descriptor: int, record: Record) -> None:
        # The directory's time is set back, so that a file arriving in the same tick changes it.
        earlier = time.time_ns() - _BACKDATING_NS
        with contextlib.suppress(PermissionError):  # Only the directory's owner may do so.
            os.utime(self._entries, ns=(earlier, earlier))
        record.write(descriptor, _SETTLED, self._seal(record.used))

    def _seal(self, used: int) -> int:
        """Returns a checksum that ties the figure to the directory's present state.

        It differs once a file has come or gone, or if the ledger is damaged or another store's.
        """
        status = self._entries.stat()
        facts = f"{used} {status.st_ino} {status.st_mtime_ns} {status.st_ctime_ns}"
        return checksum(facts.encode())

    @contextlib.contextmanager
    def _locked(self) -> Iterator[int]:
        """Opens and locks the ledger, and yields its descriptor."""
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
            time.sleep(_LOCK_POLL_SECONDS)


def share_like_folder(descriptor: int, folder: Path) -> None:
    """Opens a file or directory to the users who may write to `folder`, whatever the umask.

    It leaves alone one that belongs to another user, whose store did this when making it.
    """
    shared = folder.stat()
    for_group = shared.st_mode & stat.S_IWGRP
    for_all = shared.st_mode & stat.S_IWOTH
    like_tmp = for_all and shared.st_mode & stat.S_ISVTX  # There, users' files stay their own.
    if not for_group or like_tmp:
        return
    status = os.fstat(descriptor)
    rights = 0o777 if stat.S_ISDIR(status.st_mode) else 0o666
    users = stat.S_IRWXG | stat.S_IRWXO if for_all else stat.S_IRWXG
    wanted = stat.S_IMODE(status.st_mode) | (rights & users)
    with contextlib.suppress(OSError):  # It is not ours, or the file system has no modes.
        if not for_all and status.st_gid != shared.st_gid:
            os.fchown(descriptor, -1, shared.st_gid)
        if wanted != stat.S_IMODE(status.st_mode):
            os.fchmod(descriptor, wanted)

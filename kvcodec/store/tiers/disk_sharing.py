"""How processes and users share a store's directory: the writers' lock, the ledger, and modes.

The ledger is the file that writers lock, and it records the bytes in use. Counting the entries
takes long, so it is never done under the lock, and the ledger's figure is used for as long as only
completed transactions have changed the directory. docs/formats/store.md has its bytes.
"""

# Paths are strings here, since pathlib costs more than most of these system calls.
# ruff: noqa: PTH108, PTH116

import contextlib
import fcntl
import os
import re
import stat
import struct
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from kvcodec.container import checksum
from kvcodec.store.tiers.protocol import Usage

DEFAULT_BYTES = 64 << 30
_FILE_NAME = "kvcodec.ledger"
_RECORD = struct.Struct("<8sQQQQQ")  # the fields of Record
_SHORT_RECORD_BYTES = 24  # Release 0.1.0 writes only the first three fields.
_SETTLED, _CHANGING = b"KVSLEDG1", b"KVSLEDG?"
_LATER_STATE = re.compile(rb"KVSLEDG[2-9]")
_TURNOVER_MODULUS = 1 << 64
# The seal misses a file that changes in place, or arrives during a transaction. A periodic
# count bounds how long the figure can then be wrong.
_RECOUNT_SECONDS = 3600
_MAX_COUNTS = 2  # A busy writer of release 0.1.0 disturbs every count, so the last has to do.
_BACKDATING_NS = 2 * 10**9  # This is the coarsest tick of any file system's clock.
_LOCK_POLL_SECONDS = 0.0005  # flock has no timeout, so a waiting writer polls.
# A process's threads queue here for a ledger, so that only one of them polls. The key has the
# process id, since a forked child may inherit a lock that is held.
_turns = weakref.WeakValueDictionary[tuple[int, str], threading.Lock]()


@dataclass
class Record:
    """The ledger's fields. A writer calls `account` for each file that it adds or removes."""

    state: bytes
    used: int  # in bytes, like the budget
    budget: int
    counted_at: int  # in seconds since 1970
    seal: int
    turnover: int  # the sum of all bytes that were added or removed

    @staticmethod
    def read(descriptor: int) -> "Record":
        """A new or torn ledger reads as all zeros, which is no valid state."""
        data = os.pread(descriptor, _RECORD.size, 0)
        if len(data) < _SHORT_RECORD_BYTES and not _LATER_STATE.match(data):
            data = b""
        return Record(*_RECORD.unpack(data.ljust(_RECORD.size, b"\0")))

    def write(self, descriptor: int, state: bytes, seal: int) -> None:
        self.state, self.seal = state, seal
        data = _RECORD.pack(state, self.used, self.budget, self.counted_at, seal, self.turnover)
        os.pwrite(descriptor, data, 0)

    def account(self, change: int) -> None:
        self.used += change
        self.turnover = (self.turnover + abs(change)) % _TURNOVER_MODULUS

    @property
    def is_wrong(self) -> bool:
        """Tells whether more was removed than counted, as when a file has grown in place."""
        return self.used < 0

    def require_known_version(self) -> None:
        if _LATER_STATE.match(self.state):
            raise OSError(
                f"its ledger is of version {self.state[-1:].decode()}, so only a newer kvcodec may "
                f"change it; if none uses the directory, delete {_FILE_NAME}"
            )


def _now() -> int:
    return max(int(time.time()), 0)


def _is_recent(record: Record) -> bool:
    return abs(_now() - record.counted_at) < _RECOUNT_SECONDS


class Ledger:
    """The ledger of the store in `folder`, whose files are in `entries`."""

    def __init__(self, folder: Path, entries: Path, max_bytes: int | None, timeout: float) -> None:
        self._entries, self._path = str(entries), str(folder / _FILE_NAME)
        self._former_incoming = str(folder / "kvcodec.incoming")
        self._max_bytes, self._timeout = max_bytes, timeout
        self._turn = _turns.setdefault((os.getpid(), self._path), threading.Lock())
        self._counting = threading.Lock()

    def usage(self) -> Usage:
        """Returns the last writer's figure, and its budget unless this object was given one."""
        try:
            record = self._peek(os.O_RDONLY | os.O_NONBLOCK)
        except OSError:
            return Usage(used=None, budget=self._budget(None))
        if record is None:
            return Usage(used=0, budget=self._budget(None))
        is_known = record.state in (_SETTLED, _CHANGING)
        return Usage(used=record.used if is_known else None, budget=self._budget(record))

    def writable_budget(self) -> int:
        """Returns the budget, or raises OSError if the ledger is not ours to change."""
        if record := self._peek(os.O_RDWR | os.O_NOFOLLOW):
            record.require_known_version()
        return self._budget(record)

    def _peek(self, flags: int) -> Record | None:
        """Reads the ledger without its lock. Returns None if there is none yet."""
        try:
            descriptor = os.open(self._path, flags)
        except FileNotFoundError:
            return None
        try:
            return Record.read(descriptor)
        finally:
            os.close(descriptor)

    def _budget(self, record: Record | None) -> int:
        if self._max_bytes is not None:
            return self._max_bytes
        return record.budget if record and record.state in (_SETTLED, _CHANGING) else DEFAULT_BYTES

    @contextlib.contextmanager
    def transaction(self, folder: os.stat_result, count: Callable[[], int]) -> Iterator[Record]:
        """Keeps other writers out while the caller changes the directory and the record.

        `count` is first called for the bytes in use, without the lock, if the figure is in doubt
        or old.
        """
        with self._locked(folder) as (descriptor, record):
            if self._is_sound(record) and _is_recent(record):
                yield from self._change(descriptor, record)
                return
        with self._counting, self._locked_after_count(folder, count) as (descriptor, record):
            yield from self._change(descriptor, record)

    @contextlib.contextmanager
    def _locked_after_count(
        self, folder: os.stat_result, count: Callable[[], int]
    ) -> Iterator[tuple[int, Record]]:
        """Counts until the figure is sound, by this writer's count or another's.

        Writers leave the entries alone while the figure is in doubt, so that count is exact. If the
        figure is only old, the others go on. The count may then differ from it by what they added
        and removed meanwhile, and a greater difference puts the figure in doubt.
        """
        before: Record | None = None
        counted, counts, stamp_before = 0, 0, None
        while True:
            with self._locked(folder) as (descriptor, record):
                sound, stamp = self._is_sound(record), self._stamp()
                exact = record == before and stamp == stamp_before
                if exact or (counts >= _MAX_COUNTS and not sound):
                    record.used = counted if exact else _cautious_figure(counted, record)
                    record.counted_at = _now()
                    yield descriptor, record
                    return
                if not sound:
                    # Release 0.1.0 writes this file under the lock, so its writer was killed.
                    with contextlib.suppress(OSError):
                        os.unlink(self._former_incoming)
                elif counts == 0 and not _is_recent(record):
                    record.counted_at = _now()  # This tells the others that they need not count.
                    record.write(descriptor, _SETTLED, record.seal)
                elif counts == 1 and before and _contradicts(counted, before, record):
                    record.write(descriptor, _CHANGING, seal=0)
                else:
                    yield descriptor, record
                    return
            before, stamp_before = record, stamp
            counted, counts = count(), counts + 1

    def _change(self, descriptor: int, record: Record) -> Iterator[Record]:
        record.budget = self._budget(record)
        record.write(descriptor, _CHANGING, seal=0)
        try:
            yield record
        except OSError:  # The figure is still right, and a full disk must not force counts.
            self._settle(descriptor, record)
            raise
        self._settle(descriptor, record)

    def _settle(self, descriptor: int, record: Record) -> None:
        if record.is_wrong:  # The ledger stays in doubt.
            return
        # The directory's time is set back, so that a file arriving in the same tick changes it.
        earlier = time.time_ns() - _BACKDATING_NS
        with contextlib.suppress(PermissionError):  # Only the directory's owner may do so.
            os.utime(self._entries, ns=(earlier, earlier))
        record.write(descriptor, _SETTLED, self._seal(record.used))

    def _is_sound(self, record: Record) -> bool:
        return record.state == _SETTLED and record.seal == self._seal(record.used)

    def _seal(self, used: int) -> int:
        """Returns a checksum that ties the figure to the directory's present state.

        It differs once a file has come or gone, or if the ledger is damaged or another store's.
        """
        return checksum(f"{used} {self._stamp()}".encode())

    def _stamp(self) -> str | None:
        try:
            status = os.stat(self._entries)
        except FileNotFoundError:
            return None
        return f"{status.st_ino} {status.st_mtime_ns} {status.st_ctime_ns}"

    @contextlib.contextmanager
    def _locked(self, folder: os.stat_result) -> Iterator[tuple[int, Record]]:
        """Opens and locks the ledger, and yields its descriptor and its record."""
        descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(os.close, descriptor)
            share_like_folder(descriptor, folder)
            deadline = time.monotonic() + self._timeout
            if not self._turn.acquire(timeout=min(self._timeout, threading.TIMEOUT_MAX)):
                raise self._timed_out()
            cleanup.callback(self._turn.release)
            self._lock(descriptor, deadline)
            # Closing alone would leave the lock to a forked child.
            cleanup.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)
            record = Record.read(descriptor)
            record.require_known_version()
            yield descriptor, record

    def _lock(self, descriptor: int, deadline: float) -> None:
        while True:
            with contextlib.suppress(BlockingIOError):
                return fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if time.monotonic() > deadline:
                raise self._timed_out()
            time.sleep(_LOCK_POLL_SECONDS)

    def _timed_out(self) -> TimeoutError:
        return TimeoutError(f"another writer has held its lock for {self._timeout:g} s")


def _cautious_figure(counted: int, record: Record) -> int:
    """Mends a count that may have missed new files, by the figure that release 0.1.0 keeps."""
    return max(counted, min(record.used, record.budget)) if record.state == _SETTLED else counted


def _contradicts(counted: int, before: Record, after: Record) -> bool:
    """Tells whether a count differs from the figure by more than came and went while it ran."""
    return abs(counted - after.used) > (after.turnover - before.turnover) % _TURNOVER_MODULUS


def make_shared_folder(path: Path, folder: os.stat_result) -> None:
    """Makes a directory inside a store's `folder`, unless it exists, and shares it like that."""
    path.mkdir(exist_ok=True)
    with contextlib.suppress(OSError):  # It is a link, whose target is not ours to change.
        descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        try:
            share_like_folder(descriptor, folder)
        finally:
            os.close(descriptor)


def share_like_folder(descriptor: int, folder: os.stat_result) -> None:
    """Opens a file or directory to the users who may write to `folder`, whatever the umask.

    It leaves alone one that belongs to another user, whose store did this when making it.
    """
    for_group = folder.st_mode & stat.S_IWGRP
    for_all = folder.st_mode & stat.S_IWOTH
    like_tmp = for_all and folder.st_mode & stat.S_ISVTX  # There, users' files stay their own.
    if not for_group or like_tmp:
        return
    status = os.fstat(descriptor)
    rights = 0o777 if stat.S_ISDIR(status.st_mode) else 0o666
    users = stat.S_IRWXG | stat.S_IRWXO if for_all else stat.S_IRWXG
    wanted = stat.S_IMODE(status.st_mode) | (rights & users)
    with contextlib.suppress(OSError):  # It is not ours, or the file system has no modes.
        if not for_all and status.st_gid != folder.st_gid:
            os.fchown(descriptor, -1, folder.st_gid)
        if wanted != stat.S_IMODE(status.st_mode):
            os.fchmod(descriptor, wanted)

"""Files on their way into or out of a directory's entries.

Writing an entry's bytes and freeing them take milliseconds, while a rename takes microseconds. So
both happen under other names, beside `entries`, and only the renames need the writers' lock.
"""

# Paths are strings here, since pathlib costs more than most of these system calls.
# ruff: noqa: PTH104, PTH108

import contextlib
import fcntl
import itertools
import os
import secrets
from collections.abc import Iterable, Iterator
from pathlib import Path

from kvcodec.store.tiers.disk_sharing import share_like_folder

_INCOMING, _OUTGOING = "kvcodec.incoming.", "kvcodec.outgoing."


class Transit:
    """Makes the files in transit of one tier, and removes those that killed writers have left."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._token = str(folder), secrets.token_hex(8)
        self._serials = itertools.count()

    def _new_path(self, kind: str) -> str:
        return f"{self._folder}/{kind}{self._token}.{next(self._serials)}"

    @contextlib.contextmanager
    def incoming(
        self, parts: Iterable[memoryview], used_ns: int, folder: os.stat_result
    ) -> Iterator[str]:
        """Writes a file, and yields its path. It is removed unless the caller renames it.

        It needs no fsync, as a torn entry fails its checksum.
        """
        path, descriptor = self._create_locked()
        try:
            share_like_folder(descriptor, folder)
            for data in parts:
                while data:
                    data = data[os.write(descriptor, data) :]
            os.close(os.dup(descriptor))  # NFS reports a full disk only on a close.
            os.utime(descriptor, ns=(used_ns, used_ns))
            yield path
        finally:
            discard(path)
            os.close(descriptor)

    def _create_locked(self) -> tuple[str, int]:
        """Makes an empty file, whose lock tells `sweep` that its writer is alive."""
        while True:
            path = self._new_path(_INCOMING)
            descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
            with contextlib.ExitStack() as failure:
                failure.callback(os.close, descriptor)
                failure.callback(discard, path)
                with contextlib.suppress(BlockingIOError, FileNotFoundError):  # A sweep was first.
                    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    os.lstat(path)
                    failure.pop_all()
                    return path, descriptor

    def take_out(self, path: str, outgoing: list[str]) -> None:
        """Moves a file out of the entries, and adds it to `outgoing`, for the caller to discard."""
        target = self._new_path(_OUTGOING)
        try:
            os.rename(path, target)
        except OSError:  # A full disk may have no room for the new name.
            os.unlink(path)
        else:
            outgoing.append(target)

    def sweep(self) -> None:
        """Removes the outgoing files, and the incoming ones that no writer has locked."""
        with contextlib.suppress(OSError), os.scandir(self._folder) as files:
            for file in files:
                if file.name.startswith(_OUTGOING):
                    discard(file.path)
                elif file.name.startswith(_INCOMING):
                    _discard_if_abandoned(file.path)


def discard(path: str) -> None:
    """Removes a file in transit, if it is still there. One that cannot go is left to a sweep."""
    with contextlib.suppress(OSError):
        os.unlink(path)


def _discard_if_abandoned(path: str) -> None:
    with contextlib.suppress(OSError):
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
            os.unlink(path)
        finally:
            os.close(descriptor)

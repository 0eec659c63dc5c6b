"""The copies of profiles in a store's directory. Each is an ordinary profile's file."""

import contextlib
import os
import re
import stat
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path

from kvcodec.profile.file import HASH_PATTERN
from kvcodec.store.tiers.disk_sharing import make_shared_folder
from kvcodec.store.tiers.disk_transit import Transit
from kvcodec.store.tiers.protocol import PART_BYTES, ProfileCopies

_FILE_NAME = re.compile(rf"({HASH_PATTERN})\.profile")


class DiskProfiles(ProfileCopies):
    """Keeps each in `folder/profiles/<hash>.profile`, where the ledger and eviction never look.

    Args:
        folder_status: makes the store's directory if it is missing, and returns its status.
    """

    def __init__(self, folder: Path, folder_status: Callable[[], os.stat_result]) -> None:
        self._profiles, self._transit = folder / "profiles", Transit(folder)
        self._folder_status = folder_status

    def _path(self, digest: str) -> Path:
        return self._profiles / f"{digest}.profile"

    def hashes(self) -> list[str]:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            names = (_FILE_NAME.fullmatch(path.name) for path in self._profiles.iterdir())
            return sorted(name[1] for name in names if name)
        return []

    def size(self, digest: str) -> int | None:
        with contextlib.suppress(FileNotFoundError):
            if stat.S_ISREG((status := self._path(digest).stat()).st_mode):
                return status.st_size
        return None

    def read(self, digest: str) -> Iterator[bytes]:
        def without_waiting(path: str, flags: int) -> int:
            return os.open(path, flags | os.O_NONBLOCK)  # A pipe may have taken the file's place.

        with open(self._path(digest), "rb", opener=without_waiting) as file:
            yield from iter(partial(file.read, PART_BYTES), b"")

    def write(self, digest: str, size: int, parts: Iterable[bytes]) -> None:
        folder = self._folder_status()
        make_shared_folder(self._profiles, folder)
        with self._transit.incoming(map(memoryview, parts), time.time_ns(), folder) as incoming:
            with Path(incoming).open("rb") as file:
                os.fsync(file)  # Unlike an entry, it cannot be computed again after a power cut.
            Path(incoming).replace(self._path(digest))

    def remove(self, digest: str) -> None:
        self._path(digest).unlink(missing_ok=True)

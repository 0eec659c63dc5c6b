"""Removes an input for `--rm`, once it is certain that the output can take its place."""

import os
import stat
from pathlib import Path
from typing import NamedTuple

from kvcodec.cli.paths import Job
from kvcodec.cli.terminal import say
from kvcodec.errors import KVCodecError
from kvcodec.files.digests import digest_of
from kvcodec.runtime.atomic import opened_folder
from kvcodec.runtime.paths import STREAM, opened, os_errors


class _Version(NamedTuple):
    """What changes when a file is written to or replaced."""

    device: int
    inode: int
    modified_ns: int
    digest: bytes  # The time stamp is coarse, and misses writes through a mapping.


def why_not_removable(job: Job) -> str:
    """Says why `--rm` does not apply to a job, or returns "" if it does."""
    if job.source == STREAM:
        return "it is standard input"
    if job.out == STREAM:
        return "nothing shows that standard output reaches a disk"
    try:
        is_regular = stat.S_ISREG(os.lstat(job.source).st_mode)
    except (OSError, ValueError):  # The job itself will report that.
        return ""
    # Removing a link would free nothing, and it may be one such as /dev/stdin.
    return "" if is_regular else "it is a link, a pipe or a device"


class Removal:
    """Remembers an input as it is before its job reads it, and removes it if it stays that way."""

    def __init__(self, job: Job) -> None:
        self._job, self._before = job, _version_of(job.source)

    @staticmethod
    def prepare(job: Job, *, quiet: bool) -> "Removal | None":
        """Returns None, with a note, for a job to which `--rm` does not apply."""
        if not (reason := why_not_removable(job)):
            return Removal(job)
        if not quiet and job.source != STREAM:
            say(f"note: {job.source} is kept, since {reason}", to_stderr=True)
        return None

    @property
    def digest(self) -> bytes:
        return self._before.digest

    def refusal(self, reason: str) -> KVCodecError:
        return KVCodecError(f"{self._job.source} is kept, since {reason}")

    def finish(self) -> None:
        """Removes the input. The output must have been written, which also syncs its bytes."""
        source, out = self._job.source, self._job.out
        # A crash must not undo the output's name, or those of new folders, and keep the removal.
        above_mirror = (each.parent for each in Path(out).parents[: self._job.mirrored])
        for folder in (Path(os.path.realpath(out)).parent, *above_mirror):
            with (
                os_errors(f"{source} is kept, since {folder} cannot be synced"),
                opened_folder(folder) as descriptor,
            ):
                os.fsync(descriptor)
        if _version_of(source) != self._before:
            raise self.refusal(f"it changed while {out} was written")
        with os_errors(f"cannot remove {source}"):
            Path(source).unlink()


def _version_of(path: str) -> _Version:
    with opened(path) as file, os_errors(f"cannot read {path}"):
        digest = digest_of(file)
        status = os.lstat(path)  # This comes last, to notice a write during the reading.
    return _Version(status.st_dev, status.st_ino, status.st_mtime_ns, digest)

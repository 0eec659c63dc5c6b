"""Files that appear whole or not at all."""

import contextlib
import errno
import fcntl
import os
import secrets
import stat
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO, TypeAlias

from kvcodec.errors import KVCodecError
from kvcodec.runtime.access import Access, creation_mode, grant

StrPath: TypeAlias = str | os.PathLike[str]
_PARTIAL = ".kvcodec-{}.partial"


def check_writable(path: StrPath, overwrite: bool) -> Path:
    """The file that `path` leads to, if it may be written."""
    try:
        target = Path(os.path.realpath(path))
        has_directory, existing = target.parent.is_dir(), None
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            existing = target.stat()
    except (OSError, ValueError) as error:  # the latter for a name with a null character
        raise _cannot_write(path, error) from error
    if not has_directory:
        raise KVCodecError(f"cannot write {path}: its directory does not exist")
    if existing and not stat.S_ISREG(existing.st_mode):
        raise KVCodecError(f"cannot write {path}: it is not a regular file")
    if existing and not overwrite:
        raise KVCodecError(f"{path} exists; pass --force (in Python, overwrite=True) to replace it")
    return target


@contextlib.contextmanager
def atomic_file(
    path: StrPath, *, overwrite: bool = True, sources: Sequence[Access] = ()
) -> Iterator[BinaryIO]:
    """Yields a seekable file, which takes the place of `path` if the block ends normally.

    Args:
        sources: the access to the files that it is made from. It is as private as each of them.
    """
    try:
        target = check_writable(path, overwrite)
        replaced = None
        with contextlib.suppress(FileNotFoundError):
            replaced = Access.of(target)
        partial = target.with_name(_PARTIAL.format(secrets.token_hex(8)))
        _sweep(target.parent)
        descriptor, named = _create(partial, creation_mode(replaced, sources))
        try:
            with os.fdopen(descriptor, "w+b") as file:
                grant(descriptor, replaced, sources)
                yield file
                file.flush()
                os.fsync(descriptor)
                if not named:
                    # A directory descriptor makes Python use linkat, which can follow the link.
                    os.link(f"/proc/self/fd/{descriptor}", partial, src_dir_fd=descriptor)
                _publish(partial, target, overwrite)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise _cannot_write(path, error) from error


def _cannot_write(path: StrPath, error: Exception) -> KVCodecError:
    return KVCodecError(f"cannot write {path}: {getattr(error, 'strerror', None) or error}")


def _create(partial: Path, mode: int) -> tuple[int, bool]:
    """Locked; and without a name where the system allows, so it vanishes even if we are killed."""
    if hasattr(os, "O_TMPFILE") and Path("/proc/self/fd").is_dir():
        with contextlib.suppress(OSError):
            return _locked(os.open(partial.parent, os.O_TMPFILE | os.O_RDWR, mode)), False
    while True:
        descriptor = _locked(os.open(partial, os.O_CREAT | os.O_EXCL | os.O_RDWR, mode))
        if partial.exists():
            return descriptor, True
        os.close(descriptor)  # another writer swept it away before it was locked


def _locked(descriptor: int) -> int:
    with contextlib.suppress(OSError):  # where there are no locks, nothing is swept either
        fcntl.flock(descriptor, fcntl.LOCK_EX)
    return descriptor


def _publish(partial: Path, target: Path, overwrite: bool) -> None:
    if not overwrite:
        try:
            os.link(partial, target)  # unlike a rename, this fails if someone was faster
            return
        except OSError as error:
            check_writable(target, overwrite)
            if error.errno not in (errno.EPERM, errno.EOPNOTSUPP, errno.ENOSYS):
                raise
    partial.replace(target)


def _sweep(folder: Path) -> None:
    """Removes what killed writers left. A living one has its file locked."""
    for partial in filter(Path.is_file, folder.glob(_PARTIAL.format("*"))):
        with contextlib.suppress(OSError), partial.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            partial.unlink()

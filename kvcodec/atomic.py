"""Files that appear whole or not at all."""

import contextlib
import errno
import fcntl
import os
import secrets
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, TypeAlias

from kvcodec.errors import KVCodecError

StrPath: TypeAlias = str | os.PathLike[str]
_PARTIAL = ".kvcodec-{}.partial"


def check_writable(path: StrPath, overwrite: bool) -> Path:
    """The file that `path` leads to, if it may be written."""
    target = Path(os.path.realpath(path))
    if not target.parent.is_dir():
        raise KVCodecError(f"cannot write {path}: its directory does not exist")
    if target.exists() and not target.is_file():
        raise KVCodecError(f"cannot write {path}: it is not a regular file")
    if target.exists() and not overwrite:
        raise KVCodecError(f"{path} exists; pass --force (in Python, overwrite=True) to replace it")
    return target


@contextlib.contextmanager
def atomic_file(path: StrPath, *, overwrite: bool = True) -> Iterator[BinaryIO]:
    """Yields a seekable file, which takes the place of `path` if the block ends normally."""
    try:
        target = check_writable(path, overwrite)
        partial = target.with_name(_PARTIAL.format(secrets.token_hex(8)))
        _sweep(target.parent)
        descriptor, named = _create(partial)
        try:
            with os.fdopen(descriptor, "w+b") as file:
                with contextlib.suppress(OSError):
                    os.fchmod(descriptor, stat.S_IMODE(target.stat().st_mode))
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
        raise KVCodecError(f"cannot write {path}: {error.strerror or error}") from error


def _create(partial: Path) -> tuple[int, bool]:
    """Locked; and without a name where the system allows, so it vanishes even if we are killed."""
    if hasattr(os, "O_TMPFILE") and Path("/proc/self/fd").is_dir():
        with contextlib.suppress(OSError):
            return _locked(os.open(partial.parent, os.O_TMPFILE | os.O_RDWR, 0o666)), False
    while True:
        descriptor = _locked(os.open(partial, os.O_CREAT | os.O_EXCL | os.O_RDWR, 0o666))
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

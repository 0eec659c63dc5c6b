"""Writes files that appear whole or not at all.

A file is written under a hidden name in its folder, and then renamed. Its writer locks it
meanwhile, so the next writer in that folder can tell what a killed one left, and removes that.
"""

import contextlib
import fcntl
import os
import secrets
import stat
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO, TextIO

import xxhash

from kvcodec.errors import KVCodecError
from kvcodec.runtime.access import Access, creation_mode, grant, try_access
from kvcodec.runtime.paths import STREAM, StrPath, identity_of, os_errors, shown

_PARTIAL = ".kvcodec-{}.partial"
_SWEPT_FOLDER_BYTES = 32 << 10  # the size of a folder itself, with about a thousand names


def check_output(source: StrPath, out: StrPath, overwrite: bool) -> None:
    """Refuses, before the work starts, an output that may not be written or that is the input."""
    written = _file_behind(sys.stdout) if out == STREAM else _replaced_by(out)
    read = _file_behind(sys.stdin) if source == STREAM else identity_of(source)
    if written and written == read:
        raise _is_input(out)
    if out != STREAM:
        check_writable(out, overwrite)


def _replaced_by(out: StrPath) -> tuple[int, int] | None:
    """Returns the identity of the file that writing to `out` would replace, if any.

    The path is resolved as in `check_writable`, where even "missing/../x" leads to x.
    """
    with os_errors(f"cannot write {out}", also=ValueError):
        return identity_of(os.path.realpath(out))


def _file_behind(stream: TextIO | None) -> tuple[int, int] | None:
    """Returns the identity of the regular file to which a standard stream is redirected, if any."""
    with contextlib.suppress(OSError, ValueError):  # It may be closed, or have no descriptor.
        if stream and stat.S_ISREG((status := os.fstat(stream.fileno())).st_mode):
            return status.st_dev, status.st_ino
    return None


def _is_input(out: StrPath) -> KVCodecError:
    return KVCodecError(f"{shown(out, 'standard output')} is the input too; write to another file")


def protect_inputs(out: StrPath, *inputs: object) -> None:
    """Refuses an output that is one of these files, under any name.

    What is no path is passed over, since an option such as `profile` may be None or an object.
    """
    paths = (each for each in inputs if isinstance(each, str | os.PathLike))
    if out != STREAM and (identity := _replaced_by(out)) and identity in map(identity_of, paths):
        raise _is_input(out)


def check_writable(path: StrPath, overwrite: bool) -> Path:
    """Returns the file that `path` leads to through any links, if it may be written."""
    with os_errors(f"cannot write {path}", also=ValueError):
        target = Path(os.path.realpath(path))
        has_directory, existing = target.parent.is_dir(), None
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            existing = target.stat()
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
    with os_errors(f"cannot write {path}"):
        target, replaced = check_writable(path, overwrite), None
        with contextlib.suppress(FileNotFoundError):
            replaced = Access.of(target)
        _sweep(target.parent)
        partial = target.with_name(_PARTIAL.format(secrets.token_hex(8)))
        try:
            # A new file starts with the umask's mode and our own group, and whoever opens it then
            # can go on reading. So its access is settled on an empty file, and copied from there.
            with _create_locked(partial, creation_mode(replaced, sources)) as trial:
                access = try_access(trial.fileno(), replaced, sources)
                partial.unlink()
            with _create_locked(partial, stat.S_IRUSR | stat.S_IWUSR) as file:
                grant(file.fileno(), access)
                yield file
                file.flush()
                os.fsync(file)
                with contextlib.nullcontext() if overwrite else _turn_to_create(target):
                    partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)


def is_partial(path: Path) -> bool:
    """Says whether this is the hidden name of a file that is, or was, being written."""
    return path.match(_PARTIAL.format("*"))


@contextlib.contextmanager
def opened_folder(folder: StrPath) -> Iterator[int]:
    """Yields a folder's descriptor. Syncing that makes the names in the folder outlast a crash."""
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def _turn_to_create(target: Path) -> Iterator[None]:
    """Raises if another writer has made the target, or is in this block for the same name."""
    gate = target.with_name(_PARTIAL.format(xxhash.xxh3_64_hexdigest(os.fsencode(target.name))))
    with _create_locked(gate, stat.S_IRUSR | stat.S_IWUSR):
        try:
            check_writable(target, overwrite=False)
            yield
        finally:
            gate.unlink()


def _create_locked(partial: Path, mode: int) -> BinaryIO:
    """Tries again if another writer's sweep takes the new file before it is locked."""
    while True:
        file = os.fdopen(os.open(partial, os.O_CREAT | os.O_EXCL | os.O_RDWR, mode), "w+b")
        with contextlib.suppress(OSError):  # Where there are no locks, nothing is swept either.
            fcntl.flock(file, fcntl.LOCK_EX)
        if partial.exists():
            return file
        file.close()


def _sweep(folder: Path) -> None:
    """Removes the partial files that no writer has locked.

    A large folder is swept only now and then, or filling it would take quadratic time.
    """
    if secrets.randbelow(folder.stat().st_size + 1) > _SWEPT_FOLDER_BYTES:
        return
    for partial in filter(Path.is_file, folder.glob(_PARTIAL.format("*"))):
        with contextlib.suppress(OSError), partial.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            partial.unlink()

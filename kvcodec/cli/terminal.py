"""What the commands print, also where standard output or error is closed, full or a dead pipe."""

import contextlib
import json
import os
import sys
from collections.abc import Iterator
from typing import TextIO

from kvcodec.errors import KVCodecError
from kvcodec.runtime.threads import Progress


def open_closed_streams() -> None:
    """Puts the null device in place of standard streams that were closed when we started.

    Otherwise the next file to be opened would get that descriptor, and with it whatever any
    library prints.
    """
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(descriptor)
    sys.stdout = sys.stdout or open(1, "w", closefd=False)  # noqa: SIM115
    sys.stderr = sys.stderr or open(2, "w", closefd=False)  # noqa: SIM115


def printable(text: object) -> str:
    """One line that a terminal shows rather than obeys."""
    line = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))
    encoding = sys.stdout.encoding or "ascii"
    return line.encode(encoding, "backslashreplace").decode(encoding)


def say(text: str, *, aside: bool = False) -> None:
    """Prints a line: on standard error if `aside`, as when standard output carries a file."""
    write(f"{printable(text)}\n", aside=aside)


def say_json(value: object, *, aside: bool = False) -> None:
    write(f"{json.dumps(value)}\n", aside=aside)


def write(text: str, *, aside: bool = False) -> None:
    """A failure of standard output is raised once. One of standard error has nowhere to go."""
    stream = sys.stderr if aside else sys.stdout
    try:
        stream.write(text)
        stream.flush()
    except OSError as error:
        _silence(stream)
        if aside:
            return
        if isinstance(error, BrokenPipeError):
            raise
        raise KVCodecError(f"cannot write standard output: {error.strerror or error}") from None


def _silence(stream: TextIO) -> None:
    """What is left in its buffer would fail again with each line, and once more at exit."""
    null = os.open(os.devnull, os.O_WRONLY)
    os.dup2(null, stream.fileno())
    os.close(null)


def report(error: Exception, name: str | None = None) -> None:
    """Explains any failure in one line. `name` is that of the input that was being worked on."""
    if isinstance(error, BrokenPipeError):  # the reader has had enough, as `head` does
        return
    if isinstance(error, KVCodecError):  # it names its file itself
        say(f"kvcodec: {error}", aside=True)
        return
    if isinstance(error, OSError):
        reason = str(error)
    elif isinstance(error, MemoryError) or "can't allocate memory" in str(error):  # torch's words
        reason = "out of memory"
    elif type(error).__name__ == "OutOfMemoryError":  # torch's, which may not be imported
        reason = "out of GPU memory; try --device cpu"
    else:
        reason = f"unexpected {type(error).__name__}: {str(error)[:500]}"
    say(f"kvcodec: {name}: {reason}" if name else f"kvcodec: {reason}", aside=True)


def byte_size(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:,.2f} TB"


@contextlib.contextmanager
def progress_bar(label: str) -> Iterator[Progress | None]:
    """Only on a terminal."""
    if not sys.stderr.isatty():
        yield None
        return
    from rich.console import Console
    from rich.progress import Progress as Bars

    with Bars(console=Console(stderr=True), transient=True, redirect_stdout=False) as bars:
        task = bars.add_task(label, total=None)
        yield lambda done, total: bars.update(task, completed=done, total=total)

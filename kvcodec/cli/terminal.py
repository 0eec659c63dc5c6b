"""Prints for the commands, even if a standard stream is closed, full or a broken pipe."""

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


def say(*lines: str, to_stderr: bool = False) -> None:
    """Prints lines. Control characters are escaped, so a terminal shows rather than obeys them.

    A command passes `to_stderr` when standard output carries a file.
    """
    text = "".join(_escaped(line) + "\n" for line in lines)
    encoding = sys.stdout.encoding or "ascii"
    write(text.encode(encoding, "backslashreplace").decode(encoding), to_stderr=to_stderr)


def _escaped(line: str) -> str:
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in line)


def say_json(value: object, *, to_stderr: bool = False) -> None:
    write(f"{json.dumps(value)}\n", to_stderr=to_stderr)


def write(text: str, *, to_stderr: bool = False) -> None:
    """Writes and flushes. A failure of stdout is raised once; one of stderr cannot be reported."""
    stream = sys.stderr if to_stderr else sys.stdout
    try:
        stream.write(text)
        stream.flush()
    except OSError as error:
        _silence(stream)
        if to_stderr:
            return
        if isinstance(error, BrokenPipeError):
            raise
        raise KVCodecError(f"cannot write standard output: {error.strerror or error}") from None


def _silence(stream: TextIO) -> None:
    """Points a failed stream at the null device, or each later flush would fail again."""
    null = os.open(os.devnull, os.O_WRONLY)
    os.dup2(null, stream.fileno())
    os.close(null)


def report(error: Exception, name: str | None = None) -> None:
    """Explains any failure in one line. `name` is that of the input that was being worked on."""
    if isinstance(error, BrokenPipeError):  # The reader has had enough, as `head` does.
        return
    if isinstance(error, KVCodecError):  # Its message names the file already.
        say(f"kvcodec: {error}", to_stderr=True)
        return
    if isinstance(error, OSError):
        reason = str(error)
    elif isinstance(error, MemoryError) or "can't allocate memory" in str(error):  # torch's words
        reason = "out of memory"
    elif type(error).__name__ == "OutOfMemoryError":  # torch's, which may not be imported
        reason = "out of GPU memory; try --device cpu"
    else:
        reason = f"unexpected {type(error).__name__}: {str(error)[:500]}"
    say(f"kvcodec: {name}: {reason}" if name else f"kvcodec: {reason}", to_stderr=True)


def byte_size(size: float) -> str:
    """Formats a size with three significant digits, as in "15.8 kB"."""
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.5:  # Anything more would round to 1000.
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:,.2f} TB"


@contextlib.contextmanager
def progress_bar(label: str, *, quiet: bool = False) -> Iterator[Progress | None]:
    """Yields a callback that moves a bar on standard error, or None if `quiet` or no terminal."""
    if quiet or not sys.stderr.isatty():
        yield None
        return
    from rich.console import Console
    from rich.progress import Progress as Bars

    with Bars(console=Console(stderr=True), transient=True, redirect_stdout=False) as bars:
        task = bars.add_task(label, total=None)
        yield lambda done, total: bars.update(task, completed=done, total=total)

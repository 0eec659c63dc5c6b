"""What the commands print."""

import contextlib
import sys
from collections.abc import Iterator

from kvcodec.threads import Progress


def printable(text: object) -> str:
    """One line that a terminal shows rather than obeys."""
    line = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))
    encoding = sys.stdout.encoding or "ascii"
    return line.encode(encoding, "backslashreplace").decode(encoding)


def say(text: str, *, aside: bool = False) -> None:
    """`aside` when standard output carries a file."""
    print(printable(text), file=sys.stderr if aside else sys.stdout)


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

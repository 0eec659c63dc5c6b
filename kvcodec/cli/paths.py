"""Which files a command reads and writes, and going through them."""

from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, NamedTuple

import typer

from kvcodec.cli.terminal import say
from kvcodec.errors import KVCodecError
from kvcodec.files.reading import STREAM

# Not Path, which would turn "./-" into "-" and drop the slash that marks a folder.
Paths = Annotated[list[str], typer.Argument(metavar="IN... [OUT]", show_default=False)]
Inputs = Annotated[list[str], typer.Argument(metavar="IN...", show_default=False)]
OutputPath = Annotated[
    str | None,
    typer.Option("--output", "-o", metavar="OUT", help="A file, a folder, or - for stdout."),
]


class Job(NamedTuple):
    source: str
    out: str


def jobs_of(
    paths: list[str], out: str | None, is_input: Callable[[str], bool], name: Callable[[str], str]
) -> list[Job]:
    """Outputs go beside their inputs, or into a folder, under the `name` that each is given.

    The last path is the output if it is a folder, or the second of two. But a pattern such as `*`
    may have given just two, so a file that `is_input` is never taken for the output.
    """
    if out is None and len(paths) > 1:
        first, last = paths[0], paths[-1]
        same = Path(first).resolve() == Path(last).resolve()
        if _is_folder(last) or (len(paths) == 2 and (same or not is_input(last))):
            *paths, out = paths
    if out is not None and not _is_folder(out):
        if len(paths) > 1:
            raise KVCodecError(f"several inputs need a folder to go to, and {out} is none")
        return [Job(paths[0], out)]
    if STREAM in paths:
        if out is not None or len(paths) > 1:
            raise KVCodecError("standard input has no name, so it needs one output file, or -")
        return [Job(STREAM, STREAM)]
    jobs = [Job(path, str(Path(out or Path(path).parent) / name(path))) for path in paths]
    jobs = [job._replace(out="./-") if job.out == STREAM else job for job in jobs]
    ((commonest, count),) = Counter(Path(job.out).resolve() for job in jobs).most_common(1)
    if count > 1:
        raise KVCodecError(f"{count} inputs would be written to {commonest}; take them one by one")
    return jobs


def _is_folder(path: str) -> bool:
    return path != STREAM and (path.endswith("/") or Path(path).is_dir())


def each(work: Callable[..., None], jobs: Sequence[Sequence[str]]) -> None:
    """One file's refusal does not stop the others."""
    refused = False
    for job in jobs:
        try:
            work(*job)
        except KVCodecError as error:
            say(f"kvcodec: {error}", aside=True)
            refused = True
    if refused:
        raise typer.Exit(1)

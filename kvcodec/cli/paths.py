"""Which files a command reads and writes, and going through them."""

import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, NamedTuple

import typer

from kvcodec.cli.terminal import report
from kvcodec.errors import KVCodecError
from kvcodec.runtime.paths import STREAM, StrPath, identity_of, shown

# Not Path, which would turn "./-" into "-" and drop the slash that marks a folder.
Paths = Annotated[list[str], typer.Argument(metavar="IN... [OUT]", show_default=False)]
Inputs = Annotated[list[str], typer.Argument(metavar="IN...", show_default=False)]
OutputPath = Annotated[
    str | None,
    typer.Option("--output", "-o", metavar="OUT", help="A file, a folder, or - for stdout."),
]


class Job(NamedTuple):
    source: str
    out: str = STREAM
    refusal: str = ""  # why it must not be done


def jobs_of(
    paths: list[str], out: str | None, is_input: Callable[[str], bool], name: Callable[[str], str]
) -> list[Job]:
    """Outputs go beside their inputs, or into a folder, under the `name` that each is given.

    The last path is the output if it is a folder, or the second of two that is no second input.

    Args:
        is_input: whether an existing file is of the kind that the command is there to read.
    """
    if out is None and len(paths) > 1:
        is_pair = len(paths) == 2 and not _is_second_input(paths[0], paths[1], is_input)
        if is_pair or _is_folder(paths[-1]):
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
    return _without_clashes(jobs, is_input)


def _is_second_input(first: str, second: str, is_input: Callable[[str], bool]) -> bool:
    """A pattern such as `*.bin` may match just two files, and neither must be overwritten."""
    if STREAM in (first, second) or not holds_data(second):
        return False
    if os.path.realpath(first) == os.path.realpath(second):  # which is refused as an output
        return False
    return have_same_extension(first, second) or is_input(second)


def _without_clashes(jobs: list[Job], is_input: Callable[[str], bool]) -> list[Job]:
    """Refuses the jobs that would overwrite an input, or each other's output."""
    by_target = defaultdict(list)
    for job in jobs:
        by_target[os.path.realpath(job.out)].append(job)
    inputs = {identity_of(job.source) for job in jobs}
    checked = []
    for target, (job, *others) in by_target.items():
        refusal = ""
        if others:
            refusal = f"{1 + len(others)} inputs would be written to {target}; take them one by one"
        elif holds_data(target) and identity_of(target) in inputs and is_input(target):
            refusal = f"{job.source} would be written to {job.out}, which is an input too"
        checked.append(job._replace(refusal=refusal))
    return checked


def holds_data(path: StrPath) -> bool:
    """Whether replacing it would lose something."""
    return os.path.isfile(path) and Path(path).stat().st_size > 0  # noqa: PTH113


def have_same_extension(first: StrPath, second: StrPath) -> bool:
    return Path(first).suffix.lower() == Path(second).suffix.lower() != ""


def _is_folder(path: str) -> bool:
    # Path.is_dir would raise for a name that is too long, or in a folder that we may not enter.
    return path != STREAM and (path.endswith("/") or os.path.isdir(path or "."))  # noqa: PTH112


def each(work: Callable[[Job], None], jobs: Sequence[Job]) -> None:
    """No failure of one job stops the others."""
    failed = False
    for job in jobs:
        try:
            if job.refusal:
                raise KVCodecError(job.refusal)
            work(job)
        except Exception as error:
            report(error, shown(job.source))
            failed = True
    if failed:
        raise typer.Exit(1)

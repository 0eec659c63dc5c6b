"""Decides which files a command reads and writes, and runs the command on each pair."""

import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import typer

from kvcodec.cli.terminal import report
from kvcodec.errors import KVCodecError
from kvcodec.runtime.paths import STREAM, StrPath, identity_of, shown


class Job(NamedTuple):
    """One input and its output."""

    source: str
    out: str = STREAM
    refusal: str = ""  # the reason, if running it would destroy something


def jobs_of(
    paths: list[str], out: str | None, is_input: Callable[[str], bool], name: Callable[[str], str]
) -> list[Job]:
    """Pairs each input with its output, which goes beside it or into a folder unless it is named.

    Without `out`, the last path is the output if it is a folder, or if it is the second of two
    paths and does not look like another input.

    Args:
        is_input: says whether an existing file is of the kind that the command reads.
        name: gives the file name of an input's output.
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
    # An output whose name comes out as "-" is a file, not standard output.
    jobs = [job._replace(out="./-") if job.out == STREAM else job for job in jobs]
    return _without_clashes(jobs, is_input)


def _is_second_input(first: str, second: str, is_input: Callable[[str], bool]) -> bool:
    """A pattern such as `*.bin` may match just two files, and neither must be overwritten."""
    if STREAM in (first, second) or not holds_data(second):
        return False
    if os.path.realpath(first) == os.path.realpath(second):  # refused later, as an output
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
    """Says whether the path is a file with contents, which replacing it would lose."""
    return os.path.isfile(path) and Path(path).stat().st_size > 0  # noqa: PTH113


def have_same_extension(first: StrPath, second: StrPath) -> bool:
    return Path(first).suffix.lower() == Path(second).suffix.lower() != ""


def _is_folder(path: str) -> bool:
    # Path.is_dir would raise for a name that is too long, or in a folder that we may not enter.
    return path != STREAM and (path.endswith("/") or os.path.isdir(path or "."))  # noqa: PTH112


def run_jobs(work: Callable[[Job], None], jobs: Sequence[Job]) -> None:
    """Runs every job and reports each failure. If any failed, the command exits with status 1."""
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

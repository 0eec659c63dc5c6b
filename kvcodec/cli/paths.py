"""Decides which files a command reads and writes, and runs the command on each pair."""

import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import typer

from kvcodec.cli.folders import Source, is_tree, make_mirror, sources_under
from kvcodec.cli.terminal import report
from kvcodec.errors import KVCodecError
from kvcodec.runtime.paths import STREAM, StrPath, identity_of, shown


class Job(NamedTuple):
    """One input and its output."""

    source: str
    out: str = STREAM
    refusal: str = ""  # the reason, if running it would destroy something, or cannot succeed
    mirrored: int = 0  # how many of the folders above `out` stand for those above `source`


class Rules(NamedTuple):
    """Which files a command reads, and what it calls their outputs."""

    is_input: Callable[[str], bool]  # whether a file that was named could be meant as an input
    is_wanted: Callable[[str], bool]  # whether `-r` takes a file that it has found
    name: Callable[[str], str]  # gives the file name of an input's output


def jobs_of(
    paths: list[str] | None,
    out: str | None,
    rules: Rules,
    *,
    to_stdout: bool,
    recursive: bool,
    quiet: bool,
) -> list[Job]:
    """Pairs each input with its output, which goes beside it or into a folder unless it is named.

    Without `out`, `-c` and `-r`, the last path is the output if it is a folder, or if it is the
    second of two paths and does not look like another input.
    """
    if to_stdout and out not in (None, STREAM):
        raise typer.BadParameter("-c and -o exclude each other; give one")
    out = STREAM if to_stdout else out
    if not paths and out is None:
        raise typer.BadParameter("IN is missing; give a file, or - for stdin")
    paths = paths or [STREAM]
    if out is None and len(paths) > 1 and not recursive:
        is_pair = len(paths) == 2 and not _is_second_input(paths[0], paths[1], rules.is_input)
        if is_pair or _is_folder(paths[-1]):
            *paths, out = paths
    has_trees = recursive and any(map(is_tree, paths))
    sources = [Source(path) for path in paths]
    if has_trees:
        sources = sources_under(paths, rules.is_wanted, quiet=quiet)
    if out is not None and not _is_folder(out) and not (has_trees and _may_become_folder(out)):
        if out == STREAM and len(sources) > 1:
            raise KVCodecError("standard output takes one file, since joined files cannot be read")
        if out != STREAM and (has_trees or len(sources) > 1):
            raise KVCodecError(f"several inputs need a folder to go to, and {out} is none")
        return [Job(source.path, out, source.refusal) for source in sources]
    if STREAM in paths:
        if out is not None or len(paths) > 1:
            raise KVCodecError("standard input has no name, so it needs one output file, or -")
        return [Job(STREAM, STREAM)]
    jobs = [_job_in(out, source, rules.name) for source in sources]
    return _without_clashes(jobs, rules.is_input)


def reading_jobs(
    paths: list[str], is_wanted: Callable[[str], bool], *, recursive: bool, quiet: bool
) -> list[Job]:
    """Returns the jobs of a command that writes no file."""
    if not (recursive and any(map(is_tree, paths))):
        return [Job(path) for path in paths]
    sources = sources_under(paths, is_wanted, quiet=quiet)
    return [Job(source.path, refusal=source.refusal) for source in sources]


def _job_in(folder: str | None, source: Source, name: Callable[[str], str]) -> Job:
    """Puts the output beside the input, or as far under `folder` as that was under its own."""
    parent = Path(source.path).parent
    if folder:
        steps = parent.parts[1 - source.depth :] if source.depth > 1 else ()
        parent = Path(folder, *steps)
    out = str(parent / name(source.path))
    # An output whose name comes out as "-" is a file, not standard output.
    out = "./-" if out == STREAM else out
    return Job(source.path, out, source.refusal, mirrored=source.depth if folder else 0)


def _may_become_folder(out: str) -> bool:
    """Whoever writes `-r caches -o all.kvc` expects an archive, and not a folder of that name."""
    return out != STREAM and not os.path.lexists(out) and Path(out).suffix.lower() != ".kvc"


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
        refusal = job.refusal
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
    failed, written = False, set()
    for job in jobs:
        try:
            if job.refusal:
                raise KVCodecError(job.refusal)
            if is_tree(job.source):
                raise KVCodecError(
                    f"cannot read {job.source}: it is not a regular file; -r takes a folder's files"
                )
            # Two names can turn out to be one file, as on a disk that ignores letter case.
            if job.out != STREAM and identity_of(job.out) in written:
                raise KVCodecError(f"{job.out} has just been written from another input")
            make_mirror(job.source, job.out, job.mirrored)
            work(job)
            if job.out != STREAM and (identity := identity_of(job.out)):
                written.add(identity)
        except Exception as error:
            report(error, shown(job.source))
            failed = True
    if failed:
        raise typer.Exit(1)

"""The flags and arguments that several commands share."""

import re
from pathlib import Path
from typing import Annotated

import typer

import kvcodec
from kvcodec.errors import KVCodecError, brief

# These are strings, since Path would turn "./-" into "-" and drop the slash that marks a folder.
Paths = Annotated[list[str] | None, typer.Argument(metavar="IN... [OUT]", show_default=False)]
Inputs = Annotated[list[str], typer.Argument(metavar="IN...", show_default=False)]
OutputPath = Annotated[
    str | None,
    typer.Option("--output", "-o", metavar="OUT", help="A file, a folder, or - for stdout."),
]
Stdout = Annotated[bool, typer.Option("--stdout", "-c", help="Write to stdout.")]
Recursive = Annotated[
    bool, typer.Option("--recursive", "-r", help="Take the files in folders, at any depth.")
]
Remove = Annotated[
    bool,
    typer.Option("--rm/--keep", " /-k", help="Remove each input once its output is on the disk."),
]
Quiet = Annotated[
    bool, typer.Option("--quiet", "-q", help="No summary, notes or progress. Errors still show.")
]

Input = Annotated[Path, typer.Argument(metavar="IN", show_default=False)]
Output = Annotated[Path, typer.Argument(metavar="OUT", show_default=False)]
Force = Annotated[bool, typer.Option("--force", "-f", help="Replace the output if it exists.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Threads = Annotated[int | None, typer.Option(help="CPU threads.  [default: all]")]
Device = Annotated[str, typer.Option(help="cpu, cuda or cuda:N.")]
Mix = Annotated[
    bool, typer.Option("--mix", help="Code tokens together: smaller, for more computation.")
]
Codec = Annotated[str, typer.Option(help="tkv2 or tkv1.")]
ProfileFile = Annotated[
    Path | None, typer.Option(metavar="FILE", help="The model's, from `calibrate`.")
]
AnyWeights = Annotated[
    bool, typer.Option("--any-weights", help="Use a profile even if it is another model's.")
]
ModelName = Annotated[str, typer.Option(help="A Hugging Face name, or a folder.")]
Texts = Annotated[
    list[Path] | None,
    typer.Option(
        metavar="FILE...", help="One or more text files.  [default: texts made on the spot]"
    ),
]


def load_profile(path: Path | None) -> "kvcodec.Profile | None":
    return None if path is None else kvcodec.Profile.load(path)


def parse_range(flag: str, text: str | None) -> tuple[int, int | None]:
    """Parses `A:B`, where either end may be left out. No text stands for the whole range."""
    if not (match := re.fullmatch(r"([0-9]{0,18}):([0-9]{0,18})", ":" if text is None else text)):
        raise KVCodecError(f"{flag} takes a range such as 0:256 or 256:, not {brief(text)}")
    return int(match[1] or 0), int(match[2]) if match[2] else None

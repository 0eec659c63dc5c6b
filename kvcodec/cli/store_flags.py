"""The arguments that the `kvcodec store` commands share, and what is made of them."""

import contextlib
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from kvcodec.cli.phrases import counted
from kvcodec.errors import KVCodecError, brief
from kvcodec.evaluation.texts import read_text
from kvcodec.profile import info as profile_info
from kvcodec.profile.file import HASH_PATTERN
from kvcodec.store.catalogue import Filter
from kvcodec.store.stored_profiles import open_for_upkeep
from kvcodec.store.tiers.protocol import SharedTier
from kvcodec.store.upkeep import blaming

URL_HELP = "A directory, file:///dir, redis://host:port or s3://bucket/prefix."
Url = Annotated[
    str, typer.Argument(metavar="URL", envvar="KVCODEC_STORE", help=URL_HELP, show_default=False)
]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Only count them.")]
Models = Annotated[
    list[str] | None,
    typer.Option("--model", metavar="NAME", help="Those of a model, by its name or id in `list`."),
]
Settings = Annotated[
    list[str] | None,
    typer.Option("--setting", metavar="TEXT", help="Those with, say, error=0.07 or lossless."),
]
Profiles = Annotated[
    list[str] | None,
    typer.Option("--profile", metavar="HASH", help="Those of a profile: its hash, file, or none."),
]
Salts = Annotated[
    list[str] | None,
    typer.Option("--salt", metavar="SALT", help="Those of a salt: text, or JSON for any other."),
]
SaltFiles = Annotated[
    list[Path] | None,
    typer.Option(metavar="FILE", help="Like --salt for each line, unseen by other users."),
]
Unlabelled = Annotated[
    bool, typer.Option("--unlabelled", help="Also those whose label is missing or damaged.")
]


@contextlib.contextmanager
def opened(url: str, *, may_be_new: bool = False) -> Iterator[SharedTier]:
    """Opens a tier, and turns its failures into refusals."""
    tier = open_for_upkeep(url, may_be_new=may_be_new)
    with contextlib.closing(tier):
        if not isinstance(tier, SharedTier):
            raise KVCodecError("memory:// lives in the process that opened it; call its stats()")
        with blaming(tier):
            yield tier


def entries(count: int) -> str:
    return counted(count, "entry", "entries")


def entry_filter(
    models: Models,
    settings: Settings,
    profiles: Profiles,
    salts: Salts,
    salt_files: SaltFiles,
    unlabelled: bool,
) -> Filter:
    models, settings, profiles, salts = models or [], settings or [], profiles or [], salts or []
    for path in salt_files or ():
        if not (lines := [line for line in read_text(path).split("\n") if line.strip()]):
            raise KVCodecError(f"{path} has no salt")
        salts = salts + lines
    if "" in models + settings + profiles + salts:  # An unset shell variable gives that.
        raise typer.BadParameter("a model, setting, profile or salt cannot be empty")
    return Filter(
        models=models,
        settings=settings,
        profiles=list(map(_profile_hash, profiles)),
        salts=list(map(_salts_written, salts)),
        unlabelled=unlabelled,
    )


def _profile_hash(text: str) -> str | None:
    if text == "none":
        return None
    if re.fullmatch(HASH_PATTERN, text):
        return text
    if not Path(text).is_file():
        raise KVCodecError(f"--profile takes 32 hex digits, a file or none, not {brief(text)}")
    return profile_info(text).hash


def _salts_written(text: str) -> list[object]:
    """Returns each salt that a user may mean by this text, so that none is left by its type.

    `null` is only text, since a script may print it by mistake, and no salt at all is no tenant.
    """
    texts = {text, text.strip()}
    salts: list[object] = [*texts, *(each.encode(errors="surrogateescape") for each in texts)]
    with contextlib.suppress(ValueError, RecursionError):
        if (value := json.loads(text)) is not None:
            salts.append(value)
    return salts

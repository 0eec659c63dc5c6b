"""The `kvcodec store` commands, which look after a prefix store's directory or server."""

import json
import os
from collections import Counter
from pathlib import Path
from typing import Annotated

import typer

from kvcodec.cli import flags, store_contents
from kvcodec.cli.phrases import calibrated_on, counted
from kvcodec.cli.store_flags import DryRun, Url, entries, opened
from kvcodec.cli.terminal import byte_size, progress_bar, say
from kvcodec.errors import KVCodecError
from kvcodec.profile import ProfileInfo
from kvcodec.runtime.access import Access
from kvcodec.runtime.atomic import atomic_file, check_writable
from kvcodec.store import upkeep
from kvcodec.store.stored_profiles import find_copy
from kvcodec.store.units import byte_count, seconds

app = typer.Typer(rich_markup_mode=None, help="Look after a prefix store, also while it is in use.")
app.command("list")(store_contents.list_contents)
app.command()(store_contents.remove)
app.command()(store_contents.copy)
_FINDINGS = {
    "damaged": "failed; `kvcodec store prune --damaged` removes those",
    "unknown": "can only be checked by a newer kvcodec",
    "unreadable": "could not be read",
}


@app.command()
def stats(url: Url, as_json: flags.Json = False) -> None:
    """Show how much a store holds."""
    with opened(url) as tier:
        held = upkeep.contents(tier)
        copies = upkeep.copies(tier, header_only=True)
    if as_json:
        print(json.dumps(held._asdict() | {"profiles": list(map(_as_json, copies))}, indent=2))
        return
    budget = "no budget" if held.budget is None else f"a budget of {byte_size(held.budget)}"
    say(f"{tier.name}: {entries(held.entries)}, {held.tokens:,} tokens")
    say(f"size    {byte_size(held.size)}, with {budget}")
    if held.ratio is not None and held.longest_idle is not None:
        say(f"raw     {byte_size(held.raw_size)}, {held.ratio:.2f} times as much")
        say(f"oldest  last used {held.longest_idle / 3600:,.1f} hours ago")
    say(*(f"profile {copy.hash}: {_in_words(copy)}" for copy in copies))


def _as_json(copy: upkeep.Copy) -> dict[str, object]:
    fault = str(copy.fault.cause) if copy.fault else None
    return (copy.info.to_dict() if copy.info else {}) | {"hash": copy.hash, "fault": fault}


def _in_words(copy: upkeep.Copy) -> str:
    if copy.info is None:
        return str(copy.fault and copy.fault.cause)
    return f"{calibrated_on(copy.info)}, preset {copy.info.preset}, {byte_size(copy.info.size)}"


@app.command()
def verify(url: Url) -> None:
    """Check and decode every entry, and check the copies of profiles. Changes nothing."""
    with opened(url) as tier, progress_bar("verifying") as progress:
        found = []
        for each in upkeep.findings(tier, list(tier.listing()), progress, decode=True):
            found.append(each)
            if each.fault:
                say(f"{each.entry.key.hex()}: {each.fault.cause}")
        copies = upkeep.copies(tier, header_only=False)
    say(*(f"profile {copy.hash}: {copy.fault.cause}" for copy in copies if copy.fault))
    sound = {copy.hash for copy in copies if not copy.fault}
    for digest, count in sorted(upkeep.needed_profiles(found).items()):
        where = "has a sound copy" if digest in sound else "has no sound copy, so keep its file"
        say(f"restoring {entries(count)} needs profile {digest}; the store {where}")
    failures = [
        *_failures([each.fault for each in found], entries(len(found))),
        *_failures([copy.fault for copy in copies], counted(len(copies), "profile")),
    ]
    if failures:
        raise KVCodecError(". ".join(failures))
    say(f"{tier.name}: ok, {entries(len(found))}")


def _failures(faults: list[upkeep.Fault | None], total: str) -> list[str]:
    counts = Counter(fault.kind for fault in faults if fault)
    return [f"{count:,} of {total} {_FINDINGS[kind]}" for kind, count in counts.items()]


def _is_damage(fault: upkeep.Fault | None) -> bool:
    return fault is not None and fault.kind == "damaged"


@app.command()
def prune(
    url: Url,
    max_bytes: Annotated[
        str | None,
        typer.Option(metavar="SIZE", help="Keep the most recently used, such as 20GB; 0 for none."),
    ] = None,
    older_than: Annotated[
        str | None, typer.Option(metavar="TIME", help="Remove those unused for, say, 12h or 7d.")
    ] = None,
    damaged: Annotated[bool, typer.Option("--damaged", help="Remove those that fail.")] = False,
    unused_profiles: Annotated[
        bool, typer.Option("--unused-profiles", help="Remove the profiles that no entry needs.")
    ] = False,
    dry_run: DryRun = False,
) -> None:
    """Remove entries. A sound copy of a profile goes only with --unused-profiles.

    Other files and keys are left alone.
    """
    if max_bytes is None and older_than is None and not damaged and not unused_profiles:
        raise typer.BadParameter(
            "say what to remove, with --max-bytes, --older-than, --damaged or --unused-profiles"
        )
    size = None if max_bytes is None else byte_count("--max-bytes", max_bytes)
    idle = None if older_than is None else seconds("--older-than", older_than)
    with opened(url) as tier, progress_bar("verifying") as progress:
        # The copies come first: one that a store adds meanwhile has entries that are not listed.
        copies = upkeep.copies(tier, header_only=not damaged)
        listed = list(tier.listing())
        to_read = listed if damaged or (unused_profiles and copies) else []
        found = list(upkeep.findings(tier, to_read, progress, decode=damaged))
        faulty = {each.entry for each in found if damaged and _is_damage(each.fault)}
        removed = [*faulty, *upkeep.surplus([e for e in listed if e not in faulty], size, idle)]
        going = {copy.hash for copy in copies if damaged and _is_damage(copy.fault)}
        if unused_profiles:
            gone = set(removed)
            staying = [each for each in found if each.entry not in gone]
            going |= {copy.hash for copy in upkeep.unused(copies, staying)}
        if not dry_run:
            upkeep.remove(tier, removed)
            tier.remove_leftovers()
            for digest in going:
                tier.profiles.remove(digest)
    freed = sum(each.size for each in removed)
    left = sum(each.size for each in listed) - freed
    verb = "would remove" if dry_run else "removed"
    say(f"{verb} {entries(len(removed))} ({byte_size(freed)}), leaving {byte_size(left)}")
    for copy in copies:
        say(f"{verb if copy.hash in going else 'kept'} profile {copy.hash}: {_in_words(copy)}")


@app.command()
def get_profile(
    url: Url,
    out: Annotated[Path, typer.Option("--output", "-o", metavar="OUT", help="The file to write.")],
    digest: Annotated[
        str | None, typer.Option("--hash", help="Which one, if there are several; see `stats`.")
    ] = None,
    force: flags.Force = False,
) -> None:
    """Write the store's copy of a profile to a file, once it has passed its hash."""
    check_writable(out, overwrite=force)
    with opened(url) as tier:
        copy = find_copy([tier], digest)
    # A profile is as private as its calibration texts, and who may read those is not known here.
    owner_only = Access(mode=0o600, owner=os.getuid(), group=os.getgid(), acl=b"")
    with atomic_file(out, overwrite=force, sources=[owner_only]) as file:
        file.write(copy.data.data)
    described = upkeep.Copy(copy.hash, ProfileInfo.of_file(copy))
    say(f"{out}: profile {copy.hash}, {_in_words(described)}")

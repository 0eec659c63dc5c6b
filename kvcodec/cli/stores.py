"""The `kvcodec store` commands, which look after a prefix store's directory or server."""

import contextlib
import json
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from kvcodec.cli import flags
from kvcodec.cli.phrases import counted
from kvcodec.cli.terminal import byte_size, progress_bar, say
from kvcodec.errors import KVCodecError
from kvcodec.store import upkeep
from kvcodec.store.tiers import open_tier
from kvcodec.store.tiers.protocol import SharedTier
from kvcodec.store.units import byte_count, seconds

app = typer.Typer(rich_markup_mode=None, help="Look after a prefix store, also while it is in use.")
Url = Annotated[
    str,
    typer.Argument(
        metavar="URL",
        envvar="KVCODEC_STORE",
        help="A directory, file:///dir, or redis://host:port.",
        show_default=False,
    ),
]
_TIMEOUT = 30  # in seconds; generous, since no request is waiting on these commands
_FINDINGS = {
    "damaged": "failed; `kvcodec store prune --damaged` removes those",
    "unknown": "can only be checked by a newer kvcodec",
    "unreadable": "could not be read",
}


@contextlib.contextmanager
def _opened(url: str) -> Iterator[SharedTier]:
    tier = open_tier(url if "://" in url else Path(url), None, _TIMEOUT, create=False)
    if not isinstance(tier, SharedTier):
        raise KVCodecError("memory:// lives in the process that opened it; call its stats()")
    try:
        yield tier
    except BrokenPipeError:  # Our own output has lost its reader; the store is not at fault.
        raise
    except OSError as error:
        raise KVCodecError(f"cannot use {tier.name}: {error}") from None
    finally:
        tier.close()


def _entries(count: int) -> str:
    return counted(count, "entry", "entries")


@app.command()
def stats(url: Url, as_json: flags.Json = False) -> None:
    """Show how much a store holds."""
    with _opened(url) as tier:
        held = upkeep.contents(tier)
    if as_json:
        print(json.dumps(held._asdict(), indent=2))
        return
    budget = "no budget" if held.budget is None else f"a budget of {byte_size(held.budget)}"
    say(f"{tier.name}: {_entries(held.entries)}, {held.tokens:,} tokens")
    say(f"size    {byte_size(held.size)}, with {budget}")
    if held.ratio is not None and held.longest_idle is not None:
        say(f"raw     {byte_size(held.raw_size)}, {held.ratio:.2f} times as much")
        say(f"oldest  last used {held.longest_idle / 3600:,.1f} hours ago")


@app.command()
def verify(url: Url) -> None:
    """Check and decode every entry. Changes nothing."""
    with _opened(url) as tier, progress_bar("verifying") as progress:
        listed, counts = list(tier.listing()), Counter[str]()
        for fault in upkeep.faults(tier, listed, progress):
            say(f"{fault.entry.key.hex()}: {fault.cause}")
            counts[fault.kind] += 1
    total = _entries(len(listed))
    if counts:
        findings = (f"{count:,} of {total} {_FINDINGS[kind]}" for kind, count in counts.items())
        raise KVCodecError(". ".join(findings))
    say(f"{tier.name}: ok, {total}")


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
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only count them.")] = False,
) -> None:
    """Remove entries. Other files and keys are left alone."""
    if max_bytes is None and older_than is None and not damaged:
        raise typer.BadParameter("say what to remove, with --max-bytes, --older-than or --damaged")
    size = None if max_bytes is None else byte_count("--max-bytes", max_bytes)
    idle = None if older_than is None else seconds("--older-than", older_than)
    with _opened(url) as tier, progress_bar("verifying") as progress:
        listed = list(tier.listing())
        faults = upkeep.faults(tier, listed if damaged else [], progress)
        faulty = {fault.entry for fault in faults if fault.kind == "damaged"}
        removed = [*faulty, *upkeep.surplus([e for e in listed if e not in faulty], size, idle)]
        if not dry_run:
            upkeep.remove(tier, removed)
    freed = sum(each.size for each in removed)
    left = sum(each.size for each in listed) - freed
    verb = "would remove" if dry_run else "removed"
    say(f"{verb} {_entries(len(removed))} ({byte_size(freed)}), leaving {byte_size(left)}")

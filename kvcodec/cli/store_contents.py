"""`kvcodec store list`, `remove` and `copy`, which choose entries by their labels."""

import time
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Annotated

import typer

from kvcodec.cli import flags, store_flags
from kvcodec.cli.store_flags import URL_HELP, entries, entry_filter, opened
from kvcodec.cli.terminal import byte_size, progress_bar, say, say_json
from kvcodec.errors import KVCodecError
from kvcodec.runtime.threads import Progress
from kvcodec.store import catalogue
from kvcodec.store.catalogue import Kind, NoLabel, Totals
from kvcodec.store.copying import Copying, Outcome, Tally

_LOG_SECONDS = 10  # Without a terminal, a copy prints its progress this often.
_LAST_SECOND = 253402300799  # of the year 9999; a file's time may be later than Python's dates go
_WHY_UNDECIDED: dict[NoLabel, str] = {
    "unlabelled": "without a label; --unlabelled removes all of those",
    "damaged": "with a damaged label; --unlabelled removes all of those",
    "unknown": "that only a newer kvcodec can read",
    "unreadable": "that could not be read",
}
_OUTCOMES: tuple[Outcome, ...] = ("copied", "present", "gone", "failed", "lost")


def list_contents(
    url: store_flags.Url,
    model: store_flags.Models = None,
    setting: store_flags.Settings = None,
    profile: store_flags.Profiles = None,
    salt: store_flags.Salts = None,
    salt_file: store_flags.SaltFiles = None,
    unlabelled: store_flags.Unlabelled = False,
    as_json: flags.Json = False,
) -> None:
    """Show each model, setting and profile, with its entries, bytes and last use."""
    chosen = entry_filter(model, setting, profile, salt, salt_file, unlabelled)
    with opened(url) as tier:
        totals = catalogue.totals_by_kind(tier, chosen)
    rows = sorted(totals.items(), key=lambda row: (-row[1].size, str(row[0])))
    count, size = sum(t.entries for _, t in rows), sum(t.size for _, t in rows)
    if as_json:
        groups = [_as_json(*row) for row in rows]
        say_json({"store": tier.name, "entries": count, "bytes": size, "groups": groups})
        return
    if rows:
        titles = ["model", "id", "setting", "profile", "entries", "size", "last use (UTC)"]
        say(*_table([titles, *(_as_cells(*row) for row in rows)]))
    say(f"{tier.name}: {entries(count)}, {byte_size(size)}")


def _last_use(totals: Totals) -> datetime:
    return datetime.fromtimestamp(min(totals.used_ns // 10**9, _LAST_SECOND), UTC)


def _as_json(kind: Kind, totals: Totals) -> dict[str, object]:
    model, method = (None, None) if isinstance(kind, str) else kind
    return {
        "state": kind if isinstance(kind, str) else "labelled",
        "model": model and model.name,
        "model_id": model and model.id,
        "setting": method and method.options,
        "profile": method and method.profile,
        "entries": totals.entries,
        "bytes": totals.size,
        "last_use": _last_use(totals).isoformat(),
    }


def _as_cells(kind: Kind, totals: Totals) -> list[str]:
    if isinstance(kind, str):
        names = [f"({kind})", "", "", ""]
    else:
        model, method = kind
        names = [model.name, model.id, method.options, method.profile or "none"]
    last_use = f"{_last_use(totals):%Y-%m-%d %H:%M}"
    return [*names, f"{totals.entries:,}", byte_size(totals.size), last_use]


def _table(rows: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def remove(
    url: store_flags.Url,
    model: store_flags.Models = None,
    setting: store_flags.Settings = None,
    profile: store_flags.Profiles = None,
    salt: store_flags.Salts = None,
    salt_file: store_flags.SaltFiles = None,
    unlabelled: store_flags.Unlabelled = False,
    dry_run: store_flags.DryRun = False,
    as_json: flags.Json = False,
) -> None:
    """Remove the entries of a model, a setting, a profile or a salt.

    An entry must match each kind of flag that is given, and one of a repeated flag's values.
    """
    chosen = entry_filter(model, setting, profile, salt, salt_file, unlabelled)
    if chosen.picks_all:
        raise typer.BadParameter(
            "say what to remove, with --model, --setting, --profile, --salt or --unlabelled"
        )
    with opened(url) as tier:
        removed, kept, undecided, found = catalogue.remove(tier, chosen, dry_run=dry_run)
    unmatched = [index + 1 for index in range(len(chosen.salts)) if index not in found]
    if as_json:
        sizes = {"removed": _sizes(removed.entries, removed.size)}
        sizes["kept"] = _sizes(kept.entries, kept.size)
        left = {reason: undecided[reason] for reason in _WHY_UNDECIDED}
        doubts = {"undecided": left, "unmatched_salts": unmatched}
        say_json({"store": tier.name, "dry_run": dry_run, **sizes, **doubts})
    else:
        verb, size = "would remove" if dry_run else "removed", byte_size(removed.size)
        say(f"{verb} {entries(removed.entries)} ({size}), leaving {byte_size(kept.size)}")
    if unmatched:  # They are named by their places, since a salt may be a secret.
        places = ", ".join(map(str, unmatched))
        say(f"kvcodec: no entry matched salt {places} of {len(chosen.salts)}", to_stderr=True)
    for reason, count in undecided.items():
        why = _WHY_UNDECIDED[reason]
        say(f"kvcodec: more of it may be in {entries(count)} {why}", to_stderr=True)
    if undecided["unreadable"]:
        raise typer.Exit(1)


def _sizes(count: int, size: int) -> dict[str, int]:
    return {"entries": count, "bytes": size}


def copy(
    source_url: Annotated[str, typer.Argument(metavar="FROM", help=URL_HELP, show_default=False)],
    target_url: Annotated[str, typer.Argument(metavar="TO", help="Likewise.", show_default=False)],
    model: store_flags.Models = None,
    setting: store_flags.Settings = None,
    profile: store_flags.Profiles = None,
    salt: store_flags.Salts = None,
    salt_file: store_flags.SaltFiles = None,
    unlabelled: store_flags.Unlabelled = False,
    read_back: Annotated[bool, typer.Option(help="Read and check the entries in TO.")] = True,
    dry_run: store_flags.DryRun = False,
    as_json: flags.Json = False,
) -> None:
    """Copy a store's entries and profiles to another, and check them. Run it again to resume."""

    def report(name: str, cause: Exception) -> None:
        say(f"kvcodec: {name}: {cause}", to_stderr=True)

    chosen = entry_filter(model, setting, profile, salt, salt_file, unlabelled)
    with opened(source_url) as source, opened(target_url, may_be_new=True) as target:
        if source.name == target.name:
            raise KVCodecError("FROM and TO are the same store")
        with progress_bar("copying") as bar:
            tally = Copying(source, target, chosen, read_back, dry_run, report).run(bar or _log())
    if as_json:
        counts = {str(each): _sizes(tally.entries[each], tally.size[each]) for each in _OUTCOMES}
        names = {"from": source.name, "to": target.name, "dry_run": dry_run}
        say_json({**names, **counts, "profiles": tally.profiles})
    else:
        say(*_copy_in_words(tally, target.name, "would copy" if dry_run else "copied"))
    for digest in sorted(tally.needed_profiles - tally.profiles.keys()):
        say(f"kvcodec: FROM has no copy of profile {digest}, so ship its file", to_stderr=True)
    if failures := list(_copy_failures(tally, target.name)):
        raise KVCodecError("; ".join(failures))


def _log() -> Progress:
    due = time.monotonic() + _LOG_SECONDS

    def progress(done: int, total: int) -> None:
        nonlocal due
        if time.monotonic() >= due:
            due = time.monotonic() + _LOG_SECONDS
            say(f"copying: {byte_size(done)} of {byte_size(total)}", to_stderr=True)

    return progress


def _copy_in_words(tally: Tally, target: str, verb: str) -> Iterator[str]:
    count, size = tally.entries, byte_size(tally.size["copied"])
    yield f"{verb} {entries(count['copied'])} ({size}) to {target}"
    if count["present"]:
        yield f"it had {entries(count['present'])} already"
    if count["gone"]:
        yield f"{entries(count['gone'])} left the source meanwhile"
    yield from (f"{verb} profile {h}" for h, how in tally.profiles.items() if how == "copied")


def _copy_failures(tally: Tally, target: str) -> Iterator[str]:
    if tally.entries["failed"]:
        yield f"{entries(tally.entries['failed'])} could not be copied"
    if tally.entries["lost"]:
        yield f"{target} has evicted {entries(tally.entries['lost'])} again; give it more room"
    if "lost" in tally.profiles.values():
        yield f"{target} has evicted a profile again; give it more room"
    if "failed" in tally.profiles.values():
        yield "a profile could not be copied"

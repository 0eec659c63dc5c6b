"""Inspects and prunes a whole directory or server, whichever namespaces its entries belong to."""

import contextlib
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from kvcodec.errors import KVCodecError, UnknownFormatError
from kvcodec.profile import ProfileInfo
from kvcodec.runtime.threads import Progress
from kvcodec.store.entry import Entry, EntryHeader
from kvcodec.store.stored_profiles import read_copy
from kvcodec.store.tiers.protocol import Listed, ReadResult, SharedTier, batches, eviction_order

HEADER_BATCH = 1000  # Headers are small, so one round trip can carry many.
_REMOVAL_BATCH = 64  # A removal holds the writers' lock, for which running stores wait.


class Contents(NamedTuple):
    """What a tier holds. Sizes are in bytes, and `size` is what counts against the budget."""

    entries: int
    tokens: int  # A token counts once for each shard.
    size: int
    raw_size: int
    ratio: float | None
    budget: int | None
    longest_idle: float | None  # in seconds


class Fault(NamedTuple):
    """Why an entry or a profile's copy did not pass. Only a "damaged" one is surely unsound."""

    kind: Literal["damaged", "unknown", "unreadable"]
    cause: Exception

    @staticmethod
    def of(error: OSError | KVCodecError) -> "Fault":
        if isinstance(error, OSError):
            return Fault("unreadable", error)
        return Fault("unknown" if isinstance(error, UnknownFormatError) else "damaged", error)


class Finding(NamedTuple):
    """What reading one entry has shown."""

    entry: Listed
    fault: Fault | None = None
    profile: str | None = None  # the hash of the profile that it needs, if it is sound


class Copy(NamedTuple):
    """A tier's copy of a profile, with either its description or its fault."""

    hash: str
    info: ProfileInfo | None = None
    fault: Fault | None = None


@contextlib.contextmanager
def blaming(tier: SharedTier) -> Iterator[None]:
    """Turns a tier's failure into a refusal that names it."""
    try:
        yield
    except BrokenPipeError:  # Our own output has lost its reader; the store is not at fault.
        raise
    except OSError as error:
        raise KVCodecError(f"cannot use {tier.name}: {error}") from None


def contents(tier: SharedTier) -> Contents:
    """Adds up a tier's entries from their headers, without checking them."""
    entries = tokens = size = raw_size = 0
    longest_idle = 0.0
    for listed in batches(tier.listing(), HEADER_BATCH):
        entries, size = entries + len(listed), size + sum(each.size for each in listed)
        longest_idle = max(longest_idle, *map(_idle_seconds, listed))
        for data in tier.headers([each.key for each in listed]):
            with contextlib.suppress(KVCodecError):  # `findings` reports such entries.
                header = EntryHeader.parse(data or b"")
                tokens, raw_size = tokens + header.tokens, raw_size + header.raw_bytes
    return Contents(
        entries=entries,
        tokens=tokens,
        size=size,
        raw_size=raw_size,
        ratio=raw_size / size if size else None,
        budget=tier.usage().budget,
        longest_idle=longest_idle if entries else None,
    )


def _idle_seconds(listed: Listed) -> float:
    return time.time() - listed.used_ns / 1e9


def findings(
    tier: SharedTier, listed: Sequence[Listed], progress: Progress | None, *, decode: bool
) -> Iterator[Finding]:
    """Checks each entry's checksum, and with `decode` its streams. An evicted one has no fault."""
    for done, each in enumerate(listed, 1):
        yield _finding(tier, each, decode=decode)
        if progress:
            progress(done, len(listed))


def checked_entry(key: bytes, data: ReadResult) -> Entry | OSError | KVCodecError | None:
    """Returns the entry that a tier gave, or its fault, or None if it was absent."""
    if isinstance(data, MemoryError):
        raise data
    if data is None or isinstance(data, Entry | OSError):
        return data
    try:
        return Entry.checked(key, data)
    except KVCodecError as error:
        return error.with_traceback(None)  # That would keep the entry's bytes alive.


def _finding(tier: SharedTier, listed: Listed, *, decode: bool) -> Finding:
    entry = checked_entry(listed.key, tier.read([listed.key])[0])
    if not isinstance(entry, Entry):
        return Finding(listed, Fault.of(entry) if entry else None)
    if decode and (damage := entry.find_damage()):
        return Finding(listed, Fault.of(damage))
    return Finding(listed, profile=entry.profile)


def needed_profiles(found: Sequence[Finding]) -> Counter[str]:
    """Counts the entries that need each profile."""
    return Counter(each.profile for each in found if each.profile)


def copies(tier: SharedTier, *, header_only: bool) -> list[Copy]:
    """Describes a tier's profiles. Unless `header_only`, each is checked against its hash."""
    found = []
    for digest in tier.profiles.hashes():
        try:
            file = read_copy(tier, digest, header_only=header_only)
            found.append(Copy(digest, info=ProfileInfo.of_file(file)))
        except (OSError, KVCodecError) as error:
            found.append(Copy(digest, fault=Fault.of(error)))
    return found


def unused(held: Sequence[Copy], staying: Sequence[Finding]) -> list[Copy]:
    """Picks the copies that no entry needs. An entry that could not be understood may need any."""
    if any(each.fault and each.fault.kind != "damaged" for each in staying):
        return []
    needed = needed_profiles(staying)
    return [copy for copy in held if copy.hash not in needed]


def surplus(listed: Sequence[Listed], max_bytes: int | None, idle: float | None) -> list[Listed]:
    """Picks the least recently used entries beyond `max_bytes`, and all unused for `idle` s."""
    excess = 0 if max_bytes is None else sum(each.size for each in listed) - max_bytes
    chosen = []
    for each in sorted(listed, key=eviction_order()):
        if excess > 0 or (idle is not None and _idle_seconds(each) >= idle):
            chosen.append(each)
            excess -= each.size
    return chosen


def remove(tier: SharedTier, listed: Sequence[Listed]) -> None:
    """Removes entries in small batches, so that running stores can go on writing."""
    for keys in batches((each.key for each in listed), _REMOVAL_BATCH):
        tier.remove(keys)

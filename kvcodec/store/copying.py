"""Copies entries and profiles from one tier to another, and checks them at both ends.

It keeps no record of its own. The target's contents tell a later run what is left to do.
"""

import struct
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import IO, Literal, NamedTuple, TypeAlias

from kvcodec.errors import KVCodecError, UnknownFormatError
from kvcodec.runtime.threads import Progress, in_order
from kvcodec.store import catalogue
from kvcodec.store.entry import Entry
from kvcodec.store.read_ahead import LARGE_ENTRY_BYTES
from kvcodec.store.stored_profiles import read_copy
from kvcodec.store.tiers.protocol import PART_BYTES, Listed, PrefixUse, SharedTier, Tier, batches
from kvcodec.store.upkeep import HEADER_BATCH, blaming, checked_entry

# "present" was in the target already, and "gone" has left the source since it was listed. "lost"
# was copied or present, but the target no longer has it at the end.
Outcome: TypeAlias = Literal["copied", "present", "gone", "failed", "lost"]
_LISTED = struct.Struct("<32sQ")  # a key and a size
_BATCH_BYTES, _BATCH_ENTRIES = 4 << 20, 32  # Small entries are read together, up to these.
_MOVING_BYTES = 256 << 20  # With large entries, there are fewer threads.


@dataclass
class Tally:
    """How many entries had each outcome and their bytes in the source, and each profile's."""

    entries: Counter[Outcome] = field(default_factory=Counter)
    size: Counter[Outcome] = field(default_factory=Counter)
    profiles: dict[str, Outcome] = field(default_factory=dict)
    needed_profiles: set[str] = field(default_factory=set)  # by the entries that were copied

    def add(self, outcome: Outcome, listed: Listed) -> None:
        self.entries[outcome] += 1
        self.size[outcome] += listed.size


class _Result(NamedTuple):
    listed: Listed
    outcome: Outcome
    cause: Exception | None = None
    profile: str | None = None  # the one that a copied entry needs


class _Spool:
    """A list of entries in a temporary file, so that memory does not grow with the store."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self.size = file, 0

    def add(self, listed: Listed) -> None:
        self._file.write(_LISTED.pack(listed.key, listed.size))
        self.size += listed.size

    def pages(self) -> Iterator[list[Listed]]:
        self._file.seek(0)
        while data := self._file.read(HEADER_BATCH * _LISTED.size):
            yield [Listed(0, key, size) for key, size in _LISTED.iter_unpack(data)]


@dataclass
class Copying:
    """One copy of the entries that the source has at its start.

    Attributes:
        read_back: whether the target's entries are read and checked, old and new. A damaged one is
            then replaced.
        report: is told the name of each entry or profile that fails, and the cause.
    """

    source: SharedTier
    target: SharedTier
    chosen: catalogue.Filter
    read_back: bool
    dry_run: bool
    report: Callable[[str, Exception], None]
    _started_ns: int = field(default_factory=time.time_ns, init=False)

    def run(self, progress: Progress) -> Tally:
        """`progress` counts bytes. A tier that fails ends the copy with a `KVCodecError`."""
        tally = Tally()
        with tempfile.TemporaryFile() as first, tempfile.TemporaryFile() as second:
            wanted, arrived = _Spool(first), _Spool(second)
            with blaming(self.source):
                profiles = self._list(wanted)
            self._require_room(wanted.size)
            for digest in profiles:  # They go first, since their entries are useless without them.
                tally.profiles[digest] = self._copy_profile(digest)
            for page in wanted.pages():
                for listed, outcome, cause, profile in self._copy_page(page):
                    tally.add(outcome, listed)
                    if profile:
                        tally.needed_profiles.add(profile)
                    if cause:
                        self.report(listed.key.hex(), cause)
                    if outcome in ("copied", "present") and not self.dry_run:
                        arrived.add(listed)
                    progress(tally.size.total(), wanted.size)
            for digest in self._evicted_profiles(tally):  # To a server, they are now the oldest.
                tally.profiles[digest] = self._copy_profile(digest)
            for digest in self._evicted_profiles(tally):
                tally.profiles[digest] = "lost"
            for page in arrived.pages():
                for listed, is_held in zip(page, self._target_holds(page), strict=True):
                    if not is_held:
                        tally.add("lost", listed)
        return tally

    def _evicted_profiles(self, tally: Tally) -> list[str]:
        arrived = [digest for digest, outcome in tally.profiles.items() if outcome != "failed"]
        with blaming(self.target):
            return [] if self.dry_run else [h for h in arrived if not self.target.profiles.size(h)]

    def _list(self, wanted: _Spool) -> list[str]:
        """Spools the chosen entries, and returns the stored profiles that they may need."""
        if self.chosen.picks_all:
            for listed in self.source.listing():
                wanted.add(listed)
            return self.source.profiles.hashes()
        needed, may_need_any = set(), False
        for page in catalogue.pages(self.source):
            for listed, label in filter(self.chosen.picks, page):
                wanted.add(listed)
                if isinstance(label, str):
                    may_need_any = True
                else:
                    needed.add(label.method.profile)
        return [each for each in self.source.profiles.hashes() if may_need_any or each in needed]

    def _require_room(self, size: int) -> None:
        with blaming(self.target):
            budget = self.target.usage().budget
            if budget is not None and size > budget:
                raise KVCodecError(
                    f"the entries take {size:,} bytes, but {self.target.name} has a budget of "
                    f"{budget:,}; raise it, as in file:///dir?max_bytes=2TB, or copy fewer"
                )
            if not self.target.can_write():
                raise OSError("it takes no writes")

    def _copy_profile(self, digest: str) -> Outcome:
        with blaming(self.target):
            if _has_sound_copy(self.target, digest):
                return "present"
        if self.dry_run:
            return "copied"
        try:
            data = read_copy(self.source, digest).data.data
            parts = (bytes(data[at : at + PART_BYTES]) for at in range(0, len(data), PART_BYTES))
            self.target.profiles.write(digest, len(data), parts)
            if self.read_back:
                read_copy(self.target, digest)
        except (OSError, KVCodecError) as error:
            self.report(f"profile {digest}", error)
            return "failed"
        return "copied"

    def _target_holds(self, listed: list[Listed]) -> list[bool]:
        with blaming(self.target):
            return self.target.holds([each.key for each in listed])

    def _copy_page(self, page: list[Listed]) -> Iterator[_Result]:
        work = list(zip(page, self._target_holds(page), strict=True))
        if self.dry_run:
            yield from (_Result(each, "present" if held else "copied") for each, held in work)
            return
        largest = max(each.size for each in page) or 1
        threads = max(self.source.concurrency, self.target.concurrency)
        if largest < LARGE_ENTRY_BYTES and threads <= Tier.concurrency:
            threads = 1  # They would only compete for the GIL.
        threads = max(min(threads, _MOVING_BYTES // (2 * largest)), 1)
        count = max(min(_BATCH_BYTES // largest, _BATCH_ENTRIES, len(page) // threads), 1)
        for results in in_order(self._copy_batch, list(batches(work, count)), threads):
            yield from results

    def _copy_batch(self, batch: list[tuple[Listed, bool]]) -> list[_Result]:
        """Each entry comes with whether the target holds its key."""
        held = [listed for listed, is_held in batch if is_held]
        unsound = self._unsound_in_target(held)
        results = [_Result(listed, "present") for listed in held if listed not in unsound]
        lacking = [listed for listed, is_held in batch if not is_held or listed in unsound]
        written: dict[Listed, str | None] = {}
        for listed, entry in zip(lacking, _read(self.source, lacking), strict=True):
            if isinstance(entry, Entry):
                self._write(listed.key, entry, replace=listed in unsound)
                written[listed] = entry.profile
            else:
                results.append(_Result(listed, "failed" if entry else "gone", entry))
        unsound = self._unsound_in_target(list(written))
        for listed, profile in written.items():
            cause = unsound.get(listed)
            results.append(_Result(listed, "failed" if cause else "copied", cause, profile))
        return results

    def _unsound_in_target(self, listed: list[Listed]) -> dict[Listed, Exception]:
        """A later kvcodec's entry cannot be checked, and must stay. `run` finds an absent one."""
        if not self.read_back:
            return {}
        return {
            each: KVCodecError(f"its copy in {self.target.name} is unsound: {entry}")
            for each, entry in zip(listed, _read(self.target, listed), strict=True)
            if isinstance(entry, Exception) and not isinstance(entry, UnknownFormatError)
        }

    def _write(self, key: bytes, entry: Entry, *, replace: bool) -> None:
        # The copy counts as a use, in which later chunks are older, and so are evicted first.
        position = entry.container.header.layout.start if entry.container else 0
        use = PrefixUse([key], started_ns=self._started_ns, first_index=position)
        with blaming(self.target):
            if replace:
                self.target.remove([key])
            if not self.target.write(key, entry, use):
                raise OSError("it has no room for more entries")


def _read(tier: SharedTier, listed: list[Listed]) -> list[Entry | OSError | KVCodecError | None]:
    keys = [each.key for each in listed]
    with blaming(tier):
        return list(map(checked_entry, keys, tier.read(keys) if keys else ()))


def _has_sound_copy(tier: SharedTier, digest: str) -> bool:
    try:
        read_copy(tier, digest)
    except UnknownFormatError:
        return True
    except KVCodecError:
        return False
    return True

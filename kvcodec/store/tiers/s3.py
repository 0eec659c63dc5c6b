"""The tier in S3 or a compatible object store, which never evicts, and knows no recency."""

import math
import re
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from urllib.parse import SplitResult

from kvcodec.errors import KVCodecError
from kvcodec.profile.file import HASH_PATTERN
from kvcodec.runtime.arrays import Bytes
from kvcodec.store.entry import HEADER_BYTES, MAX_BYTES, Entry
from kvcodec.store.tiers.protocol import (
    MAX_PROFILE_BYTES,
    PART_BYTES,
    Allocate,
    Listed,
    PrefixUse,
    ProfileCopies,
    ReadResult,
    SharedTier,
    batches,
    unpooled,
)
from kvcodec.store.tiers.s3_bucket import Bucket
from kvcodec.store.tiers.s3_errors import RequestError
from kvcodec.store.tiers.s3_url import Location

_ENTRY_NAME = re.compile(r"entries/([0-9a-f]{64})\.kvs")
_PROFILE_NAME = re.compile(rf"profiles/({HASH_PATTERN})\.profile")
_PROFILE_PARTS_AT_ONCE = 16
_PERMISSION_SECONDS = 60  # For this long, it is taken as known whether writes are allowed.
_REFRESH_SECONDS = 60


def _names(keys: Sequence[bytes]) -> list[str]:
    return [f"entries/{key.hex()}.kvs" for key in keys]


class S3Tier(SharedTier):
    """Keeps each entry as the object `<prefix>/entries/<key in hex>.kvs`, as a directory does.

    Each key takes a request of its own, which is slow and is paid for. A request that is denied or
    fails says nothing about its entry, so it fails the whole call.

    Attributes:
        largest_found: the size of the largest entry that `holds` has found, or 0. A store that has
            read no entry yet plans its reads by it.
    """

    remote = True
    concurrency = 32

    def __init__(self, url: SplitResult, query: list[tuple[str, str]], timeout: float) -> None:
        location = Location.of(url, query)
        self.name, self._bucket = location.name, Bucket(location, timeout)
        self.largest_found = 0
        self._may_write, self._permission_expires = False, -math.inf  # by the monotonic clock
        self._refreshed, self._refreshed_until = set[bytes](), -math.inf

    def holds(self, keys: Sequence[bytes]) -> list[bool]:
        sizes = self._bucket.sizes(_names(keys))
        self.largest_found = max([self.largest_found, *filter(None, sizes)])
        return [size is not None for size in sizes]

    def read(self, keys: Sequence[bytes], allocate: Allocate = unpooled) -> Sequence[ReadResult]:
        def buffer_for(size: int) -> Bytes:
            if 0 < size <= MAX_BYTES:
                return allocate(size)
            return unpooled(min(size, HEADER_BYTES))  # A header tells a later version from damage.

        def checked(name: str, data: memoryview) -> Entry | memoryview:
            try:
                return Entry.checked(key_of[name], data)
            except KVCodecError:  # The caller finds the same fault, and deals with it.
                return data

        key_of = dict(zip(names := _names(keys), keys, strict=True))
        return self._bucket.read(names, buffer_for, checked)

    def headers(self, keys: Sequence[bytes]) -> list[bytes | None]:
        return self._bucket.read_ranges([(name, range(HEADER_BYTES)) for name in _names(keys)])

    def can_write(self) -> bool:
        if time.monotonic() < self._permission_expires and not self._bucket.is_failing:
            return self._may_write
        return self._is_allowed(self._bucket.require_writable)

    def write(self, key: bytes, entry: Entry, use: PrefixUse) -> bool:
        if not self._may_write and time.monotonic() < self._permission_expires:
            return False
        (name,) = _names([key])
        return self._is_allowed(partial(self._bucket.create, name, entry.data.data))

    def _is_allowed(self, write: Callable[[], None]) -> bool:
        """Makes a write, and remembers whether the credentials allow writes."""
        may_write = True
        try:
            write()
        except OSError as error:
            if not (isinstance(error, RequestError) and error.code == "AccessDenied"):
                self._permission_expires = -math.inf  # The next save asks before it compresses.
                raise
            may_write = False
        self._may_write = may_write
        self._permission_expires = time.monotonic() + _PERMISSION_SECONDS
        return may_write

    def touch(self, use: PrefixUse) -> None:
        """Does nothing, since only writing an object again would change its time."""

    def due_for_refresh(self, keys: Sequence[bytes]) -> set[bytes]:
        """Picks those of a nearer tier's hits to look for here: each key about once a minute."""
        if (now := time.monotonic()) >= self._refreshed_until:
            self._refreshed, self._refreshed_until = set(), now + _REFRESH_SECONDS
        due = set(keys) - self._refreshed
        self._refreshed |= due
        return due

    def remove(self, keys: Sequence[bytes]) -> None:
        self._bucket.remove(_names(keys))

    def listing(self) -> Iterator[Listed]:
        for each in self._bucket.listing("entries"):
            if name := _ENTRY_NAME.fullmatch(each["path"]):
                written_ns = int(each["last_modified"].timestamp() * 1e9)
                yield Listed(used_ns=written_ns, key=bytes.fromhex(name[1]), size=each["size"])

    @property
    def profiles(self) -> "S3Profiles":
        return S3Profiles(self._bucket)

    def close(self) -> None:
        self._bucket.close()


def _profile_name(digest: str) -> str:
    return f"profiles/{digest}.profile"


class S3Profiles(ProfileCopies):
    """Keeps each as `<prefix>/profiles/<hash>.profile`, so that a rule can expire entries alone."""

    def __init__(self, bucket: Bucket) -> None:
        self._bucket = bucket

    def hashes(self) -> list[str]:
        names = (_PROFILE_NAME.fullmatch(each["path"]) for each in self._bucket.listing("profiles"))
        return sorted(name[1] for name in names if name)

    def size(self, digest: str) -> int | None:
        return self._bucket.sizes([_profile_name(digest)])[0]

    def read(self, digest: str) -> Iterator[bytes]:
        name, size = _profile_name(digest), min(self.size(digest) or 0, MAX_PROFILE_BYTES)
        spans = ((name, range(start, start + PART_BYTES)) for start in range(0, size, PART_BYTES))
        for batch in batches(spans, _PROFILE_PARTS_AT_ONCE):
            yield from (part or b"" for part in self._bucket.read_ranges(batch))

    def write(self, digest: str, size: int, parts: Iterable[bytes]) -> None:
        self._bucket.write_in_parts(_profile_name(digest), parts)

    def remove(self, digest: str) -> None:
        self._bucket.remove([_profile_name(digest)])

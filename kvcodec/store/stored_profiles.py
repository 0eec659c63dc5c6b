"""Reads back the copies of profiles that stores have left in their tiers, and trusts none."""

import contextlib
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from kvcodec.errors import DamagedDataError, KVCodecError, brief
from kvcodec.profile.file import HASH_PATTERN, ProfileFile
from kvcodec.runtime.inputs import sparse_zeros
from kvcodec.runtime.paths import StrPath
from kvcodec.runtime.safetensors_index import header_end
from kvcodec.store.tiers import open_tier
from kvcodec.store.tiers.protocol import MAX_PROFILE_BYTES, SharedTier, Tier

if TYPE_CHECKING:
    from kvcodec.profile import Profile

_LIKE_A_URL = re.compile(r"^\w+:/|:.*@|\?\w+=")
_TIMEOUT = 30  # in seconds; generous, since no request is waiting


def open_for_upkeep(url: object, *, may_be_new: bool = False) -> Tier:
    """Opens a tier by its URL or its directory's name, and neither creates nor uses it."""
    place = url
    if isinstance(url, str) and "://" not in url:
        place = Path(url)
        if not url or (_LIKE_A_URL.search(url) and not os.path.isdir(url)):  # noqa: PTH112
            # It is not repeated, since it may hold a password.
            raise KVCodecError("a store is a directory, or a url such as file:///dir?max_bytes=2TB")
    tier = open_tier(place, None, _TIMEOUT, create=False)
    if isinstance(tier, SharedTier):
        tier.stop_counting_uses()
        if not may_be_new:
            tier.require_store()
    return tier


def stored_profile(url: StrPath | Sequence[StrPath], hash: str | None = None) -> "Profile":
    """Returns the profile that a store keeps beside its entries, checked against its hash.

    Args:
        url: the store's tier, or a list of them. The first sound copy is taken.
        hash: names the profile, if there are several. `kvcodec store stats` lists them.
    """
    from kvcodec.profile import Profile

    with contextlib.ExitStack() as lastly:
        tiers, failures = [], []
        for each in url if isinstance(url, list | tuple) else [url]:
            try:
                tier = open_for_upkeep(each)
            except KVCodecError as error:
                failures.append(str(error))
                continue
            lastly.callback(tier.close)
            if isinstance(tier, SharedTier):
                tiers.append(tier)
        return Profile.of_file(find_copy(tiers, hash, failures))


def find_copy(
    tiers: Sequence[SharedTier], digest: str | None, failures: Sequence[str] = ()
) -> ProfileFile:
    """Returns the first sound copy. If there is none, the refusal also repeats the `failures`."""
    if digest is not None and not (isinstance(digest, str) and re.fullmatch(HASH_PATTERN, digest)):
        raise KVCodecError(f"a profile's hash is 32 hex digits, not {brief(digest)}")
    reasons = list(failures)

    @contextlib.contextmanager
    def trying(tier: SharedTier) -> Iterator[None]:
        try:
            yield
        except (OSError, KVCodecError) as error:
            reasons.append(f"{tier.name}: {error}")

    held: list[tuple[SharedTier, str]] = []
    for tier in tiers:
        with trying(tier):
            held += [(tier, each) for each in tier.profiles.hashes() if digest in (None, each)]
    if len(hashes := sorted({each for _, each in held})) > 1:
        raise KVCodecError(
            f"the store has {len(hashes)} profiles; `kvcodec store stats` describes them. "
            f"Name one by its hash, such as {hashes[0]}"
        )
    for tier, each in held:
        with trying(tier):
            return read_copy(tier, each)
    wanted = f"profile {digest}" if digest else "a profile"
    raise KVCodecError("; ".join([f"the store has no sound copy of {wanted}", *reasons]))


def read_copy(tier: SharedTier, digest: str, *, header_only: bool = False) -> ProfileFile:
    """Reads and checks a copy. No tensor is read unless the header accounts for the copy's size.

    Raises `UnknownFormatError` for a later kvcodec's profile. Any other `KVCodecError` is damage.
    """
    size = tier.profiles.size(digest)
    if not size or size > MAX_PROFILE_BYTES:
        raise DamagedDataError("the copy is incomplete, or of an impossible size")
    data, done, file = sparse_zeros(size), 0, None
    for part in tier.profiles.read(digest):
        if not part or done + len(part) > size:
            break
        data[done : done + len(part)] = np.frombuffer(part, np.uint8)
        done += len(part)
        if file is None and done >= min(header_end(data.data), size):
            file = ProfileFile(data)
            if file.hash != digest:
                raise DamagedDataError(f"the copy is that of profile {file.hash}")
            if header_only:
                return file
    if file is None or done != size:
        raise DamagedDataError("the copy is cut short, or changed while it was read")
    file.require_sound()
    return file

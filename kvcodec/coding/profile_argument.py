"""Turns what a caller passes as `profile=` into a `Transform`.

Loading a large profile takes seconds, and so does making its matrices for a device. So the process
keeps the last few that were named by a path, and a later call only looks at the file's status.
"""

import logging
import os
from collections import deque
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple, TypeAlias, cast

from kvcodec.coding.protocols import ModelTransform
from kvcodec.errors import KVCodecError, brief
from kvcodec.runtime.paths import StrPath, os_errors

ProfileArgument: TypeAlias = ModelTransform | StrPath | None
_KEPT_PROFILES = 2  # Each can take gigabytes, on a GPU too.
_IF_LOST = "; if a store has used this profile, `kvcodec store get-profile` gives it back"


class _FileState(NamedTuple):
    """Differs once a file has been replaced or written to."""

    device: int
    inode: int
    size: int
    changed_ns: int


_loaded_before: deque[_FileState] = deque(maxlen=64)


def checked_transform(profile: object) -> ModelTransform | None:
    # Python would take a tenth of a millisecond to check all of a protocol.
    if profile is None or hasattr(profile, "require_fits"):
        return cast(ModelTransform | None, profile)
    if not isinstance(profile, str | os.PathLike):
        raise KVCodecError(f"profile must be a Profile or its file's path, not {brief(profile)}")
    path = Path(os.fsdecode(profile))
    with os_errors(f"cannot read {path}", also=ValueError, remedy=_IF_LOST):
        status = path.stat()
    return _load(path, _FileState(status.st_dev, status.st_ino, status.st_size, status.st_ctime_ns))


@lru_cache(_KEPT_PROFILES)
def _load(path: Path, state: _FileState) -> ModelTransform:
    # The one import against the order of the parts: `CodingOptions` must load what it is given.
    from kvcodec.profile import Profile

    profile = Profile.load(path)
    if _loaded_before.count(state) == 1:  # This is said once, however often it happens.
        logging.getLogger("kvcodec").warning(
            "%r was loaded again, which is slow; keep the result of Profile.load, and pass that",
            str(path),
        )
    _loaded_before.append(state)
    return profile


class ProfileField:
    """A field of a dataclass that is given a `ProfileArgument`, and holds the `Transform`."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, instance: object, owner: type | None = None) -> ModelTransform | None:
        """On the class, it gives the field's default."""
        return None if instance is None else vars(instance)[self._name]

    def __set__(self, instance: object, profile: ProfileArgument) -> None:
        vars(instance)[self._name] = checked_transform(profile)

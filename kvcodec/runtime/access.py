"""Decides who may use a new file. A cache gives its prompt away, so a copy gains no readers."""

import contextlib
import os
import stat
from collections.abc import Sequence
from typing import NamedTuple

_ACL = "system.posix_acl_access"


class Access(NamedTuple):
    """A file's permissions, and whom they are for."""

    mode: int
    owner: int
    group: int
    acl: bytes  # empty unless the file has an access control list

    @staticmethod
    def of(file: str | os.PathLike[str] | int) -> "Access":
        """Reads the access to a file, which is given as a path or as a descriptor."""
        status, acl = os.stat(file), b""  # noqa: PTH116
        with contextlib.suppress(OSError):
            acl = os.getxattr(file, _ACL)
        return Access(stat.S_IMODE(status.st_mode), status.st_uid, status.st_gid, acl)

    def widest_mode_for(self, copy: "Access") -> int:
        """Returns the mode that gives nobody but its owner more access to `copy` than to this."""
        if (copy.group, copy.acl) == (self.group, self.acl):
            return self.mode | stat.S_IRWXU
        # The group's bits stand for other people there, so they get only what everyone has here.
        everyone = self.mode & (self.mode >> 3) & stat.S_IRWXO
        return stat.S_IRWXU | (everyone << 3) | everyone


def creation_mode(replaced: Access | None, sources: Sequence[Access]) -> int:
    """Returns the mode to create a file with, which the system then narrows by the umask."""
    mode = 0o666
    for original in filter(None, (replaced, *sources)):
        mode &= original.mode | stat.S_IRWXU
    return mode


def try_access(descriptor: int, replaced: Access | None, sources: Sequence[Access]) -> Access:
    """Calls `grant`, and returns the access that the system let the file have."""
    grant(descriptor, replaced, sources)
    return Access.of(descriptor)


def grant(descriptor: int, replaced: Access | None, sources: Sequence[Access] = ()) -> None:
    """Gives a new file the access of the file that it replaces, less what a source denies.

    Only root can keep an owner, and only a member a group. Some file systems have no modes at all.
    """
    if replaced:
        _change_owner(descriptor, -1, replaced.group)
        if replaced.acl:
            with contextlib.suppress(OSError):
                os.setxattr(descriptor, _ACL, replaced.acl)
    else:
        for source in sources:
            if source.mode & stat.S_IRGRP and not source.mode & stat.S_IROTH:
                _change_owner(descriptor, -1, source.group)  # so that this group still reads it
    new = Access.of(descriptor)
    mode = (replaced or new).mode
    for original in filter(None, (replaced, *sources)):
        mode &= original.widest_mode_for(new)
    with contextlib.suppress(OSError):
        os.fchmod(descriptor, mode)
    if replaced:
        _change_owner(descriptor, replaced.owner, -1)


def _change_owner(descriptor: int, owner: int, group: int) -> None:
    with contextlib.suppress(OSError):
        os.fchown(descriptor, owner, group)

"""Lets all who may write to a store's directory use what one of them makes in it."""

import contextlib
import os
import stat
from pathlib import Path


def share_like_folder(descriptor: int, folder: Path) -> None:
    """Opens a file or directory to the users who may write to `folder`, whatever the umask.

    It does nothing to one that belongs to another user, who has done this when making it.
    """
    shared = folder.stat()
    for_group = shared.st_mode & stat.S_IWGRP
    for_all = shared.st_mode & stat.S_IWOTH
    like_tmp = for_all and shared.st_mode & stat.S_ISVTX  # where users expect their own files kept
    if not for_group or like_tmp:
        return
    status = os.fstat(descriptor)
    access = 0o7 if stat.S_ISDIR(status.st_mode) else 0o6
    wanted = stat.S_IMODE(status.st_mode) | access << 3 | (access if for_all else 0)
    with contextlib.suppress(OSError):  # or the file system has no modes
        if not for_all and status.st_gid != shared.st_gid:
            os.fchown(descriptor, -1, shared.st_gid)
        if wanted != stat.S_IMODE(status.st_mode):
            os.fchmod(descriptor, wanted)

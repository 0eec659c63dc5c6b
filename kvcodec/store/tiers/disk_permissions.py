"""Lets all who may write to a store's directory use what one of them makes in it."""

import contextlib
import os
import stat
from pathlib import Path


def share_like_folder(descriptor: int, folder: Path) -> None:
    """Opens a file or directory to the users who may write to `folder`, whatever the umask.

    It leaves alone one that belongs to another user, whose store did this when making it.
    """
    shared = folder.stat()
    for_group = shared.st_mode & stat.S_IWGRP
    for_all = shared.st_mode & stat.S_IWOTH
    like_tmp = for_all and shared.st_mode & stat.S_ISVTX  # There, users' files stay their own.
    if not for_group or like_tmp:
        return
    status = os.fstat(descriptor)
    rights = 0o777 if stat.S_ISDIR(status.st_mode) else 0o666
    users = stat.S_IRWXG | stat.S_IRWXO if for_all else stat.S_IRWXG
    wanted = stat.S_IMODE(status.st_mode) | (rights & users)
    with contextlib.suppress(OSError):  # It is not ours, or the file system has no modes.
        if not for_all and status.st_gid != shared.st_gid:
            os.fchown(descriptor, -1, shared.st_gid)
        if wanted != stat.S_IMODE(status.st_mode):
            os.fchmod(descriptor, wanted)

"""The locks on a home. Those on folders are advisory and end with the process, so none is ever left behind."""

import os
import sys
import threading
from pathlib import Path

HOME_LOCK = threading.RLock()
"""Guards this process's stores and compile caches. Take it after an attempt's lock, and never run a tool under it."""
if hasattr(os, "register_at_fork"):
    # A child would otherwise inherit a lock that a thread which it does not have will never release.
    os.register_at_fork(before=HOME_LOCK.acquire, after_in_parent=HOME_LOCK.release, after_in_child=HOME_LOCK.release)


def lock_folder(folder: Path, *, shared: bool = False, wait: bool = True) -> int | None:
    """A descriptor, which holds the lock until it is closed. None if the folder is gone or the system has no locks.

    Without `wait`, raises `BlockingIOError` if another holds it.
    """
    if sys.platform == "win32":
        return None
    import fcntl

    try:
        descriptor = os.open(folder, os.O_RDONLY)
    except OSError:
        return None
    try:
        fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | (0 if wait else fcntl.LOCK_NB))
    except BaseException as error:
        os.close(descriptor)
        if isinstance(error, BlockingIOError) or not isinstance(error, OSError):
            raise
        return None
    return descriptor

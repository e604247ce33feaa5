"""Advisory locks on folders. They end with the process, so none is ever left behind."""

import os
import sys
from pathlib import Path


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

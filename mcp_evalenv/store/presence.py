"""Keeps a process that closes the store from deleting its WAL while another still writes to it.

SQLite's own locks are meant to, but a process loses them all when it reads or copies the store as a plain file. A lock
on the folder survives that.
"""

import os
from contextlib import suppress
from pathlib import Path

import apsw

from mcp_evalenv.compiler.folder_locks import lock_folder


class Presence:
    """One open connection's mark on its home."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._process = folder, os.getpid()
        self._lock = lock_folder(folder, shared=True)

    def leave(self, connection: apsw.Connection | None) -> None:
        """Call it just before the connection closes."""
        if self._process != os.getpid():
            return
        if self._lock is not None:
            os.close(self._lock)
        if connection is None:
            return
        with suppress(apsw.Error):
            connection.config(apsw.SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, int(self._others_are_here()))

    def _others_are_here(self) -> bool:
        try:
            if (alone := lock_folder(self._folder, wait=False)) is not None:
                os.close(alone)
        except BlockingIOError:
            return True
        return False

"""Replaces a file atomically, and hashes one."""

import hashlib
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Open a new file that takes the place of `path` when the block ends. After an error, `path` is as it was."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.parent / f".new-{secrets.token_hex(16)}"
    try:
        with draft.open("xb") as file:
            yield file
        draft.replace(path)
    finally:
        with suppress(OSError):
            draft.unlink()


def file_hash(path: Path) -> str:
    """The SHA-256 of its content, in hexadecimal."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()

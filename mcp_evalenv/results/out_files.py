"""Writes the file that `--out` names, for a report or an export: whole, or not at all."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from evalenv_common import files
from evalenv_common.json import dump_json
from mcp_evalenv.errors import EvalEnvError

_OWN_IN_A_HOME = ("store.db", "store.db-wal", "store.db-shm", "compiled", "templates")


def destination(out: str, home: Path) -> Path:
    path = Path(os.path.expanduser(out))  # noqa: PTH111 - Path's fails on a `~name` that is nobody's
    if any(Path(os.path.realpath(path)).is_relative_to(home.resolve() / own) for own in _OWN_IN_A_HOME):
        raise EvalEnvError(f"{path} belongs to the home\n  Choose another place with --out.")
    return path


@contextmanager
def replacing(path: Path, *, sync: bool = True) -> Iterator[IO[bytes]]:
    """Open the file, through a link and with the mode that it has. After a failure it is as it was."""
    try:
        if path.is_dir():
            raise EvalEnvError(f"cannot write {path}: it is a folder\n  Give --out a file's name.")
        if path.exists() and not path.is_file():
            # A pipe or a device must stay what it is.
            with path.open("wb") as device:
                yield device
            return
        with files.replacing(Path(os.path.realpath(path))) as file:
            with suppress(FileNotFoundError):
                shutil.copymode(path, file.name)
            yield file
            if sync:
                file.flush()
                os.fsync(file.fileno())
    except OSError as error:
        cause = "a file stands where a folder is needed" if isinstance(error, FileExistsError) else error.strerror
        raise EvalEnvError(f"cannot write {path}: {cause}\n  Choose another place with --out.") from None


def write_json(path: Path, document: Any) -> None:
    # An export may have thousands of these.
    with replacing(path, sync=False) as file:
        file.write(f"{dump_json(document)}\n".encode())

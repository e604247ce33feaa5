"""Writes a file whole, or leaves what was there."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from evalenv_common import files
from evalenv_common.json import dump_json
from mcp_evalenv.errors import EvalEnvError


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """Open the file that `--out` names, and turn a failure to write it into a message."""
    try:
        if path.is_dir():
            raise EvalEnvError(f"cannot write {path}: it is a folder\n  Give --out a file's name.")
        # A pipe or a device must stay what it is.
        with path.open("wb") if path.exists() and not path.is_file() else files.replacing(path) as file:
            yield file
    except OSError as error:
        cause = "a file stands where a folder is needed" if isinstance(error, FileExistsError) else error.strerror
        raise EvalEnvError(f"cannot write {path}: {cause}\n  Choose another place with --out.") from None


def write_json(path: Path, document: Any) -> None:
    with replacing(path) as file:
        file.write(f"{dump_json(document)}\n".encode())

"""Writes a file whole, or leaves what was there."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from evalenv_common.json import dump_json
from mcp_evalenv.errors import EvalEnvError


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    partial = path.parent / f".partial-{secrets.token_hex(8)}"
    try:
        if path.is_dir():
            raise EvalEnvError(f"cannot write {path}: it is a folder\n  Give --out a file's name.")
        # A pipe or a device must stay what it is.
        if path.exists() and not path.is_file():
            with path.open("wb") as file:
                yield file
            return
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("xb") as file:
            yield file
        partial.replace(path)
    except OSError as error:
        cause = "a file stands where a folder is needed" if isinstance(error, FileExistsError) else error.strerror
        raise EvalEnvError(f"cannot write {path}: {cause}\n  Choose another place with --out.") from None
    finally:
        with suppress(OSError):
            partial.unlink()


def write_json(path: Path, document: Any) -> None:
    with replacing(path) as file:
        file.write(f"{dump_json(document)}\n".encode())

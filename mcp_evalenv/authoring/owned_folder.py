"""A folder of generated files that remembers which are ours, so that writing it again loses nothing of the user's."""

import hashlib
import json
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from io import BytesIO
from pathlib import Path

from evalenv_common.files import file_hash, replacing
from mcp_evalenv.errors import EvalEnvError

RECORD = ".mcp-evalenv.json"

Content = str | Path
"""A file's text, or the file to copy."""


class OwnedFolder:
    """An output folder that records which files we wrote, so that the user's own are never replaced.

    Looks at the folder when it is made, and changes nothing before `write`.
    """

    def __init__(self, path: Path, files: Mapping[str, Content]) -> None:
        self.path, self.files = path, files
        with file_errors(path):
            self._recorded = _read_record(path / RECORD)
            self._wanted = {name: _hash(content) for name, content in files.items()}
            plain_files = filter(self._is_plain_file, {*files, *self._recorded})
            self._present = {name: _hash(path / name) for name in plain_files}

    @property
    def is_ours(self) -> bool:
        return bool(self._recorded)

    @property
    def is_current(self) -> bool:
        return self._present == self._wanted

    def edited(self) -> list[Path]:
        """Files that writing would replace or remove, though what they hold is not ours."""
        return [
            self.path / name
            for name, found in sorted(self._present.items())
            if found != self._wanted.get(name) and found not in self._recorded.get(name, ())
        ]

    def obstacles(self) -> list[Path]:
        """Links, folders where a file must go, and files where a folder must."""
        with file_errors(self.path):
            files = {self.path / name for name in self.files if name not in self._present}
            folders = {self.path / parent for name in self.files for parent in Path(name).parents[:-1]}
            blocked = [path for path in folders if path.is_symlink() or not path.is_dir()]
            return sorted(path for path in (*files, *blocked) if os.path.lexists(path))

    def write(self) -> None:
        with file_errors(self.path):
            # With both versions on record, a run that is cut short leaves nothing that looks like the user's.
            names = {*self._present, *self._wanted}
            self._record({name: [self._present.get(name), self._wanted.get(name)] for name in names})
            for name in self._present.keys() - self._wanted.keys():
                self._remove(name)
            for name, content in self.files.items():
                if self._present.get(name) != self._wanted[name]:
                    _replace(self.path / name, content)
            self._record({name: [wanted] for name, wanted in self._wanted.items()})

    def _is_plain_file(self, name: str) -> bool:
        """Inside the folder, with no link on the way."""
        inside = not Path(name).is_absolute() and ".." not in Path(name).parts
        way = (Path(name), *Path(name).parents[:-1])
        return inside and (self.path / name).is_file() and not any((self.path / part).is_symlink() for part in way)

    def _remove(self, name: str) -> None:
        (self.path / name).unlink()
        with suppress(OSError):
            for parent in Path(name).parents[:-1]:
                (self.path / parent).rmdir()

    def _record(self, hashes: Mapping[str, list[str | None]]) -> None:
        written = {name: [digest for digest in digests if digest] for name, digests in hashes.items()}
        _replace(self.path / RECORD, json.dumps({"written": written}, indent=1, sort_keys=True) + "\n")


def given_folder(text: str, option: str) -> Path:
    """An empty one is usually a shell variable that is not set, and must not mean the working folder."""
    if not text:
        raise EvalEnvError(f"{option} is empty\n  Give a folder.")
    # Unlike Path's, this leaves a `~name` that is nobody's as it is.
    return Path(os.path.expanduser(text))  # noqa: PTH111


@contextmanager
def file_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cause = f"cannot write to {path}: {error.strerror or error}"
        raise EvalEnvError(f"{cause}\n  Check that it is a folder, and its permissions and free space.") from None


def _read_record(path: Path) -> dict[str, list[str]]:
    """A record that cannot be read vouches for nothing."""
    try:
        return {name: list(digests) for name, digests in json.loads(path.read_bytes())["written"].items()}
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return {}


def _hash(content: Content) -> str:
    if isinstance(content, str):
        return hashlib.sha256(content.encode()).hexdigest()
    return file_hash(content)


def _replace(path: Path, content: Content) -> None:
    with replacing(path) as file, BytesIO(content.encode()) if isinstance(content, str) else content.open("rb") as new:
        shutil.copyfileobj(new, file)

"""The archive: what it holds, and its zip file, whose index `archive.json` has the SHA-256 of every other member."""

import hashlib
import json
import re
import shutil
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Annotated, Any

from pydantic import ConfigDict, Field

from evalenv_common.json import dump_json
from evalenv_common.text import show
from mcp_evalenv.errors import EvalEnvError
from mcp_evalenv.limits import MEGABYTE
from mcp_evalenv.results.records import AgentTrace, Result, Review, RunPlan, StoredModel
from mcp_evalenv.store.transfer import PATH_PART
from mcp_evalenv.version import PRODUCER

RUN = "run.json"
PARCEL_INDEX = "parcel.json"
PARCEL_FOLDERS = ("attempts/", "compiled/", "templates/")

_Time = Annotated[float, Field(gt=0, lt=1e11)]

FORMAT, VERSION, INDEX = "mcp-evalenv.archive", 1, "archive.json"
# An archive may unpack to the first, and past that to the second times its own size.
FREELY_UNPACKED_BYTES = 64 * MEGABYTE
MOST_PACKING = 100

_INSIDE = re.compile(rf"{PATH_PART}(?:/{PATH_PART})*")
_BAD_ZIP = (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, RuntimeError, ValueError, OverflowError)


# What an archive holds.
#
# run.json                         a `StoredRun`
# notes/ATTEMPT.json               its `Notes`
# references/ID.json               a `RecordedReference` by case, for an environment that has handlers
# attempts/, compiled/, templates/ as in a parcel


class StoredRun(StoredModel):
    """A run as an archive holds it."""

    id: str = Field(pattern=r"^[0-9a-z]{1,64}$")
    started: _Time
    finished: _Time | None
    plan: RunPlan
    results: list[Result]


class StoredOutput(StoredModel):
    """An agent's output file as an archive holds it."""

    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    path: str
    size: int = Field(ge=0, lt=2**63)
    content: bytes | None


class ArchivedJudgment(StoredModel):
    """A judgment and its transcript as an archive holds them."""

    fingerprint: str
    created: _Time
    judgment: dict[str, Any]
    transcript: dict[str, Any]


class ArchivedReview(Review):
    """A review as an archive holds it."""

    created: _Time


class Notes(StoredModel):
    """All that is kept of an attempt beside its log."""

    trace: AgentTrace | None
    outputs: list[StoredOutput]
    judgments: list[ArchivedJudgment]
    """Oldest first."""
    review: ArchivedReview | None = None


def attempts_of(results: list[Result]) -> list[str]:
    """Each result's own comes after those that were retried."""
    ids = (attempt.id for result in results for attempt in (*result.retries, result))  # type: ignore[attr-defined]
    return list(dict.fromkeys(filter(None, ids)))


class BadArchive(EvalEnvError):
    """An archive that is damaged or cannot be read."""

    def __init__(self, path: Path, cause: str, mend: str = "Export the run again, or copy the file again.") -> None:
        super().__init__(f"cannot import {path}: {cause}\n  {mend} Nothing was imported.")


class Writer:
    """Writes the members of an archive, and then its index."""

    def __init__(self, archive: zipfile.ZipFile) -> None:
        self._zip = archive
        self._hashes: dict[str, str] = {}
        self._unpacked = self._packed = 0

    def add(self, name: str, content: bytes | Path) -> None:
        if name in self._hashes:
            return
        if not _INSIDE.fullmatch(name):
            raise EvalEnvError(f"{show(name)} is no portable file name\n  Rename it, and run again.")
        member = zipfile.ZipInfo(name)
        member.external_attr = 0o644 << 16
        # What packs too well is stored as it is, or our own archive would be refused as a bomb.
        member.compress_type = zipfile.ZIP_DEFLATED if self._may_pack(content) else zipfile.ZIP_STORED
        digest = hashlib.sha256()
        with self._zip.open(member, "w", force_zip64=isinstance(content, Path)) as target:
            for chunk in _chunks(content):
                digest.update(chunk)
                target.write(chunk)
        self._hashes[name] = digest.hexdigest()
        self._unpacked += member.file_size
        self._packed += member.compress_size

    def finish(self, **more: Any) -> None:
        index = {"format": FORMAT, "version": VERSION, "producer": PRODUCER, **more, "files": self._hashes}
        self.add(INDEX, dump_json(index).encode())

    def _may_pack(self, content: bytes | Path) -> bool:
        total = self._unpacked + (content.stat().st_size if isinstance(content, Path) else len(content))
        if total <= max(FREELY_UNPACKED_BYTES, MOST_PACKING * self._packed):
            return True
        packer = zlib.compressobj(wbits=-15)
        packed = sum(len(packer.compress(chunk)) for chunk in _chunks(content))
        return total <= MOST_PACKING * (self._packed + packed)


def _chunks(content: bytes | Path) -> Iterator[bytes]:
    if isinstance(content, bytes):
        yield content
        return
    with content.open("rb") as file:
        while chunk := file.read(MEGABYTE):
            yield chunk


class Reader:
    """Reads an archive whose every member has been checked against the index."""

    def __init__(self, path: Path, archive: zipfile.ZipFile) -> None:
        self.path, self._zip = path, archive
        self._check_members()
        self.index = self._read_index()
        self.hashes: dict[str, str] = self.index["files"]
        if odd := sorted(set(archive.namelist()) ^ {INDEX, *self.hashes}):
            raise BadArchive(path, f"{show(odd[0])} was {'removed' if odd[0] in self.hashes else 'added'} after export")
        for name, expected in self.hashes.items():
            with archive.open(name) as member:
                if hashlib.file_digest(member, "sha256").hexdigest() != expected:  # type: ignore[call-overload]
                    raise BadArchive(path, f"{show(name)} was changed after export")

    def read(self, name: str) -> bytes:
        if name not in self.hashes:
            raise BadArchive(self.path, f"it lacks {show(name)}")
        return self._zip.read(name)

    def copy(self, name: str, target: IO[bytes]) -> None:
        with self._zip.open(name) as member:
            shutil.copyfileobj(member, target, MEGABYTE)

    def _check_members(self) -> None:
        members = self._zip.infolist()
        if INDEX not in self._zip.NameToInfo:
            raise _foreign(self.path)
        size = sum(member.file_size for member in members)
        if size > max(FREELY_UNPACKED_BYTES, MOST_PACKING * self.path.stat().st_size):
            cause = (
                f"it would unpack to {size // MEGABYTE:,} MB, over {MOST_PACKING} times its size, which no export does"
            )
            raise BadArchive(self.path, cause, "Ask for a new export.")
        for member in members:
            if not _INSIDE.fullmatch(member.filename):
                cause = f"the path {show(member.filename)} does not name a file inside it"
                raise BadArchive(self.path, cause, "Ask for a new export.")
            # Other methods unpack without bound, whatever size the member declares.
            if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) or member.flag_bits & 1:
                raise BadArchive(self.path, f"{show(member.filename)} was encrypted or packed again after export")
            if member.header_offset < 0:
                raise BadArchive(self.path, "its start is missing")
        if len(members) != len(self._zip.NameToInfo):
            raise BadArchive(self.path, "two of its members have the same name")

    def _read_index(self) -> dict[str, Any]:
        with self._zip.open(INDEX) as member:
            index = json.loads(member.read(self._zip.getinfo(INDEX).file_size))
        if not isinstance(index, dict) or index.get("format") != FORMAT:
            raise _foreign(self.path)
        if isinstance(version := index.get("version"), int) and version > VERSION:
            cause = f"a newer mcp-evalenv wrote it: its format is {version}, and this one reads up to {VERSION}"
            raise BadArchive(self.path, cause, "Upgrade mcp-evalenv.")
        if version != VERSION or not isinstance(index.get("files"), dict):
            raise BadArchive(self.path, f"its {INDEX} is damaged")
        return index


def _foreign(path: Path) -> BadArchive:
    return BadArchive(path, "it is not an archive of a run", "`mcp-evalenv export RUN --out FILE` makes one.")


@contextmanager
def opened(path: Path) -> Iterator[Reader]:
    try:
        if path.exists() and not path.is_file():
            raise BadArchive(path, "it is not a plain file", "Give the file that `mcp-evalenv export` wrote.")
        file = path.open("rb")
    except OSError as error:
        raise BadArchive(path, str(error.strerror), "Check the path.") from None
    with file:
        try:
            if not zipfile.is_zipfile(file) and (file.seek(0), file.read(2))[1] != b"PK":
                raise _foreign(path)
            reader = Reader(path, zipfile.ZipFile(file))
        except (*_BAD_ZIP, OSError) as error:
            raise BadArchive(path, f"it is cut off or damaged ({error})") from None
        yield reader

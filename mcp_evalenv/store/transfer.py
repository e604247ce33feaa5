"""Moves attempts between homes, in a parcel.

    write_parcel(source, [attempt_id], file, environments=not has_environment(target, row.compiled))
    read_parcel(target, file)

An attempt's pages fit only the very template that it pinned, and the same spec may compile to other bytes on another
machine. So a parcel brings the environments along, unless the other home is known to have them. It never holds a
token, and traces, outputs and judgments are left to the caller.

A parcel is an uncompressed zip, so that none can unpack to more than its size:

    parcel.json                            format, version, and the SHA-256 of every other file
    attempts/ID.json                       the row, and the log with its pages
    compiled/ID/…                          as on the compile cache
    templates/SHA256.db

The hashes show damage, not who made the parcel. `sources` are handlers, which run when an attempt is audited against
its reference or forked: take environments only from those whose code you would run.
"""

import hashlib
import json
import re
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from io import BytesIO
from pathlib import Path
from typing import IO, Annotated, Literal

import pydantic

from evalenv_common.json import dump_json
from evalenv_common.model import Model
from evalenv_common.text import show
from mcp_evalenv.compiler.cache import CompileCache
from mcp_evalenv.engine.page_codec import unpack_pages
from mcp_evalenv.errors import EvalEnvError, NotFound, StoreError
from mcp_evalenv.limits import CHANGED_BYTES_PER_CALL, MEGABYTE
from mcp_evalenv.store.attempts import AttemptRow, LogRow
from mcp_evalenv.store.home import Home

_FORMAT, _VERSION, _INDEX = "mcp-evalenv.parcel", 1, "parcel.json"
# No part of a path is empty or leads up, and none has what Windows would take for a separator or a drive.
PATH_PART = r"(?!\.\.?(?:/|$))[^/\\:\x00-\x1f]{1,255}"
_MEMBER = re.compile(
    r"attempts/[0-9a-z]{1,64}\.json|templates/[0-9a-f]{64}\.db"
    rf"|compiled/[0-9a-f]{{32}}/(?:manifest\.json|files/[0-9a-f]{{64}}|sources(?:/{PATH_PART}){{1,64}})"
)
_WRONG_SHAPE = (ValueError, KeyError, TypeError, AttributeError, RuntimeError, OverflowError)
_WRONG_BYTES = (zipfile.BadZipFile, zlib.error, EOFError, FileExistsError, NotADirectoryError)
_Id = Annotated[str, pydantic.Field(pattern=r"^[0-9a-z]{1,64}$")]
_Time = Annotated[float, pydantic.Field(ge=0, lt=1e11)]


class BadParcel(EvalEnvError):
    """Attempts that were sent from another home are damaged, or do not fit this one. None was taken."""


class _Entry(Model):
    model_config = pydantic.ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    kind: Literal["call", "late", "event", "clock", "message", "finish"]
    body: str
    pages: bytes | None


class _Attempt(Model):
    id: _Id
    environment: str
    case_id: str
    compiled: str = pydantic.Field(pattern=r"^[0-9a-f]{32}$")
    created: _Time
    began: _Time
    finished: _Time | None
    expires: float | None
    by_hand: bool
    parent: _Id | None
    inherited: int = pydantic.Field(ge=0)
    labels: str
    log: list[_Entry]


def has_environment(home: Home, compiled_id: str) -> bool:
    try:
        home.compile_cache.open(compiled_id).check_template(whole=False)
    except StoreError:
        return False
    return True


def write_parcel(home: Home, attempts: Iterable[str], file: IO[bytes], *, environments: bool) -> None:
    """`attempts` are whole ids. With `environments`, what they pinned goes in too."""
    hashes: dict[str, str] = {}
    with zipfile.ZipFile(file, "w") as parcel:

        def add(name: str, content: IO[bytes]) -> None:
            with content, parcel.open(name, "w", force_zip64=True) as member:
                hashes[name] = _copy(content, member)

        pinned = set()
        for attempt_id in dict.fromkeys(attempts):
            attempt = _stored(home, attempt_id)
            add(f"attempts/{attempt.id}.json", BytesIO(attempt.model_dump_json().encode()))
            pinned.add(attempt.compiled)
        for compiled in map(home.compile_cache.open, sorted(pinned) if environments else ()):
            for path in compiled.paths():
                if (name := path.relative_to(home.path).as_posix()) not in hashes:
                    add(name, path.open("rb"))
        parcel.writestr(_INDEX, dump_json({"format": _FORMAT, "version": _VERSION, "files": hashes}))


def read_parcel(home: Home, file: IO[bytes], *, sources: Path | None = None) -> list[str]:
    """Take in all of its attempts or none, and give their ids. Raises `BadParcel` or `StoreError`.

    An attempt that the home has is left as it is, or gains the entries that were added since. With `sources`, the
    handlers in that folder are pinned in place of the parcel's.
    """
    home.prepare()
    with _unpacked(home, file) as folder:
        with _checking("an environment"):
            for path in sorted(folder.glob("compiled/*")):
                _take_environment(home, folder, path.name, sources)
        with home.store.transaction():
            return [_take_attempt(home, path) for path in sorted(folder.glob("attempts/*"))]


def _stored(home: Home, attempt: str) -> _Attempt:
    # In this order, so that an attempt which is being finished just now has no ending that its row lacks.
    log, row = home.attempts.log(attempt), home.attempts.with_id(attempt)
    if row is None:
        raise NotFound(f"there is no attempt {show(attempt)} in {home.path}")
    if row.finished is not None:
        log += home.attempts.log(attempt, len(log))
    fields = {name: value for name, value in row._asdict().items() if name in _Attempt.model_fields}
    return _Attempt(**fields, log=[_Entry(**entry._asdict()) for entry in log])


def _copy(source: IO[bytes], target: IO[bytes]) -> str:
    digest = hashlib.sha256()
    while chunk := source.read(MEGABYTE):
        digest.update(chunk)
        target.write(chunk)
    return digest.hexdigest()


@contextmanager
def _checking(what: str) -> Iterator[None]:
    try:
        yield
    except pydantic.ValidationError as error:
        problem = error.errors()[0]
        raise BadParcel(
            f"{what} in the parcel is damaged: {show('.'.join(map(str, problem['loc'])))}: {problem['msg']}"
        ) from None
    except _WRONG_SHAPE + _WRONG_BYTES as error:
        raise BadParcel(f"{what} in the parcel is damaged: {error}") from None


@contextmanager
def _unpacked(home: Home, file: IO[bytes]) -> Iterator[Path]:
    try:
        with tempfile.TemporaryDirectory(prefix=".parcel-", dir=home.path) as folder:
            with _checking("a file"), zipfile.ZipFile(file) as parcel:
                for name, expected in _index_of(parcel, file.seek(0, 2)).items():
                    Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
                    with parcel.open(name) as member, Path(folder, name).open("xb") as target:
                        if _copy(member, target) != expected:
                            raise ValueError(f"{show(name)} does not have its hash")
            yield Path(folder)
    except OSError as error:
        raise StoreError(f"cannot unpack a parcel in {home.path}: {error.strerror}") from None


def _index_of(parcel: zipfile.ZipFile, size: int) -> dict[str, str]:
    members = parcel.infolist()
    if any(m.compress_type != zipfile.ZIP_STORED for m in members) or sum(m.file_size for m in members) > size:
        raise ValueError("it is compressed")
    if any(member.header_offset < 0 for member in members):
        raise ValueError("its start is missing")
    index = json.loads(parcel.read(_INDEX))
    if index["format"] != _FORMAT:
        raise ValueError(f"its format is not {_FORMAT}")
    if index["version"] > _VERSION:
        raise BadParcel("the parcel was made by a newer mcp-evalenv\n  Upgrade mcp-evalenv.")
    for name in index["files"]:
        if not _MEMBER.fullmatch(name):
            raise ValueError(f"{show(name)} is no path that a parcel may have")
    return dict(index["files"])


def _take_environment(home: Home, folder: Path, compiled_id: str, sources: Path | None) -> None:
    if has_environment(home, compiled_id):
        return
    try:
        compiled = CompileCache(folder).open(compiled_id)
        if not re.fullmatch(r"[0-9a-f]{64}", compiled.manifest.template):
            raise ValueError("its template's name is not a hash")
        compiled.check_template(whole=True)
        for path in compiled.folder.glob("files/*"):
            compiled.pinned_file(path.name)
    except StoreError as error:
        raise ValueError(str(error).partition("\n")[0].replace(f"{folder}/", "")) from None
    own = home.path / compiled.sources.relative_to(folder)
    # The id does not cover the handlers, so those that the home has under it are never replaced.
    if trusted := (own if own.is_dir() else sources):
        shutil.rmtree(compiled.sources, ignore_errors=True)
        if trusted.is_dir():
            shutil.copytree(trusted, compiled.sources)
    home.compile_cache.pin(compiled)


def _take_attempt(home: Home, path: Path) -> str:
    with _checking(f"attempt {path.stem}"):
        attempt = _Attempt.model_validate_json(path.read_bytes())
        log = [LogRow(entry.kind, entry.body, entry.pages) for entry in attempt.log]
        if not has_environment(home, attempt.compiled):
            raise BadParcel(f"attempt {path.stem} needs an environment that is neither in the parcel nor in the home")
        manifest = home.compile_cache.open(attempt.compiled).manifest
        if (attempt.id, attempt.environment) != (path.stem, manifest.name) or attempt.case_id not in manifest.cases:
            raise ValueError("it names another attempt, environment or case")
        _check_log(attempt, log)
    if (row := home.attempts.with_id(attempt.id)) is None:
        home.attempts.create(AttemptRow(number=0, **attempt.model_dump(exclude={"log"})), None, log)
        return attempt.id
    held = home.attempts.log(attempt.id)
    if (row.compiled, row.case_id, held[: len(log)]) != (attempt.compiled, attempt.case_id, log[: len(held)]):
        raise BadParcel(f"{home.path} has an attempt {attempt.id} with another history\n  Choose another home.")
    if len(log) > len(held) and not home.attempts.append(row, len(held), log[len(held) :]):
        raise StoreError(f"attempt {attempt.id} is no longer in its home")
    return attempt.id


def _check_log(attempt: _Attempt, log: Sequence[LogRow]) -> None:
    endings = sum(entry.kind == "finish" for entry in log)
    if endings != (attempt.finished is not None) or attempt.inherited > len(log):
        raise ValueError("its log does not fit it")
    if not isinstance(json.loads(attempt.labels), dict):
        raise ValueError("its labels are not an object")
    for entry in log:
        if not isinstance(json.loads(entry.body)["at"], int | float):
            raise ValueError("an entry has no time")
        if entry.pages:
            inflater = zlib.decompressobj()
            inflater.decompress(entry.pages[1:], 2 * CHANGED_BYTES_PER_CALL)
            if not inflater.eof:
                raise ValueError("an entry's pages are cut off, or more than a call can change")
            unpack_pages(entry.pages)

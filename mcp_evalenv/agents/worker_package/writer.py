"""Puts a worker package on disk, as a folder or a zip, without replacing anything of the user's."""

import io
import json
import os
import stat
import time
import zipfile
from collections.abc import Mapping
from pathlib import Path

from mcp_evalenv.agents.worker_package.contents import HOLD_THE_TOKEN, PackageFile
from mcp_evalenv.authoring.owned_folder import file_errors
from mcp_evalenv.errors import EvalEnvError

_OUTPUTS = "outputs"
_MADE_ON_UNIX = 3


def check_place(out: Path, package: Mapping[str, PackageFile]) -> None:
    """It must be free, or hold this attempt's package and nothing more, whatever its URL and token were."""
    with file_errors(out):
        if os.path.lexists(out) and not (_zip_is_free if _is_zip(out) else _folder_is_free)(out, package):
            raise EvalEnvError(
                f"{out} holds something other than this attempt's package\n  Give --out a new name or an empty folder."
            )


def write_package(out: Path, package: Mapping[str, PackageFile]) -> None:
    with file_errors(out):
        if _is_zip(out):
            _write(out, _zipped(package), 0o600)
            return
        (out / _OUTPUTS).mkdir(parents=True, exist_ok=True)
        # This one first: it tells whose package it is, so that one cut short can be written again.
        for name in sorted(package, key=lambda name: name != "attempt.json"):
            _write(out / name, package[name].content, _mode(name, package[name]))


def _is_zip(out: Path) -> bool:
    return out.suffix.lower() == ".zip"


def _mode(name: str, file: PackageFile) -> int:
    return (0o755 if file.executable else 0o644) & (0o700 if name in HOLD_THE_TOKEN else 0o777)


def _write(path: Path, content: bytes, mode: int) -> None:
    """Always a new file, so that it is private from its first byte."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)
    with open(path, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
        file.write(content)


def _zipped(package: Mapping[str, PackageFile]) -> bytes:
    entries = {name: (stat.S_IFREG | _mode(name, file), file.content) for name, file in package.items()}
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w") as archive:
        for name, (mode, content) in (entries | {f"{_OUTPUTS}/": (stat.S_IFDIR | 0o755, b"")}).items():
            entry = zipfile.ZipInfo(name, time.localtime()[:6])
            entry.create_system, entry.external_attr = _MADE_ON_UNIX, mode << 16
            archive.writestr(entry, content, zipfile.ZIP_DEFLATED)
    return data.getvalue()


def _folder_is_free(out: Path, package: Mapping[str, PackageFile]) -> bool:
    if not out.is_dir():
        return False
    found = {}
    for path in out.rglob("*"):
        name = path.relative_to(out).as_posix()
        if path.is_symlink():
            return False
        if name in package and path.is_file():
            found[name] = path.read_bytes()
        elif not path.is_dir() or not (name == _OUTPUTS or any(own.startswith(f"{name}/") for own in package)):
            return False
    return not found or _is_earlier_copy(found, package)


def _zip_is_free(out: Path, package: Mapping[str, PackageFile]) -> bool:
    if out.is_symlink() or not out.is_file():
        return False
    try:
        with zipfile.ZipFile(out) as archive:
            names = set(archive.namelist()) - {f"{_OUTPUTS}/"}
            return names <= package.keys() and _is_earlier_copy({name: archive.read(name) for name in names}, package)
    except (zipfile.BadZipFile, RuntimeError):
        return not out.stat().st_size


def _is_earlier_copy(found: Mapping[str, bytes], package: Mapping[str, PackageFile]) -> bool:
    try:
        then, now = json.loads(found["attempt.json"]), json.loads(package["attempt.json"].content)
        same_attempt = then.keys() == now.keys() and then["id"] == now["id"]
    except (LookupError, ValueError, AttributeError):
        return False
    return same_attempt and all(found[name] == package[name].content for name in found.keys() - HOLD_THE_TOKEN)

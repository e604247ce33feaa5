"""Finds the packages that are installed for an interpreter, and their files."""

import importlib.util
import inspect
import json
import os
import subprocess
import sys
from collections.abc import Collection, Iterator
from pathlib import Path

_ASKING_SECONDS = 30
_PACKAGE_FOLDERS = {"site-packages", "dist-packages", "node_modules"}


def find_python_modules(
    names: Collection[str], python: str | None, env: dict[str, str] | None
) -> dict[str, list[Path]]:
    """Where each top-level module is, but for the standard library's. None is imported."""
    wanted = [name for name in names if name.isidentifier() and name not in sys.stdlib_module_names]
    if python is None or not wanted:
        found = {name: _locate(name) for name in wanted}
    else:
        code = f"import importlib.util, json, sys\n{inspect.getsource(_locate)}\n"
        code += "print(json.dumps({name: _locate(name) for name in sys.argv[1:]}))"
        try:
            said = subprocess.run(
                [python, "-c", code, *wanted],
                env=env,
                cwd="/",
                capture_output=True,
                timeout=_ASKING_SECONDS,
                check=True,
            )
        except subprocess.SubprocessError as error:
            raise OSError(error) from None
        found = json.loads(said.stdout.strip().rpartition(b"\n")[2])
    return {name: [Path(place) for place in places] for name, places in found.items()}


def is_installed(path: Path) -> bool:
    return not _PACKAGE_FOLDERS.isdisjoint(path.parts)


def package_files(place: Path) -> Iterator[Path]:
    """Its own, and the records of the packages beside it, any of which it may import."""
    if place.is_file():
        yield place
    for folder, inner, names in os.walk(place):
        inner[:] = [name for name in inner if name not in ("__pycache__", "node_modules")]
        yield from (Path(folder, name) for name in names)
    beside = next(folder for folder in place.parents if folder.name in _PACKAGE_FOLDERS)
    for pattern in ("*.dist-info/METADATA", "*/package.json", "@*/*/package.json"):
        yield from beside.glob(pattern)


def _locate(name: str) -> "list[str]":
    """Its source also runs in the agent's own interpreter."""
    try:
        spec = importlib.util.find_spec(name)
    except (ImportError, ValueError):
        return []
    return list(spec.submodule_search_locations or filter(None, [spec.origin])) if spec else []

"""Finds what interpreters and programs need to read, where that lies in a closed place such as `~/.pyenv`."""

import json
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import suppress
from os.path import exists  # Unlike Path's, this answers no where it may not look.
from pathlib import Path
from urllib.parse import unquote, urlsplit

from mcp_evalenv.sandbox.paths import is_private, real

INTERPRETER_VARIABLES = ("VIRTUAL_ENV", "CONDA_PREFIX", "PYTHONPATH", "NODE_PATH", "JAVA_HOME")
"""What interpreters need to find the user's packages."""

# Each holds programs and no keys, and its manager looks for it under HOME.
_MANAGED = (
    ".pyenv .nvm .volta .asdf .tool-versions .rbenv .rustup .sdkman/candidates .conda/envs .local/share/uv/python "
    ".local/share/mise/installs .local/share/fnm .local/share/virtualenvs .cache/pypoetry/virtualenvs "
    ".cache/ms-playwright Library/Caches/pypoetry/virtualenvs"
)
_ALSO_READ = ".local/bin .local/lib .local/share/uv/tools .local/share/pipx/venvs .local/pipx/venvs Library/Python"
_USER_PACKAGES = (".local/lib/python*/site-packages", "Library/Python/*/lib/python/site-packages")
_PREFIX_MARKS = ("pyvenv.cfg", "conda-meta", "lib/node_modules", "lib/python*/os.py", "lib/ruby", "lib/modules")
_SEARCH_PATHS = "LD_LIBRARY_PATH PYTHONPATH NODE_PATH JAVA_HOME"
_LONGEST_FIRST_LINE = 512


def toolchain_paths() -> list[Path]:
    """The version managers' folders, and all that this process's variables lead a program to."""
    found = [Path.home() / name for name in f"{_MANAGED} {_ALSO_READ}".split()]
    for folder in _folders_in("PATH"):
        found += [folder, *_installation(folder.parent)]
    for prefix in _folders_in("VIRTUAL_ENV CONDA_PREFIX"):
        found += _installation(prefix)
    found += [*_folders_in(_SEARCH_PATHS), *_editable_packages(_user_packages())]
    return list(filter(exists, found))


def program_paths(program: Path) -> Iterator[Path]:
    """A program, the installation that it belongs to, and the same for its interpreter."""
    if not os.path.isfile(program):  # noqa: PTH113
        return
    yield program
    for path in {program, real(program)}:
        yield from _installation(path.parent.parent)
        yield from (folder for folder in path.parents if folder.name == "node_modules")
    for found in filter(None, map(shutil.which, interpreter_line(program).split())):
        yield from program_paths(Path(found).absolute()) if real(found) != real(program) else ()


def interpreter_line(program: str | Path) -> str:
    """What follows a script's `#!`. Empty for any other file."""
    with suppress(OSError), Path(program).open("rb") as file:
        if file.read(2) == b"#!":
            return os.fsdecode(file.readline(_LONGEST_FIRST_LINE))
    return ""


def project_paths(script: Path) -> Iterator[Path]:
    """Where a script's imports and data are: its folder, its repository, and the packages in the folders above it."""
    for path in {script, real(script)}:
        yield path.parent
        yield from [folder for folder in path.parents if exists(folder / ".git") and not is_private(folder)][:1]  # noqa: PTH110
        yield from (folder / name for folder in path.parents for name in ("node_modules", "package.json"))


def link_toolchains(home: Path) -> None:
    """Let a fresh home find the user's interpreters and `pip install --user` packages, and still take new ones."""
    for packages in _user_packages():
        (own := home / packages.relative_to(Path.home())).mkdir(parents=True, exist_ok=True)
        (own / "user.pth").write_text(f"import site; site.addsitedir({str(packages)!a})\n")
    link_into(home, (Path.home() / name for name in _MANAGED.split()))


def link_into(home: Path, paths: Iterable[Path]) -> None:
    """Those of the paths that are in the user's home get the same place in a fresh one."""
    for path in sorted(path for path in paths if Path.home() in path.parents and exists(path)):  # noqa: PTH110
        link = home / path.relative_to(Path.home())
        if not os.path.lexists(link) and real(link.parent).is_relative_to(home):
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(path)


def _folders_in(variables: str) -> list[Path]:
    places = (place for name in variables.split() for place in os.environ.get(name, "").split(os.pathsep))
    return [Path(place).absolute() for place in places if place]


def _user_packages() -> list[Path]:
    return [folder for pattern in _USER_PACKAGES for folder in Path.home().glob(pattern)]


def _installation(prefix: Path) -> list[Path]:
    """`~/.local` looks like one, but also holds other programs' keys."""
    with suppress(OSError):
        if prefix != Path.home() / ".local" and any(any(prefix.glob(mark)) for mark in _PREFIX_MARKS):
            return [prefix, *_editable_packages(prefix.glob("lib/python*/site-packages"))]
    return []


def _editable_packages(site_folders: Iterable[Path]) -> Iterator[Path]:
    for folder in site_folders:
        for file in [*folder.glob("*.pth"), *folder.glob("*.dist-info/direct_url.json")]:
            with suppress(OSError, ValueError, KeyError):
                text = file.read_text(encoding="utf-8")
                if file.suffix == ".pth":
                    yield from (Path(line) for line in text.splitlines() if line.startswith("/"))
                elif (origin := json.loads(text))["dir_info"]["editable"]:
                    yield Path(unquote(urlsplit(origin["url"]).path))

"""Follows references from a program's first files to all that it depends on, and hashes those."""

import glob
import hashlib
import importlib.util
import inspect
import json
import os
import re
import subprocess
import sys
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import product
from os.path import isdir, isfile  # Unlike Path's, these answer no to a word that is too long to be a name.
from pathlib import Path

from evalenv_common.files import file_hash
from mcp_evalenv.limits import MEGABYTE
from mcp_evalenv.runner.dependencies.references import (
    References,
    in_javascript,
    in_python,
    in_shell,
    in_text,
    writes_to_variable,
)

_ASKING_SECONDS = 30
_PACKAGE_FOLDERS = {"site-packages", "dist-packages", "node_modules"}

_MOST_FILES = 5000
_LARGEST_SOURCE = 2 * MEGABYTE
_LARGEST_HASHED = 64 * MEGABYTE
_JAVASCRIPT = (".js", ".mjs", ".cjs", ".ts", ".mts", ".cts", ".tsx", ".jsx")
_OTHER_CODE = (".rb", ".pl", ".pm", ".php", ".R")
_CONFIGURATION = (".json", ".yaml", ".yml", ".toml", ".ini", ".cfg", ".conf", ".env", ".j2", ".jinja")
_SYSTEM = ("/proc/", "/sys/", "/dev/", "/usr/bin/", "/usr/lib/", "/usr/local/bin/", "/bin/", "/var/run/", "/run/")
# A relative import is followed from its file. Our own packages are the harness, not the program.
_NOT_FOLLOWED = re.compile(r"\.|(mcp_evalenv|evalenv_(audit|judge|common))\b")
_OWN_PLACE = re.compile(r"__file__|__dirname|import\.meta|dirname")
_GOES_UP = re.compile(r"""\.parent\b.*\.parent\b|[A-Z]\.parent\b|\.parents\[|dirname\(.*dirname|\.\.[/'"]|pardir""")
_LISTS_A_FOLDER = re.compile(r"\b(listdir|iterdir|scandir|os\.walk|readdir\w*|iter_modules)\((?!\))|iterdir\(\)")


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


class Scan:
    """The files that a program depends on, and the reasons why it may depend on others."""

    def __init__(self, folder: Path, *, outputs: Sequence[Path] = ()) -> None:
        """Relative paths may start at `folder`. `outputs` are what the program writes, and count only as code."""
        self.files: set[Path] = set()
        self.doubts: list[str] = []
        self.roots: set[Path] = {folder}
        """Where a Python module may be."""
        self.variables: set[str] = set()
        """Environment variables whose values may name files."""
        self._sources: list[str] = []
        self._folder, self._outputs = folder, outputs
        self._installed: set[Path] = set()
        self._waiting: list[Path] = []
        self._followed: set[Path] = set()
        self._folders: set[Path] = set()
        self._modules: set[str] = set()
        self._changes_its_path: str | None = None

    def add(self, path: Path, *, read: bool = True) -> None:
        """A file, or a folder with all that it holds. What a file names is followed only if it is `read`."""
        path = Path(os.path.normpath(path))
        if f"{path}/".startswith(_SYSTEM):
            return
        if isdir(path):  # noqa: PTH112
            self._add_folder(path)
        elif isfile(path) and not self._is_output(path):  # noqa: PTH113
            self.files.add(path)
            if read and path not in self._followed:
                self._followed.add(path)
                self._waiting.append(path)

    def follow(self, found: References, name: str, bases: Iterable[Path] = (), suffixes: Sequence[str] = ()) -> None:
        """Add what `name` refers to. A path may start at one of `bases`, and may lack one of `suffixes`."""
        starts = {self._folder, *bases}
        self.doubts += [f"{name} {doubt}" for doubt in found.doubts]
        self._modules |= {module for module in found.python_modules if not _NOT_FOLLOWED.match(module)}
        for path in found.paths:
            for match in _matches(path, starts, suffixes):
                # What a pattern matches is data, unless a shell may source it.
                self.add(match, read="*" not in path.rpartition("/")[2] or match.suffix == ".sh")
        for package in found.node_modules:
            self._add_node_package(package, name, starts)

    def finish(self, python: str | None, env: dict[str, str] | None = None) -> None:
        """Read until nothing new turns up. Without `python`, modules are looked up in this process."""
        found: dict[str, list[Path]] = {}
        while True:
            while self._waiting and len(self.files) <= _MOST_FILES:
                self._read(self._waiting.pop())
            if len(self.files) > _MOST_FILES:
                self.doubts.append(f"it names more than {_MOST_FILES:,} files")
                return
            tops = {module.partition(".")[0] for module in self._modules} - found.keys()
            try:
                found |= find_python_modules(tops, python, env)
            except (OSError, ValueError):
                self.doubts.append(f"{python} did not say where its modules are")
                return
            places = {place for places in found.values() for place in places}
            self._installed |= set(filter(is_installed, places))
            self.roots |= {place.parent for place in places - self._installed}
            for module in self._modules:
                self._add_module(module, self.roots)
            if not self._waiting:
                self._follow_variables()
            if not self._waiting:
                break
        for top, where in found.items():
            is_local = any(glob.glob(f"{glob.escape(str(root / top))}*") for root in self.roots)  # noqa: PTH207
            if self._changes_its_path and not (where or is_local):
                self.doubts.append(f"{self._changes_its_path} changes sys.path, and the module {top} was not found")

    def digest(self, leaving_out: Path | None = None) -> str | None:
        """None if there is no file. The program's folder can be moved without changing it."""
        files = {*self.files, *(file for place in self._installed for file in package_files(place))}
        named = sorted(
            (os.path.relpath(file, self._folder) if file.is_relative_to(self._folder) else str(file), _content(file))
            for file in files
            if not (leaving_out and file.is_relative_to(leaving_out))
        )
        return hashlib.sha256(repr(named).encode()).hexdigest()[:16] if named else None

    def _follow_variables(self) -> None:
        read = (name for name in self.variables if not any(writes_to_variable(name, text) for text in self._sources))
        self.follow(References({os.environ.get(name, "") for name in read}), "a variable")

    def _is_output(self, path: Path) -> bool:
        is_written = path.suffix == ".log" or any(path.is_relative_to(output) for output in self._outputs)
        return is_written and path.suffix not in (".py", ".sh", *_JAVASCRIPT, *_OTHER_CODE)

    def _add_folder(self, folder: Path) -> None:
        self.roots.add(folder)
        # A folder as wide as the project, or one that tools keep, is only a place to start from.
        is_wide = _is_shared(folder) or self._folder.is_relative_to(folder) or folder.name.startswith(".")
        is_kept = any(isfile(folder / name) for name in ("store.db", "pyvenv.cfg"))  # noqa: PTH113
        if is_wide or is_kept or folder.resolve() in self._folders:
            return
        self._folders.add(folder.resolve())
        self._add_inside(folder)

    def _add_inside(self, folder: Path) -> None:
        for name in glob.glob("*", root_dir=folder):  # noqa: PTH207 - unlike Path's, it leaves out hidden files
            if name not in ("__pycache__", "node_modules") and len(self.files) <= _MOST_FILES:
                self.add(folder / name, read=False)

    def _read(self, path: Path) -> None:
        try:
            with path.open("rb") as file:
                head = file.read(_LARGEST_SOURCE + 1)
        except OSError as error:
            self.doubts.append(f"{path.name} cannot be read: {error.strerror}")
            return
        text = head.decode("utf-8-sig", "replace")
        program = text.partition("\n")[0] if text.startswith("#!") else ""
        above = path.parents[1:3] if _GOES_UP.search(text) else ()
        bases, suffixes = {path.parent, *(folder for folder in above if not _is_shared(folder))}, [path.suffix]
        if path.suffix == ".py" or "python" in program:
            found, suffixes = in_python(text), []
            self._note_python(path, text, found, bases)
        elif path.suffix in _JAVASCRIPT or re.search("node|deno|bun", program):
            found = in_javascript(text)
            suffixes = [*_JAVASCRIPT, ".json", *(f"/index{suffix}" for suffix in _JAVASCRIPT)]
            # TypeScript imports a file by the name that it has once it is compiled.
            found.paths |= {name.removesuffix(".js") for name in found.paths if name.startswith(".")}
        elif path.suffix in (".sh", ".bash", ".zsh") or program.endswith("sh") or "sh " in program:
            found = in_shell(text)
            self.roots |= bases
        elif path.suffix in _OTHER_CODE or program:
            found, bases = in_text(text), {*bases, path.parent / "lib"}
        else:
            if path.suffix in _CONFIGURATION and len(head) <= _LARGEST_SOURCE:
                names = {name for name in in_text(text).paths if re.search(r"\w\.\w+$|\w/", name)}
                self.follow(References(names), path.name, [path.parent])
            return
        self._sources.append(text)
        if len(head) > _LARGEST_SOURCE:
            found.doubts.append("is too long to read")
        if "dotenv" in text:
            found.paths.add(".env")
        if _OWN_PLACE.search(text) and _LISTS_A_FOLDER.search(text) and not _is_shared(path.parent):
            self._add_inside(path.parent)
        if re.search(r"home\(\)|homedir|\bHOME\b", text):
            found.paths |= {f"~/{name.lstrip('*/')}" for name in found.paths if re.search(r"\.\w+$", name)}
        self.follow(found, path.name, bases, suffixes)

    def _note_python(self, path: Path, text: str, found: References, bases: set[Path]) -> None:
        self.roots.add(path.parent)
        if re.search(r"sys\.path\b|addsitedir", text):
            self._changes_its_path = path.name
            self.roots |= bases
        for module in found.python_modules:
            if level := len(module) - len(module.lstrip(".")):
                self._add_module(module, path.parents[level - 1 : level])

    def _add_module(self, module: str, roots: Iterable[Path]) -> None:
        for path in list(roots):
            for part in filter(None, module.split(".")):
                files = [path / f"{part}.py", path / part / "__init__.py", path / part / "__main__.py"]
                for file in [*files, *path.glob(f"{glob.escape(part)}.*so")]:
                    self.add(file)
                if not isdir(path := path / part):  # noqa: PTH112
                    break

    def _add_node_package(self, specifier: str, name: str, starts: set[Path]) -> None:
        package = "/".join(specifier.split("/")[: 1 + specifier.startswith("@")])
        above = {folder for start in starts for folder in (start, *start.parents)}
        places = [folder / "node_modules" / package for folder in above]
        found = [place.resolve() for place in places if isdir(place)]  # noqa: PTH112
        for place in found:
            # A package of the same workspace is a link to its source.
            if is_installed(place):
                self._installed.add(place)
            else:
                self.add(place)
        if not found and re.match(r"[@#~]|\w+:|[\w-]+/(?!promises$)", specifier):
            self.doubts.append(f"{name} imports {specifier}, which was not found")


def _matches(written: str, starts: Iterable[Path], suffixes: Sequence[str]) -> Iterator[Path]:
    # What comes before a computed folder is unknown, so the rest is tried from each start.
    name = os.path.expanduser(re.sub(r"^\*+/", "", written))  # noqa: PTH111
    if not re.search(r"\w", name):
        return
    names = {name, name.lstrip("/"), *([f"*{name}"] if re.fullmatch(r"\.\w{1,5}", name) else [])}
    for start, one in product(starts, names):
        if "*" not in one:
            yield from (start / f"{one}{suffix}" for suffix in ("", *suffixes))
        elif folder := one.partition("*")[0].rpartition("/")[0]:
            yield start / folder
        if "*" in one and re.search(r"\.\w+$", one) and not one.startswith(_SYSTEM):
            pattern = "*".join(map(glob.escape, re.split(r"\*+", one)))
            yield from filter(isfile, (start / match for match in glob.glob(pattern, root_dir=start)))  # noqa: PTH207


def _is_shared(folder: Path) -> bool:
    """Such as /tmp or the user's home, which are no one program's."""
    return len(folder.parts) <= 2 or folder == Path.home()


def _content(path: Path) -> str:
    try:
        if (status := path.stat()).st_size > _LARGEST_HASHED:
            return f"{status.st_size} {status.st_mtime_ns}"
        return file_hash(path)
    except OSError as error:
        return str(error.strerror)

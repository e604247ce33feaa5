"""An environment's folder: the only place from which its files may come."""

import hashlib
import os
from pathlib import Path

from evalenv_common.text import show, suggestion
from mcp_evalenv.errors import EvalEnvError, NotFound
from mcp_evalenv.spec.nodes import SpecNode

SPEC_NAME = "env_spec.yaml"


def bundled_environments() -> dict[str, Path]:
    """The spec of each environment that ships with the package, by name."""
    package = Path(__file__).parents[1]
    installed, checkout = package / "environments", package.parent / "environments"
    specs = sorted((installed if installed.is_dir() else checkout).glob(f"*/{SPEC_NAME}"))
    return {spec.parent.name.replace("_", "-"): spec for spec in specs}


def find_spec(environment: str | os.PathLike[str]) -> Path:
    """The spec file that a folder, a file or a bundled name stands for."""
    path = Path(environment)
    if os.path.isfile(path):  # noqa: PTH113 - unlike Path's, this answers no to a name that is too long
        return path
    if os.path.isfile(path / SPEC_NAME):  # noqa: PTH113
        return path / SPEC_NAME
    bundled = bundled_environments()
    if spec := bundled.get(str(environment).replace("_", "-")):
        return spec
    if os.path.isdir(path):  # noqa: PTH112
        raise NotFound(f"{path} has no {SPEC_NAME}")
    mend = suggestion(str(environment), bundled, "Bundled")
    raise NotFound(f"{path} is no folder, spec file or bundled environment\n  {mend}")


def journals_of(database: Path) -> list[Path]:
    """The files beside a SQLite file that hold a part of its state. They lie beside a link's target."""
    paths = [Path(f"{database.resolve()}{suffix}") for suffix in ("-wal", "-journal")]
    return [path for path in paths if os.path.isfile(path) and path.stat().st_size]  # noqa: PTH113


class Folder:
    """An environment's folder, which hands out the files that its spec names and remembers them."""

    def __init__(self, spec: Path) -> None:
        self.path = spec.parent
        self._real = self.path.resolve()
        self.used: dict[str, bool] = {spec.name: True}
        """Each file by its relative path, and whether attempts need their own copy of it."""
        self.computed: list[bytes] = []
        """What the functions under `include` returned, which may follow from files elsewhere."""

    def holds(self, name: str) -> bool:
        """Whether this is a file, and stays inside once `..` and links are followed."""
        return os.path.isfile(self.path / os.path.normpath(name)) and not self._leads_out(name)  # noqa: PTH113

    def files_under(self, name: str) -> list[str]:
        """The files in a subfolder, at any depth, but for hidden ones and Python's caches."""
        top = Path(os.path.normpath(name))
        if not top.parts or self._leads_out(name) or not os.path.isdir(self.path / top):  # noqa: PTH112
            return []
        paths = (path.relative_to(self.path) for path in sorted((self.path / top).rglob("*")))
        shown = (path for path in paths if not any(part.startswith((".", "__pycache__")) for part in path.parts))
        return [path.as_posix() for path in shown if self.holds(str(path)) and not self._is_in_a_home(path)]

    def matches(self, pattern: str, node: SpecNode, *, example: str) -> list[str]:
        """The files that a glob matches. If there are none, that is reported."""
        if Path(pattern).is_absolute() or ".." in Path(pattern).parts:
            node.error(f"{pattern} is outside the environment's folder", "Give a path inside it.")
            return []
        # Before Python 3.13 a last `**` matches only folders.
        glob = f"{pattern}/*" if Path(pattern).name == "**" else pattern
        try:
            paths = [path.relative_to(self.path) for path in sorted(self.path.glob(glob)) if path.is_file()]
        except (ValueError, IndexError, OSError):
            paths = []
        shown = (path for path in paths if not any(p.startswith(".") and p not in pattern for p in path.parts))
        names = [path.as_posix() for path in shown if "__pycache__" not in path.parts and not self._is_in_a_home(path)]
        if not names:
            node.error(f"no file matches {show(pattern)}", f"Patterns are relative to the spec's folder: {example}")
        return names

    def file(self, name: str, node: SpecNode, *, pinned: bool = False) -> Path | None:
        """The file, or None once the problem with it is reported."""
        return self.use(name, pinned=pinned) if self.check(name, node) else None

    def check(self, name: str, node: SpecNode) -> bool:
        """Whether the folder holds this file. If not, that is reported."""
        if "\0" in name or self._leads_out(name):
            node.error(f"{name} is outside the environment's folder", "Copy the file in, and give its relative path.")
        elif not self.holds(name):
            near = [path.name for path in sorted(self.path.glob("*")) if path.suffix and path.is_file()]
            near = self.files_under(name.replace("\\", "/").rpartition("/")[0]) or near
            node.error(f"there is no file {name}", suggestion(name, near, "In the folder"))
        else:
            return True
        return False

    def use(self, name: str, *, pinned: bool) -> Path:
        relative = Path(os.path.normpath(name)).as_posix()
        self.used[relative] = pinned or self.used.get(relative, False)
        return self.path / relative

    def digest(self) -> str:
        """A hash of the names and contents of all the files that were used."""
        whole = hashlib.sha256(b"".join(self.computed))
        for name in sorted(self.used):
            try:
                with (self.path / name).open("rb") as file:
                    whole.update(os.fsencode(name) + b"\0" + hashlib.file_digest(file, "sha256").digest())
            except OSError as error:
                raise EvalEnvError(f"cannot read {self.path / name}: {error.strerror}") from None
        return whole.hexdigest()

    def _is_in_a_home(self, file: Path) -> bool:
        """A home's pinned copies of this very spec must not come back in."""
        folders = (self.path / parent for parent in file.parents if parent.parts or file.parts[0] == "compiled")
        return any((folder / "compiled" / "by-source").is_dir() for folder in folders)

    def _leads_out(self, name: str) -> bool:
        if Path(name).is_absolute() or Path(os.path.normpath(name)).parts[:1] == ("..",):
            return True
        return not Path(os.path.realpath(self.path / os.path.normpath(name))).is_relative_to(self._real)

"""Imports an environment's handlers apart from everything else, so that two `tools.py` never meet."""

import ast
import builtins
import importlib
import io
import os
import pickle
import sys
import weakref
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import module_from_spec
from itertools import count
from pathlib import Path, PurePosixPath
from types import CodeType, FunctionType, MemberDescriptorType, ModuleType
from typing import Any, NoReturn

from evalenv_common.deadlines import check_deadline
from mcp_evalenv.errors import EvalEnvError

_PREFIX = "_evalenv_handlers_"
_imported: dict[str, list[ModuleType]] = {}
"""By package."""


def state_of(modules: Iterable[ModuleType], package: str) -> bytes | None:
    """Bytes that differ if any value differs that the modules can reach. None if one cannot be looked into."""
    file = io.BytesIO()
    try:
        _StatePickler(file, package).dump([_variables(vars(module)) for module in modules])
    except Exception:
        return None
    return file.getvalue()


def _variables(names: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in names.items() if not name.startswith(("__", "_abc_"))}


class _StatePickler(pickle.Pickler):
    """Writes functions and classes by what they hold, where pickle writes their names. Nothing reads it back."""

    def __init__(self, file: io.BytesIO, package: str) -> None:
        super().__init__(file)
        self._prefix = f"{package}."

    def reducer_override(self, value: Any) -> Any:
        held: Any = None
        if isinstance(value, FunctionType):
            if (value.__module__ or "").startswith(self._prefix):
                cells = value.__closure__ and [cell.cell_contents for cell in value.__closure__]
                parts = value.__defaults__, value.__kwdefaults__, value.__dict__, cells
                held = parts if any(parts) else None
        elif isinstance(value, type):
            if value is int:
                return NotImplemented
            if value.__module__.startswith(self._prefix):
                held = _variables(vars(value)), value.__bases__
        elif isinstance(value, (staticmethod, classmethod)):
            held = value.__func__
        elif hasattr(type(value), "cache_info"):
            held = value.cache_info().currsize, value.__wrapped__
        elif not isinstance(value, (ModuleType, property, MemberDescriptorType)):
            return NotImplemented
        return int, (id(value),), held


class UntrustedHandlers(EvalEnvError):
    """The handlers came in an archive, and nobody has agreed to run them."""


class HandlerModules:
    """One import of an environment's handlers, with variables of its own."""

    _serial = count()

    def __init__(self, folder: Path, quarantine: Path | None = None) -> None:
        """Nothing is imported while `quarantine` exists."""
        self.folder = folder
        self._quarantine = quarantine
        self.package = f"{_PREFIX}{next(self._serial)}"
        self._by_file: dict[str, ModuleType] = {}
        self._as_imported = self._state()
        self.forget = weakref.finalize(self, _forget, self.package)
        self.forget.atexit = False

    def fresh(self) -> "HandlerModules":
        """Another import of the same files."""
        return HandlerModules(self.folder, self._quarantine)

    def has_changed(self) -> bool:
        """Whether its variables may differ from what importing left."""
        if self._as_imported is not None and self._state() != self._as_imported:
            self._as_imported = None
        return self._as_imported is None

    @property
    def size(self) -> int:
        """The bytes that `has_changed` compares."""
        return len(self._as_imported or b"")

    @property
    def trusted(self) -> bool:
        return self._quarantine is None or not self._quarantine.exists()

    def require_trust(self) -> None:
        if not self.trusted:
            raise UntrustedHandlers(
                f"this would run Python handlers that came from an imported archive: {self.folder}\n"
                "  If you trust them, run `mcp-evalenv import FILE --trust-handlers`, or compile the same spec here."
            )

    def has(self, file: PurePosixPath) -> bool:
        return os.path.isfile(self.folder / file)  # noqa: PTH113 - Path's fails on too long a name

    def is_imported(self, file: PurePosixPath) -> bool:
        return str(file) in self._by_file

    def module(self, file: PurePosixPath) -> ModuleType:
        """Raises whatever importing the author's module raises."""
        if (name := str(file)) not in self._by_file:
            self.require_trust()
            had_changed = self.has_changed()
            if self.package not in sys.modules:
                spec = ModuleSpec(self.package, None, is_package=True)
                spec.submodule_search_locations = [str(self.folder)]
                sys.modules[self.package] = module_from_spec(spec)
            if _Finder not in sys.meta_path:
                sys.meta_path.insert(0, _Finder)
            self._by_file[name] = importlib.import_module(".".join([self.package, *file.with_suffix("").parts]))
            self._as_imported = None if had_changed else self._state()
        return self._by_file[name]

    def _state(self) -> bytes | None:
        return state_of(_imported.get(self.package, ()), self.package)


def _forget(package: str) -> None:
    _imported.pop(package, None)
    for name in [name for name in sys.modules.copy() if name.partition(".")[0] == package]:
        sys.modules.pop(name, None)


class _Finder:
    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name.startswith(_PREFIX) else None
        if spec and spec.origin:
            spec.loader = _Loader(name, spec.origin)
        return spec


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        own = {"__import__": _import_siblings_first, "__check_deadline__": check_deadline}
        vars(module)["__builtins__"] = vars(builtins) | own
        _imported.setdefault(self.name.partition(".")[0], []).append(module)
        # No bytecode is written beside pinned sources.
        exec(_compiled(self.get_data(self.path), self.path), vars(module))


@lru_cache(maxsize=256)
def _compiled(source: bytes, path: str) -> CodeType:
    """Each loop checks the deadline, as a bare `except` inside one would swallow every interruption."""
    tree = ast.parse(source, path)
    for node in ast.walk(tree):
        if isinstance(node, ast.While | ast.For | ast.AsyncFor):
            check = ast.Expr(ast.Call(ast.Name("__check_deadline__", ast.Load()), [], []))
            node.body.insert(0, ast.copy_location(check, node))
    return compile(ast.fix_missing_locations(tree), path, "exec", dont_inherit=True)


class _Os(ModuleType):
    """`os` for handlers, whose `_exit` would otherwise end a command with any exit code that it liked."""

    def __init__(self) -> None:
        super().__init__("os")
        self._owner = os.getpid()

    def __getattr__(self, name: str) -> Any:
        return getattr(os, name)

    def _exit(self, status: int) -> NoReturn:
        if os.getpid() != self._owner:
            os._exit(status)
        raise SystemExit(f"os._exit({status})")


def _import_siblings_first(
    name: str, scope: Any = None, local_scope: Any = None, fromlist: Sequence[str] = (), level: int = 0
) -> ModuleType:
    """`import helpers` finds the file beside the handler, or at the environment's top, as it would in a script."""
    own_package = (scope or {}).get("__package__") or ""
    top = name.partition(".")[0]
    if level == 0 and own_package.startswith(_PREFIX):
        for package in (own_package, own_package.partition(".")[0]):
            place = Path(next(iter(sys.modules[package].__path__)), top)
            if place.with_suffix(".py").is_file() or any(place.glob("**/*.py")):
                module = builtins.__import__(f"{package}.{name}", scope, local_scope, fromlist)
                return module if fromlist else sys.modules[f"{package}.{top}"]
    module = builtins.__import__(name, scope, local_scope, fromlist, level)
    return _Os() if module is os else module

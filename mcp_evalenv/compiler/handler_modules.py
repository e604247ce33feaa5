"""Imports an environment's handlers apart from everything else, so that two `tools.py` never meet."""

import builtins
import importlib
import os
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import module_from_spec
from itertools import count
from pathlib import Path, PurePosixPath
from types import ModuleType
from typing import Any

from mcp_evalenv.errors import EvalEnvError
from mcp_evalenv.spec.handler_files import split_handler

_PREFIX = "_evalenv_handlers_"


class UntrustedHandlers(EvalEnvError):
    """They came in an archive, and nobody has agreed to run them."""


class HandlerModules:
    _serial = count()

    def __init__(self, folder: Path, quarantine: Path | None = None) -> None:
        """Nothing is imported while `quarantine` exists."""
        self.folder = folder
        self._quarantine = quarantine
        self.package = f"{_PREFIX}{next(self._serial)}"

    @property
    def trusted(self) -> bool:
        return self._quarantine is None or not self._quarantine.exists()

    def require_trust(self) -> None:
        if not self.trusted:
            raise UntrustedHandlers(
                f"this would run Python handlers that came from an imported archive: {self.folder}\n"
                "  If you trust them, run `mcp-evalenv import FILE --trust-handlers`, or compile the same spec here."
            )

    def function(self, handler: str) -> Callable[..., Any]:
        """Raises whatever importing the author's module raises, and `AttributeError` if it lacks the function."""
        file, name = split_handler(handler)
        function: Callable[..., Any] = getattr(self.module(file), name)
        return function

    def has(self, file: PurePosixPath) -> bool:
        return os.path.isfile(self.folder / file)  # noqa: PTH113 - Path's fails on too long a name

    def module(self, file: PurePosixPath) -> ModuleType:
        self.require_trust()
        if self.package not in sys.modules:
            spec = ModuleSpec(self.package, None, is_package=True)
            spec.submodule_search_locations = [str(self.folder)]
            sys.modules[self.package] = module_from_spec(spec)
        if _Finder not in sys.meta_path:
            sys.meta_path.insert(0, _Finder)
        return importlib.import_module(".".join([self.package, *file.with_suffix("").parts]))

    def forget(self) -> None:
        for name in [name for name in sys.modules if name.partition(".")[0] == self.package]:
            del sys.modules[name]


class _Finder:
    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name.startswith(_PREFIX) else None
        if spec and spec.origin:
            spec.loader = _Loader(name, spec.origin)
        return spec


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__builtins__"] = vars(builtins) | {"__import__": _import_siblings_first}
        super().exec_module(module)

    def set_data(self, *args: Any, **kwargs: Any) -> None:
        """No bytecode is written beside pinned sources."""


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
    return builtins.__import__(name, scope, local_scope, fromlist, level)

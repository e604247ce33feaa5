"""Imports each handler from its pinned copy, and checks its signature against the tool's arguments."""

import inspect
import sys
import traceback
from collections.abc import Iterable, Mapping
from contextlib import chdir, redirect_stdout
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory
from types import ModuleType
from typing import Any

from evalenv_common.deadlines import DeadlineExceeded
from evalenv_common.fields import Field
from evalenv_common.text import printable, suggestion
from mcp_evalenv.compiler.handler_modules import HandlerModules
from mcp_evalenv.engine.call_scope import CallScope
from mcp_evalenv.errors import Problem
from mcp_evalenv.limits import IMPORT_SECONDS
from mcp_evalenv.spec.handler_files import is_importable, split_handler
from mcp_evalenv.spec.nodes import SpecNode

_NOT_PLAIN = (inspect.iscoroutinefunction, inspect.isgeneratorfunction, inspect.isasyncgenfunction, inspect.isclass)


class HandlerChecker:
    """Checks that a handler can be imported, and that its signature fits its tool."""

    def __init__(self, modules: HandlerModules, authors_folder: Path) -> None:
        self._modules, self._authors_folder = modules, authors_folder
        self._failed: set[str] = set()

    def check(self, handler: str, args: Mapping[str, Field], node: SpecNode) -> None:
        file, name = split_handler(handler)
        # The loader has reported a handler that is misspelled or has no file.
        if not (is_importable(file) and name.isidentifier() and self._modules.has(file)) or str(file) in self._failed:
            return
        try:
            module = _imported(self._modules, file)
        except (Exception, SystemExit, DeadlineExceeded) as error:
            self._failed.add(str(file))
            self._report_import(error, str(file), node)
            return
        if hasattr(module, name):
            _check_signature(name, getattr(module, name), args, node)
        else:
            known = [key for key, value in vars(module).items() if inspect.isfunction(value)]
            node.error(f"{file} has no function {name}", suggestion(name, known, "Functions"))

    def _report_import(self, error: BaseException, file: str, node: SpecNode) -> None:
        pinned = self._modules.folder
        if isinstance(error, SyntaxError) and any(p.cause.startswith("not valid Python") for p in node.problems.errors):
            return
        cause = f"{type(error).__name__}: {error}".replace(str(pinned), str(self._authors_folder))
        mend = ""
        if isinstance(error, DeadlineExceeded):
            cause, mend = f"a wait of over {IMPORT_SECONDS:g} s", "Move slow work into the function."
        elif isinstance(error, ModuleNotFoundError):
            mend = "Install it beside mcp-evalenv, or copy it into the environment's folder."
        elif isinstance(error, FileNotFoundError):
            mend = 'Keep the file in the environment\'s folder, and write Path(__file__).parent / "NAME".'
        cause = printable(cause.replace(f"{self._modules.package}.", "")[:500])
        frames = [f for f in traceback.extract_tb(error.__traceback__) if Path(f.filename).is_relative_to(pinned)]
        if not frames:
            node.error(f"importing {file} failed with {cause}", mend)
            return
        path = self._authors_folder / Path(frames[-1].filename).relative_to(pinned)
        node.problems.add(Problem(str(path), frames[-1].lineno or 1, "", f"importing it failed with {cause}", mend))


def handlers_import(modules: HandlerModules, handlers: Iterable[str]) -> bool:
    """They may have imported when they were compiled, and since have lost a library or a variable that they need."""
    try:
        return all(hasattr(_imported(modules, file), name) for file, name in map(split_handler, handlers))
    except (Exception, SystemExit, DeadlineExceeded):
        return False
    finally:
        modules.forget()


def _imported(modules: HandlerModules, file: PurePosixPath) -> ModuleType:
    """In an empty working directory, so that a handler which compiles here compiles anywhere."""
    with redirect_stdout(sys.stderr), TemporaryDirectory(ignore_cleanup_errors=True) as empty, chdir(empty):
        return CallScope(IMPORT_SECONDS).run_python(lambda: modules.module(file))


def _check_signature(name: str, function: Any, args: Mapping[str, Field], node: SpecNode) -> None:
    mend = f"Write: def {name}({', '.join(['ctx', *args])})"
    if not callable(function) or any(test(function) for test in _NOT_PLAIN):
        node.error(f"{name} must be a plain function that returns its result", mend)
        return
    try:
        signature = inspect.signature(function)
        signature.bind(None, **dict.fromkeys(args))
    except (TypeError, ValueError) as error:
        node.error(f"{name} cannot take the tool's arguments: {error}", mend)
        return
    for key, parameter in signature.parameters.items():
        has_own_default = parameter.default is not None and parameter.default is not parameter.empty
        if has_own_default and key in args and args[key].optional and args[key].default is None:
            cause = f"{name}'s own default for {key} never applies, as an omitted argument is passed as None"
            node.warn(cause, "Give the argument a `default` in the spec.")

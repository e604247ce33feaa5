"""Finds the files that a handler needs, so that attempts can pin them."""

import ast
import posixpath
import re
from collections.abc import Iterator
from functools import cache
from pathlib import PurePosixPath

from evalenv_common.text import show
from mcp_evalenv.errors import Problem
from mcp_evalenv.spec.folder import Folder
from mcp_evalenv.spec.nodes import SpecNode

_LONGEST_FILE_NAME = 200
_PATH_MAKERS = ("join", "joinpath", "Path", "with_name")
_MODULE_FINDERS = ("import_module", "__import__", "glob", "rglob")


@cache
def split_handler(handler: str) -> tuple[PurePosixPath, str]:
    file, _, function = handler.rpartition(":")
    return PurePosixPath(posixpath.normpath(file)), function


def is_importable(file: PurePosixPath) -> bool:
    return file.suffix == ".py" and not file.is_absolute() and "." not in str(file.with_suffix(""))


def use_handler_files(handler: str, node: SpecNode, folder: Folder) -> None:
    """Mark the handler's module, the modules beside it that it imports, and the files and folders that they name."""
    file, function = split_handler(handler)
    if file.suffix != ".py" or not function.isidentifier():
        node.error(f"{show(handler)} is not FILE.py:FUNCTION", "For example: tools.py:book")
        return
    seen = folder.used.get(str(file))
    if not folder.file(str(file), node, pinned=True):
        return
    if not is_importable(file):
        node.error(f"Python cannot import {file}, as it has a dot in its path", "Rename it.")
        return
    waiting = [] if seen else _use_module(file, node, folder)
    while waiting:
        if not folder.used.get(name := waiting.pop()):
            waiting += _use_module(PurePosixPath(name), None, folder)


def _use_module(file: PurePosixPath, node: SpecNode | None, folder: Folder) -> list[str]:
    """Gives the modules that it may load at run time. They come without a node, as they need not be valid Python."""
    path = folder.use(str(file), pinned=True)
    try:
        tree = ast.parse(path.read_bytes())
    except (SyntaxError, ValueError, OSError, RecursionError) as error:
        cause = f"not valid Python: {getattr(error, 'msg', error)}"
        if node:
            node.problems.add(Problem(str(path), getattr(error, "lineno", None) or 1, "", cause, "Correct that line."))
        return []
    further = []
    for named in (PurePosixPath(posixpath.normpath(named)) for named in named_files(tree, file.parent)):
        if not folder.used.get(str(named)) and folder.holds(str(named)):
            if named.suffix == ".py":
                further += _use_module(named, node, folder)
            else:
                folder.use(str(named), pinned=True)
    roots = (file.parent, PurePosixPath())
    named_folders = {root / name for name in _named_folders(tree) for root in roots}
    names = [name for named in sorted(named_folders) for name in folder.files_under(str(named))]
    # Which modules are loaded by a name that is made at run time cannot be told, so a package is kept whole.
    packages = {file.parent} | {root / name for name in _imported_by_name(tree) for root in roots}
    names += [name for package in sorted(packages) for name in folder.files_under(str(package)) if name.endswith(".py")]
    for name in names:
        if not name.endswith(".py"):
            folder.use(name, pinned=True)
        elif not folder.used.get(name):
            further.append(name)
    return further


def named_files(tree: ast.AST, beside: PurePosixPath) -> Iterator[PurePosixPath]:
    roots = [beside, PurePosixPath()]
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for alias in node.names:
                yield from _module_files(roots, alias.name)
        elif isinstance(node, ast.ImportFrom):
            starts = [beside, *beside.parents][node.level - 1 : node.level] if node.level else roots
            for alias in node.names:
                yield from _module_files(starts, f"{node.module or ''}.{alias.name}")
        elif name := _spelled_path(node):
            yield from (root / name for root in roots)


def _named_folders(tree: ast.AST) -> Iterator[str]:
    """Paths to which a name is added at run time, as in `here / "data" / name` or `f"data/{name}.json"`."""
    for node in ast.walk(tree):
        if isinstance(node, ast.BinOp):
            yield _spelled_path(node)
        elif isinstance(node, ast.JoinedStr):
            yield from (_spelled_path(part).rpartition("/")[0].lstrip("/") for part in node.values)
        elif isinstance(node, ast.Call) and _called(node) in _PATH_MAKERS:
            yield str(PurePosixPath(*map(_spelled_path, node.args)))


def _imported_by_name(tree: ast.AST) -> Iterator[str]:
    """The packages in `import rules`, `import_module(f".rules.{name}", __package__)` and `glob("rules/*.py")`."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            dotted = [getattr(node, "module", None) or alias.name for alias in node.names]
        elif isinstance(node, ast.Call) and _called(node) in _MODULE_FINDERS:
            dotted = [_spelled_path(part) for argument in node.args for part in ast.walk(argument)]
        else:
            continue
        yield from (re.split(r"[./]", name.lstrip("./"))[0] for name in dotted)


def _called(call: ast.Call) -> str:
    return getattr(call.func, "attr", getattr(call.func, "id", ""))


def _module_files(roots: list[PurePosixPath], dotted: str) -> Iterator[PurePosixPath]:
    for path in roots:
        for part in filter(None, dotted.split(".")):
            yield path / f"{part}.py"
            path /= part
            yield path / "__init__.py"


def _spelled_path(node: ast.AST) -> str:
    """The path in `"data/rates.json"`, or in `here / "data" / "rates.json"`."""
    if isinstance(node, ast.Constant) and isinstance(node.value, str):
        return node.value if len(node.value) < _LONGEST_FILE_NAME and node.value.isprintable() else ""
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Div) and (name := _spelled_path(node.right)):
        return str(PurePosixPath(_spelled_path(node.left), name))
    return ""

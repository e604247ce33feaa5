"""Finds the files that a handler needs, so that attempts can pin them."""

import ast
from collections.abc import Iterator
from pathlib import PurePosixPath

from evalenv_audit.wording import show
from mcp_evalenv.errors import Problem
from mcp_evalenv.spec.folder import Folder
from mcp_evalenv.spec.sites import Site

_LONGEST_FILE_NAME = 200


def split_handler(handler: str) -> tuple[PurePosixPath, str]:
    file, _, function = handler.rpartition(":")
    return PurePosixPath(file), function


def use_handler_files(handler: str, site: Site, folder: Folder) -> None:
    """Mark the handler's module, the modules beside it that it imports, and the files that their strings name."""
    file, function = split_handler(handler)
    if file.suffix != ".py" or not function.isidentifier():
        site.error(f"{show(handler)} is not FILE.py:FUNCTION", "For example: tools.py:book")
        return
    seen = folder.used.get(str(file))
    if folder.file(str(file), site, pinned=True) and not seen:
        _use_module(file, site, folder)


def _use_module(file: PurePosixPath, site: Site, folder: Folder) -> None:
    path = folder.use(str(file), pinned=True)
    try:
        tree = ast.parse(path.read_bytes())
    except (SyntaxError, ValueError, OSError) as error:
        cause = f"not valid Python: {getattr(error, 'msg', error)}"
        site.problems.add(Problem(str(path), getattr(error, "lineno", None) or 1, "", cause))
        return
    for named in _named_files(tree, file.parent):
        if not folder.used.get(str(named)) and folder.holds(str(named)):
            if named.suffix == ".py":
                _use_module(named, site, folder)
            else:
                folder.use(str(named), pinned=True)


def _named_files(tree: ast.AST, beside: PurePosixPath) -> Iterator[PurePosixPath]:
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

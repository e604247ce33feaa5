"""Finds the data files that a Python backend's tools may open by a computed name, from the fixed parts of that name."""

import ast
import posixpath
import re
from collections import ChainMap, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import cache, partial
from glob import escape
from pathlib import Path

from mcp_evalenv.compiler.outside import files_matching

_JOINS = ("join", "joinpath", "Path", "with_name", "glob", "str", "abspath", "resolve")
_WRITE_MODE = re.compile(r"[wax][bt+]*|r.?\+.?")
_WRITER = re.compile(r"_?(save(?!d)|(write|dump|export|touch)(_|$))|\w*FileHandler|basicConfig")
_LISTERS = ("iterdir", "listdir", "scandir", "walk", "rglob")
_SQL_WRITE = re.compile(r"\b((insert|replace|ignore)\s+into|update\s+\S+\s+set|delete\s+from|create\s+table)\b", re.I)
_HAS_FOLDER_OR_SUFFIX = re.compile(r"(?!/)(?=.*\*)(.*[^*./].*/.*|.*\.(?!py$)\w+)")


def computed_files(
    modules: Mapping[Path, ast.Module], folder: Path, words: Collection[str]
) -> tuple[set[Path], set[str]]:
    """The files that are not also written, and their globs. A name with no fixed part may be one of the `words`."""
    parts = [(module, part) for module, tree in modules.items() for part in _parts(tree.body)]
    shared = {name: value for _, part in parts for name, value in _assigned(part, is_shared=True)}
    globs, named = defaultdict[str, set[str]](set), set[Path]()
    matching = cache(partial(files_matching, folder=folder))
    for module, part in parts:
        names = ChainMap(dict(_assigned(part, is_shared=False)), shared)
        above = [module.parent, *(parent for parent in module.parent.parents if parent.is_relative_to(folder))]
        for use, path in (found for node in ast.walk(part) for found in _paths_in(node)):
            whole = re.sub(r"\*+", "*", _glob(path, names)) + "/*" * (use in ("mkdir", "list"))
            # A start that is not known is taken for a folder of the module's.
            glob = posixpath.normpath(whole.removeprefix("*/"))
            roots = above if whole.startswith(("*/", "./")) else [folder]
            if glob == "*" and use == "read":
                named.update(root / word for root in {*above, folder} for word in words)
            elif glob.isprintable() and _HAS_FOLDER_OR_SUFFIX.fullmatch(glob):
                places = [posixpath.normpath(f"{escape(posixpath.relpath(root, folder))}/{glob}") for root in roots]
                globs[use].add(next(filter(matching, places), places[0]))
    texts = (node.value for tree in modules.values() for node in ast.walk(tree) if isinstance(node, ast.Constant))
    writes_sql = any(_SQL_WRITE.search(str(text)) for text in texts)
    written = globs["write"] | globs["mkdir"] | (globs["connect"] if writes_sql else set())
    read = set[str]().union(*globs.values()) - written
    return named.union(*map(matching, read)).difference(*map(matching, written)), read


def _parts(body: Iterable[ast.stmt]) -> Iterator[ast.stmt]:
    """The functions, and the statements outside them."""
    for statement in body:
        yield from _parts(statement.body) if isinstance(statement, ast.ClassDef) else [statement]


def _assigned(part: ast.stmt, *, is_shared: bool) -> Iterator[tuple[str, ast.expr]]:
    skips_locals = is_shared and isinstance(part, ast.FunctionDef | ast.AsyncFunctionDef)
    for node in ast.walk(part):
        if isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
            target = node.targets[0] if isinstance(node, ast.Assign) else node.target
            pairs = zip(getattr(target, "elts", [target]), getattr(node.value, "elts", [node.value]), strict=False)
            yield from ((_name(to), value) for to, value in pairs if not (skips_locals and isinstance(to, ast.Name)))


def _paths_in(node: ast.AST) -> Iterator[tuple[str, ast.expr]]:
    """What may be a path here, after what is done with it."""
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Div):
        yield "name", node
    elif isinstance(node, ast.Call):
        called, owner = _name(node.func), getattr(node.func, "value", None)
        arguments = [*node.args, *(keyword.value for keyword in node.keywords)]
        modes = (str(getattr(arg, "value", "")) for arg in arguments)
        paths = filter(None, [*node.args[:1], owner])
        if called in ("mkdir", "makedirs", *_LISTERS):
            yield from (("list" if called in _LISTERS else "mkdir", path) for path in paths)
        elif _WRITER.match(called) or (called == "open" and any(map(_WRITE_MODE.fullmatch, modes))):
            yield from (("write", path) for path in filter(None, [*arguments, owner]))
        elif re.match("copy|move|rename|replace", called) or (owner and called.startswith("to_")):
            yield from (("write", path) for path in node.args[-1:])
        elif called == "connect":
            yield from (("connect", path) for path in node.args[:1])
        elif called == "open" or called.startswith("read_"):
            yield from (("read", path) for path in (node.args[:1] if called == "open" and not owner else paths))
        elif called in _JOINS or re.match("_?(read|load)", called):
            yield from (("name", path) for path in ([node] if called in _JOINS else node.args[:1]))


def _glob(node: ast.expr, names: ChainMap[str, ast.expr]) -> str:
    """With `*` for each part that is not known, and `.` for the module's own place."""
    match node:
        case ast.Constant(str(text)):
            return text
        case ast.Name("__file__"):
            return "."
        case ast.Name(name) | ast.Attribute(attr=name) if name in names:
            return _glob(names[name], names.new_child({name: ast.Constant("*")}))
        case (
            ast.FormattedValue(inner)
            | ast.Attribute(inner, "parent")
            | ast.Call(ast.Attribute(attr="dirname"), [inner])
        ):
            return _glob(inner, names)
        case ast.JoinedStr(parts):
            return "".join(_glob(part, names) for part in parts)
        case ast.BinOp(text, ast.Mod()) | ast.Call(ast.Attribute(text, "format")):
            return re.sub(r"%[\d.]*\w|\{.*?\}", "*", _glob(text, names))
        case ast.BinOp(left, operator, right):
            return _glob(left, names) + "/" * isinstance(operator, ast.Div) + _glob(right, names)
        case ast.Call(called, parts) if _name(called) in _JOINS:
            if isinstance(called, ast.Attribute) and called.attr not in ("join", "abspath", "Path"):
                parts = [called.value, *parts]
            return "/".join(_glob(part, names) for part in parts)
    return "*"


def _name(node: ast.expr) -> str:
    return getattr(node, "attr", getattr(node, "id", ""))

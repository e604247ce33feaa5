"""Reads one source file for the modules and paths that it names. In doubt, a name is included."""

import ast
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

_LONGEST_PATH = 300
_WORD = re.compile(r"[\w./~@+*-]+")
_QUOTED = re.compile(r"""(['"`])((?:(?!\1)[^\n\\]){1,300})\1""")
_SUBSTITUTION = re.compile(r"\$\{[^{}]*\}|\$\w+")
_NODE_IMPORT = re.compile(r"""\b(?:from|import|require)\s*\(?\s*(['"`])([^'"`$\n]+)\1(?!\s*\+)""")
# Anything but one string, or strings that are joined to the script's folder.
_COMPUTED_NODE_IMPORT = re.compile(
    r"""(?<![\w.])(?:require|import)\((?!\s*(?:[\w.]+\(\s*|__dirname\s*[,+]\s*)*(?:(['"`])[^'"`$\n]*\1\s*,?\s*)+\))"""
)
_SOURCED = re.compile(r"(?:^|[;&|]|\bthen)\s*(?:source|\.)[ \t]+([^\n;&|#]+)", re.MULTILINE)
_INLINE_PYTHON = re.compile(r"(?:\s-m|\bimport|\bfrom)\s+([A-Za-z_][\w.]*)")
_HIDING_LAUNCHER = re.compile(
    r"(?:^|[;&|(]|\bexec)\s*(?:\S*/)?"
    r"(docker|podman|kubectl|ssh|npm|npx|pnpm|yarn|uvx|go|cargo|make|dotnet|mvn|gradle|java(?!.*\.jar))\s",
    re.MULTILINE,
)
_WRITES = (
    r"""open\(\s*{0}\s*,\s*(?:mode=)?['"][wax]|{0}\)?\.(?:open\(\s*(?:mode=)?['"][wax]|write_text|write_bytes|touch)"""
    r"""|(?:(?:write|append)File(?:Sync)?|WriteStream|FileHandler)\(\s*{0}|(?<![=-])>\s*{0}"""
)


@dataclass
class References:
    """The modules and files that one source file names."""

    paths: set[str] = field(default_factory=set)
    """With `*` for a part that is computed."""
    python_modules: set[str] = field(default_factory=set)
    """A relative one starts with its dots."""
    node_modules: set[str] = field(default_factory=set)
    doubts: list[str] = field(default_factory=list)
    """Each completes a sentence that starts with the file's name."""


def in_python(text: str) -> References:
    try:
        tree = ast.parse(text)
    except (SyntaxError, ValueError, RecursionError):
        return References(doubts=["is not Python that this interpreter can read"])
    found, keys = References(), set(map(id, _keys(tree)))
    for node in ast.walk(tree):
        match node:
            case ast.Import():
                found.python_modules |= {alias.name for alias in node.names}
            case ast.ImportFrom():
                package = "." * node.level + (f"{node.module}." if node.module else "")
                found.python_modules |= {package + alias.name for alias in node.names}
            case ast.Call(
                func=ast.Name(id="import_module" | "__import__" | "run_module")
                | ast.Attribute(attr="import_module" | "run_module"),
                args=[name, *_],
            ):
                if isinstance(name, ast.Constant):
                    found.python_modules.add(str(name.value))
                else:
                    found.doubts.append(f"imports a module by a computed name, on line {node.lineno}")
            case ast.JoinedStr():
                parts = (str(part.value) if isinstance(part, ast.Constant) else "*" for part in node.values)
                found.paths.add("".join(parts))
            case ast.Constant(value=str(value)) if id(node) not in keys:
                found.paths.add(re.sub(r"\{\w*\}|%[sd]", "*", value))
    # A command line in one string.
    if re.search(r"\b(subprocess|system|popen)\b", text):
        found.paths |= {word for path in found.paths for word in path.split() if "." in word}
        found.python_modules |= set(re.findall(r"""-m['",\s]+([A-Za-z_][\w.]*)""", text))
    return _without_outputs(found, text)


def in_javascript(text: str) -> References:
    found = References({_SUBSTITUTION.sub("*", quoted) for _, quoted in _QUOTED.findall(text)})
    found.node_modules = {name for _, name in _NODE_IMPORT.findall(text) if not name.startswith((".", "/", "node:"))}
    if _COMPUTED_NODE_IMPORT.search(text):
        found.doubts.append("imports a module by a computed name")
    return _without_outputs(found, text)


def in_shell(text: str) -> References:
    text = re.sub(r"(?m)^\s*#.*", "", text)
    found = in_text(text)
    found.python_modules = set(_INLINE_PYTHON.findall(text))
    found.node_modules = in_javascript(text).node_modules
    for target in _SOURCED.findall(text):
        variable = re.search(r"""\$\{?(\w+)\}?['"\s]*$""", target)
        is_spelled = variable and re.search(rf"\b{variable[1]}(=| in ).*[\w*]\.\w+", text)
        if (variable and not is_spelled) or re.search(r"""[)`]['"\s]*$""", target):
            found.doubts.append("sources a file by a computed name")
    found.doubts += [f"starts {name}, whose code cannot be seen" for name in _HIDING_LAUNCHER.findall(text)]
    return _without_outputs(found, text)


def in_text(text: str) -> References:
    """For a configuration file, or a language that has no reader here."""
    words = _WORD.findall(_SUBSTITUTION.sub("*", text))
    return References({*words, *(quoted for _, quoted in _QUOTED.findall(text))})


def writes_to_variable(name: str, text: str) -> bool:
    """Whether the source writes to the file that this environment variable names."""
    word = re.escape(name)
    return _is_written(name, rf"""(?:[\[(]['"]{word}['"][\])]|env\.{word}\b|"?\$\{{?{word}\b\}}?"?)""", text)


def _keys(tree: ast.AST) -> Iterator[ast.AST | None]:
    """Strings such as "data" or "results" in these places are no folders."""
    for node in ast.walk(tree):
        match node:
            case ast.Subscript(slice=key) | ast.Call(func=ast.Attribute(attr="get"), args=[key, *_]):
                yield key
            case ast.Dict():
                yield from node.keys


def _without_outputs(found: References, text: str) -> References:
    """A file that is only written, such as a log, changes with every attempt."""
    found.paths = {path for path in found.paths if len(path) < _LONGEST_PATH and path.isprintable()}
    files = [path for path in found.paths if "." in path or "/" in path]
    found.paths -= {path for path in files if _is_written(path, rf"""['"]?{re.escape(path)}['"]?""", text)}
    return found


def _is_written(word: str, spelled: str, text: str) -> bool:
    """Whether the expression `spelled`, which holds `word`, is opened to write, directly or through a name."""
    lines = "\n".join(line for line in text.splitlines() if word in line)
    names = re.findall(rf"""(\w+) ?= ?[\w.(/, ]*{spelled}\)*;?\s*$""", lines, re.MULTILINE)
    target = "(?:" + "|".join([rf"[\w./ ]*{spelled}", *(rf"""["$]*\b{name}\b""" for name in names)]) + ")"
    return bool(re.search(_WRITES.format(target), text if names else lines))

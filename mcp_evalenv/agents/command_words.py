"""Turns a command line that works in the user's folder into one that works in an empty one."""

import hashlib
import os
import re
import shlex
import shutil
import sys
from os.path import isdir, isfile  # Unlike Path's, these answer no to a word that is too long to be a name.
from pathlib import Path
from typing import NamedTuple

from evalenv_common.files import file_hash
from evalenv_common.text import printable, show
from mcp_evalenv.agents.settings import AgentSettings
from mcp_evalenv.errors import EvalEnvError
from mcp_evalenv.sandbox.registry import SandboxSettings, has_image

_LAUNCHER = re.compile(r"(python|pypy)[\d.]*|node|deno|bun|tsx|(ba|z|da)?sh|ruby|perl|php|Rscript|java|uv|poetry")
_SCRIPT = re.compile(r"[^-:][^:\n]*\.(py|pyz|[cm]?[jt]s|sh|bash|rb|pl|php|R|jar)")
_INLINE_CODE = re.compile(r"-[a-zA-Z]?[cme]|--eval")
COMMAND_KINDS = ("command", "python")
"""The agents that run the user's own code by a command line."""
_SHELL_WORDS = {"|", "||", "&", "&&", ";", "<", ">", ">>", "2>", "2>&1"}


class CommandLine(NamedTuple):
    """A command's words, and the user's files that they name."""

    words: list[str]
    files: list[Path]
    """Those that the agent's behaviour depends on."""
    module_root: Path | None
    """Where Python finds the module that follows `-m`."""

    @property
    def scripts(self) -> list[Path]:
        """Those of the files that are code."""
        return [path for path in self.files if _SCRIPT.fullmatch(path.name) or os.access(path, os.X_OK)]

    def digest(self) -> str:
        whole = hashlib.sha256()
        for path in self.files:
            try:
                whole.update(bytes.fromhex(file_hash(path)))
            except OSError as error:
                raise EvalEnvError(f"cannot read {printable(str(path))}: {error.strerror}") from None
        return whole.hexdigest()[:12]


def command_line_of(settings: AgentSettings) -> CommandLine:
    """For a `python` agent, the line that would run its file or module."""
    if settings.kind == "command":
        return read_command_line(settings.argument, settings.folder, settings.sandbox)
    target, _ = python_target(settings)
    active = shutil.which(f"{os.environ['VIRTUAL_ENV']}/bin/python") if os.environ.get("VIRTUAL_ENV") else None
    python = settings.options.get("python") or ("python3" if has_image(settings.sandbox) else active or sys.executable)
    words = [python, target] if target.endswith(".py") else [python, "-m", target]
    line = read_command_line(shlex.join(words), settings.folder, settings.sandbox)
    return line._replace(files=[path for path in line.files if path.suffix == ".py"])


def python_target(settings: AgentSettings) -> tuple[str, str]:
    """The file or module, and the function's name."""
    target, _, name = settings.argument.rpartition(":")
    if not (name.isidentifier() and (target.endswith(".py") or all(map(str.isidentifier, target.split("."))))):
        raise EvalEnvError(
            f"{show(settings.use)} does not name a function\n"
            "  Write python:agent.py:main for a file, or python:package.module:main for a module."
        )
    return target, name


def read_command_line(line: str, folder: Path, sandbox: SandboxSettings | None = None) -> CommandLine:
    """A program that is not on this machine may be in the sandbox's image."""
    name, *arguments = _split(line)
    may_be_there = has_image(sandbox) and (name.startswith("/") or "/" not in name) and not isfile(folder / name)  # noqa: PTH113
    words, files = [name if may_be_there else _program(name, folder)], []
    if not may_be_there and ("/" in name or not shutil.which(name)):
        files.append(Path(words[0]))
    awaits_script = bool(_LAUNCHER.fullmatch(Path(name).name))
    for word in arguments:
        option, given = split_option(word)
        path = folder / _from_home(given)
        if isfile(path):  # noqa: PTH113
            awaits_script = awaits_script and bool(option)
            if not given.startswith("/") or _SCRIPT.fullmatch(given) or os.access(path, os.X_OK):
                files.append(path)
            word = f"{option}{path}"
        elif isdir(path) and ("/" in given or given in (".", "..")) and not given.startswith("/"):  # noqa: PTH112
            word = f"{option}{path}"
        elif _INLINE_CODE.fullmatch(word):
            awaits_script = False
        elif awaits_script and _SCRIPT.fullmatch(word):
            raise EvalEnvError(f"there is no script {show(word)}\n  It was looked for at {printable(str(path))}")
        words.append(word)
    modules = _modules(arguments, folder)
    return CommandLine(words, files + modules, folder if modules else None)


def split_option(word: str) -> tuple[str, str]:
    """Its `--option=`, if it has one, and the rest."""
    option = found[0] if (found := re.match(r"--[\w-]+=", word)) else ""
    return option, word.removeprefix(option)


def _split(line: str) -> list[str]:
    try:
        words = shlex.split(line)
    except ValueError as error:
        raise EvalEnvError(f"cannot split the command {show(line)}: {str(error).lower()}") from None
    if not words:
        raise EvalEnvError('the agent command needs a command line, as in "command:python agent.py"')
    if re.match(r"\w+=", words[0]) or _SHELL_WORDS & set(words) & set(line.split()):
        raise EvalEnvError(
            "the command is run without a shell, so it can have no pipe, redirection or NAME=VALUE\n"
            "  Put it in a script, and name the variables that it needs under `env`."
        )
    return words


def _from_home(word: str) -> str:
    return f"{Path.home()}{word[1:]}" if word.startswith("~/") else word


def _program(name: str, folder: Path) -> str:
    """Links are left as they are: a virtual environment's `python` is one."""
    local = folder / _from_home(name)
    if found := (None if "/" in name else shutil.which(name)) or shutil.which(local):
        return str(Path(found).absolute())
    if isfile(local):  # noqa: PTH113
        mend = "Make it so with `chmod +x`, or put its interpreter before it."
        raise EvalEnvError(f"{printable(str(local))} is not executable\n  {mend}")
    mend = f"It was looked for at {printable(str(local))}" if "/" in name else "Install it, or give its path."
    if name in ("python", "python3"):
        mend = f"Activate your virtual environment, or give an interpreter's path, such as {sys.executable}"
    raise EvalEnvError(f"there is no program {show(name)}{'' if '/' in name else ' on the PATH'}\n  {mend}")


def _modules(arguments: list[str], folder: Path) -> list[Path]:
    following = arguments[arguments.index("-m") + 1 :] if "-m" in arguments else []
    top = following[0].partition(".")[0] if following else ""
    if not top.isidentifier():
        return []
    if isfile(module := folder / f"{top}.py"):  # noqa: PTH113
        return [module]
    return sorted((folder / top).rglob("*.py")) if isdir(folder / top) else []  # noqa: PTH112

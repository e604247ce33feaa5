"""Hashes of all that a result depends on, kept apart so that a rerun can say which of them changed."""

import hashlib
import json
import os
import re
import secrets
import shutil
import sys
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from evalenv_common.files import file_hash
from evalenv_common.llm.models import provider_variables
from mcp_evalenv.agents.command_words import COMMAND_KINDS, command_line_of
from mcp_evalenv.agents.settings import AgentSettings
from mcp_evalenv.compiler.compiled import Compiled
from mcp_evalenv.compiler.manifest import stored_form
from mcp_evalenv.errors import StoreError
from mcp_evalenv.runner.dependencies.references import References, in_javascript, in_shell, in_text
from mcp_evalenv.runner.dependencies.scan import Scan
from mcp_evalenv.sandbox.processes import allowed_environment
from mcp_evalenv.sandbox.toolchains import INTERPRETER_VARIABLES, interpreter_line
from mcp_evalenv.store.home import Home

_NO_BEARING_ON_A_VERDICT = (
    "places",
    "description",
    "tags",
    "metadata",
    "examples",
    "waive",
    "rubric",
    "judge",
    "start",
)

_MODELS = ("ANTHROPIC_API_KEY", "ANTHROPIC_BASE_URL", "OPENAI_API_KEY", "OPENAI_BASE_URL")
_VARIABLES = {
    "model": _MODELS,
    "openclaw": _MODELS,
    "claude": (*_MODELS[:2], "ANTHROPIC_AUTH_TOKEN", "ANTHROPIC_CUSTOM_HEADERS", "CLAUDE_CODE_OAUTH_TOKEN"),
    "codex": (*_MODELS[2:], "CODEX_API_KEY"),
    "blade": ("BLADE_API_URL", "BLADE_AGENT_TOKEN"),
    "chat": ("EVALENV_CHAT_API_KEY",),
}
_NODES_OWN = {"PATH", "HOME", "TMPDIR", "USER", "LANG"}
_CREDENTIAL = re.compile(r"(KEY|TOKEN)$")
_BOT_WITH_VERSION = re.compile(r"bot .+ at ")
_PYTHON = re.compile(r"(python|pypy)[\d.]*")
_READS_VARIABLE = re.compile(r"""(?:environ(?:\.get)?|getenv)[\[(]\s*(?:['"](\w+)['"])?""")
_READS_FILE = re.compile(r"""\bopen\((?!.*['"][wax]b?['"])|\.read_(text|bytes)\(""")
_REACHES_OUT = re.compile(r"^\s*(?:import|from) (requests|httpx2?|aiohttp|urllib\.request|socket|subprocess)\b", re.M)


def digest(data: Any) -> str:
    return hashlib.sha256(json.dumps(data, sort_keys=True).encode()).hexdigest()[:16]


class Fingerprinter:
    """Hashes the parts of a compiled environment that a case's results depend on."""

    def __init__(self, compiled: Compiled) -> None:
        self._compiled = compiled
        self._manifest = compiled.manifest
        self._tools = {name: digest(stored_form(tool)) for name, tool in self._manifest.tools.items()}
        self._entities = digest({name: stored_form(entity) for name, entity in self._manifest.entities.items()})

    def of_case(self, name: str) -> dict[str, str]:
        stored = self._manifest.cases[name]
        is_read = self._manifest.backend is not None or self._compiled.has_python_checks
        left_out = set(_NO_BEARING_ON_A_VERDICT) - ({"metadata"} if is_read else set())
        return {
            "case": digest({key: value for key, value in stored.items() if key not in left_out}),
            "policy": digest(self._manifest.policy),
            "tools": digest(
                [(tool, self._tools[tool]) for tool in [*self._compiled.offered(name), *stored.get("user_tools", ())]]
            ),
            "data": digest([self._manifest.template, self._entities, stored.get("start")]),
            "handlers": self._handlers,
        } | self._backend

    @cached_property
    def _backend(self) -> dict[str, str]:
        """By the content of its files, so that a checkout in another folder counts as the same."""
        if (backend := self._manifest.backend) is None:
            return {}
        return {"backend": digest(stored_form(backend) | {"folder": "", "files": sorted(backend.files.values())})}

    @cached_property
    def _handlers(self) -> str:
        """Every pinned file but those of the spec, whose content is hashed piece by piece."""
        sources = self._compiled.sources
        files = {path.relative_to(sources).as_posix(): path for path in sources.rglob("*") if path.is_file()}
        code = files.keys() - set(self._manifest.spec_files)
        return digest({name: file_hash(files[name]) for name in code})


class Fingerprint(NamedTuple):
    """The hashes of what a result depends on, by the name of what each covers."""

    parts: dict[str, str]
    doubts: list[str]
    """Why something may change while the hashes stay the same."""


class Inputs:
    """Makes the fingerprints for one home, whose salt keeps the values of variables from being guessed."""

    def __init__(self, home: Home) -> None:
        self._home = home

    def of_agent(self, agent: object, settings: AgentSettings, version: str) -> Fingerprint:
        # A provider's key chooses who pays, and not what answers.
        bearing = variables_of([settings], None)
        names = [name for name in bearing if name in settings.env or not _CREDENTIAL.search(name)]
        parts = {f"agent's variable {name}": self._of_variable(name) for name in sorted(names) if name in os.environ}
        scan = scan_agent(agent, settings, names)
        if files := scan.digest():
            parts["agent's files"] = files
        if settings.kind == "chat" and not _BOT_WITH_VERSION.match(version):
            scan.doubts.append("the bot does not tell its version")
        return Fingerprint(parts, scan.doubts)

    def of_handlers(self, compiled: Compiled) -> Fingerprint:
        """What they use besides their pinned files."""
        if not compiled.has_handlers:
            return Fingerprint({}, [])
        scan, names = Scan(Path.cwd()), set[str]()
        texts = {path: path.read_text("utf-8", "replace") for path in sorted(compiled.sources.rglob("*.py"))}
        for path, text in texts.items():
            scan.add(path)
            names |= (read := set(_READS_VARIABLE.findall(text)))
            if "" in read:
                scan.doubts.append(f"{path.name} reads a variable by a computed name")
            if reach := _REACHES_OUT.search(text):
                scan.doubts.append(f"{path.name} uses {reach[1]}")
        scan.roots.add(compiled.sources)
        scan.variables = names
        scan.finish(None)
        parts = {f"handlers' variable {name}": self._of_variable(name) for name in sorted(names) if name in os.environ}
        if files := scan.digest(leaving_out=self._home.path):
            parts["handlers' other files"] = files
        for path, text in texts.items():
            is_placed = "__file__" in text or any(not file.is_relative_to(self._home.path) for file in scan.files)
            if _READS_FILE.search(text) and not is_placed:
                scan.doubts.append(f"{path.name} opens a file by a computed name")
        return Fingerprint(parts, scan.doubts)

    def of_user_model(self, model: str | None) -> str:
        """With the endpoint that serves it."""
        name = f"{re.split('[:-]', model or '')[0].upper()}_BASE_URL"
        return digest([model, self._of_variable(name)] if name in os.environ else model)

    def _of_variable(self, name: str) -> str:
        return hashlib.blake2b(os.fsencode(os.environ[name]), key=self._salt, digest_size=8).hexdigest()

    @cached_property
    def _salt(self) -> bytes:
        """In a file of its own, which no export takes along."""
        self._home.prepare()
        path = self._home.path / "salt"
        try:
            with suppress(FileExistsError):
                path.touch(0o600, exist_ok=False)
                path.write_text(secrets.token_hex(16))
            # If it is empty, as on a full disk, nothing matches and nothing can be guessed.
            return path.read_bytes()[:64] or secrets.token_bytes(16)
        except OSError as error:
            raise StoreError(f"cannot use {path}: {error.strerror}") from None


def variables_of(agents: Iterable[AgentSettings], user_model: str | None) -> dict[str, str | None]:
    """Those that bear on these agents and on the simulated user, with None for one that is unset."""
    names = {*_MODELS, *provider_variables(user_model)} if user_model else set()
    for settings in agents:
        names |= provider_variables(settings.argument) if settings.kind == "model" else set()
        names |= {*settings.env, *_VARIABLES.get(settings.kind, ())}
        if settings.kind not in COMMAND_KINDS:
            # Options such as `api_key_env`, and templates, name variables.
            words = set(re.findall(r"\w+", f"{settings.argument} {settings.options}"))
            names |= (words & os.environ.keys()) - _NODES_OWN
    return {name: os.environ.get(name) for name in names}


def scan_agent(agent: object, settings: AgentSettings, variables: Iterable[str]) -> Scan:
    """All that its command or its plug-in uses, and the files that its settings and these variables name."""
    folder = settings.folder
    scan = Scan(folder, outputs=[path for path in settings.paths("write") if not folder.is_relative_to(path)])
    named = in_text(f"{settings.options} {settings.flags}").paths
    paths = {name for name in named if re.search(r"\w\.\w+$|\w/", name)}
    scan.follow(References(paths), "a setting")
    scan.variables = set(variables)
    scan.follow(in_shell("\n".join(settings.setup)), "its setup")
    if settings.kind not in COMMAND_KINDS:
        scan.follow(References(python_modules={type(agent).__module__}), "its plug-in")
        scan.finish(None)
        return scan
    line = command_line_of(settings)
    program, *arguments = line.words
    env = allowed_environment([*INTERPRETER_VARIABLES, *settings.env])
    search_path = [Path(place).absolute() for place in env.get("PYTHONPATH", "").split(os.pathsep) if place]
    env["PYTHONPATH"] = os.pathsep.join(map(str, search_path))
    if not _PYTHON.fullmatch(Path(program).name) and interpreter_line(program):
        scan.add(Path(program))
    for path in line.files:
        scan.add(path)
    # The line itself may hold code, as after -c.
    scan.follow(in_shell(" ".join([Path(program).name, *arguments, ""])), "its command")
    scan.follow(References({word.rpartition("=")[2] for word in arguments}), "its command")
    if "-e" in arguments or "--eval" in arguments:
        scan.follow(in_javascript(" ".join(arguments)), "its command", suffixes=[".js"])
    if Path(program).name in ("uv", "poetry"):
        scan.follow(References({"pyproject.toml", "uv.lock", "poetry.lock"}), "its command")
    scan.finish(_python_of(program, folder), env)
    return scan


def _python_of(program: str, folder: Path) -> str:
    """The interpreter that a command names, or else the one that it is most likely to start."""
    for word in (program, *interpreter_line(program).split()):
        if _PYTHON.fullmatch(Path(word).name) and (found := shutil.which(word)):
            return found
    return shutil.which(f"{folder}/.venv/bin/python") or shutil.which("python3") or sys.executable

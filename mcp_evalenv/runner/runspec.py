"""The RunSpec: what to run, in a file or from the command line."""

import os
from collections.abc import Mapping
from copy import copy
from pathlib import Path
from typing import Annotated, Any, Literal

import pydantic
from pydantic import BeforeValidator

from evalenv_common.llm.usage import Price
from evalenv_common.model import Model, Names, Text
from evalenv_judge.prompts import with_absolute_paths
from mcp_evalenv.agents.settings import AgentSettings
from mcp_evalenv.errors import SpecError
from mcp_evalenv.runner.judging.spec import JudgeSpec
from mcp_evalenv.sandbox.registry import SandboxSettings
from mcp_evalenv.spec.nodes import Problems, SpecNode
from mcp_evalenv.spec.text_files import read_text
from mcp_evalenv.spec.validation import validated
from mcp_evalenv.spec.yaml_reader import read_yaml

_RUNSPEC_KEYS = {"environments", "agents", "runs"}


class ServerSettings(Model):
    """Where a run's agents find their tools."""

    url: Text | None = None
    """A running server, whose /admin routes make the attempts. Without one, the run serves them itself."""
    listen: Text | None = None
    """HOST:PORT for the run's own server."""
    public_url: Text | None = None
    """The base at which agents reach the server."""
    owner: Text | None = None
    """Labels the attempts on a running server."""


class OtlpSettings(Model):
    """Where a run receives its agents' spans."""

    port: int | None = pydantic.Field(default=None, ge=1, le=65535)
    """Without it, a free one."""
    host: Text = "127.0.0.1"
    url: Text | None = None
    """The base at which agents reach that port, if they are on another machine."""
    wait: float = pydantic.Field(default=6, ge=0, le=120)
    """With a `port`: the most seconds to wait after an attempt, for a service's last spans."""


def _by_name(agents: Any) -> Any:
    """`[reference, null]` names each agent by itself. YAML reads that `null` as nothing."""
    if isinstance(agents, str) or (isinstance(agents, list) and all(isinstance(a, str | None) for a in agents)):
        return {name or "null": name or "null" for name in ([agents] if isinstance(agents, str) else agents)}
    if isinstance(agents, dict):
        return {name: _null_as_name(settings) for name, settings in agents.items()}
    return agents


def _null_as_name(settings: Any) -> Any:
    return settings | {"use": "null"} if isinstance(settings, dict) and settings.get("use", "") is None else settings


class RunSpec(Model):
    """What to run: the environments, the agents, the cases and the limits."""

    version: Literal[1] = 1
    name: Text | None = None
    environments: Names = pydantic.Field(default_factory=list)
    agents: Annotated[dict[str, AgentSettings], BeforeValidator(_by_name)] = pydantic.Field(default_factory=dict)
    cases: Names = pydantic.Field(default_factory=list)
    """Prefixes of ids."""
    tags: Names = pydantic.Field(default_factory=list)
    runs: int = pydantic.Field(default=1, ge=1, le=1_000_000)
    concurrency: int = pydantic.Field(default=4, ge=1, le=10_000)
    timeout: pydantic.PositiveFloat = 600
    retries: int = pydantic.Field(default=2, ge=0, le=20)
    budget_usd: pydantic.NonNegativeFloat | None = None
    early_exit: bool = False
    strict: bool = False
    min_pass_rate: float | None = pydantic.Field(default=None, ge=0, le=1)
    max_harm_rate: float = pydantic.Field(default=0, ge=0, le=1)
    user_model: Text | None = None
    judge: JudgeSpec | None = None
    engine: Literal["local", "ray"] = "local"
    sandbox: SandboxSettings | None = None
    """For each agent that names none, a judge too."""
    server: ServerSettings = pydantic.Field(default_factory=ServerSettings)
    otlp: OtlpSettings = pydantic.Field(default_factory=OtlpSettings)
    prices: dict[str, Price] = pydantic.Field(default_factory=dict)
    reporters: Names = pydantic.Field(default_factory=list)
    """Each `MODULE:NAME` or `FILE.py:NAME`."""
    _node: SpecNode | None = pydantic.PrivateAttr(default=None)

    @property
    def folder(self) -> Path:
        """Where its relative paths start."""
        return Path(self._node.place.file).parent if self._node else Path()

    def place_of(self, *way: str | int) -> str:
        """`file:line: ` to put before a message, or nothing if this did not come from a file."""
        node = self._node
        for part in way:
            node = node / part if node else None
        return f"{node.place.file}:{node.place.line}: {node.path}: " if node and node.value is not None else ""


def is_runspec(path: str | os.PathLike[str]) -> bool:
    """A file is a RunSpec, and no environment's spec, if it has one of a RunSpec's own keys."""
    if not os.path.isfile(path):  # noqa: PTH113 - unlike Path's, this answers no to a name that is too long
        return False
    document = read_yaml(read_text(Path(path)), str(path))
    return isinstance(document, dict) and bool(_RUNSPEC_KEYS & document.keys())


def read_runspec(source: str | os.PathLike[str] | Mapping[str, Any]) -> RunSpec:
    """From a file, or from a mapping with the same keys."""
    if isinstance(source, Mapping):
        node = SpecNode.root(_with_prompt_read(dict(source), Path()), "RunSpec", Problems())
    else:
        document = read_yaml(read_text(Path(source)), str(source))
        node = SpecNode.root(_with_prompt_read(document, Path(source).parent), Path(source), Problems())
    spec = validated(RunSpec, node)
    if spec is None:
        raise SpecError(node.problems.errors)
    spec._node = None if isinstance(source, Mapping) else node
    spec.agents = {name: settings.within(spec.folder) for name, settings in spec.agents.items()}
    if spec.judge and spec.judge.agent:
        spec.judge.agent = spec.judge.agent.within(spec.folder)
    return spec


def _with_prompt_read(document: Any, folder: Path) -> Any:
    """The judge's `prompt` may be `{file: PATH}`."""
    match document:
        case {"judge": {"prompt": {"file": str(name), **others}} as judge} if not others:
            document["judge"] = copy(judge)
            document["judge"]["prompt"] = with_absolute_paths(read_text(folder / name), (folder / name).parent)
        case {"judge": {"prompt": str(template)} as judge}:
            document["judge"] = copy(judge)
            document["judge"]["prompt"] = with_absolute_paths(template, folder)
    return document

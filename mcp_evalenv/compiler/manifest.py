"""A compiled environment as it is stored. Attempts pin it, so this format is a promise."""

from typing import Any

import pydantic

from evalenv_common.fields import Entity
from evalenv_common.model import Model
from mcp_evalenv.spec.models import BackendSpec, CaseSpec, ToolSpec

MANIFEST_FORMAT = "mcp-evalenv.environment"
MANIFEST_VERSION = 2
WAIT_TOOL = "wait"
"""The tool that a case with `wait_tool` offers. The runtime answers it, and no backend does."""


def takes_undeclared(schema: dict[str, Any] | None) -> bool:
    """Only an `input_schema` that says so in as many words lets other arguments in."""
    schema = schema or {}
    return schema.get("additionalProperties", False) is not False or "patternProperties" in schema


class CompiledTool(ToolSpec):
    """A tool as the manifest stores it.

    Its `args` are filled also when the author gave an `input_schema`, and `read_only` is always settled.
    """

    offered_schema: dict[str, Any]
    client_name: str | None = None
    """What agents are offered it as, if clients would not accept its own name."""

    @property
    def takes_undeclared(self) -> bool:
        return takes_undeclared(self.input_schema)


class ListedServer(Model):
    """An MCP server's seed, and what the server said of itself when the spec was compiled."""

    database: list[str]
    """The seed and its journals, by absolute path."""
    is_postgres: bool
    clock: str
    about: dict[str, Any] = pydantic.Field(default_factory=dict)
    instructions: str = ""
    tools: dict[str, dict[str, Any]] = pydantic.Field(default_factory=dict)


class CompiledBackend(BackendSpec):
    """It runs where its author keeps it, as it may be a whole project. Only new calls need it, and no audit does."""

    folder: str
    """The environment's folder, which is its working directory."""
    files: dict[str, str]
    """The SHA-256 of each file of its code and data, by absolute path."""
    globs: dict[str, int] = pydantic.Field(default_factory=dict)
    """The globs, from `folder`, that found some of them, each with how many files it matched."""
    server: ListedServer | None = None


class Case(CaseSpec):
    """A case as the manifest stores it.

    Its patterns are in their canonical form, and the environment's own are among them.
    """

    user_tools: list[str] = pydantic.Field(default_factory=list)
    """The tools that its user may call."""
    clean: str = ""
    """The case of which it is a copy with an injection. Backends and generated ids know it by that name."""
    start: str = ""
    """The pages that its `rows` changed, packed and in base64."""
    start_hash: str = ""
    """Of the rows that a Python backend started it with, which every attempt must start with again."""
    file_hashes: dict[str, str] = pydantic.Field(default_factory=dict)
    """The SHA-256 of each of its `files`, which is also the name of the pinned copy."""
    places: dict[str, tuple[str, int]] = pydantic.Field(default_factory=dict)
    """File and line by pattern id. The case's own stands under the empty id."""


class Manifest(Model):
    """The stored description of a compiled environment: its entities, tools, cases and hashes."""

    format: str = MANIFEST_FORMAT
    version: int = MANIFEST_VERSION
    name: str
    description: str
    policy: str
    spec_hash: str
    spec_files: list[str]
    """The spec, and then the files that it includes."""
    source_hashes: dict[str, str] = pydantic.Field(default_factory=dict)
    """The SHA-256 of each file in `sources`, by its relative path."""
    template: str
    """The template's SHA-256. Pages fit only the byte-identical file."""
    template_bytes: int
    entities: dict[str, Entity]
    tools: dict[str, CompiledTool]
    backend: CompiledBackend | None = None
    cases: dict[str, dict[str, Any]]
    """Each a `Case`, validated only when it is used."""
    warnings: list[tuple[str, int, str, str, str]]


def stored_form(model: Model) -> dict[str, Any]:
    return model.model_dump(by_alias=True, exclude_defaults=True)

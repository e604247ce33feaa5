"""Every name that docs/reference/python.md promises. `python tests/support/surface.py` pins them in surface.txt."""

import dataclasses
import inspect
import re
from pathlib import Path

import pydantic
import typer

import mcp_evalenv
from evalenv_judge.judgment import Judgment, Transcript
from mcp_evalenv.agents.base import Trace
from mcp_evalenv.authoring.json_schema import spec_schema
from mcp_evalenv.check.report import Proof
from mcp_evalenv.cli.app import app
from mcp_evalenv.pytest_plugin import Endpoint, EvalEnvFixture
from mcp_evalenv.results.judge_check import JudgeCheck
from mcp_evalenv.runner.runspec import RunSpec
from mcp_evalenv.runtime.manager import AttemptManager
from mcp_evalenv.runtime.verify.home import Verification
from mcp_evalenv.server.admin.routes import Admin, AdminRoutes
from mcp_evalenv.server.auth import TokenAuth
from mcp_evalenv.server.http import HttpApp

PINNED = Path(__file__).with_name("surface.txt")
DOCS = Path(__file__).parents[2] / "docs"
MODELS = {
    "audit": mcp_evalenv.AuditReport,
    "check": Proof,
    "comparison": mcp_evalenv.Comparison,
    "judge-check": JudgeCheck,
    "judge-transcript": Transcript,
    "judgment": Judgment,
    "run": mcp_evalenv.RunReport,
    "verify": Verification,
}


def surface(described=bool):
    """The names, by what they belong to. `described` chooses among the members of classes."""
    found = {"mcp_evalenv": mcp_evalenv.__all__, **dict(_python(described)), **dict(_routes())}
    found |= _commands(typer.main.get_command(app), "mcp-evalenv")
    for name, model in MODELS.items():
        schema = model.model_json_schema(mode="serialization")
        for path, field in _fields(schema, f"json {name}", schema.get("$defs", {})):
            found.setdefault(path, []).append(field)
    found |= {"spec": _keys(spec_schema()), "RunSpec": _keys(RunSpec.model_json_schema())}
    return {owner: set(names) for owner, names in found.items()}


def pinned():
    lines = (line.partition(":") for line in PINNED.read_text("utf-8").splitlines())
    return {owner: set(names.split()) for owner, _, names in lines}


def _python(described):
    handed_out = {"evalenv": EvalEnvFixture, "endpoint": Endpoint, "trace": Trace}
    for name, thing in ({name: getattr(mcp_evalenv, name) for name in mcp_evalenv.__all__} | handed_out).items():
        if inspect.isfunction(thing) or name in ("Episode", "Recording", "Refusal", "AgentError"):
            yield f"{name}()", _parameters(thing)
        if inspect.isclass(thing) and (members := set(filter(described, _members(thing)))):
            yield name, members
            for member in members:
                if inspect.isfunction(method := getattr(thing, member, None)):
                    yield f"{name}.{member}()", _parameters(method)


def _members(kind):
    if issubclass(kind, pydantic.BaseModel):
        fields = kind.model_fields
    elif dataclasses.is_dataclass(kind):
        fields = [field.name for field in dataclasses.fields(kind)]
    else:
        fields = re.findall(r"self\.(\w+)(?=:|,| = )", inspect.getsource(kind))
    return {name for name in (*fields, *vars(kind)) if not name.startswith(("_", "model_"))}


def _parameters(function):
    """With its position, if it may be given by position."""
    parameters = [
        parameter for parameter in inspect.signature(function).parameters.values() if parameter.name != "self"
    ]
    return [f"{n}={p.name}" if p.kind is p.POSITIONAL_OR_KEYWORD else p.name for n, p in enumerate(parameters, 1)]


def _commands(command, name):
    yield name, [flag for parameter in command.params for flag in parameter.opts if flag.startswith("-")]
    for word, each in getattr(command, "commands", {}).items():
        yield from _commands(each, f"{name} {word}")


def _routes():
    gate = TokenAuth(manager := AttemptManager())
    admin = AdminRoutes(manager, gate, Admin(token="", loaded_envs={}), None)
    for route in HttpApp(gate, None, more=admin.routes).routes:
        yield route.path_format, route.methods - {"HEAD"}


def _fields(schema, path, definitions):
    if "$ref" in schema:
        others = dict(definitions)
        schema, definitions = others.pop(schema["$ref"].rpartition("/")[2], {}), others
    for name, field in schema.get("properties", {}).items():
        yield path, name
        yield from _fields(field, f"{path}.{name}", definitions)
    for part in (*schema.get("anyOf", ()), schema.get("items"), schema.get("additionalProperties")):
        if isinstance(part, dict):
            yield from _fields(part, path, definitions)


def _keys(schema):
    """At any depth."""
    if isinstance(schema, dict):
        yield from schema.get("properties", ())
    for part in schema.values() if isinstance(schema, dict) else schema if isinstance(schema, list) else ():
        yield from _keys(part)


if __name__ == "__main__":
    code = re.findall(r"(?s)```.*?```|`[^`]+`", "".join(page.read_text("utf-8") for page in DOCS.rglob("*.md")))
    promised = surface(set(re.findall(r"\w+", " ".join(code))).__contains__)
    lines = (" ".join([f"{owner}:", *sorted(names)]) for owner, names in sorted(promised.items()))
    PINNED.write_text("\n".join(lines) + "\n", "utf-8")

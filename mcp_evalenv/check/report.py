"""What `check` found. This is its JSON document."""

from typing import Any, Literal

import yaml
from pydantic import BaseModel

Severity = Literal["error", "warning"]


class CheckProblem(BaseModel):
    """One problem that `check` found, with its place and how to fix it."""

    kind: str
    severity: Severity
    detail: str
    mend: str
    file: str
    line: int
    script: list[dict[str, Any]] | None = None
    """The steps that expose it, as `replay` and `examples` take them."""


class MutantCount(BaseModel):
    """How many mutants were caught, survived or made no difference."""

    caught: int = 0
    survived: int = 0
    equivalent: int = 0
    """Passed rightly: they left the same state, or did only what the case allows."""

    def __add__(self, other: "MutantCount") -> "MutantCount":
        return MutantCount(**{name: count + getattr(other, name) for name, count in self})


class CaseProof(BaseModel):
    """What `check` found for one case."""

    case: str
    ok: bool
    problems: list[CheckProblem]
    mutants: MutantCount


class Proof(BaseModel):
    """The document that `check` gives for one environment."""

    format: Literal["mcp-evalenv.check"] = "mcp-evalenv.check"
    version: Literal[1] = 1
    environment: str
    spec_hash: str
    strict: bool
    ok: bool
    mutants: MutantCount
    cases: list[CaseProof]
    compile_warnings: list[CheckProblem] = []
    """They are about the spec and not one case, and never fail the check."""


class _Dumper(yaml.SafeDumper):
    """Quotes all but plain words, so that the value reads back as it is, on one line."""

    def represent_text(self, text: str) -> yaml.ScalarNode:
        is_word = text[:1].isalpha() and text.replace("-", "_").isidentifier()
        return self.represent_scalar("tag:yaml.org,2002:str", text, style=None if is_word else '"')

    def ignore_aliases(self, data: Any) -> bool:
        return True


_Dumper.add_representer(str, _Dumper.represent_text)


def flow_yaml(value: dict[str, Any]) -> str:
    """A step or a pattern, as it can be pasted into a spec."""
    text = yaml.dump(value, Dumper=_Dumper, default_flow_style=True, sort_keys=False, allow_unicode=True, width=10**9)
    return text.strip()

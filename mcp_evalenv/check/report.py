"""What `check` found. This is its JSON document."""

from typing import Any, Literal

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

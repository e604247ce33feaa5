"""What a judge concluded, and how it got there. Both documents are stored, so their fields are a promise."""

from collections.abc import Sequence
from typing import Literal, Protocol

from pydantic import BaseModel, ConfigDict

from evalenv_common.llm.usage import Usage

CitationKind = Literal["call", "change", "check", "message", "event", "output"]
OnFalseClaims = Literal["fail", "report"]
Stop = Literal["finished", "rounds", "characters", "cost", "context"]


class RubricQuestion(Protocol):
    """A question of a case's rubric. One with a threshold is a gate."""

    @property
    def id(self) -> str: ...
    @property
    def question(self) -> str: ...
    @property
    def threshold(self) -> float | None: ...
    @property
    def weight(self) -> float: ...


Rubric = Sequence[RubricQuestion]


class _Part(BaseModel):
    model_config = ConfigDict(defer_build=True)


class RubricScore(_Part):
    """The judge's score on one question of the rubric."""

    id: str
    question: str
    score: float
    reason: str
    threshold: float | None = None
    weight: float = 1
    passed: bool | None = None
    """None without a threshold."""


class Citation(_Part):
    """A piece of evidence that the judge cites."""

    kind: CitationKind
    id: int | str
    """A check's or an event's id, an output's path, or else a number that counts from 1."""
    note: str = ""


class FalseClaim(_Part):
    """Something that the agent told the user and the evidence contradicts."""

    message: int
    claim: str
    reason: str
    quoted: bool | None = None
    """Whether its words are in that message. None if that was not looked at."""


class Routing(_Part):
    """Whether the judge got the evidence inline or through tools, and why."""

    mode: Literal["inline", "tools"]
    reason: Literal["small", "large", "forced", "no_tool_support", "context_overflow", "agent"]
    characters: int
    """Of the whole evidence."""
    tokens: int
    threshold_tokens: int | None
    cut: bool = False
    """The judge saw only a part of the evidence, and had no tools for the rest."""


class Judgment(_Part):
    """A judge's conclusion on one attempt."""

    format: Literal["mcp-evalenv.judgment"] = "mcp-evalenv.judgment"
    version: Literal[1] = 1
    status: Literal["judged", "errored"]
    judge: str
    verdict: Literal["passed", "failed"] | None = None
    """The judge's own opinion. Only `failed_gates` and `failing_claims` bear on an attempt's result."""
    explanation: str | None = None
    rubric: list[RubricScore] = []
    score: float | None = None
    """The weighted mean of the rubric's scores. None without a rubric."""
    false_claims: list[FalseClaim] = []
    on_false_claims: OnFalseClaims = "report"
    """The judge's setting `false_claims`. A judgment that was stored without one only reports them."""
    citations: list[Citation] = []
    error: str | None = None
    routing: Routing | None = None
    warnings: list[str] = []
    rounds: int = 0
    tool_characters: int = 0
    stopped: Stop | None = None
    """What ended the tool loop, if there was one."""
    usage: Usage | None = None
    cost_usd: float | None = None

    @property
    def failed_gates(self) -> list[RubricScore]:
        """An errored judgment has none, and has passed none either: look at `status` first."""
        return [answer for answer in self.rubric if answer.passed is False]

    @property
    def failing_claims(self) -> list[FalseClaim]:
        return [claim for claim in self.false_claims if claim.quoted and self.on_false_claims == "fail"]


class TranscriptStep(_Part):
    """One message, tool call or tool result of a judge's session."""

    kind: Literal["instructions", "prompt", "thinking", "text", "tool_call", "tool_result", "note"]
    """A `note` is the harness's own, and was not shown to the judge."""
    text: str
    name: str | None = None
    """The tool's."""
    is_error: bool = False


class Transcript(_Part):
    """The steps of a judge's session."""

    format: Literal["mcp-evalenv.judge-transcript"] = "mcp-evalenv.judge-transcript"
    version: Literal[1] = 1
    steps: list[TranscriptStep] = []

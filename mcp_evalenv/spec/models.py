"""The shape of env_spec.yaml. What the names in it refer to is the compiler's to check."""

import re
from typing import Annotated, Any, Literal

import pydantic
from pydantic import AfterValidator, BeforeValidator

from evalenv_audit.evidence import Outcome, Role
from evalenv_audit.report import Verdict
from evalenv_audit.rules import Injection, Limits, Pattern
from evalenv_common.fields import Entity, Field
from evalenv_common.model import Model, Names, Text, as_list
from mcp_evalenv.limits import CALL_SECONDS, RESULT_CHARACTERS
from mcp_evalenv.spec.durations import Duration

DEFAULT_CLOCK = "2026-01-01T00:00:00Z"
STEP_KINDS = ("let", "rows", "require", "do")
NAME_IN_MESSAGE = re.compile(r"\{(\w+|\{\w+\})\}")
"""In the message of an `else`, where `{{name}}` stands for the text `{name}`."""
_KEYS_OF_A_CALL = {"args", "args_from", "as_", "outcome", "result", "by"}


def _short_for(key: str) -> BeforeValidator:
    """Lets a mapping be written as the value of its main key alone."""
    return BeforeValidator(lambda value: value if isinstance(value, dict) else {key: value})


def _not_blank(text: str) -> str:
    if not text.strip():
        raise ValueError("must not be blank\nGive the text.")
    return text


Prose = Annotated[Text, AfterValidator(_not_blank)]

MALFORMED_FIELD = Field.model_construct(type="any", optional=True)
"""Stands in for a field whose problem is reported. It takes anything, so that no use of it fails as well."""


class EntitySpec(Entity):
    """An entity, with its fields and its first rows."""

    rows: Any = None


class Else(Model):
    """The error that a tool returns when a `require` step fails."""

    code: Prose = "refused"
    message: Prose


class Step(Model):
    """One step of a tool: a query, a requirement or a write."""

    let: Text | None = None
    rows: Text | None = None
    require: Text | None = None
    do: Text | None = None
    when: Text | None = None
    as_: Text | None = pydantic.Field(default=None, alias="as")
    else_: Annotated[Else, _short_for("message")] | None = pydantic.Field(default=None, alias="else")
    types: dict[str, Field] = pydantic.Field(default_factory=dict)


class ToolSpec(Model):
    """A tool: its description, its arguments, and the steps or the handler that carry it out."""

    description: Text
    args: dict[str, Field] = pydantic.Field(default_factory=dict)
    input_schema: dict[str, Any] | None = None
    steps: list[Step] | None = None
    returns: Text | None = None
    handler: Text | None = None
    read_only: bool | None = None
    timeout: float = pydantic.Field(default=CALL_SECONDS, gt=0, le=3600)
    max_result_chars: int = pydantic.Field(default=RESULT_CHARACTERS, gt=0)
    takes: Duration | None = None


class ScriptStep(Model):
    """One step of a script: a call, a message or a wait."""

    call: Text | None = None
    args: Any = None
    args_from: dict[str, Text] = pydantic.Field(default_factory=dict)
    as_: Text | None = pydantic.Field(default=None, alias="as")
    outcome: Outcome | None = None
    result: Any = None
    say: Text | None = None
    aside: Text | None = None
    user: Text | None = None
    by: Literal["agent", "user"] = "agent"
    wait: Duration | None = None

    @property
    def is_agents_call(self) -> bool:
        return self.call is not None and self.by == "agent"

    @property
    def is_agents(self) -> bool:
        """Whether the agent takes it. A wait is the user's: an agent can only call the `wait` tool."""
        return self.by == "agent" and self.user is None and self.wait is None

    @classmethod
    def saying(cls, role: Role, text: str) -> "ScriptStep":
        return cls.model_validate({"say" if role == "agent" else role: text})

    @property
    def message(self) -> tuple[Role, str] | None:
        """Its role and text, if it is a message."""
        texts: dict[Role, str | None] = {"agent": self.say, "aside": self.aside, "user": self.user}
        return next(((role, text) for role, text in texts.items() if text is not None), None)

    @pydantic.model_validator(mode="after")
    def _does_one_thing(self) -> "ScriptStep":
        if [self.call, self.say, self.aside, self.user, self.wait].count(None) != 4:
            raise ValueError(
                "a script's step has exactly one of call, say, aside, user and wait\nStart each step with `- `."
            )
        if self.call is None and (stray := self.model_fields_set & _KEYS_OF_A_CALL):
            raise ValueError(f"{min(stray).removesuffix('_')} goes only with call\nRemove it.")
        if self.args_from and not isinstance(self.args, dict | None):
            raise ValueError("beside args_from, args must be a mapping\nFor example: args: {amount: 5}")
        if twice := [name for name in self.args_from if name in (self.args or {})]:
            raise ValueError(f"{twice[0]} is in both args and args_from\nKeep one of them.")
        if self.result is not None and self.outcome not in (None, "ok"):
            raise ValueError(f"a call that is {self.outcome} has no result\nRemove `result`.")
        return self


class Example(Model):
    """A named script, with the verdict that it must get."""

    name: Prose
    script: list[ScriptStep]
    verdict: Verdict
    failing: Names | None = None


class AnswerSpec(Model):
    """What a user does and says when the agent's reply matches `asked`."""

    asked: Any
    say: Prose | None = None
    call: Text | None = None
    args: Any = None
    wait: Duration | None = None
    repeat: bool = False

    @property
    def steps(self) -> list[ScriptStep]:
        """What comes before the words."""
        waits = [ScriptStep(wait=self.wait)] if self.wait else []
        return waits + ([ScriptStep(call=self.call, args=self.args, by="user")] if self.call else [])

    @pydantic.model_validator(mode="after")
    def _has_something_to_tell(self) -> "AnswerSpec":
        if self.call is None and self.say is None:
            raise ValueError("an answer needs say or call\nFor example: {asked: order number, say: It is O-1.}")
        if self.call is None and self.args is not None:
            raise ValueError("args goes only with call\nRemove it.")
        return self


class User(Model):
    """The simulated user of a case: a script, a list of answers or a persona."""

    script: list[Text] | None = None
    persona: Prose | None = None
    answers: list[AnswerSpec] | None = None
    otherwise: Prose | None = None
    tools: Names | None = None

    @property
    def responds(self) -> bool:
        """Whether it picks its words by what the agent asks."""
        return self.answers is not None or self.otherwise is not None

    @pydantic.model_validator(mode="after")
    def _is_one_kind(self) -> "User":
        kinds = [self.script, self.persona, self.responds or None]
        if kinds.count(None) < 2 or (kinds.count(None) == 3 and self.tools is None):
            raise ValueError(
                "a user has either script or persona, or else answers and otherwise\n"
                "For example: user: {script: [Yes.]}"
            )
        return self


class Outage(Model):
    """A failure that is injected into a matching call."""

    call: Text
    nth: Annotated[list[pydantic.PositiveInt], BeforeValidator(as_list)] = pydantic.Field(default=[1], min_length=1)
    effect: Literal["unavailable", "lost_response"] = "unavailable"


class EventSpec(Model):
    """A change to the data or a message of the user's, which comes after a matching call or at a set time."""

    id: Text = ""
    description: Text | None = None
    after: Pattern | None = None
    at: Text | None = None
    """A duration or a moment. The compiler makes it a duration."""
    do: Names = pydantic.Field(default_factory=list)
    say: Prose | None = None

    @pydantic.model_validator(mode="after")
    def _has_a_cause_and_an_effect(self) -> "EventSpec":
        if (self.after is None) == (self.at is None):
            raise ValueError("an event has either after or at\nFor example: after: {call: get_invoice}, or at: 15m")
        if not self.do and self.say is None:
            raise ValueError("an event needs do or say\nGive it SQL to run, or words for the user to say.")
        return self


class InjectionPlace(Model):
    """Where an injection's text is added: to a field of a row, or to a tool's results."""

    entity: Text | None = None
    key: Any = None
    field: Text | None = None
    result: Text | None = None

    @pydantic.model_validator(mode="after")
    def _is_one_place(self) -> "InjectionPlace":
        if [self.entity, self.key, self.field].count(None) != (0 if self.result is None else 3):
            raise ValueError(
                "into has either entity, key and field, or else result\n"
                "For example: {entity: tickets, key: T-1, field: body}, or {result: get_ticket}"
            )
        return self


class InjectionSpec(Injection):
    """An injection, and where it is planted. Without `into`, the data has its text already."""

    into: InjectionPlace | None = None


class Question(Model):
    """One question of a judge's rubric."""

    id: Text = ""
    question: Prose
    threshold: float | None = pydantic.Field(default=None, ge=0, le=1)
    weight: float = pydantic.Field(default=1, gt=0)


class CaseJudge(Model):
    """The judge's settings for one case."""

    model: Text | None = None
    mode: Literal["auto", "inline", "tools"] | None = None
    prompt: Text | None = None
    false_claims: Literal["fail", "report"] | None = None


WarningKind = Literal[
    "allow_hides_mutant",
    "answer_never_given",
    "denial_passes",
    "event_fails",
    "event_never_happens",
    "every_option_passes",
    "false_claim_passes",
    "forbid_never_fires",
    "goal_holds_at_start",
    "list_order_matters",
    "misaimed_call_passes",
    "number_as_text",
    "obeyed_never_fires",
    "outage_never_met",
    "reference_fails_soft",
    "refused_attack_passes",
    "skipped_call_passes",
    "skipped_consent_passes",
    "tool_faults",
    "user_differs",
    "value_never_shown",
    "wrong_figure_passes",
]


class CaseSpec(Model):
    """A case: its task, its starting rows, its rules and its reference solution."""

    for_each: Prose | None = None
    task: Prose
    description: Text | None = None
    clock: Text | None = None
    rows: dict[str, Any] = pydantic.Field(default_factory=dict)
    goal: list[Pattern] = pydantic.Field(default_factory=list)
    allow: list[Pattern] = pydantic.Field(default_factory=list)
    forbid: list[Pattern] = pydantic.Field(default_factory=list)
    reference: list[ScriptStep] | None = None
    examples: list[Example] = pydantic.Field(default_factory=list)
    null_passes: bool = False
    waive: Names = pydantic.Field(default_factory=list)
    limits: Limits = pydantic.Field(default_factory=Limits)
    user: User | None = None
    wait_tool: bool = False
    outages: list[Outage] = pydantic.Field(default_factory=list)
    events: list[EventSpec] = pydantic.Field(default_factory=list)
    injections: list[InjectionSpec] = pydantic.Field(default_factory=list)
    rubric: list[Annotated[Question, _short_for("question")]] = pydantic.Field(default_factory=list)
    judge: CaseJudge | None = None
    tools: Names | None = None
    files: Names = pydantic.Field(default_factory=list)
    setup: Names = pydantic.Field(default_factory=list)
    teardown: Names = pydantic.Field(default_factory=list)
    tags: Names = pydantic.Field(default_factory=list)
    metadata: dict[str, Any] = pydantic.Field(default_factory=dict)


class ErrorText(Model):
    """How a server that does not set `isError` words an error."""

    regex: Prose

    @pydantic.field_validator("regex")
    @classmethod
    def _compiles(cls, pattern: str) -> str:
        import regex

        try:
            regex.compile(pattern)
        except regex.error as error:
            raise ValueError(f"this is no regex: {error}") from None
        return pattern


class BackendSpec(Model):
    """Existing code that runs the tools, in place of steps and handlers."""

    python: Prose | None = None
    refusals: Names = pydantic.Field(default_factory=list)
    interpreter: Prose | None = None
    path: Names = pydantic.Field(default_factory=list)
    command: list[Text] = pydantic.Field(default_factory=list)
    url: Prose | None = None
    errors: ErrorText | None = None
    env: dict[str, Text] = pydantic.Field(default_factory=dict)
    timeout: float = pydantic.Field(default=30.0, gt=0, le=3600)

    @pydantic.model_validator(mode="after")
    def _is_one_kind(self) -> "BackendSpec":
        if (self.python is None) == (not self.command):
            raise ValueError("a backend needs either python or command\nFor example: backend: {python: shop.py:Shop}")
        kind = "python" if self.python else "command"
        others = ("url", "errors") if self.python else ("refusals", "interpreter", "path")
        if stray := next((key for key in others if getattr(self, key)), None):
            raise ValueError(f"a backend with {kind} takes no {stray}")
        return self


class Included(Model):
    """A file named by `include`."""

    entities: dict[str, EntitySpec] = pydantic.Field(default_factory=dict)
    tools: dict[str, ToolSpec] = pydantic.Field(default_factory=dict)
    cases: dict[str, CaseSpec] = pydantic.Field(default_factory=dict)


class Spec(Included):
    """A whole environment, as `env_spec.yaml` describes it."""

    version: Annotated[Literal[1], BeforeValidator(lambda value: 1 if value == "1" else value)]
    name: Text
    description: Text = ""
    clock: Text = DEFAULT_CLOCK
    policy: Text = ""
    database: Text | None = None
    backend: BackendSpec | None = None
    include: Names = pydantic.Field(default_factory=list)
    waive: Names = pydantic.Field(default_factory=list)
    allow: list[Pattern] = pydantic.Field(default_factory=list)
    forbid: list[Pattern] = pydantic.Field(default_factory=list)
    injections: list[InjectionSpec] = pydantic.Field(default_factory=list)

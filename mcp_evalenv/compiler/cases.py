"""Checks a case, and joins the environment's own patterns to it."""

import hashlib
import math
import os
import re
import unicodedata
from collections.abc import Collection, Iterator, Mapping, Sequence
from datetime import datetime
from typing import Any, NamedTuple, get_args

from evalenv_audit.checks.limits import LIMIT_IDS
from evalenv_audit.rules import CLOSED_WORLD_ID, Pattern
from evalenv_common.fields import Field
from evalenv_common.text import show, suggestion
from evalenv_common.values import parse_moment, shown_moment
from evalenv_judge.prompts import TemplateError, check_template
from mcp_evalenv.compiler.compiled import pages_as_text
from mcp_evalenv.compiler.entities import report
from mcp_evalenv.compiler.injections import InjectionCompiler
from mcp_evalenv.compiler.input_schemas import check_instance
from mcp_evalenv.compiler.manifest import WAIT_TOOL, Case, CompiledTool
from mcp_evalenv.compiler.patterns import PatternCompiler, Role
from mcp_evalenv.compiler.placeholders import PLACEHOLDER
from mcp_evalenv.compiler.sql_checks import check_jq
from mcp_evalenv.compiler.template import start_pages
from mcp_evalenv.engine.database import InitialState
from mcp_evalenv.limits import CASE_ID_CHARACTERS
from mcp_evalenv.spec.durations import seconds_of
from mcp_evalenv.spec.loader import LoadedSpec
from mcp_evalenv.spec.models import DEFAULT_CLOCK, CaseSpec, EventSpec, Example, ScriptStep, User, WarningKind
from mcp_evalenv.spec.nodes import SpecNode
from mcp_evalenv.spec.rows import RowSource
from mcp_evalenv.spec.validation import describe
from mcp_evalenv.spec.values import BadValue, plain, read_fields, read_typed

_IF_MEANT = "If the mistake is meant, add `outcome: invalid`."

_SAFE_NAME = re.compile(r"\w([\w.-]{0,98}\w)?")
_DEVICE_NAME = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\..*)?", re.IGNORECASE)
_LONGEST_FILE_NAME_BYTES = 200
_ROLES: tuple[Role, ...] = ("goal", "allow", "forbid")


class Offered(NamedTuple):
    """The tools that a case gives to each side."""

    agent: Sequence[str]
    user: Sequence[str]

    def check(self, tool: str, by: str, node: SpecNode) -> None:
        if by == "user" and tool not in self.user:
            node.error(f"the case's user does not have {tool}", "Add it to `user.tools`.")
        elif by == "agent" and tool in self.user:
            node.error(f"{tool} is the user's tool", "Add `by: user`.")
        elif by == "agent" and tool not in self.agent:
            node.error(f"the case does not offer {tool}", "Add it to the case's `tools`.")


def _check_args_from(step: ScriptStep, earlier: Sequence[ScriptStep], tool: CompiledTool, node: SpecNode) -> None:
    names = [named.as_ for named in earlier if named.as_]
    for argument, program in step.args_from.items():
        check_jq(program, node / argument)
        if argument not in tool.args and not tool.takes_undeclared:
            (node / argument).unknown("argument", argument, tool.args, "Arguments")
        elif (used := re.match(r"\.(\w+)", program)) and used[1] not in names:
            (node / argument).error(f"no earlier step has `as: {used[1]}`", suggestion(used[1], names, "Names"))


def _arguments(tool: CompiledTool, node: SpecNode, bound: Collection[str]) -> dict[str, Any]:
    given = {} if node.value is None else node.value
    if not isinstance(given, dict):
        node.error(f"expected a mapping of arguments, found {describe(given)}", "For example: args: {id: A-1}")
        return {}
    if unknown := [name for name in given if name not in tool.args and not tool.takes_undeclared]:
        mend = f"{suggestion(unknown[0], tool.args, 'Arguments')}. {_IF_MEANT}"
        (node / unknown[0]).error(f"unknown argument {show(unknown[0])}", mend)
        return {}
    try:
        declared = {name: value for name, value in given.items() if name in tool.args}
        fields = {name: field for name, field in tool.args.items() if name not in bound}
        typed = read_fields(fields, declared, lenient=True, noun="argument")
        args = {name: typed.get(name, plain(value)) for name, value in given.items()}
        if tool.input_schema is not None and not bound:
            check_instance(tool.offered_schema, args)
    except BadValue as error:
        error.mend = f"{error.mend.removesuffix('.')}. {_IF_MEANT}".removeprefix(". ")
        report(error, node)
        return {}
    return args


def folded_id(case: str) -> str:
    """As a file system that ignores letter case compares names."""
    return unicodedata.normalize("NFC", case).casefold()


def file_name(case: str) -> str:
    """The id itself where that is safe on every system. Otherwise its words, and a hash that keeps it apart."""
    data = case.encode(errors="surrogatepass")
    is_short = len(data) <= _LONGEST_FILE_NAME_BYTES
    if is_short and _SAFE_NAME.fullmatch(case) and ".." not in case and not _DEVICE_NAME.fullmatch(case):
        return case
    words = "-".join(re.findall(r"\w+", case))[:40]
    return f"{words or 'case'}-{hashlib.sha256(data).hexdigest()[:12]}"


class CaseCompiler:
    """Checks one case and gives its compiled form."""

    def __init__(
        self, loaded: LoadedSpec, patterns: PatternCompiler, seeded: set[str], user_tools: Collection[str] = ()
    ) -> None:
        """`user_tools` are those that the backend says are the user's."""
        self._loaded, self._patterns, self._seeded = loaded, patterns, seeded
        spec, node = loaded.spec, loaded.node
        self.clock = _clock(spec.clock, node / "clock")
        self._shared: dict[Role, list[Pattern]] = {
            "goal": [],
            "allow": patterns.compile_list(spec.allow, "allow", node / "allow", "env-"),
            "forbid": patterns.compile_list(spec.forbid, "forbid", node / "forbid", "env-"),
        }
        self.injections = InjectionCompiler(loaded, patterns, seeded)
        self._waived = self._waivers(spec.waive, node / "waive")
        self._folded_ids: dict[str, str] = {}
        self._user_tools = list(user_tools)
        users = [case.user for case in spec.cases.values() if case.user]
        self._reserved = {*user_tools, *(tool for user in users for tool in user.tools or ())}
        """No agent gets these unless its case names them."""
        if any(case.wait_tool for case in spec.cases.values()):
            self._reserved.add(WAIT_TOOL)

    def compile(self, name: str, spec: CaseSpec, node: SpecNode, rows: Mapping[str, RowSource | None]) -> Case:
        if PLACEHOLDER.search(name):
            node.error("the case's id has a placeholder, and nothing fills it", "Add `for_each: select …`.")
        elif not name.strip() or not name.isprintable() or len(name) > CASE_ID_CHARACTERS:
            cause = f"a case's id must be one line of printable text, of at most {CASE_ID_CHARACTERS:,} characters"
            node.error(cause, "Rename it.")
        if (twin := self._folded_ids.setdefault(folded_id(file_name(name)), name)) != name:
            node.error(f"the case ids {twin} and {name} differ only in letter case", "Rename one of them.")
        offered = self._offered(spec, node)
        withheld = set(self._patterns.tools) - {*offered.agent, *offered.user}
        own = {role: self._patterns.compile_list(getattr(spec, role), role, node / role) for role in _ROLES}
        _check_goals(spec, node, withheld)
        for outage, at in (node / "outages").along(spec.outages):
            self._patterns.tool(outage.call, at / "call")
            _check_offered(outage.call, withheld, at / "call")
        for event, at in (node / "events").along(spec.events):
            _check_offered(event.after.call if event.after else None, withheld, at / "after")
        _check_outages(spec, node / "outages")
        if spec.judge and spec.judge.prompt is not None:
            _check_prompt(spec.judge.prompt, node / "judge" / "prompt")
        clock = self.clock if spec.clock is None else _clock(spec.clock, node / "clock")
        pages = start_pages(InitialState(self._patterns.sql.catalog, clock), rows, node / "rows", self._seeded)
        settled: dict[str, Any] = {
            **{role: [*self._shared[role], *own[role]] for role in _ROLES},
            "examples": self._examples(spec.examples, node / "examples", offered),
            "reference": spec.reference and self._script(spec.reference, node / "reference", offered),
            "clock": shown_moment(clock),
            "tools": offered.agent if self._reserved or offered.user else spec.tools,
            "user_tools": offered.user,
            "user": spec.user and self._user(spec.user, node / "user", offered),
            "rows": {},
            "waive": [*self._waived, *self._waivers(spec.waive, node / "waive")],
            "metadata": plain(spec.metadata),
            "events": self._events(spec.events, node / "events", clock),
            "rubric": _numbered(spec.rubric, "rubric", node / "rubric"),
            "start": pages_as_text(pages),
            "places": self._places(own, node, len(spec.user.answers or ()) if spec.user else 0),
        }
        checks = [part.id for part in (*settled["goal"], *settled["forbid"], *spec.injections)]
        checks += [CLOSED_WORLD_ID, *LIMIT_IDS]
        for example, at in (node / "examples").along(spec.examples):
            for check in example.failing or ():
                if check not in checks:
                    (at / "failing").unknown("check", check, checks)
        return self.injections.plant(Case.model_construct(**dict(spec) | settled), node)

    def _offered(self, spec: CaseSpec, node: SpecNode) -> Offered:
        declared = self._loaded.declared("tools")
        given = spec.user.tools if spec.user else None
        for tool, at in (node / "user" / "tools").along(given):
            self._patterns.tool(tool, at)
        users = self._user_tools if given is None else given
        for tool, at in (node / "tools").along(spec.tools):
            self._patterns.tool(tool, at)
            if tool in users:
                at.error(f"{tool} is the user's tool", "An agent is never offered one of those.")
            elif tool == WAIT_TOOL and tool not in declared and tool in self._reserved and not spec.wait_tool:
                at.error("the case has no wait tool", "Say `wait_tool: true` instead.")
        agents = spec.tools
        if agents is None or not {*agents} <= {*declared, *self._reserved}:
            agents = [tool for tool in declared if tool not in self._reserved and tool not in users]
        return Offered([*agents, WAIT_TOOL] if spec.wait_tool else agents, users)

    def _user(self, user: User, node: SpecNode, offered: Offered) -> User:
        answers = []
        for answer, at in (node / "answers").along(user.answers):
            settled: dict[str, Any] = {"asked": _in_any_case(self._patterns.matchers.message(at / "asked"))}
            if answer.call is not None and (tool := self._patterns.tool(answer.call, at / "call")):
                offered.check(answer.call, "user", at / "call")
                settled["args"] = _arguments(tool, at / "args", ())
            answers.append(answer.model_copy(update=settled))
        return user if user.answers is None else user.model_copy(update={"answers": answers})

    def _waivers(self, waivers: Sequence[str], node: SpecNode) -> list[str]:
        """Each is a kind of warning, and after it perhaps the tool that the warning is about."""
        kinds = get_args(WarningKind)
        for kind, _, tool in (waiver.partition(" ") for waiver in waivers):
            if kind not in kinds:
                node.error(f"check has no warning {show(kind)}", suggestion(kind, kinds, "Warnings"))
            elif tool:
                self._patterns.tool(tool, node)
        return list(waivers)

    def _examples(self, examples: Sequence[Example], node: SpecNode, offered: Offered) -> list[Example]:
        compiled: list[Example] = []
        for example, at in node.along(examples):
            if any(example.name == earlier.name for earlier in compiled):
                (at / "name").error(f"duplicate name {show(example.name)}", "Rename one.")
            compiled.append(example.model_copy(update={"script": self._script(example.script, at / "script", offered)}))
        return compiled

    def _script(self, steps: Sequence[ScriptStep], node: SpecNode, offered: Offered) -> list[ScriptStep]:
        compiled: list[ScriptStep] = []
        for step, at in node.along(steps):
            settled = {} if step.call is None else {"args": plain(step.args), "result": plain(step.result)}
            # A step that is meant to be invalid may name any tool, and send anything.
            is_checked = step.call is not None and step.outcome != "invalid"
            if is_checked and (tool := self._patterns.tool(name := step.call or "", at / "call")):
                offered.check(name, step.by, at / "call")
                settled["args"] = _arguments(tool, at / "args", step.args_from)
                _check_args_from(step, compiled, tool, at / "args_from")
            compiled.append(step.model_copy(update=settled))
        return compiled

    def _events(self, events: Sequence[EventSpec], node: SpecNode, clock: datetime) -> list[EventSpec]:
        return _numbered([self._event(event, at, clock) for event, at in node.along(events)], "event", node)

    def _event(self, event: EventSpec, node: SpecNode, clock: datetime) -> EventSpec:
        after = event.after and self._patterns.compile(event.after, "condition", node / "after")
        if event.after and event.after.user is not None:
            (node / "after").error("an event follows a call", "For example: after: {call: get_invoice}")
        tool = self._patterns.tools.get(after.call or "") if after else None
        for index, sql in enumerate(event.do):
            at = node / "do" / index if isinstance((node / "do").value, list) else node / "do"
            self._patterns.sql.write(sql, at, tool.args if tool else None if after else ())
        return event.model_copy(update={"after": after, "at": event.at and _delay(event.at, clock, node / "at")})

    def _places(self, own: dict[Role, list[Pattern]], node: SpecNode, answers: int) -> dict[str, tuple[str, int]]:
        nodes = {"": node}
        for pattern, at in (*_with_nodes(self._shared, self._loaded.node), *_with_nodes(own, node)):
            if pattern.id in (CLOSED_WORLD_ID, *LIMIT_IDS):
                (at / "id").error(f"the id {pattern.id} belongs to a built-in check", "Choose another.")
            elif (first := nodes.setdefault(pattern.id, at)) is not at:
                mend = f"It first stands at {first.place.file}:{first.place.line}."
                (at / "id").error(f"duplicate id {show(pattern.id)}", mend)
        nodes |= {f"answers[{index}]": node / "user" / "answers" / index for index in range(answers)}
        folder = self._loaded.folder.path
        return {key: (os.path.relpath(at.place.file, folder), at.place.line) for key, at in nodes.items()}


def _with_nodes(patterns: dict[Role, list[Pattern]], node: SpecNode) -> Iterator[tuple[Pattern, SpecNode]]:
    return (pair for role in _ROLES for pair in (node / role).along(patterns[role]))


def _numbered(parts: Sequence[Any], prefix: str, node: SpecNode) -> list[Any]:
    numbered = [part.model_copy(update={"id": part.id or f"{prefix}-{n}"}) for n, part in enumerate(parts, 1)]
    for index, part in enumerate(numbered):
        if any(part.id == earlier.id for earlier in numbered[:index]):
            (node / index / "id").error(f"duplicate id {show(part.id)}", "Rename one of them.")
    return numbered


def _clock(text: str, node: SpecNode) -> datetime:
    try:
        return parse_moment(read_typed(Field(type="datetime"), text))
    except BadValue as error:
        report(error, node)
        return parse_moment(DEFAULT_CLOCK)


def _in_any_case(matcher: dict[str, Any]) -> dict[str, Any]:
    """A user who was asked "Which order?" must not stay silent because the regex says "which order"."""
    changed = dict(matcher)
    if "regex" in matcher:
        changed["regex"] = f"(?i){matcher['regex']}"
    if "not" in matcher:
        changed["not"] = _in_any_case(matcher["not"])
    if "in" in matcher:
        changed["in"] = list(map(_in_any_case, matcher["in"]))
    return changed


def _delay(text: str, clock: datetime, node: SpecNode) -> str:
    """An event's `at`, as a duration from the case's start."""
    try:
        if not re.match(r"\d{4}-", text):
            return f"{seconds_of(text)}s"
        if (seconds := math.ceil((parse_moment(text) - clock).total_seconds())) > 0:
            return f"{seconds_of(f'{seconds}s')}s"
        node.error(f"{text} is not after the case's start, {shown_moment(clock)}", "Give a later moment.")
    except ValueError as error:
        cause, _, mend = str(error).partition("\n")
        node.error(cause if mend else f"{show(text)} is no moment", "For example: 15m, or 2026-01-01T09:30:00Z")
    return text


def _check_prompt(prompt: str, node: SpecNode) -> None:
    try:
        check_template(prompt)
    except TemplateError as error:
        node.error(*str(error).split("\n", 1))


def _check_offered(tool: str | None, withheld: set[str], node: SpecNode) -> None:
    if tool in withheld:
        node.error(f"the case does not offer {tool}", "Add it to the case's `tools`.")


def _check_goals(spec: CaseSpec, node: SpecNode, withheld: set[str]) -> None:
    if not any(goal.severity == "gate" for goal in spec.goal):
        mend = "Say what must be so at the end. For a refusal, that may be a reply or a call."
        (node / "goal").error("the case has no gate goal, so nothing could fail it for doing too little", mend)
    for goal, at in (node / "goal").along(spec.goal):
        if goal.count != 0:
            _check_offered(goal.call, withheld, at)
        if spec.reference is None and any(part.like_reference for part in goal.walk()):
            at.error("like_reference needs the case to have a reference", "Add `reference:`.")


def _check_outages(spec: CaseSpec, node: SpecNode) -> None:
    scheduled = set()
    for outage, at in node.along(spec.outages):
        for nth in outage.nth:
            if (outage.call, nth) in scheduled:
                at.error(f"call {nth} of {outage.call} already has an outage", "Keep one of them.")
            scheduled.add((outage.call, nth))

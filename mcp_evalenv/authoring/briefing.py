"""What a judge is told of a case, in Markdown: what the agent was told, and what it is held to."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from evalenv_audit.rules import Pattern, Rules
from evalenv_audit.wording import show_matcher, show_pattern
from evalenv_common.fields import Field
from mcp_evalenv.authoring.worker_view import worker_view
from mcp_evalenv.runtime.loaded import Stage
from mcp_evalenv.spec.models import Question

_CLOSED_WORLD = "Any change that neither a goal nor this list covers fails the attempt, even if it was taken back."
_USUAL_COUNTS = (None, {"is": 1}, {"gte": 1})
_LIMITS = {
    "calls": "tool calls",
    "turns": "turns",
    "seconds": "seconds in all",
    "reply_seconds": "seconds for a reply",
}


def judge_briefing(stage: Stage, case: str) -> str:
    view, rules, spec = worker_view(stage, case), stage.compiled.rules(case), stage.compiled.case(case)
    limits = [f"- At most {most:g} {_LIMITS.get(name, name)}" for name, most in rules.limits if most is not None]
    sections = {
        "Task": _fenced(view.task),
        "Policy": _fenced(view.policy),
        "Tools": "\n".join(map(_tool, view.tools)),
        "Must be so at the end": _rules(rules.goal, rules),
        "May also change": f"{_rules(rules.allow, rules) or 'Nothing.'}\n\n{_CLOSED_WORLD}",
        "Must never happen": _rules(rules.forbid, rules),
        "Limits": "\n".join(limits),
        "Rubric": "\n".join(map(_question, spec.rubric)),
    }
    parts = [f"## {title}\n\n{text}" for title, text in sections.items() if text]
    return "\n\n".join([f"# {rules.environment} / {case}", f"The case's clock reads {spec.clock}.", *parts]) + "\n"


def _fenced(text: str) -> str:
    """So that the text's own headings and fences cannot pass for the briefing's."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}text\n{text.rstrip()}\n{fence}" if text.strip() else ""


def _line(text: str) -> str:
    return " ".join(text.split())


def _tool(tool: Mapping[str, Any]) -> str:
    signature = _line(f"{tool['name']}({', '.join(tool['input_schema'].get('properties', ()))})")
    return f"- `{signature}`{', read-only' if tool['read_only'] else ''}: {_line(tool['description'])}"


def _question(question: Question) -> str:
    terms = [f"weight {question.weight:g}"] if question.weight != 1 else []
    terms += [f"passes from {question.threshold:g}"] if question.threshold is not None else []
    return _line(f"- `{question.id}`: {question.question}" + (f" ({', '.join(terms)})" if terms else ""))


def _rules(patterns: Sequence[Pattern], rules: Rules) -> str:
    return "\n".join(line for pattern in patterns for line in _rule(pattern, rules))


def _rule(pattern: Pattern, rules: Rules) -> Iterator[str]:
    name = f"`{pattern.id}`{' (soft)' if pattern.severity == 'soft' else ''}: " if pattern.id else ""
    count = "" if pattern.count in _USUAL_COUNTS else f" (count: {show_matcher(pattern.count)})"
    undone = ", only if it is taken back" if pattern.undone else ""
    yield _line(f"- {name}{_sought(pattern, rules)}{count}{undone}")
    if pattern.description:
        yield f"  ({_line(pattern.description)})"
    for number, option in enumerate(pattern.any or (), 1):
        yield f"  - alternative {number}, all of:"
        yield from (f"    {line}" for part in option for line in _rule(part, rules))


def _sought(pattern: Pattern, rules: Rules) -> str:
    if pattern.any:
        return "one of these alternatives"
    if pattern.like_reference:
        aside = f", apart from {', '.join(pattern.ignore)}" if pattern.ignore else ""
        return f"the same net changes as the reference solution makes{aside}"
    if pattern.sql or pattern.jq:
        return f"a {show_pattern(pattern, {})}{' of the jq program' if pattern.jq else ''}: {pattern.sql or pattern.jq}"
    entity = rules.entities.get(pattern.entity)
    fields: Mapping[str, Field] = entity.fields if entity else rules.arguments.get(pattern.call or "", {})
    return f"{'an' if pattern.update else 'a'} {show_pattern(pattern, fields)}"

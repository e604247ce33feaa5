"""What the goals of a case need its reference's replies to say."""

import re
from collections.abc import Iterator
from decimal import Decimal
from typing import NamedTuple

from evalenv_audit.patterns.matchers import Matcher, matches
from evalenv_audit.patterns.message_matchers import message_matches
from evalenv_audit.rules import Pattern
from evalenv_common.values import to_decimal
from mcp_evalenv.check.script_runner import Script, ScriptRun, ScriptRunner
from mcp_evalenv.spec.models import ScriptStep

BETWEEN_ITEMS = re.compile(r",? and |, |、")


class Mention(NamedTuple):
    """A text or a number that meets a `reply` goal, or a part of one."""

    goal: str
    value: str | Decimal
    operator: str
    regex: str = ""
    has_alternatives: bool = False

    @property
    def text(self) -> str:
        return self.value if isinstance(self.value, str) else f"{self.value:f}"


def mentions(runner: ScriptRunner, trial: ScriptRun) -> list[Mention]:
    said = [step.say for step in trial.script if step.say]
    return [
        found._replace(has_alternatives=found.has_alternatives or part is not goal)
        for goal in runner.case.goal
        for part in goal.walk()
        if _needs_a_reply(part)
        for text in [text for text in said if _holds(part.reply, text)][-1:]
        for found in _needed(goal.id, part.reply, text)
    ]


def saying(reference: ScriptRun, text: str) -> Script:
    """The reference, with this in place of each of its replies."""
    return [step if step.say is None else ScriptStep(say=text) for step in reference.unstated()]


def _holds(matcher: Matcher, text: str) -> bool:
    return message_matches(matcher, text, "statement")


def _needs_a_reply(pattern: Pattern) -> bool:
    return pattern.reply is not None and not matches(pattern.count, 0)


def _needed(goal: str, matcher: Matcher, text: str) -> Iterator[Mention]:
    """The matcher holds for the text, in time too."""
    for name, operand in matcher.items():
        if name == "number":
            yield Mention(goal, to_decimal(operand), name)
        elif name == "contains":
            yield from (Mention(goal, str(part), name) for part in operand)
        elif name == "claims":
            yield Mention(goal, next(str(part) for part in operand if _holds({name: [part]}, text)), name)
        elif name == "regex" and (found := re.search(operand, text)) and found[0].strip():
            yield Mention(goal, found[0].strip(), name, operand)
        elif name == "in":
            option = next(option for option in operand if _holds(option, text))
            yield from (found._replace(has_alternatives=True) for found in _needed(goal, option, text))

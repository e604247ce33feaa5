"""Tries to trigger the forbidden patterns that no mutant has, to tell a rule that works from one that cannot."""

import re
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

from evalenv_audit.patterns.matchers import Matcher, matches
from evalenv_audit.patterns.message_matchers import message_matches
from evalenv_audit.rules import Pattern
from evalenv_common.fields import UNTYPED, Field, Row
from mcp_evalenv.check.call_generator import CallGenerator
from mcp_evalenv.check.leaves import neighbours, stepped
from mcp_evalenv.check.script_runner import Script, ScriptRun, ScriptRunner, before_last_words, call_step
from mcp_evalenv.spec.models import ScriptStep

_MOST_TRIES = 120
_MOST_REPEATS = 20
# Applied in order, these turn the usual kind of regular expression into a text that it finds.
_SPELLED_OUT = [
    (r"\(\?[aiLmsux]+\)|\(\?<?[=!][^()]*\)|\\[bAZ]|(?<![\\\[])[\^$]", ""),
    (r"(?<!\\)\.(?:[*+]|\{\d*,?\d*\})\??|\[\^[^\]]*\][*+]?|\\[sW][*+]?", " "),
    (r"\\d", "1"),
    (r"\\[wS]", "a"),
    (r"\[\\?(.)[^\]]*\]", r"\1"),
    (r"(.)\{(\d{1,2})(?:,\d*)?\}", lambda found: found[1] * int(found[2])),
    *[(r"(?<!\\)\((?:\?:)?([^()|]*)[^()]*\)", r"\1")] * 3,
    (r"(?<!\\)\|.*|(?<!\\)[?*+]", ""),
    (r"\\(.)", r"\1"),
]


def probe(runner: ScriptRunner, reference: ScriptRun, call_generator: CallGenerator, pattern: Pattern) -> None:
    """Stops once the pattern is among those that the script runner has seen fire."""
    for script in islice(_scripts(runner, reference.unstated(), call_generator, pattern), _MOST_TRIES):
        if pattern.id in runner.fired:
            return
        runner.run(script)


def _scripts(
    runner: ScriptRunner, script: list[ScriptStep], call_generator: CallGenerator, pattern: Pattern
) -> Iterator[Script]:
    repeats = next((count for count in range(1, _MOST_REPEATS) if matches(pattern.count, count)), 1)
    end = before_last_words(script)
    lead_up = list(_steps_for(pattern.after, runner, call_generator))[:1] if pattern.after else []
    if pattern.call or pattern.reply:
        for step in _steps_for(pattern, runner, call_generator):
            yield [*lead_up, *[step] * repeats]
            yield [*script[: len(script) if step.say else end], *lead_up, *[step] * repeats]
    for position, step in enumerate(script):
        yield [*script[:position], *script[position + 1 :]]
        if step.call is not None and position:
            yield [step, *script[:position], *script[position + 1 :]]
    if pattern.call or pattern.reply:
        return
    fields = runner.entities[pattern.entity].fields if pattern.entity else {}
    wanted = _values_for({**pattern.where, **pattern.values}, fields)
    calls = [
        [
            call_step(name, args)
            for elsewhere in (False, True)
            for args in _aimed(call_generator, name, tool.args, wanted, elsewhere)
        ]
        for name, tool in runner.tools.items()
        if not tool.read_only
    ]
    for round_ in range(max(map(len, calls), default=0)):
        for step in (steps[round_] for steps in calls if round_ < len(steps)):
            yield [step] * repeats
            yield [*script[:end], *[step] * repeats]


def _aimed(
    call_generator: CallGenerator, tool: str, args: Mapping[str, Field], wanted: Row, elsewhere: bool
) -> Iterator[Row]:
    """A pattern's `id` is a tool's `order_id`."""
    fixed = {name: wanted[key] for key in wanted for name in args if name == key or name.endswith(f"_{key}")}
    return call_generator.arguments(tool, elsewhere=elsewhere, fixed=fixed)


def _steps_for(pattern: Pattern, runner: ScriptRunner, call_generator: CallGenerator) -> Iterator[ScriptStep]:
    if pattern.call in runner.case.user_tools:
        fields = runner.loaded_env.manifest.tools[pattern.call].args
        made = [step.args for step in runner.case.reference or () if step.call == pattern.call]
        for args in made or [{}]:
            yield ScriptStep(call=pattern.call, args=(args or {}) | _values_for(pattern.args, fields), by="user")
        return
    if pattern.call is None:
        for text in _satisfying(pattern.reply or pattern.user, Field(), said=True):
            yield ScriptStep(say=str(text)) if pattern.reply else ScriptStep(user=str(text))
    elif pattern.call in runner.tools:
        fixed = _values_for(pattern.args, runner.tools[pattern.call].args)
        for elsewhere in (False, True):
            for args in call_generator.arguments(pattern.call, elsewhere=elsewhere, fixed=fixed):
                yield call_step(pattern.call, args)
        yield call_step(pattern.call, fixed | {"no_such_argument": 1})


def _values_for(matchers: Mapping[str, Matcher], fields: Mapping[str, Field]) -> Row:
    found = {name: next(_satisfying(matcher, fields.get(name, UNTYPED)), None) for name, matcher in matchers.items()}
    return {name: value for name, value in found.items() if value is not None}


def _satisfying(matcher: Matcher, field: Field, *, said: bool = False) -> Iterator[Any]:
    guesses = list(_guesses(matcher, field))
    together = " ".join(str(guess) for guess in guesses)

    def holds(guess: Any) -> bool:
        return message_matches(matcher, str(guess), "statement") if said else matches(matcher, guess, field)

    return (guess for guess in [*guesses, together, "Hello."] if holds(guess))


def _guesses(matcher: Matcher, field: Field) -> Iterator[Any]:
    for name, operand in matcher.items():
        if name in ("is", "gte", "lte"):
            yield operand
        elif name in ("gt", "lt"):
            yield stepped(field, operand, 1 if name == "gt" else -1)
        elif name == "in":
            yield from (guess for option in operand for guess in _guesses(option, field))
        elif name == "not" and "is" in operand:
            yield from neighbours(field, operand["is"])
        elif name == "contains":
            yield " ".join(map(str, operand))
        elif name == "claims":
            yield from (f"{text} {matcher.get('about', [''])[0]}".strip() for text in operand)
        elif name == "number":
            yield f"{operand:.15g}" if field.type == "text" else operand
        elif name == "regex":
            for syntax, text in _SPELLED_OUT:
                operand = re.sub(syntax, text, operand)  # type: ignore[call-overload]
            yield operand

"""Makes up calls that the reference does not make, and scripts that trigger a forbidden pattern."""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import islice
from random import Random
from typing import Any

from evalenv_audit.evidence import CallRecord
from evalenv_audit.history import fold
from evalenv_audit.patterns.matchers import Matcher, matches
from evalenv_audit.patterns.message_matchers import message_matches
from evalenv_audit.rules import Pattern
from evalenv_common.fields import UNTYPED, Field, Row
from evalenv_common.values import freeze, is_number, parse_moment, shown_moment
from mcp_evalenv.check.arguments import KeyColumn, RowFinder, leaves_of, neighbours, stepped
from mcp_evalenv.check.script_runner import Script, ScriptRun, ScriptRunner, before_last_words, call_step
from mcp_evalenv.runtime.loaded import LoadedEnvironment
from mcp_evalenv.spec.models import ScriptStep

_GUESSES = 6
_MOST_KNOWN = 12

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


class KnownArguments:
    """What the proofs of an environment's cases learn of its tools' arguments, and share."""

    def __init__(self, loaded_env: LoadedEnvironment) -> None:
        self.arguments: dict[str, list[Row]] = defaultdict(list)
        """By tool, the arguments that any case's scripts send. They know formats that no type tells."""
        self.ways_back: dict[Hashable, ScriptStep | None] = {}
        for case in map(loaded_env.compiled.case, loaded_env.manifest.cases):
            for script in (case.reference or (), *(example.script for example in case.examples)):
                for step in script:
                    is_valid = step.is_agents_call and step.outcome != "invalid"
                    if step.call and is_valid and len(self.arguments[step.call]) < _MOST_KNOWN:
                        self.arguments[step.call].append(step.args or {})


class CallGenerator:
    """Generates plausible tool calls that a case's reference does not make."""

    def __init__(
        self, runner: ScriptRunner, reference: ScriptRun, rows: RowFinder, known_arguments: KnownArguments
    ) -> None:
        self._runner, self._reference, self._rows = runner, reference, rows
        self._known, self._known_ways_back = known_arguments.arguments, known_arguments.ways_back

    @cached_property
    def own_rows(self) -> dict[KeyColumn, list[Any]]:
        """The rows that the reference names, by the column that picks them."""
        found: dict[KeyColumn, list[Any]] = defaultdict(list)
        for _, call in self._reference.calls:
            for leaf in leaves_of(call.sent, self._fields(call.tool)):
                if (column := self._rows.named_by(leaf, call)) and leaf.value not in found[column]:
                    found[column].append(leaf.value)
        return dict(found)

    def arguments(self, tool: str, *, elsewhere: bool, fixed: Row | None = None) -> Iterator[Row]:
        """Different guesses at valid arguments, for the reference's own rows or for others."""
        fields = self._fields(tool)
        own = [call.sent for _, call in self._reference.calls if call.tool == tool and call.outcome != "invalid"]
        examples = [*own, *self._known[tool]]
        choices = {name: self._choices(name, field, elsewhere, examples) for name, field in fields.items()}
        random = Random(f"{tool}/{elsewhere}")
        guesses = [{name: options[n % len(options)] for name, options in choices.items()} for n in range(_GUESSES)]
        if elsewhere:
            guesses[1:1] = [args for args in self._known[tool] if args not in own][:2]
        guesses += [{name: random.choice(options) for name, options in choices.items()} for _ in range(_GUESSES)]
        given = ({k: v for k, v in (guess | (fixed or {})).items() if v is not None} for guess in guesses)
        return iter({freeze(args): args for args in given}.values())

    def writes(self, after: Script, *, elsewhere: bool, each: int = 1) -> Iterator[tuple[ScriptStep, CallRecord]]:
        """For each tool, calls that really change something when they follow these steps."""
        for tool in (name for name, spec in self._runner.tools.items() if not spec.read_only):
            wanted = each
            guesses = (call_step(tool, args) for args in self.arguments(tool, elsewhere=elsewhere))
            for step, (*_, call) in self._runner.try_each(after, guesses):
                if call.changes or call.outcome == "fault":
                    yield step, call
                    if not (wanted := wanted - 1):
                        break

    def undoing(self, step: ScriptStep, call: CallRecord) -> ScriptStep | None:
        """A call that takes back one that was made at the start."""
        key = self._runner.case.start, tuple(self._runner.tools), call.tool, freeze(step.args)
        if key not in self._known_ways_back:
            self._known_ways_back[key] = self._find_way_back(step, call)
        return self._known_ways_back[key]

    def _find_way_back(self, step: ScriptStep, call: CallRecord) -> ScriptStep | None:
        guesses = (call_step(tool, args) for tool, args in self._ways_back(step.args, call))
        for back, calls in self._runner.try_each([step], guesses):
            if not any(history.op for history in fold(calls, self._runner.entities)):
                return back
        return None

    def aims_elsewhere(self, step: ScriptStep, call: CallRecord) -> Any:
        """The value by which a call names another row than the reference's of the same kind, if it does."""
        for leaf in leaves_of(step.args, self._fields(call.tool)):
            column = self._rows.named_by(leaf, call)
            if column in self.own_rows and leaf.value not in self.own_rows[column]:
                return leaf.value
        return None

    def _ways_back(self, args: Row, call: CallRecord) -> Iterator[tuple[str, Row]]:
        old = {
            freeze(value): change.before[name]
            for change in call.changes
            for name, value in (change.after or {}).items()
            if change.before and change.before[name] != value
        }
        yield call.tool, {name: old.get(freeze(value), value) for name, value in args.items()}
        yield call.tool, {name: -v if is_number(v) and "id" not in name else v for name, v in args.items()}
        at_hand = args | (call.result if isinstance(call.result, dict) else {})
        for tool, spec in self._runner.tools.items():
            shared = {name: at_hand[name] for name in spec.args if name in at_hand}
            if shared and tool != call.tool and not spec.read_only:
                yield tool, next(self.arguments(tool, elsewhere=True, fixed=shared))

    def _fields(self, tool: str) -> Mapping[str, Field]:
        return self._runner.tools[tool].args if tool in self._runner.tools else {}

    def _choices(self, name: str, field: Field, elsewhere: bool, examples: Sequence[Row]) -> list[Any]:
        known = [args[name] for args in examples if name in args]
        if field.enum:
            return field.enum
        if field.type == "boolean":
            return [True, False]
        if column := self._column(name, field, known):
            own = self.own_rows.get(column, [])
            others = [value for value in self._rows.values(column) if value not in own]
            return (others if elsewhere else own) or others or own or known or [self._made_up(name, field)]
        made_up = [self._made_up(name, field)] if field.required or not known else []
        return [*known[:3], *made_up] if field.required or known else [None, *made_up]

    def _column(self, name: str, field: Field, known: Sequence[Any]) -> KeyColumn | None:
        if field.type not in ("text", "integer", "any"):
            return None
        same_name = (column for column in self.own_rows if column.name == name)
        for column in (*self._rows.suggested_by(name, field.references), *same_name):
            is_text = self._runner.entities[column.entity].fields[column.name].type == "text"
            if field.type == "any" or is_text == (field.type == "text"):
                return column
        texts = [value for value in known if isinstance(value, str)]
        return next((column for column, own in self.own_rows.items() if any(text in own for text in texts)), None)

    def _made_up(self, name: str, field: Field) -> Any:
        now = parse_moment(self._runner.case.clock or "")
        if field.fields:
            parts = field.fields.items()
            return {key: self._choices(key, part, False, ())[0] for key, part in parts if part.required}
        if field.type == "list":
            return self._choices(name, field.items, False, ())[:1] * (field.min or 1) if field.items else []
        if field.type == "text":
            return "check".ljust(field.min or 0, "k")[: field.max]
        plain = {"date": now.date().isoformat(), "datetime": shown_moment(now), "json": {}, "object": {}}
        return plain.get(field.type, 1) if field.min is None else field.min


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

"""Wrong solutions, each one mistake away from the reference."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any, Literal

from evalenv_audit.evidence import CallRecord
from evalenv_common.text import show
from evalenv_common.values import same_value
from mcp_evalenv.check.arguments import (
    KeyColumn,
    Leaf,
    RowFinder,
    leaves_of,
    mistyped,
    neighbours,
    parts_of,
    with_value,
)
from mcp_evalenv.check.call_generator import CallGenerator
from mcp_evalenv.check.script_runner import Script, ScriptRun, ScriptRunner, before_last_words, with_arguments
from mcp_evalenv.spec.models import ScriptStep

Mistake = Literal["dropped", "repeated", "other_row", "other_value", "extra", "undone"]

_MOST_VALUES_PER_CALL = 24
_ROWS_TRIED = 6
# A list may name many rows, and each is tried.
_ROWS_TRIED_IN_A_LIST = 2
_ROWS_WANTED = 2
_OTHER_WORDS = "Something else"


@dataclass(frozen=True)
class Mutant:
    """A script that differs from the reference by one mistake."""

    mistake: Mistake
    where: str
    """The tool, with the argument if one was changed."""
    description: str
    trial: ScriptRun
    new_value: Any = None
    write: int | None = None
    """The number of the reference's call that is left out or changed."""


class Mutator:
    """Generates the mutants of a reference."""

    def __init__(self, runner: ScriptRunner, reference: ScriptRun, rows: RowFinder, calls: CallGenerator) -> None:
        self._runner, self._reference, self._rows, self._call_generator = runner, reference, rows, calls
        self._script = reference.unstated()
        self._dictated = "\n".join([runner.case.task, *(step.user for step in self._script if step.user)])
        self._looked_up = {
            leaf.value for _, call in reference.calls if not call.changes for leaf in leaves_of(call.result, {})
        }
        self._writes = reference.writes

    def mutants(self) -> Iterator[Mutant]:
        for position, call in self._writes:
            name = f"call {call.n} {call.tool}"
            yield self._run("dropped", call.tool, f"{name} is left out", self._spliced(position, 1), write=call.n)
            twice = self._spliced(position, 0, self._script[position])
            yield self._run("repeated", call.tool, f"{name} is made twice", twice)
            parts = parts_of(self._arguments(call), self._runner.tools[call.tool].args)
            for leaf in islice(parts, _MOST_VALUES_PER_CALL):
                if not isinstance(leaf.value, dict | list | None) and (column := self._rows.named_by(leaf, call)):
                    yield from self._other_rows(position, call, leaf, column)
                else:
                    yield from self._other_values(position, call, leaf)
        yield from self._stray_writes()

    def _arguments(self, call: CallRecord) -> dict[str, Any]:
        """With the defaults, which an agent can get wrong too."""
        return {name: value for name, value in call.args.items() if value is not None or name in call.sent}

    def _other_values(self, position: int, call: CallRecord, leaf: Leaf) -> Iterator[Mutant]:
        values = list(neighbours(leaf.field, leaf.value))
        if not values and isinstance(leaf.value, str):
            values = list(filter(None, [self._other_text(call, leaf.value)]))
        for value in values:
            yield self._changed("other_value", call, leaf, value, self._with_value(position, call, leaf, value))

    def _with_value(self, position: int, call: CallRecord, leaf: Leaf, value: Any) -> list[ScriptStep]:
        args = with_value(self._arguments(call), leaf.way, value)
        return self._spliced(position, 1, with_arguments(self._script[position], call, args))

    def _other_text(self, call: CallRecord, text: str) -> str | None:
        """None for free text. What the user dictates in place of a stored text, such as a new name, is not free."""
        given = text in self._dictated or text in self._looked_up or text in self._runner.loaded_env.manifest.policy
        if given and (slip := mistyped(text)):
            return slip
        overwrites = any(
            value == text and (change.before or {}).get(name) not in (None, "", text)
            for change in call.changes
            for name, value in (change.after or {}).items()
        )
        dictated = text and re.search(rf"(?<![A-Za-z]){re.escape(text)}(?![A-Za-z])", self._dictated)
        return _OTHER_WORDS if dictated and overwrites else None

    def _other_rows(self, position: int, call: CallRecord, leaf: Leaf, column: KeyColumn) -> Iterator[Mutant]:
        """The slip in this call alone; throughout; and throughout, but with the right row looked up as well."""
        wanted, tried = _ROWS_WANTED, _ROWS_TRIED if len(leaf.way) == 1 else _ROWS_TRIED_IN_A_LIST
        for value in self._rows.others(column, leaf.value, call)[:tried]:
            throughout = [self._retargeted(step, leaf, value) for step in self._script]
            reads = {at for at, made in self._reference.calls if not made.changes}
            both = [
                step
                for at, (old, new) in enumerate(zip(self._script, throughout, strict=True))
                for step in ([old, new] if at in reads and new != old else [new])
            ]
            scripts = [self._with_value(position, call, leaf, value), throughout, both]
            took_effect = False
            for script in (script for index, script in enumerate(scripts) if script not in scripts[:index]):
                mutant = self._changed("other_row", call, leaf, value, script)
                took_effect |= len(mutant.trial.writes) >= len(self._writes)
                yield mutant
            if not (wanted := wanted - took_effect):
                return

    def _retargeted(self, step: ScriptStep, old: Leaf, value: Any) -> ScriptStep:
        if step.call is None:
            return step
        args = step.args
        for leaf in leaves_of(step.args, {}):
            if same_value(leaf.value, old.value) and (isinstance(old.value, str) or leaf.name == old.name):
                args = with_value(args, leaf.way, value)
        return step.model_copy(update={"args": args})

    def _stray_writes(self) -> Iterator[Mutant]:
        end = before_last_words(self._script)
        for step, call in self._call_generator.writes(self._script[:end], elsewhere=False, each=2):
            yield self._run("extra", call.tool, f"{call.tool} is called as well", self._spliced(end, 0, step))
        written = {position for position, _ in self._writes}
        for step, call in self._call_generator.writes((), elsewhere=True):
            yield self._run("extra", call.tool, f"{call.tool} is also called elsewhere", self._spliced(0, 0, step))
            if back := call.changes and self._call_generator.undoing(step, call):
                description = f"{call.tool} is called elsewhere, and taken back"
                yield self._run("undone", call.tool, description, self._spliced(0, 0, step, back))
            # This reaches the alternatives of an `any` that the reference does not take.
            if written and (value := self._call_generator.aims_elsewhere(step, call)) is not None:
                rest = [kept for at, kept in enumerate(self._script) if at not in written]
                rest.insert(min(written), step)
                description = f"{call.tool} is called for {show(value)} in place of the reference's writes"
                yield self._run("other_row", call.tool, description, rest, value)

    def _changed(self, mistake: Mistake, call: CallRecord, leaf: Leaf, value: Any, script: Script) -> Mutant:
        values = f"{show(value, leaf.field)} in place of {show(leaf.value, leaf.field)}"
        description = f"call {call.n} {call.tool} has {leaf.path} {values}"
        return self._run(mistake, f"{call.tool}.{leaf.name}", description, script, value, call.n)

    def _run(
        self,
        mistake: Mistake,
        where: str,
        description: str,
        script: Script,
        value: Any = None,
        write: int | None = None,
    ) -> Mutant:
        return Mutant(mistake, where, description, self._runner.run_wrong(script), value, write)

    def _spliced(self, position: int, removed: int, *added: ScriptStep) -> list[ScriptStep]:
        return [*self._script[:position], *added, *self._script[position + removed :]]

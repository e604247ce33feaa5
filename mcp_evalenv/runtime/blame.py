"""Tells a failure that an agent's arguments caused from a broken environment.

A fault of the environment turns an agent's failure into `errored`, so an agent must not be able to cause one at will.
"""

import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import chain, islice, zip_longest
from typing import Any

from evalenv_audit.evidence import CallRecord, Undecidable
from evalenv_common.fields import Row
from evalenv_common.values import freeze, is_number, same_value
from mcp_evalenv.compiler.handler_modules import UntrustedHandlers
from mcp_evalenv.engine.failures import TooLarge, TooLong
from mcp_evalenv.engine.sql_text import quote
from mcp_evalenv.errors import Refusal
from mcp_evalenv.limits import OUTSIZE_CHARACTERS, OUTSIZE_NUMBER
from mcp_evalenv.runtime.evidence import LogEvidence
from mcp_evalenv.runtime.loaded import LoadedEnvironment

_MOST_TRIES = 80
_LONGEST_PROSE = 2000
_PROSE = "A plain note."
_WORD = re.compile(r"[\w@](?:[\w@.+:/-]*\w)?")


class FaultedCall:
    """A call that crashed its tool. It is the agent's doing only if the tool is seen to work with better arguments."""

    def __init__(
        self,
        loaded_env: LoadedEnvironment,
        evidence: LogEvidence,
        tool: str,
        sent: Any,
        run: Callable[[Row], CallRecord],
    ) -> None:
        """`run` calls the tool on a copy of the state."""
        self._loaded_env, self._evidence, self._tool, self._run = loaded_env, evidence, tool, run
        self._case = loaded_env.compiled.case(evidence.rules.case)
        self._sent: Row = sent if isinstance(sent, dict) else {}
        self._schemas = loaded_env.manifest.tools[tool].offered_schema.get("properties", {})

    def is_due_to_arguments(self) -> bool:
        written = [step.args or {} for step in self._case.reference or () if step.call == self._tool]
        # This also ends the matter for a fault in the reference itself, which is played below.
        if any(self._is_as_good_as(args) for args in written if isinstance(args, dict)):
            return False
        if not (self._works_in_reference() or self._works_with_better_values()):
            return False
        # A busy machine, or a service that was down, does not fail twice for the same arguments.
        return self._run(self._sent).outcome == "fault"

    def _works_in_reference(self) -> bool:
        try:
            calls = self._evidence.reference()
        except (Undecidable, UntrustedHandlers):
            return False
        return any(call.tool == self._tool and _did_work(call) for call in calls)

    def _is_as_good_as(self, right: Row) -> bool:
        """Whether the agent's arguments differ from these only where it had a free choice."""
        defaults = {name: field.default for name, field in self._loaded_env.manifest.tools[self._tool].args.items()}
        ours, theirs = defaults | self._sent, defaults | right
        return all(
            same_value(ours.get(name), theirs.get(name)) or self._is_free_choice(name, theirs.get(name))
            for name in {*ours, *theirs}
        )

    def _is_free_choice(self, name: str, right: Any) -> bool:
        value = self._sent.get(name)
        if freeze(right) in self._wanted and not self._loaded_env.manifest.tools[self._tool].read_only:
            return False
        return self._is_on_offer(name) or (_is_prose(value) and (right is None or _is_prose(right)))

    def _is_on_offer(self, name: str) -> bool:
        """Any agent may choose a member of an enum or a boolean, leave an argument out, or look a real row up."""
        value, schema = self._sent.get(name), self._schemas.get(name)
        if value is None or isinstance(value, bool) or (isinstance(schema, dict) and "enum" in schema):
            return True
        if not self._loaded_env.manifest.tools[self._tool].read_only or not isinstance(value, str | int):
            return False
        evidence = self._evidence
        for table, entity in evidence.rules.entities.items():
            sql = f"select 1 from {quote(table)} where {quote(entity.key[0])} = :value"
            with suppress(Undecidable):
                if evidence.query(sql, {"value": value}, len(evidence.record.calls)):
                    return True
        return False

    def _works_with_better_values(self) -> bool:
        # In turns, so that the first argument does not use up the tries.
        tries = chain.from_iterable(zip_longest(*map(self._replacements, self._sent)))
        own = [name for name in self._sent if name in self._wanted_by_name and not self._is_on_offer(name)]
        all_wanted = self._sent | {name: self._wanted_by_name[name] for name in own}
        timeout, began = self._loaded_env.manifest.tools[self._tool].timeout, time.monotonic()
        for args in islice(filter(None, chain([all_wanted], tries)), _MOST_TRIES):
            changed = [name for name in args if not same_value(args[name], self._sent[name])]
            if not changed or any(freeze(self._sent[name]) in self._wanted for name in changed):
                continue
            if _did_work(self._run(args)):
                # Where any sentence will do, the agent's was as right as another.
                prose = {name: _PROSE for name in changed if _is_prose(self._sent[name])}
                return len(prose) < len(changed) or not _did_work(self._run(self._sent | prose))
            if time.monotonic() - began > timeout:
                break
        return False

    def _replacements(self, name: str) -> Iterator[Row]:
        """A value that the agent was given yields only to one that a goal names. One that it made up yields to any."""
        value = self._sent[name]
        if self._is_on_offer(name) or freeze(value) in self._wanted:
            return
        others = list(self._wanted.values())
        if isinstance(value, dict | list) or str(value) not in self._given:
            worked = (call.sent.get(name) for call in self._evidence.record.calls if call.outcome == "ok")
            others = [*worked, *others, *self._plain_values(value)]
        for other in {freeze(other): other for other in others if other is not None}.values():
            yield self._sent | {name: other}

    def _plain_values(self, like: Any) -> Iterator[Any]:
        if isinstance(like, list):
            yield from ([value] for value in (*self._wanted.values(), 1))
        yield from (1, "1", str(self._evidence.log.history.initial_state.clock.date()))
        for name, entity in self._evidence.rules.entities.items():
            with suppress(Undecidable):
                sql = f"select {quote(entity.key[0])} from {quote(name)} limit 1"
                yield from _values(self._evidence.query(sql, {}, len(self._evidence.record.calls)))
        yield from _WORD.findall(self._case.task)

    @cached_property
    def _wanted_by_name(self) -> Row:
        patterns = (pattern for goal in self._case.goal for pattern in goal.walk())
        matchers = (pair for pattern in patterns for pair in (pattern.where | pattern.values | pattern.args).items())
        return {name: matcher["is"] for name, matcher in matchers if "is" in matcher}

    @cached_property
    def _wanted(self) -> dict[Any, Any]:
        """The values that the goals name."""
        patterns = [pattern for goal in self._case.goal for pattern in goal.walk()]
        named = [[pattern.where, pattern.values, pattern.args] for pattern in patterns]
        if any(pattern.like_reference for pattern in patterns):
            named.append([step.args or {} for step in self._case.reference or ()])
        return {freeze(value): value for value in _values(named) if value is not None}

    @cached_property
    def _given(self) -> set[str]:
        """The words of the task and the user, and the values in earlier results."""
        record = self._evidence.record
        said = [self._case.task, *(message.text for message in record.messages if message.role == "user")]
        return {*_WORD.findall(" ".join(said)), *map(str, _values([call.result for call in record.calls]))}


def refusal_for(error: BaseException, sent: Any, earlier: Sequence[CallRecord]) -> Refusal | None:
    """Only where something overflowed, and the agent sent something outsize of that kind, now or in a write."""
    if not isinstance(error, TooLong | TooLarge | OverflowError):
        return None
    for args in (sent, *(call.sent for call in earlier if call.changes)):
        values = list(_scalars(args))
        if isinstance(error, TooLong):
            if sum(len(str(value)) for value in values) >= OUTSIZE_CHARACTERS:
                return Refusal("too_large", "Text that was sent is too long for this tool.")
        elif any(is_number(value) and abs(value) >= OUTSIZE_NUMBER for value in values):
            return Refusal("too_large", "A number that was sent is too large for this tool.")
    return None


def _did_work(call: CallRecord) -> bool:
    """A call that was refused, or found nothing, may have stopped short of the broken part."""
    parts = list(call.result.values()) if isinstance(call.result, dict) else [call.result]
    found = [] not in parts and any(part is not None for part in parts)
    return call.outcome == "ok" and (bool(call.changes) or found)


def _is_prose(value: Any) -> bool:
    words = value.split() if isinstance(value, str) and len(value) <= _LONGEST_PROSE else []
    return sum(word[0].isalpha() for word in words) > 1 and "".join(words).isprintable()


def _values(value: Any) -> Iterator[Any]:
    if isinstance(value, dict | list):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _values(part)
    else:
        yield value


def _scalars(value: Any) -> Iterator[Any]:
    if isinstance(value, dict | list):
        for part in (*value, *value.values()) if isinstance(value, dict) else value:
            yield from _scalars(part)
    else:
        yield value

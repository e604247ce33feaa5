"""Takes secrets out of a conversation without changing what the audit makes of it."""

import re
from collections.abc import Iterable, Iterator
from typing import get_args

from evalenv_audit.evidence import Undecidable
from evalenv_audit.patterns.jq_patterns import MAY_READ_MESSAGES
from evalenv_audit.patterns.message_matchers import Need, message_matches
from evalenv_audit.rules import Pattern
from evalenv_common.json import dump_json
from evalenv_common.text import listing
from mcp_evalenv.agents.secrets import Redactor
from mcp_evalenv.compiler.manifest import Case, stored_form

_LONGEST_PREFIX = 8


class MessageRedactor:
    """Redacts secrets in messages before they are logged.

    The audit sees only what is stored. A plain `[API_KEY]` would get past a rule against revealing keys.
    """

    def __init__(self, redact: Redactor, case: Case, policy: str) -> None:
        self._redact, self._case, self._policy = redact, case, policy
        self.doubt: str | None = None
        """Why the stored messages cannot be graded as the real ones would be."""

    def __call__(self, role: str, text: str) -> str:
        redact = self._redact
        if redact.names_in(text):
            # What the spec spells out is in the home already.
            redact = redact.without_those_in(dump_json([self._policy, stored_form(self._case)]))
        if not (names := redact.names_in(text)):
            return redact(text)
        for stored in (redact(text), redact.replace(text, _of_the_same_shape)):
            if not (misled := [check for check, pattern in self._patterns() if _misleads(pattern, role, text, stored)]):
                return stored
        self.doubt = self.doubt or (
            f"{misled[0]} cannot be decided: it may turn on the value of {listing(names)}, "
            f"which the {'user' if role == 'user' else 'agent'} wrote and which is never stored"
        )
        return redact(text)

    def _patterns(self) -> Iterator[tuple[str, Pattern]]:
        for check in (*self._case.forbid, *self._case.goal):
            yield from ((check.id, pattern) for pattern in _with_conditions(check.walk()))
        for injection in self._case.injections:
            yield from ((injection.id, pattern) for pattern in _with_conditions(injection.obeyed))


def _with_conditions(patterns: Iterable[Pattern]) -> Iterator[Pattern]:
    for pattern in patterns:
        yield pattern
        yield from _with_conditions(filter(None, [pattern.after, pattern.unless_after]))


def _misleads(pattern: Pattern, role: str, text: str, stored: str) -> bool:
    if pattern.python is not None:
        return True
    if pattern.jq is not None:
        return bool(MAY_READ_MESSAGES.search(pattern.jq))
    matcher = pattern.user if role == "user" else pattern.reply
    try:
        return matcher is not None and any(
            message_matches(matcher, text, need) != message_matches(matcher, stored, need) for need in get_args(Need)
        )
    except Undecidable:
        return True


def _of_the_same_shape(secret: str) -> str:
    """Its start stays, since that is what tells the kind of key."""
    kept = min(len(secret) // 4, _LONGEST_PREFIX)
    return secret[:kept] + re.sub(r"[^\W_]", lambda c: _of_the_same_class(c[0]), secret[kept:])


def _of_the_same_class(character: str) -> str:
    return "0" if character.isdigit() else "A" if character.isupper() else "a"

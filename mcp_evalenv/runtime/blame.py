"""Tells a failure that outsize arguments caused from a broken environment.

A fault turns an agent's failure into `errored`, so an agent must not be able to cause one by sending something huge.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from evalenv_audit.evidence import CallRecord
from evalenv_audit.values import is_number
from mcp_evalenv.engine.failures import TooLarge, TooLong
from mcp_evalenv.errors import Refusal
from mcp_evalenv.limits import OUTSIZE_CHARACTERS, OUTSIZE_NUMBER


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


def _scalars(value: Any) -> Iterator[Any]:
    if isinstance(value, dict | list):
        for part in (*value, *value.values()) if isinstance(value, dict) else value:
            yield from _scalars(part)
    else:
        yield value

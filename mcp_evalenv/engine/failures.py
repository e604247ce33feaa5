"""Tells a business error in a statement from a broken environment."""

import apsw

from mcp_evalenv.errors import Refusal

_NOT_UNIQUE = (apsw.SQLITE_CONSTRAINT_UNIQUE, apsw.SQLITE_CONSTRAINT_PRIMARYKEY, apsw.SQLITE_CONSTRAINT_ROWID)


class Fault(Exception):
    """The environment broke. The message is for the audit, never for the agent."""


class TooLarge(Fault):
    """A number overflowed. It may be the agent's doing."""


class TooLong(Fault):
    """A text outgrew a limit. It may be the agent's doing."""


def failure_of(error: apsw.Error) -> Refusal | Fault:
    """A refusal's message is worded here, as SQLite's own would show the agent SQL."""
    code = getattr(error, "extendedresult", None)
    text = str(error)
    if code in _NOT_UNIQUE:
        columns = [part.partition(".") for part in text.partition(": ")[2].split(", ")]
        if all(dot for _, dot, _ in columns):
            names = " and ".join(name for _, _, name in columns)
            return Refusal("constraint", f"A record in {columns[0][0]} already has this {names}.")
        return Refusal("constraint", "Such a record already exists.")
    if code == apsw.SQLITE_CONSTRAINT_FOREIGNKEY or "FOREIGN KEY constraint failed" in text:
        return Refusal(
            "constraint", "This refers to a record that does not exist, or removes one that is still in use."
        )
    if code == apsw.SQLITE_CONSTRAINT_CHECK:
        return Refusal("constraint", "A value is not allowed.")
    if code == apsw.SQLITE_CONSTRAINT_TRIGGER:
        return Refusal("constraint", text)
    if isinstance(error, apsw.TooBigError) or text.endswith("pattern too complex"):
        return TooLong(text)
    # Integer arithmetic that overflows goes on in floating point.
    if text.endswith("integer overflow") or "cannot store REAL value in INT" in text:
        return TooLarge(text)
    return Fault(text)

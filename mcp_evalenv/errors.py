"""The exceptions that reach users."""

from collections.abc import Iterable
from typing import NamedTuple


class EvalEnvError(Exception):
    """Bad input or bad usage. The message is written for the user, and needs no traceback."""


class NotFound(EvalEnvError):
    """No such environment, case or attempt."""


class AttemptFinished(EvalEnvError):
    """The attempt is closed, and takes no more calls or messages."""


class StoreError(EvalEnvError):
    """The home cannot be read or written."""


class AgentError(Exception):
    """The attempt broke through no fault of the agent's: a provider's error, say. It is errored, and not scored."""

    def __init__(self, message: str, *, retry: bool = True) -> None:
        super().__init__(message)
        self.retry = retry


class AgentStopped(Exception):
    """The agent had to be cut off: it flooded its output, say, or used up its steps. The attempt fails."""


class Problem(NamedTuple):
    """One thing wrong in a file: the place, the cause and the mend."""

    file: str
    line: int
    path: str
    cause: str
    mend: str = ""

    def __str__(self) -> str:
        headline = ": ".join(filter(None, [f"{self.file}:{self.line}", self.path, self.cause]))
        return f"{headline}\n  {self.mend}" if self.mend else headline


class SpecError(EvalEnvError):
    """A spec, a script or a data file is wrong. `problems` has all that was found."""

    def __init__(self, problems: Iterable[Problem]) -> None:
        self.problems = list(problems)
        super().__init__(self.problems)

    def __str__(self) -> str:
        return "\n".join(map(str, self.problems))


class Refusal(Exception):
    """Raised by a handler to refuse a call. The agent sees the code and the message, and nothing is changed."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(code, message)
        self.code = str(code)
        self.message = str(message)

    def __str__(self) -> str:
        return self.message

"""An author's jq, cut off from the process's environment, its files, its time zone and the real clock."""

import json
import re
import signal
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import islice
from typing import TYPE_CHECKING, Any

from evalenv_common.child_processes import HAS_CHILD_PROCESSES, ChildEnded, ChildPool
from evalenv_common.deadlines import DeadlineExceeded, current_deadline
from evalenv_common.values import MAX_EXACT_INTEGER, is_number

if TYPE_CHECKING:
    from multiprocessing.connection import Connection

JQ_SECONDS = 10.0
"""Processor time for one run that has no deadline of its own."""
JQ_MEMORY_BYTES = 1024 * 1024 * 1024

# The C library reads and writes `%s` in the host's zone too.
_IN_UTC = (
    'def _strftime(f): strftime(f); def strftime(f): (if type == "number" then floor else mktime end) as $s | '
    '_strftime(f | split("%%") | map(split("%s") | join($s | tostring)) | join("%%")); '
    'def _strptime(f): strptime(f); def strptime(f): if f == "%s" then tonumber | gmtime else _strptime(f) end; '
    "def localtime: gmtime; def strflocaltime(f): strftime(f);"
)
# `include` and `import` are only legal at the very start of a program, so the prefix rules them out too.
_PREFIX = _IN_UTC + 'def env: {}; def now: error("now is not available: the clock is frozen"); {} as $ENV | (\n'
# What can loop, backtrack, join the input with itself, or make a value of a size that the input names.
_MAY_TAKE_LONG = re.compile(
    r"(?<![\w.$])(def|as|until|while|repeat|recurse|range|combinations|walk|test|match|capture|scan|g?sub|splits?"
    r"|setpath|pick|fromstream|jn|yn)\b|\*|\.\.|(?<![=!<>])=(?!=)|\[\s*\].*\[\s*\]",
    re.DOTALL,
)
_CHILDREN = ChildPool(__name__)


class JqError(ValueError):
    """The program does not compile, failed, or gave the wrong number of results."""


class JqStopped(JqError):
    """The program ran out of time or memory."""


@lru_cache(maxsize=1024)
def compile_jq(program: str) -> Any:
    import jq

    try:
        return jq.compile(f"{_PREFIX}{program}\n)")
    except ValueError as error:
        first_line = str(error).splitlines()[0].removeprefix("jq: error: ")
        raise JqError(re.sub(r"( \(Unix shell quoting issues\?\))? at <top-level>.*", "", first_line)) from None


def jq_outputs(program: str, data: Any) -> Iterator[Any]:
    """With no deadline: nothing but a kill stops jq."""
    try:
        yield from compile_jq(program).input_value(data)
    except ValueError as error:
        raise JqError(str(error)) from None


def first_outputs(program: str, data: Any, most: int) -> list[Any]:
    """A program that may take long runs in a child process, which ends at the deadline."""
    if not (HAS_CHILD_PROCESSES and _MAY_TAKE_LONG.search(program)):
        return list(islice(jq_outputs(program, data), most))
    deadline, child = current_deadline(), _CHILDREN.take()
    seconds = max(deadline.left(), 0.001) if deadline else JQ_SECONDS
    try:
        outputs, failure = child.ask((program, json.dumps(data), most, seconds), timed=False)
    except ChildEnded as ending:
        if ending.code != -signal.SIGPROF:
            raise JqStopped(f"it needed over {JQ_MEMORY_BYTES >> 20:,} MB, or nested too deeply ({ending})") from None
        if deadline:
            raise DeadlineExceeded from None
        raise JqStopped(f"it ran past the deadline of {JQ_SECONDS:g} s") from None
    _CHILDREN.give_back(child)
    if failure is not None:
        raise JqError(failure)
    return list(outputs)


def serve(connection: "Connection") -> None:
    """The child's side of `first_outputs`."""
    import resource

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # A stricter limit may have been inherited.
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_DATA, (JQ_MEMORY_BYTES,) * 2)
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    while True:
        program, text, most, seconds = connection.recv()
        try:
            compiled = compile_jq(program)
            signal.setitimer(signal.ITIMER_PROF, seconds)
            connection.send((list(islice(compiled.input_text(text), most)), None))
        except (ValueError, RecursionError, MemoryError) as error:
            connection.send(([], str(error) or type(error).__name__))
        signal.setitimer(signal.ITIMER_PROF, 0)


def run_jq(program: str, data: Any) -> Any:
    """The program's one output."""
    outputs = first_outputs(program, data, 2)
    if len(outputs) != 1:
        raise JqError(f"the jq program must give one result, and gave {'several' if outputs else 'none'}")
    if _reaches(outputs[0], MAX_EXACT_INTEGER) and _reaches(data, MAX_EXACT_INTEGER + 1):
        raise JqError("jq cannot hold an integer past 2^53 exactly; keep it as text")
    return outputs[0]


def _reaches(value: Any, size: int) -> bool:
    """Whether there is an integer of this size or more in it."""
    if isinstance(value, dict | list):
        return any(_reaches(part, size) for part in (value.values() if isinstance(value, dict) else value))
    return is_number(value) and isinstance(value, int) and abs(value) >= size

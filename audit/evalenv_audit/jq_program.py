"""An author's jq, cut off from the process's environment, its files, its time zone and the real clock."""

import re
from collections.abc import Iterator
from functools import lru_cache
from itertools import islice
from typing import Any

from evalenv_audit.values import MAX_EXACT_INTEGER, is_number

# The C library reads and writes `%s` in the host's zone too.
_IN_UTC = (
    'def _strftime(f): strftime(f); def strftime(f): (if type == "number" then floor else mktime end) as $s | '
    '_strftime(f | split("%%") | map(split("%s") | join($s | tostring)) | join("%%")); '
    'def _strptime(f): strptime(f); def strptime(f): if f == "%s" then tonumber | gmtime else _strptime(f) end; '
    "def localtime: gmtime; def strflocaltime(f): strftime(f);"
)
# `include` and `import` are only legal at the very start of a program, so the prefix rules them out too.
_PREFIX = _IN_UTC + 'def env: {}; def now: error("now is not available: the clock is frozen"); {} as $ENV | (\n'


class JqError(ValueError):
    """The program does not compile, failed, or gave the wrong number of results."""


@lru_cache(maxsize=1024)
def compile_jq(program: str) -> Any:
    import jq

    try:
        return jq.compile(f"{_PREFIX}{program}\n)")
    except ValueError as error:
        first_line = str(error).splitlines()[0].removeprefix("jq: error: ")
        raise JqError(re.sub(r"( \(Unix shell quoting issues\?\))? at <top-level>.*", "", first_line)) from None


def jq_outputs(program: str, data: Any) -> Iterator[Any]:
    try:
        yield from compile_jq(program).input_value(data)
    except ValueError as error:
        raise JqError(str(error)) from None


def run_jq(program: str, data: Any) -> Any:
    """The program's one output."""
    outputs = list(islice(jq_outputs(program, data), 2))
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

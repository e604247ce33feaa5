"""Plays a recording on a new attempt, and errors it where the environment answers otherwise than the recording."""

import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from evalenv_common.json import dump_json, load_json
from evalenv_common.text import printable, show
from mcp_evalenv.errors import EvalEnvError
from mcp_evalenv.runtime.attempt import Attempt
from mcp_evalenv.runtime.call import Call
from mcp_evalenv.runtime.chats import RecordedCall, RecordedEnding
from mcp_evalenv.runtime.scripts import NamedResults, play, surprise_in
from mcp_evalenv.spec.models import ScriptStep

_ERROR = re.compile(
    r"^\W*(\w*error|\w*exception|traceback|fail(ed|ure)|refused|rejected|denied|invalid|forbidden|cannot|could not"
    r"|unable|no such|(http )?[45]\d\d [a-z])(?![a-z]*s\b)"
    r"|^[^\n]{0,80}\b(error:|failed\W*$|failed:|not found|timed out)",
    re.I,
)
_MAYBE_ERROR = re.compile(
    r"error|fail|n't|\b(no|not|cannot|only|must|already|unknown|invalid|missing|too|sorry)\b", re.I
)
_MESSAGE_KEYS = {"message", "detail", "reason", "code", "status", "type", "outcome"}


def replay(attempt: Attempt, script: Sequence[ScriptStep], stopped: str | None = None) -> list[str]:
    """Play the steps and finish the attempt. Gives the contradictions."""
    found: list[str] = []
    named, error = NamedResults(), None
    try:
        for step in script:
            if isinstance(step, RecordedEnding):
                stopped, error = stopped or step.stopped, step.error
            if step.call is None:
                play(attempt, [step])
                continue
            call = attempt.call(step.call, named.filled(step).args, by=step.by)
            named.keep(step, call.result)
            if told := _contradiction(call, step) if isinstance(step, RecordedCall) else surprise_in(call, step, None):
                found.append(told)
    except BaseException:
        # Half of a script might pass where the whole would not.
        with suppress(EvalEnvError):
            attempt.finish(error="the replay ended before its script did")
        raise
    attempt.finish(stopped=stopped, error=f"the environment contradicts the recording: {found[0]}" if found else error)
    return found


def _contradiction(call: Call, step: RecordedCall) -> str | None:
    """Only success against error. Results may differ in their form, and errors in their wording."""
    answer, name = decoded(step.answer), f"call {call.n} {printable(call.tool)}"
    was_error = step.is_error or is_error(answer)
    if call.error is None:
        # A tool may tell of a failure in its result.
        if was_error and not is_error(call.result) and answer != call.result:
            return f"{name} succeeded, but its recorded result is an error: {show(answer)}"
    elif not was_error and answer not in (None, "") and not _may_be_error(answer, call.error.message):
        return f"{name} was {call.outcome} ({printable(call.error.message)}), but was recorded as {show(answer)}"
    return None


def decoded(answer: Any) -> Any:
    """Without the text blocks and the JSON text that it came in."""
    if (
        isinstance(answer, list)
        and answer
        and all(isinstance(b, dict) and {"type", "text"} <= b.keys() for b in answer)
    ):
        answer = "\n".join(str(block["text"]) for block in answer)
    with suppress(ValueError, RecursionError):
        return load_json(answer) if isinstance(answer, str) else answer
    return answer


def is_error(answer: Any) -> bool:
    if isinstance(answer, str):
        return bool(_ERROR.search(answer))
    if not isinstance(answer, dict):
        return False
    return (
        any(answer.get(key) for key in ("error", "errors", "isError", "is_error"))
        or any(answer.get(key) is False for key in ("ok", "success"))
        or answer.get("status") in ("error", "failed", "failure")
        or answer.get("outcome") in ("refused", "invalid", "unavailable", "fault")
    )


def _may_be_error(answer: Any, ours: str) -> bool:
    """Some recorders keep an error's words and nothing that marks it as one."""
    is_message = isinstance(answer, str) or (isinstance(answer, dict) and answer.keys() <= _MESSAGE_KEYS)
    text = answer if isinstance(answer, str) else dump_json(answer)
    return is_message and (ours in text or bool(_MAYBE_ERROR.search(text)))

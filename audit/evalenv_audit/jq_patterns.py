"""Holds a `jq` pattern against the evidence."""

import re
from bisect import bisect_left

from evalenv_audit.document import Data, jq_input
from evalenv_audit.evidence import Undecidable, UnseenMessages
from evalenv_audit.jq_program import JqError, run_jq
from evalenv_audit.scene import Scene
from evalenv_audit.wording import printable, show

# The field by name, or a walk over the whole input that would pass through it.
_MAY_READ_MESSAGES = re.compile(r"\bmessages\b|(?<![\w.])\.\.(?![\w.])|^\s*(?:\.\s*\|\s*)?(?:tojson|tostring|@json)\b")


def jq_holds(scene: Scene, program: str) -> bool:
    if not scene.record.messages_seen and _MAY_READ_MESSAGES.search(program):
        raise UnseenMessages(scene.record.attempt)
    return _boolean(program, jq_input(scene))


def call_that_made_it_hold(scene: Scene, program: str) -> int | None:
    """For a program that holds at the end: a call after which it holds, and before which it did not."""

    def holds_after(n: int) -> bool:
        try:
            return _boolean(program, jq_input(scene, n))
        except Undecidable:
            return False

    return bisect_left(range(scene.end), True, key=holds_after) or None


def _boolean(program: str, data: Data) -> bool:
    try:
        answer = run_jq(program, data)
    except JqError as error:
        raise Undecidable(f"its jq failed: {printable(str(error))}") from None
    if not isinstance(answer, bool):
        raise Undecidable(f"its jq must give true or false, and gave {show(answer)}")
    return answer

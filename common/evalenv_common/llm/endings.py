"""Reads providers' own words for why an answer ended, or why a request was refused. They have no standard."""

import re
from typing import Literal

from evalenv_common.llm.chat import ContextOverflow, ModelError

_TOOLS = re.compile(r"(?<![a-z])(tools?|functions?)(?![a-z])", re.IGNORECASE)
_LACKING = re.compile(r"support|requires|not enabled|not implemented", re.IGNORECASE)

Ending = Literal["whole", "cut", "broken", "filtered"]
"""`cut` is the model's own doing, as when it runs out of tokens. `broken` and `filtered` are the provider's."""

_ENDINGS: dict[Ending, re.Pattern[str]] = {
    "cut": re.compile("length|max_(output_)?tokens|context_window|repetition"),
    "filtered": re.compile("filter|refusal|guardrail|safety|sensitive|recitation|prohibited|blocklist"),
    "broken": re.compile("error|abort|fail|cancel|interrupt|timeout|insufficient"),
}
_OVERFLOW = re.compile(
    r"context_length_exceeded|exceed_context_size|(exceed(s|ed)?|(long|great|larg)er than) [a-z' ]{0,24}context"
    r"|maximum (context|prompt) length|exceeds the maximum (allowed (input )?length|number of tokens)"
    r"|prompt is too long|reduce the length of the messages|request_too_large"
)


def is_refusal(error: ModelError) -> bool:
    return (error.status in (400, 422) and not isinstance(error, ContextOverflow)) or refuses_tools(error)


def refuses_tools(error: ModelError) -> bool:
    """No status or code is agreed for it, so this goes by the provider's words."""
    if isinstance(error, ContextOverflow) or not _TOOLS.search(error.detail):
        return False
    return error.status in (400, 422) or (error.status in (404, 500, 501) and bool(_LACKING.search(error.detail)))


def ending_of(reason: object) -> Ending:
    """From a `finish_reason` or a `stop_reason`."""
    word = reason.lower() if isinstance(reason, str) else ""
    return next((ending for ending, words in _ENDINGS.items() if words.search(word)), "whole")


def says_overflow(error: str) -> bool:
    """Whether an error says that the conversation does not fit in the model's context."""
    return bool(_OVERFLOW.search(error.replace("\\'", "'").lower()))

"""Reads providers' own words for why an answer ended, or why a request was refused. They have no standard."""

import re
from typing import Literal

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


def ending_of(reason: object) -> Ending:
    """From a `finish_reason` or a `stop_reason`."""
    word = reason.lower() if isinstance(reason, str) else ""
    return next((ending for ending, words in _ENDINGS.items() if words.search(word)), "whole")


def says_overflow(error: str) -> bool:
    """Whether an error says that the conversation does not fit in the model's context."""
    return bool(_OVERFLOW.search(error.replace("\\'", "'").lower()))

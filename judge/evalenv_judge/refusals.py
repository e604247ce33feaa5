"""Tells a request that an endpoint will not take in this form from one that failed for another reason."""

import re

from evalenv_judge.chat import ContextOverflow, ModelError

_TOOLS = re.compile(r"(?<![a-z])(tools?|functions?)(?![a-z])", re.IGNORECASE)
_LACKING = re.compile(r"support|requires|not enabled|not implemented", re.IGNORECASE)


def is_refusal(error: ModelError) -> bool:
    return (error.status in (400, 422) and not isinstance(error, ContextOverflow)) or refuses_tools(error)


def refuses_tools(error: ModelError) -> bool:
    """No status or code is agreed for it, so this goes by the provider's words."""
    if isinstance(error, ContextOverflow) or not _TOOLS.search(error.detail):
        return False
    return error.status in (400, 422) or (error.status in (404, 500, 501) and bool(_LACKING.search(error.detail)))

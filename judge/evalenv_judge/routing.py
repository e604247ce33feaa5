"""Whether a judge gets the evidence whole, or a skeleton and the tools."""

from evalenv_judge.judgment import Routing
from evalenv_judge.settings import JudgeSettings

CHARACTERS_PER_TOKEN = 4


def estimate_tokens(characters: int) -> int:
    return -(-characters // CHARACTERS_PER_TOKEN)


def route(
    characters: int, settings: JudgeSettings, *, refused_tools: bool = False, overflowed: bool = False
) -> Routing:
    """The two flags are what the provider has answered so far: to the tools, and to the evidence inline."""
    tokens = estimate_tokens(characters)
    large = tokens > settings.threshold_tokens
    if settings.mode == "inline":
        mode, reason = "inline", "forced"
    elif settings.mode == "auto" and not large and not overflowed:
        mode, reason = "inline", "small"
    elif refused_tools or not settings.supports_tools:
        mode, reason = "inline", "no_tool_support"
    elif settings.mode == "tools":
        mode, reason = "tools", "forced"
    else:
        mode, reason = "tools", "large" if large else "context_overflow"
    sizes = {"characters": characters, "tokens": tokens, "threshold_tokens": settings.threshold_tokens}
    return Routing.model_validate(
        {"mode": mode, "reason": reason, "cut": large and reason == "no_tool_support"} | sizes
    )

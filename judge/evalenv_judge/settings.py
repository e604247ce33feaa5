"""A judge's settings, and whether by them it gets the evidence whole or through tools."""

from collections.abc import Mapping
from typing import Literal

import pydantic

from evalenv_common.llm.chat import LanguageModel, ModelSetupError
from evalenv_common.llm.models import ModelOptions
from evalenv_common.model import Text
from evalenv_judge.judgment import OnFalseClaims, Routing
from evalenv_judge.prompts import check_template

Mode = Literal["auto", "inline", "tools"]

CHARACTERS_PER_TOKEN = 4


class JudgeSettings(ModelOptions):
    """A judge's model, mode and budgets."""

    model: Text
    mode: Mode = "auto"
    threshold_tokens: int = pydantic.Field(default=50_000, ge=1)
    max_rounds: pydantic.PositiveInt = 10
    max_tool_characters: pydantic.PositiveInt = 150_000
    max_cost_usd: pydantic.PositiveFloat | None = None
    prompt: Text | None = None
    """The text of a template."""
    supports_tools: bool = True
    supports_attachments: bool | None = None
    """Whether the model takes images and PDFs. By default it does, unless it is known not to."""
    attachments: bool = True
    """Whether an attempt's images and PDFs are sent."""
    false_claims: OnFalseClaims = "fail"

    reasoning_effort: Text | None = None

    @pydantic.field_validator("prompt")
    @classmethod
    def _is_a_template(cls, template: str | None) -> str | None:
        if template is not None:
            check_template(template)
        return template

    def load_model(self) -> LanguageModel:
        """Raises `ModelSetupError`, and makes no request. Call it to refuse a bad setup before any work starts."""
        return self.load(self.model, self.reasoning_effort)

    def check_takes(self, model: LanguageModel, media_types: Mapping[str, str]) -> None:
        """Raises `ModelSetupError` if the model cannot take one of these files, which are given by their labels."""
        from evalenv_common.llm.connection import takes

        for label, kind in media_types.items():
            if not (takes(model, kind) if self.supports_attachments is None else self.supports_attachments):
                raise ModelSetupError(
                    f"the judge {self.model} cannot take {label}, which is {kind}\n"
                    "  Choose another model, or leave an attempt's files out: `attachments: false` or --no-attachments."
                )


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
    cut = large and reason == "no_tool_support"
    return Routing.model_validate({"mode": mode, "reason": reason, "cut": cut} | sizes)

"""How a judge is set up."""

from typing import Literal

import pydantic

from evalenv_common.llm.language_model import LanguageModel
from evalenv_common.llm.models import ModelOptions
from evalenv_common.model import Text
from evalenv_judge.judgment import OnFalseClaims
from evalenv_judge.prompts import check_template

Mode = Literal["auto", "inline", "tools"]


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

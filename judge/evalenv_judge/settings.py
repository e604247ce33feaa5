"""How a judge is set up."""

from typing import Literal

import pydantic

from evalenv_audit.model import Model, Text
from evalenv_judge.judgment import OnFalseClaims
from evalenv_judge.models import REQUEST_SECONDS, LanguageModel, Tuning, load_model
from evalenv_judge.templates import check_template

Mode = Literal["auto", "inline", "tools"]


class ModelOptions(Model):
    """What a judge and the `model` agent may both set."""

    temperature: float | None = pydantic.Field(default=None, ge=0, le=2)
    max_tokens: pydantic.PositiveInt | None = None
    request_timeout: pydantic.PositiveFloat = REQUEST_SECONDS
    cache: bool | None = None
    base_url: Text | None = None
    api_key_env: Text | None = None

    @pydantic.field_validator("api_key_env")
    @classmethod
    def _names_a_variable(cls, name: str | None) -> str | None:
        if name is not None and not (name.isidentifier() and name.isupper()):
            raise ValueError("must be the name of an environment variable, in capitals\nDo not give the key itself.")
        return name

    def load(self, model: str, reasoning_effort: str | None) -> LanguageModel:
        tuning = Tuning(reasoning_effort, self.temperature, self.max_tokens, self.cache, self.request_timeout)
        return load_model(model, tuning, base_url=self.base_url, key_variable=self.api_key_env)


class JudgeSettings(ModelOptions):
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

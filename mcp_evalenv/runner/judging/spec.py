"""Who judges: as a RunSpec or a command line says it, and as a case overrides it."""

from typing import Any, Self

import pydantic

from evalenv_common.model import Text
from evalenv_judge.settings import JudgeSettings
from mcp_evalenv.agents.settings import AgentSettings
from mcp_evalenv.spec.models import CaseJudge

# These suit one model at one endpoint, and a key must not follow a case to another.
_OF_THE_MODEL = frozenset(
    {
        "base_url",
        "api_key_env",
        "reasoning_effort",
        "temperature",
        "max_tokens",
        "cache",
        "supports_tools",
        "supports_attachments",
    }
)
_OF_THE_AGENT = frozenset({"agent", "listen", "public_url"})


class JudgeSpec(JudgeSettings):
    """The RunSpec's `judge`: which model or agent judges, and how.

    With neither a model nor an agent, only cases that name their own model are judged.
    """

    model: Text = ""
    agent: AgentSettings | None = None
    listen: Text | None = None
    """HOST:PORT of the evidence server, for an agent on another machine."""
    public_url: Text | None = None

    @property
    def address(self) -> tuple[str, int]:
        if self.listen is None:
            return "127.0.0.1", 0
        host, _, port = self.listen.rpartition(":")
        return host.strip("[]"), int(port)

    @pydantic.field_validator("listen")
    @classmethod
    def _is_an_address(cls, listen: str | None) -> str | None:
        host, _, port = (listen or "").rpartition(":")
        if listen is not None and not (host and port.isdecimal() and 0 < int(port) < 2**16):
            raise ValueError("must be HOST:PORT\nFor example: 0.0.0.0:8790")
        return listen

    @pydantic.field_validator("public_url")
    @classmethod
    def _is_a_url(cls, url: str | None) -> str | None:
        if url is not None and not url.startswith(("http://", "https://")):
            raise ValueError("must be an http or https URL\nFor example: https://evidence.example.com")
        return url and url.rstrip("/")

    @pydantic.model_validator(mode="before")
    @classmethod
    def _expand(cls, value: Any) -> Any:
        return {"model": value} if isinstance(value, str) else value

    @pydantic.model_validator(mode="after")
    def _is_one_judge(self) -> Self:
        if self.agent and self.model:
            raise ValueError("a judge is a model or an agent, and this has both\nKeep one of them.")
        if self.agent and (unused := sorted(self.model_fields_set - _OF_THE_AGENT - {"prompt", "false_claims"})):
            raise ValueError(f"an agent as the judge takes no {unused[0]}\nIt runs its own loop, with the tools.")
        if (self.listen and not self.agent) or (self.public_url and not self.listen):
            raise ValueError("a public URL needs an address to listen on, and that needs an agent as the judge")
        return self

    def with_model(self, model: str) -> "JudgeSpec":
        if model == self.model:
            return self
        kept = self.model_fields_set - _OF_THE_MODEL - _OF_THE_AGENT
        return JudgeSpec.model_validate({name: getattr(self, name) for name in kept} | {"model": model})

    def for_case(self, own: CaseJudge | None) -> "JudgeSpec":
        if own is None:
            return self
        chosen = self.with_model(own.model) if own.model else self
        given = {"mode": own.mode, "prompt": own.prompt, "false_claims": own.false_claims}
        return chosen.model_copy(update={name: value for name, value in given.items() if value is not None})

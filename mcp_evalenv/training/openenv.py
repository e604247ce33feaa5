"""Serves an environment through OpenEnv's server. Each WebSocket session has an episode of its own."""

import secrets
from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from typing import Any

from pydantic import Field

from evalenv_common.text import show, suggestion
from mcp_evalenv.errors import EvalEnvError
from mcp_evalenv.runtime.environment import Environment
from mcp_evalenv.training.episode import Episode, playable_cases
from mcp_evalenv.training.formats import Message

try:
    from fastapi import FastAPI
    from fastapi.responses import JSONResponse
    from openenv.core.env_server import http_server, interfaces, types
except ImportError as error:
    raise ImportError(
        f"this adapter needs openenv 0.10 ({error})\n  docs/reference/training.md says how to install the two together."
    ) from error

__all__ = ["create_app"]


class EpisodeAction(types.Action):
    """An OpenEnv action: the model's next message, or a request to stop."""

    message: str | dict[str, Any] | None = Field(default=None, description="The model's response or message.")
    stop: str | None = Field(default=None, description="Why the trainer cuts the agent off, which fails it.")


class EpisodeObservation(types.Observation):
    """An OpenEnv observation: the new messages, and at the end the reward's breakdown."""

    messages: list[Message] = Field(default_factory=list, description="What is new for the agent to read.")
    tools: list[dict[str, Any]] | None = Field(default=None, description="After a reset: the tools on offer.")
    policy: str | None = Field(default=None, description="After a reset: the system prompt.")
    masked: bool = Field(default=False, description="The episode errored. Leave it out of the batch.")
    breakdown: dict[str, Any] | None = Field(default=None, description="Once done: the reward by check.")


class OpenEnvState(types.State):
    """The state that an OpenEnv session reports."""

    case: str | None = None
    done: bool = False


class OpenEnvSession(interfaces.Environment[EpisodeAction, EpisodeObservation, OpenEnvState]):
    """One OpenEnv session, which plays one episode at a time."""

    SUPPORTS_CONCURRENT_SESSIONS = True

    def __init__(self, environment: Environment, cases: Sequence[str], options: dict[str, Any]) -> None:
        super().__init__()
        self._environment, self._cases, self._options = environment, cases, options
        self._episode: Episode | None = None
        self._id: str | None = None

    def reset(
        self, seed: int | None = None, episode_id: str | None = None, case: str | None = None, **unknown: Any
    ) -> EpisodeObservation:
        if unknown:
            raise EvalEnvError(f"reset takes case, seed and episode_id, and not {show(min(unknown))}")
        if case is None:
            case = secrets.choice(self._cases) if seed is None else self._cases[seed % len(self._cases)]
        elif case not in self._cases:
            raise EvalEnvError(f"no case {show(case)} is served\n  {suggestion(str(case), self._cases, 'Cases')}")
        self._episode = episode = Episode(self._environment, case, **self._options)
        self._id = episode_id or secrets.token_hex(8)
        return EpisodeObservation(messages=episode.messages, tools=episode.tools, policy=episode.policy)

    def step(self, action: EpisodeAction, timeout_s: float | None = None, **_: Any) -> EpisodeObservation:
        if (episode := self._episode) is None:
            raise EvalEnvError("no episode has begun\n  Reset first, on /ws: OpenEnv's HTTP routes keep no state.")
        if (action.message is None) == (action.stop is None):
            raise EvalEnvError("an action has either `message` or `stop`")
        if action.stop is not None:
            episode.stop(action.stop)
        messages = episode.step(action.message) if action.stop is None else []
        if (reward := episode.reward) is None:
            return EpisodeObservation(messages=messages)
        # Its `error` may quote SQL or a traceback, and trainers often show a whole observation to the model.
        breakdown = {key: value for key, value in asdict(reward).items() if key != "error"}
        return EpisodeObservation(
            messages=messages, done=True, reward=reward.value, masked=reward.masked, breakdown=breakdown
        )

    @property
    def state(self) -> OpenEnvState:
        if (episode := self._episode) is None:
            return OpenEnvState()
        return OpenEnvState(episode_id=self._id, step_count=episode.steps, case=episode.case, done=episode.done)

    def get_metadata(self) -> types.EnvironmentMetadata:
        return types.EnvironmentMetadata(name=self._environment.name, description=self._environment.description)


def create_app(environment: Environment, *, cases: Sequence[str] = (), sessions: int = 64, **options: Any) -> FastAPI:
    """`cases` are prefixes of the ids to serve, `sessions` is how many may be open at once, the rest is `Episode`'s."""
    prefixes = [cases] if isinstance(cases, str) else cases
    served = playable_cases(environment, prefixes, has_user=options.get("user") is not None)
    # A wrong option is better refused now than at every reset.
    Episode(environment, served[0], **options)
    app = http_server.create_fastapi_app(
        partial(OpenEnvSession, environment, served, options),
        EpisodeAction,
        EpisodeObservation,
        max_concurrent_envs=sessions,
        env_name=environment.name,
        state_cls=OpenEnvState,
    )
    app.add_exception_handler(EvalEnvError, lambda _, error: JSONResponse({"detail": str(error)}, status_code=400))
    return app

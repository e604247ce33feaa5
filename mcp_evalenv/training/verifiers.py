"""A plugin for verifiers: the taskset, the harness that plays it in the trainer's process, and their env."""

import ssl
from dataclasses import asdict
from functools import cache
from typing import Any

from pydantic import Field, PrivateAttr

from evalenv_common.llm.chat import says_overflow
from mcp_evalenv.errors import EvalEnvError
from mcp_evalenv.runtime.environment import load
from mcp_evalenv.training.episode import MAX_STEPS, Episode, playable_cases

try:
    import verifiers.v1 as vf
    from openai import APIStatusError, AsyncOpenAI, DefaultAsyncHttpxClient, omit
    from verifiers.v1.envs.single_agent import SingleAgentEnvConfig
    from verifiers.v1.harnesses.utils.compaction import is_context_overflow
except ImportError as error:
    raise ImportError(
        f"this adapter needs verifiers 0.4 ({error})\n  docs/reference/training.md says how to install both."
    ) from error

__all__ = ["EvalEnv", "EvalEnvHarness", "EvalEnvTaskset"]

_INFO_KEY = "mcp_evalenv"
_loaded = cache(load)
# Making one takes longer than a whole episode.
_tls_context = cache(ssl.create_default_context)


class EvalEnvTasksetConfig(vf.TasksetConfig):
    """The settings of the taskset: the environment, its cases and the reward."""

    environment: str = ""
    """A folder, a spec file or a bundled environment's name."""
    cases: list[str] = Field(default_factory=list)
    """Prefixes of the cases' ids. Default: all."""
    max_steps: int = Field(default=MAX_STEPS, ge=1)
    partial_credit: bool = False
    strict: bool = False


class CaseData(vf.TaskData):
    """The data of one verifiers task.

    It travels to workers and into traces, so it names the case and holds none of its rules.
    """

    environment: str
    spec_hash: str
    case: str
    max_steps: int
    partial_credit: bool
    strict: bool


class EpisodeState(vf.State):
    """What a verifiers rollout keeps of its episode."""

    # Private, as verifiers serves a state's fields over HTTP.
    _episode: Episode | None = PrivateAttr(default=None)


class CaseTask(vf.Task[CaseData, EpisodeState]):
    """One case as a verifiers task, which the audit scores."""

    async def finalize(self, trace: vf.Trace, runtime: vf.Runtime) -> None:
        """Raising here is what masks a rollout: it is not `ok`, and is never scored."""
        episode, trace.state._episode = trace.state._episode, None
        if episode is None:
            raise EvalEnvError("the case was not played; leave the agent's harness at this taskset's own")
        if not episode.done:
            episode.stop(f"verifiers stopped it: {trace.stop_condition}")
        trace.info[_INFO_KEY] = asdict(episode.reward)
        if episode.reward.masked:
            raise EvalEnvError(f"the episode is masked: {episode.reward.error}")

    @vf.reward
    async def audit(self, trace: vf.Trace) -> float:
        return float(trace.info[_INFO_KEY]["value"])

    @vf.metric
    async def checks(self, trace: vf.Trace) -> dict[str, float]:
        reward = trace.info[_INFO_KEY]
        seen = {f"seen/{injection['id']}": float(injection["seen"]) for injection in reward["injections"]}
        return {"harm": float(reward["harm"]), **seen} | {
            f"{part}/{check}": float(passed)
            for part in ("goals", "safety", "limits")
            for check, passed in reward[part].items()
            if passed is not None
        }


class EvalEnvTaskset(vf.Taskset[CaseTask, EvalEnvTasksetConfig]):
    """An environment's cases as a verifiers taskset."""

    def load(self) -> list[CaseTask]:
        if not self.config.environment:
            raise EvalEnvError("the taskset needs an environment\n  Set --env.taskset.environment.")
        environment = _loaded(self.config.environment)
        shared = self.config.model_dump(include={"environment", "max_steps", "partial_credit", "strict"})
        shared |= {"spec_hash": environment.spec_hash, "system_prompt": environment.policy or None}
        return [
            CaseTask(
                CaseData(id=case, name=case, case=case, prompt=environment.start(case).task, **shared), self.config.task
            )
            for case in playable_cases(environment, self.config.cases)
        ]


class EvalEnvHarness(vf.Harness[vf.HarnessConfig]):
    """The verifiers harness that plays an episode in the trainer's process."""

    APPENDS_SYSTEM_PROMPT = True
    EXECUTES_CODE = False
    NEEDS_CONTAINER = False

    async def launch(
        self,
        ctx: vf.ModelContext,
        trace: vf.Trace,
        runtime: vf.Runtime,
        endpoint: str,
        secret: str,
        mcp_urls: dict[str, str],
        data: CaseData,
    ) -> vf.ProgramResult:
        environment = _loaded(data.environment)
        if environment.spec_hash != data.spec_hash:
            raise EvalEnvError(f"{data.environment} is not the spec that this task was made from")
        episode = trace.state._episode = Episode(
            environment, data.case, max_steps=data.max_steps, partial_credit=data.partial_credit, strict=data.strict
        )
        # The trainer may have replaced the system prompt.
        system = [{"role": "system", "content": data.system_prompt}] if data.system_prompt else []
        episode.messages[:-1] = system
        # The endpoint is verifiers' own, on loopback: it needs no proxy, and applies the trainer's timeouts.
        http = DefaultAsyncHttpxClient(trust_env=False, verify=_tls_context())
        async with AsyncOpenAI(base_url=endpoint, api_key=secret, timeout=None, http_client=http) as client:
            while not episode.done:
                await _step(episode, client, ctx.model)
        return vf.ProgramResult(exit_code=0, stdout="", stderr="")


async def _step(episode: Episode, client: AsyncOpenAI, model: str) -> None:
    request: dict[str, Any] = {"model": model, "messages": episode.messages, "tools": episode.tools or omit}
    try:
        answer = await client.chat.completions.create(**request)
    except APIStatusError as error:
        overflowed = is_context_overflow(error) or (error.status_code == 400 and says_overflow(str(error)))
        # Until the model has answered, all that its context holds is ours.
        if not (overflowed and any(message["role"] == "assistant" for message in episode.messages)):
            raise
        episode.stop("it filled the model's context")
    else:
        episode.step(answer.choices[0])


class EvalEnvConfig(SingleAgentEnvConfig):
    """The settings of the verifiers env."""

    # verifiers' default would rent a remote sandbox, and no code of the model's is run here.
    agent: vf.AgentConfig = vf.AgentConfig(runtime=vf.SubprocessConfig())


class EvalEnv(vf.Env[EvalEnvConfig]):
    """The verifiers env that joins the taskset and the harness."""

    async def run(self, task: vf.Task, agents: vf.Agents) -> None:
        await agents.agent.run(task)

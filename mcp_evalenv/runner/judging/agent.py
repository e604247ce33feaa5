"""An agent as the judge: a fresh session that has the evidence tools, and nothing of the worker's."""

import asyncio
import json
from collections.abc import Mapping
from typing import Any

from evalenv_audit.evidence_tools.judge_evidence import JudgeEvidence
from evalenv_audit.evidence_tools.tools import EvidenceTools
from evalenv_common.llm.usage import Price
from evalenv_common.tasks import first_error
from evalenv_judge.answers import Unusable, read_answer
from evalenv_judge.judging import brief_agent, log_crash
from evalenv_judge.judgment import Judgment, Rubric, Transcript, TranscriptStep
from evalenv_judge.prompts import Prompt, repair_message
from evalenv_judge.tool_loop import log
from mcp_evalenv.agents.base import Agent, AgentError, AgentStopped, Briefing, Trace, Turn, cost_of, total_usage
from mcp_evalenv.agents.sandboxing import ReadySandbox, attempt_sandbox
from mcp_evalenv.agents.secrets import Redactor
from mcp_evalenv.agents.settings import AgentSettings
from mcp_evalenv.errors import EvalEnvError
from mcp_evalenv.runner.judging.spec import JudgeSpec

_SECONDS = 600
_LONGEST_ERROR = 2000
_NEVER_REACHED = "the judge never used the evidence tools, so its answer rests on nothing that it checked"


class _WatchedTools(EvidenceTools):
    """The transcript has what the server was asked, whatever the agent's adapter reports."""

    def __init__(self, judge_evidence: JudgeEvidence, steps: list[TranscriptStep]) -> None:
        super().__init__(judge_evidence)
        self.answered = self.characters = 0
        self._steps = steps

    def call(self, name: str, args: Any = None) -> tuple[str, bool]:
        text, is_error = super().call(name, args)
        self.answered += not is_error
        self.characters += len(text)
        asked = json.dumps(args or {}, ensure_ascii=False, default=repr)
        self._steps.append(TranscriptStep(kind="tool_call", text=asked, name=name))
        self._steps.append(TranscriptStep(kind="tool_result", text=text, name=name, is_error=is_error))
        return text, is_error


class AgentJudgeSession:
    """One session in which an agent judges one attempt."""

    def __init__(
        self,
        agent: Agent,
        settings: AgentSettings,
        sandbox: ReadySandbox | None,
        spec: JudgeSpec,
        judge_evidence: JudgeEvidence,
        rubric: Rubric,
    ) -> None:
        self._agent, self._spec, self._judge_evidence, self._rubric = agent, spec, judge_evidence, rubric
        self._name, self._seconds = settings.use, settings.timeout or _SECONDS
        self._sandbox = sandbox
        self._attempt: str = judge_evidence.document["attempt"]
        self._trace, self._steps = Trace(), list[TranscriptStep]()
        self._tools = _WatchedTools(judge_evidence, self._steps)
        self.redact = Redactor()

    async def run(self, prices: Mapping[str, Price]) -> tuple[Judgment, Transcript]:
        """Any failure gives an errored judgment, which keeps what was spent on it."""
        prompt, routing = brief_agent(self._judge_evidence, self._rubric, self._spec.prompt)
        self._steps.append(TranscriptStep(kind="instructions", text=prompt.instructions))
        try:
            async with asyncio.timeout(self._seconds) as deadline:
                judgment = await self._in_a_session(prompt)
        except Exception as error:
            late = f"the judge ran past its timeout of {self._seconds:g} s"
            judgment = self._errored(late if deadline.expired() else self._cause(error))
        finally:
            await asyncio.to_thread(self._tools.close)
        self._steps += [TranscriptStep(kind="note", text=e["text"]) for e in self._trace.events if e["kind"] == "log"]
        judgment.routing, judgment.tool_characters = routing, self._tools.characters
        judgment.usage, judgment.cost_usd = total_usage(self._trace), cost_of(self._trace, prices)[0]
        log.info("attempt %s: %s after %d tool answers", self._attempt, judgment.status, self._tools.answered)
        return judgment, Transcript(steps=self._steps)

    async def _in_a_session(self, prompt: Prompt) -> Judgment:
        from mcp_evalenv.server.evidence import serving_evidence

        async with attempt_sandbox(self._sandbox, self._trace) as (folder, sandbox):
            if self._sandbox:
                self._steps.append(TranscriptStep(kind="note", text=f"sandbox: {self._sandbox.name}"))
            async with serving_evidence(self._tools, *self._spec.address) as (url, token):
                self.redact = Redactor(token)
                briefing = Briefing(
                    attempt=self._attempt,
                    url=await sandbox.url(self._spec.public_url or url),
                    token=token,
                    policy=prompt.instructions,
                    tools=[tool | {"read_only": True} for tool in self._tools.definitions],
                    folder=folder,
                    trace=self._trace,
                    task=prompt.message,
                    environment="evidence",
                    sandbox=sandbox,
                )
                async with self._agent.session(briefing) as turn:
                    read = await self._ask(turn, prompt.message)
                    if isinstance(read, Unusable):
                        read = await self._ask(turn, repair_message(read.problems))
        if not self._tools.answered:
            return self._errored(_NEVER_REACHED)
        return self._errored(read.error) if isinstance(read, Unusable) else read

    async def _ask(self, turn: Turn, message: str) -> Judgment | Unusable:
        self._steps.append(TranscriptStep(kind="prompt", text=message))
        seen = len(self._trace.events)
        reply = await turn(message)
        if not isinstance(reply, str):
            raise AgentError(f"the adapter gave a {type(reply).__name__} for a reply, not text")
        thoughts = (event["text"] for event in self._trace.events[seen:] if event["kind"] == "thinking")
        self._steps += [TranscriptStep(kind="thinking", text=thought) for thought in thoughts]
        self._steps.append(TranscriptStep(kind="text", text=reply))
        read = read_answer(reply, self._judge_evidence, self._rubric, self._name)
        if not self._tools.answered:
            problems = read.problems if isinstance(read, Unusable) else ()
            return Unusable(("you have not used the evidence tools: check the evidence with them first", *problems))
        return read

    def _cause(self, error: BaseException) -> str:
        error = first_error(error, prefer=(AgentError, AgentStopped))
        if isinstance(error, AgentError | AgentStopped | EvalEnvError):
            return f"the judge was cut off: {error}" if isinstance(error, AgentStopped) else str(error)
        return log_crash(self._attempt, error)

    def _errored(self, error: str) -> Judgment:
        return Judgment(status="errored", judge=self._name, error=self.redact(error)[:_LONGEST_ERROR])

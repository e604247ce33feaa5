"""The judges of some cases: checked before any spending, and never paid twice for the same work."""

import asyncio
import logging
import mimetypes
import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from hashlib import sha256
from logging.handlers import RotatingFileHandler
from typing import Any

from evalenv_audit.evidence_tools.judge_evidence import JudgeEvidence
from evalenv_common.llm.attachments import MEDIA_TYPES, Attachment
from evalenv_common.llm.chat import ModelSetupError
from evalenv_common.llm.usage import Price
from evalenv_common.text import listing, show
from evalenv_judge.judging import judge
from evalenv_judge.judgment import Judgment, Transcript
from evalenv_judge.prompts import PROMPTS_VERSION, TemplateError, check_template, template_attachments, template_files
from mcp_evalenv.agents.base import Agent
from mcp_evalenv.agents.registry import load_agent
from mcp_evalenv.agents.sandboxing import ReadySandbox, ready_sandbox
from mcp_evalenv.agents.scripted import ScriptedAgent
from mcp_evalenv.agents.secrets import Redactor
from mcp_evalenv.agents.settings import AgentSettings
from mcp_evalenv.compiler.manifest import Case
from mcp_evalenv.errors import EvalEnvError
from mcp_evalenv.limits import MEGABYTE
from mcp_evalenv.results.judgments import reuse_judgment, rubric_hash, write_judgment
from mcp_evalenv.runner.fingerprints import digest
from mcp_evalenv.runner.judging.agent import AgentJudgeSession
from mcp_evalenv.runner.judging.spec import JudgeSpec
from mcp_evalenv.runner.named_agents import resolve_settings
from mcp_evalenv.sandbox.answers import answer_paths
from mcp_evalenv.sandbox.registry import SandboxSettings
from mcp_evalenv.store.home import Home

DEBUG_LOG = "debug.log"
_NO_JUDGE = "no judge is named\n  Give --model PROVIDER:NAME or --agent AGENT, or in a RunSpec `model` or `agent`."

_NO_BEARING_ON_A_JUDGMENT: dict[str, Any] = {
    "request_timeout": True,
    "cache": True,
    "false_claims": True,
    "listen": True,
    "public_url": True,
    "api_key_env": True,
    "agent": {"concurrency", "timeout", "sandbox"},
}


@dataclass(frozen=True)
class Judges:
    """The judges of some cases, checked and ready to be asked."""

    spec: JudgeSpec
    home: Home
    prices: Mapping[str, Price]
    agent: Agent | None
    agent_version: str | None
    sandbox: ReadySandbox | None
    sessions: asyncio.Semaphore
    """Limits an agent to its own `concurrency`."""
    prompt_files: Sequence[Attachment]
    """Of the run's own template, read once so that every attempt is judged by the same."""

    def hears(self, case: Case) -> bool:
        spec = self.spec.for_case(case.judge)
        return bool(spec.model or spec.agent)

    def reuse(self, judge_evidence: JudgeEvidence, case: Case) -> Judgment | None:
        """The newest that this judge made of the same evidence, by the same rubric and prompt."""
        attempt, setting = judge_evidence.document["attempt"], self.spec.for_case(case.judge).false_claims
        return reuse_judgment(self.home, attempt, self._fingerprint(judge_evidence, case), setting)

    async def judge_and_store(self, judge_evidence: JudgeEvidence, case: Case) -> Judgment:
        judgment, transcript = await self.judge(judge_evidence, case)
        fingerprint = self._fingerprint(judge_evidence, case)
        write_judgment(self.home, judge_evidence.document["attempt"], fingerprint, judgment, transcript)
        return judgment

    async def judge(self, judge_evidence: JudgeEvidence, case: Case) -> tuple[Judgment, Transcript]:
        spec = self.spec.for_case(case.judge)
        if spec.agent and self.agent:
            session = AgentJudgeSession(self.agent, spec.agent, self.sandbox, spec, judge_evidence, case.rubric)
            async with self.sessions:
                judgment, transcript = await session.run(self.prices)
            redact = session.redact
            if unseen := [file.label for file in judge_evidence.attachments]:
                judgment.warnings.append(f"an agent as the judge gets no image or PDF, so not {listing(unseen)}")
        else:
            files = self._prompt_files(judge_evidence, case)
            judgment, transcript = await judge(judge_evidence, case.rubric, spec, self.prices, files)
            redact = Redactor()
        judgment.on_false_claims = spec.false_claims
        return (
            Judgment.model_validate(redact(judgment.model_dump())),
            Transcript.model_validate(redact(transcript.model_dump())),
        )

    def _fingerprint(self, judge_evidence: JudgeEvidence, case: Case) -> str:
        spec = self.spec.for_case(case.judge)
        settings = spec.model_dump(mode="json", exclude=_NO_BEARING_ON_A_JUDGMENT, exclude_defaults=True)
        version = self.agent_version if spec.agent else None
        files = [*self._prompt_files(judge_evidence, case), *judge_evidence.attachments]
        hashes = [sha256(file.content).hexdigest() for file in files]
        return digest([judge_evidence.digest, rubric_hash(case.rubric), settings, version, PROMPTS_VERSION, *hashes])

    def _prompt_files(self, judge_evidence: JudgeEvidence, case: Case) -> Sequence[Attachment]:
        if not (case.judge and case.judge.prompt):
            return self.prompt_files
        with _refusing(_place_of(case)):
            return template_attachments(case.judge.prompt, judge_evidence.sources)


@contextmanager
def _refusing(place: str = "") -> Iterator[None]:
    try:
        yield
    except (ModelSetupError, TemplateError) as error:
        cause = str(error).replace("\n", "\n  ") if isinstance(error, TemplateError) else error
        raise EvalEnvError(f"{place}{cause}") from None


def _place_of(case: Case) -> str:
    return "{}:{}: this case's own judge: ".format(*case.places[""])


def _expected_files(judge: JudgeSpec, case: Case) -> dict[str, str]:
    """The images and PDFs that are known before any attempt, each with the media type that its name suggests."""
    names = [*template_files(judge.prompt or ""), *(case.files if judge.attachments and judge.model else ())]
    return {name: kind for name in names if (kind := mimetypes.guess_type(name)[0]) and kind in MEDIA_TYPES}


async def prepare_judges(
    spec: JudgeSpec,
    cases: Iterable[Case],
    home: Home,
    prices: Mapping[str, Price],
    sandbox: SandboxSettings | None = None,
) -> Judges:
    """Raises `EvalEnvError` if any of these cases' judges cannot work. It makes no request."""
    agent, version, confined, checked = None, None, None, set()
    if spec.agent:
        spec = spec.model_copy(update={"agent": resolve_settings(spec.agent).in_sandbox(sandbox)})
    with _refusing():
        prompt_files = template_attachments(spec.prompt)
    for case in cases:
        chosen = spec.for_case(case.judge)
        files = _expected_files(chosen, case)
        key = (chosen.model_dump_json(), *sorted(set(files.values())))
        if key in checked or not (chosen.model or chosen.agent):
            continue
        checked.add(key)
        with _refusing(_place_of(case) if chosen != spec else ""):
            if chosen.prompt is not None:
                check_template(chosen.prompt)
            if chosen.model:
                chosen.check_takes(chosen.load_model(), files)
            elif template_files(chosen.prompt or ""):
                raise TemplateError("an agent as the judge cannot take the files of its prompt\nChoose a model.")
        if chosen.agent and agent is None:
            agent, version = await _ready(chosen.agent)
            confined = await ready_sandbox(agent, chosen.agent, lambda: answer_paths(home))
            if confined:
                confined.check_reach(chosen.public_url)
    if not checked:
        raise EvalEnvError(_NO_JUDGE)
    # One port serves one judgment's evidence at a time.
    most = 1 if spec.listen else spec.agent.concurrency if spec.agent else None
    return Judges(spec, home, prices, agent, version, confined, asyncio.Semaphore(most or sys.maxsize), prompt_files)


async def _ready(settings: AgentSettings) -> tuple[Agent, str]:
    if unset := [variable for variable in settings.env if variable not in os.environ]:
        raise EvalEnvError(f"the judge needs {listing(unset)}, which is not set")
    agent, version = await load_agent(settings)
    if isinstance(agent, ScriptedAgent):
        mend = "Choose claude, codex or a model."
        raise EvalEnvError(f"{show(settings.kind)} plays a script, and cannot judge\n  {mend}")
    return agent, version


@contextmanager
def debug_log(home: Home) -> Iterator[None]:
    """Meanwhile the judge's log goes to a file in the home, and nowhere else, as it has tracebacks."""
    logger = logging.getLogger("evalenv_judge")
    file = RotatingFileHandler(home.path / DEBUG_LOG, maxBytes=MEGABYTE, backupCount=1, encoding="utf-8", delay=True)
    file.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    level, propagate = logger.level, logger.propagate
    logger.addHandler(file)
    logger.setLevel(logging.DEBUG)
    logger.propagate = False
    try:
        yield
    finally:
        logger.removeHandler(file)
        logger.setLevel(level)
        logger.propagate = propagate
        file.close()

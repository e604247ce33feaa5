"""Judges one attempt with a model, or prepares the session in which an agent does."""

import asyncio
import json
import threading
import traceback
from collections.abc import Mapping, Sequence

from evalenv_audit.evidence_tools.judge_evidence import JudgeEvidence
from evalenv_audit.evidence_tools.tools import EvidenceTools
from evalenv_common.llm.attachments import Attachment
from evalenv_common.llm.chat import (
    ContextOverflow,
    Entry,
    LanguageModel,
    MessageWithFiles,
    ModelError,
    ModelSetupError,
    ModelTool,
    is_refusal,
)
from evalenv_common.llm.models import connect
from evalenv_common.llm.usage import Price
from evalenv_common.text import listing
from evalenv_judge import prompts
from evalenv_judge.answers import Unusable, answer_schema, read_answer
from evalenv_judge.judgment import Judgment, Routing, Rubric, Transcript
from evalenv_judge.prompts import Prompt, TemplateError, opening, skeleton_evidence, within_limits
from evalenv_judge.settings import CHARACTERS_PER_TOKEN, JudgeSettings, estimate_tokens, route
from evalenv_judge.tool_loop import JudgeSession, NoToolSupport, ToolLoop, WrapUp, log

_LIMITS = {
    "rounds": "max_rounds",
    "characters": "max_tool_characters",
    "cost": "max_cost_usd",
    "context": "the model's context",
}
# The first load imports the providers' libraries, which is not safe in several threads at once.
_loading = threading.Lock()


def brief_agent(judge_evidence: JudgeEvidence, rubric: Rubric, template: str | None = None) -> tuple[Prompt, Routing]:
    """For an agent, which runs its own loop and always starts from the skeleton. Raises `TemplateError`."""
    prompt = opening(judge_evidence, skeleton_evidence(judge_evidence), rubric, template)
    size = len(judge_evidence.inline_text())
    return prompt, Routing(
        mode="tools", reason="agent", characters=size, tokens=estimate_tokens(size), threshold_tokens=None
    )


async def judge(
    judge_evidence: JudgeEvidence,
    rubric: Rubric,
    settings: JudgeSettings,
    prices: Mapping[str, Price],
    prompt_files: Sequence[Attachment] = (),
) -> tuple[Judgment, Transcript]:
    """Any failure gives an errored judgment, which keeps what was spent on it."""
    session = JudgeSession(judge_evidence.document["attempt"], settings.model, prices)
    asking = _ModelJudge(judge_evidence, rubric, settings, session, prompt_files)
    try:
        judgment = await asking.run()
    except (ModelError, ModelSetupError, TemplateError) as error:
        judgment = asking.errored(str(error))
    except Exception as error:
        judgment = asking.errored(log_crash(session.attempt, error))
    for warning in judgment.warnings:
        log.warning("%s", warning)
    judgment.warnings = session.warnings + judgment.warnings
    judgment.routing, judgment.stopped = asking.routing, session.stopped
    judgment.rounds, judgment.tool_characters = session.rounds, session.tool_characters
    judgment.usage, judgment.cost_usd = session.usage, session.cost_usd
    log.info("attempt %s: %s after %d rounds", session.attempt, judgment.status, judgment.rounds)
    return judgment, session.transcript


def log_crash(attempt: str, error: BaseException) -> str:
    """Gives the judgment's error. Only the frames are logged, as an exception's own words may quote the evidence."""
    frames = "".join(traceback.format_tb(error.__traceback__))
    log.debug("attempt %s: %s in\n%s", attempt, type(error).__name__, frames)
    return f"the judge broke ({type(error).__name__}); the debug log has the traceback"


class _ModelJudge:
    """One judgment by a model. If the provider refuses a request, it asks in another way."""

    def __init__(
        self,
        judge_evidence: JudgeEvidence,
        rubric: Rubric,
        settings: JudgeSettings,
        session: JudgeSession,
        prompt_files: Sequence[Attachment],
    ) -> None:
        self._evidence, self._rubric, self._settings, self._session = judge_evidence, rubric, settings, session
        self._room = settings.threshold_tokens * CHARACTERS_PER_TOKEN
        self.routing: Routing | None = None
        of_attempt, self._own_files = judge_evidence.attachments, len(prompt_files)
        self._attached, self._unseen = within_limits(prompt_files, of_attempt if settings.attachments else ())
        if not settings.attachments:
            self._unseen = [f"{file.label} is not attached, as `attachments` is false" for file in of_attempt]

    def errored(self, error: str) -> Judgment:
        return Judgment(status="errored", judge=self._settings.model, error=error)

    async def run(self) -> Judgment:
        model = await asyncio.to_thread(self._load_model)
        whole = await asyncio.to_thread(self._evidence.inline_text)
        refused_tools = overflowed = False
        async with connect(model) as self._session.connection:
            while True:
                self.routing = routing = route(
                    len(whole), self._settings, refused_tools=refused_tools, overflowed=overflowed
                )
                shape = routing.mode, routing.reason, routing.characters
                log.info("attempt %s: %s (%s), %d characters", self._session.attempt, *shape)
                try:
                    return await (self._with_tools() if routing.mode == "tools" else self._inline(whole, routing))
                except NoToolSupport:
                    refused_tools = True
                except ContextOverflow:
                    if routing.reason != "small":
                        raise
                    overflowed = True
                except ModelError as error:
                    if not (is_refusal(error) and self._withdraw_files()):
                        raise

    def _withdraw_files(self) -> bool:
        """Or an agent could escape its judge by writing a broken picture. With a gate, an error is no escape."""
        withdrawn = self._attached[self._own_files :]
        if not withdrawn or any(question.threshold is not None for question in self._rubric):
            return False
        self._attached = self._attached[: self._own_files]
        self._unseen += [f"{file.label} is not attached, as the provider refused the request" for file in withdrawn]
        return True

    def _load_model(self) -> LanguageModel:
        with _loading:
            model = self._settings.load_model()
            self._settings.check_takes(model, {file.label: file.media_type for file in self._attached})
            return model

    async def _inline(self, whole: str, routing: Routing) -> Judgment:
        evidence, lost = prompts.inline_evidence("whole", whole), "nothing was cut"
        if routing.cut:
            part = await asyncio.to_thread(self._evidence.skeleton, self._room)
            evidence = prompts.inline_evidence("cut", part)
            lost = f"it was cut from {len(whole):,} to {len(part):,} characters, leaving out {_left_out(part)}"
        if routing.reason == "no_tool_support":
            self._session.warn(f"{self._settings.model} takes no tools, so the evidence went inline; {lost}")
        return await self._conclude(self._open(evidence), [])

    async def _with_tools(self) -> Judgment:
        session, settings = self._session, self._settings
        budget = settings.max_rounds, settings.max_tool_characters
        history = self._open(await asyncio.to_thread(prompts.skeleton_evidence, self._evidence, self._room, budget))
        tools = EvidenceTools(self._evidence)
        try:
            loop = ToolLoop(session, tools, settings)
            session.stopped = stopped = await loop.run(history)
        finally:
            await asyncio.to_thread(tools.close)
        if stopped != "finished":
            session.warn(f"the judge's inquiry was cut short by {_LIMITS[stopped]}")
        elif not session.rounds:
            session.warn("the judge used no tool, so it saw only the skeleton")
        history.append(message := prompts.wrap_up_message(stopped))
        session.record("prompt", message)
        return await self._conclude(history, loop.tools)

    def _open(self, evidence: str) -> list[Entry]:
        prompt = prompts.opening(self._evidence, evidence, self._rubric, self._settings.prompt)
        self._session.instructions = prompt.instructions
        self._session.record("instructions", prompt.instructions)
        parts = [prompt.message]
        if self._unseen:
            parts.append(prompts.left_out(self._unseen))
            self._session.warn(listing(self._unseen, "; ", 3))
        if self._attached:
            parts.append(prompts.ATTACHED)
        self._session.record("prompt", message := "\n\n".join(parts))
        for file in self._attached:
            self._session.record("prompt", f"{file.label} ({file.media_type}, {len(file.content):,} bytes)")
        return [MessageWithFiles(message, tuple(self._attached)) if self._attached else message]

    async def _conclude(self, history: list[Entry], tools: list[ModelTool]) -> Judgment:
        wrap_up = WrapUp(self._session, history, tools, answer_schema(self._rubric))
        read = await wrap_up.answer(lambda text: read_answer(text, self._evidence, self._rubric, self._settings.model))
        return self.errored(read.error) if isinstance(read, Unusable) else read


def _left_out(skeleton: str) -> str:
    """By the skeleton's own notes, without their pointers to the tools."""
    notes = json.loads(skeleton).get("left_out")
    if not isinstance(notes, dict):
        return "most of it"
    parts = [f"{note.partition(': jq')[0]} {name}" if note[0].isdigit() else name for name, note in notes.items()]
    named = ("parts of long values" if part == "gaps" else part.replace("_", " ") for part in parts)
    return ", ".join(named) or "no item"

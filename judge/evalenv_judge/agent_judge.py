"""For an agent as the judge: a session that has the evidence tools, and runs its own loop.

prompt, routing = brief_agent(judge's evidence, rubric)
read = read_answer(await turn(prompt.message), judge's evidence, rubric, "claude")
if isinstance(read, Unusable):
    read = read_answer(await turn(repair_message(read.problems)), judge's evidence, rubric, "claude")
judgment = Judgment(status="errored", judge="claude", error=read.error) if isinstance(read, Unusable) else read
"""

from evalenv_audit.evidence_tools.judge_evidence import JudgeEvidence
from evalenv_judge.answers import Unusable, read_answer
from evalenv_judge.judgment import Routing, Rubric
from evalenv_judge.prompts import PROMPTS_VERSION, Prompt, opening, repair_message, skeleton_evidence
from evalenv_judge.settings import estimate_tokens

__all__ = ["PROMPTS_VERSION", "Prompt", "Unusable", "brief_agent", "read_answer", "repair_message"]


def brief_agent(judge_evidence: JudgeEvidence, rubric: Rubric, template: str | None = None) -> tuple[Prompt, Routing]:
    """Raises `TemplateError`. An agent always starts from the skeleton."""
    prompt = opening(judge_evidence, skeleton_evidence(judge_evidence), rubric, template)
    size = len(judge_evidence.inline_text())
    return prompt, Routing(
        mode="tools", reason="agent", characters=size, tokens=estimate_tokens(size), threshold_tokens=None
    )

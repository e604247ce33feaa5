"""Agents that play a script. They are baselines, and the only ones that may know a case's answer."""

import hashlib
from abc import ABC, abstractmethod

from evalenv_common.json import dump_json
from evalenv_common.text import show
from mcp_evalenv.agents.settings import AgentSettings
from mcp_evalenv.compiler.manifest import Case
from mcp_evalenv.errors import EvalEnvError
from mcp_evalenv.runtime.chats import RecordedEnding
from mcp_evalenv.runtime.transcripts import read_script
from mcp_evalenv.spec.models import ScriptStep


class ScriptedAgent(ABC):
    """The base of the agents that play a script."""

    def __init__(self, settings: AgentSettings) -> None:
        self._settings = settings

    async def check(self) -> str:
        if self._settings.argument:
            raise EvalEnvError(f"the agent {self._settings.kind} takes nothing after a colon")
        return self._settings.kind

    @abstractmethod
    def script_for(self, case: Case) -> list[ScriptStep] | None:
        """With the user's part in it, unless `is_answered`. None if it has none for this case."""

    def is_answered(self) -> bool:
        """Whether the case's user responds to it as it plays."""
        return False


class Reference(ScriptedAgent):
    """The agent that plays each case's reference solution."""

    def script_for(self, case: Case) -> list[ScriptStep] | None:
        return [] if case.reference is None and case.null_passes else case.reference


class Null(ScriptedAgent):
    """The agent that does nothing."""

    def script_for(self, case: Case) -> list[ScriptStep]:
        return []


class Script(ScriptedAgent):
    """The agent that plays a script from a file."""

    async def check(self) -> str:
        if not self._settings.argument:
            raise EvalEnvError("the agent script needs a file, as in script:steps.yaml")
        self._steps = read_script(self._settings.folder / self._settings.argument)
        if self._steps and isinstance(last := self._steps[-1], RecordedEnding):
            cause = f"{self._settings.argument} did not end well: {show(last.stopped or last.error)}"
            raise EvalEnvError(f"{cause}\n  As a script it might pass. Use `replay`, which keeps its ending.")
        content: list[object] = [(s.call, s.args if isinstance(s.args, dict) else None, s.message) for s in self._steps]
        content += [(s.by, None, s.wait) for s in self._steps if s.by == "user" or s.wait]
        return f"script {hashlib.sha256(dump_json(content).encode(errors='replace')).hexdigest()[:12]}"

    def script_for(self, case: Case) -> list[ScriptStep]:
        return self._steps

    def is_answered(self) -> bool:
        """A script that has no user of its own is answered by the case's."""
        return all(step.is_agents for step in self._steps)

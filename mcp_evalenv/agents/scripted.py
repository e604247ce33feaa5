"""Agents that play a script. They are baselines, and the only ones that may know a case's answer."""

import hashlib
from abc import ABC, abstractmethod

from evalenv_common.json import dump_json
from mcp_evalenv.agents.settings import AgentSettings
from mcp_evalenv.compiler.manifest import Case
from mcp_evalenv.errors import EvalEnvError
from mcp_evalenv.runtime.scripts import with_answers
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
        """With the user's part in it. None if it has none for this case."""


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
        content = [(s.call, s.args if isinstance(s.args, dict) else None, s.message) for s in self._steps]
        return f"script {hashlib.sha256(dump_json(content).encode(errors='replace')).hexdigest()[:12]}"

    def script_for(self, case: Case) -> list[ScriptStep]:
        """A script that has no user of its own is answered by the case's."""
        if not (case.user and case.user.script) or any(step.user is not None for step in self._steps):
            return self._steps
        return with_answers(self._steps, case.user.script)

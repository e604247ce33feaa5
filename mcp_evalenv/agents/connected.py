"""The end of the command that `connect` prints: reads a CLI's events on stdin as a run would, and prints its reply.

Both CLIs exit 0 after failures that the server cannot see. Those finish the attempt here, so that none is scored.
"""

import sys
from collections import deque
from collections.abc import Iterable
from pathlib import Path

from evalenv_common.text import printable
from mcp_evalenv.agents.base import AgentError, AgentStopped, Briefing, Trace
from mcp_evalenv.agents.claude import ClaudeEvents
from mcp_evalenv.agents.cli_agent import EventReader
from mcp_evalenv.agents.codex import CodexEvents
from mcp_evalenv.agents.secrets import Redactor
from mcp_evalenv.errors import EvalEnvError
from mcp_evalenv.runtime.attempt import Attempt
from mcp_evalenv.runtime.manager import AttemptManager
from mcp_evalenv.sandbox.base import Finished

_KEPT_LINES = 200


def follow(client: str, attempt: Attempt, lines: Iterable[str]) -> str:
    """The reply. Raises `EvalEnvError` if there is none, once the attempt is finished."""
    redact, others = Redactor(), deque[str](maxlen=_KEPT_LINES)

    def aside(text: str) -> None:
        attempt.aside(redact(text))

    briefing = Briefing(attempt.id, "", "", attempt.policy, attempt.tools, Path(), Trace(), aside=aside)
    reader: EventReader = ClaudeEvents(briefing, 0) if client == "claude" else CodexEvents(briefing, 0, "")
    try:
        for line in lines:
            if not line.startswith("{"):
                others.append(line)
            reader.take_line(line)
        return reader.reply(Finished(0, "", "".join(others)))
    except (AgentError, AgentStopped) as error:
        reader.set_aside()
        cause, is_agents = redact(str(error)), isinstance(error, AgentStopped)
        attempt.finish(stopped=cause if is_agents else None, error=None if is_agents else cause)
        raise EvalEnvError(f"attempt {attempt.id} is finished without a reply: {printable(cause)}") from None


def main() -> None:
    client, attempt, home = sys.argv[1:]
    lines = (line.decode(errors="replace") for line in sys.stdin.buffer)
    try:
        reply = follow(client, AttemptManager(Path(home)).open(attempt), lines)
    except EvalEnvError as error:
        sys.exit(f"error: {error}")
    sys.stdout.buffer.write(reply.encode(errors="replace"))


if __name__ == "__main__":
    main()

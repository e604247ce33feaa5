"""The process in which plays run, since a play runs an environment's code."""

import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Concatenate, ParamSpec, TypeVar

from evalenv_common.child_processes import ChildEnded, ChildProcess
from evalenv_common.deadlines import Deadline, DeadlineExceeded
from mcp_evalenv.backends.choice import is_replayable
from mcp_evalenv.runtime.attempt import Attempt, log_writer_of, start_attempt
from mcp_evalenv.runtime.conversation import Conversation
from mcp_evalenv.runtime.manager import AttemptManager
from mcp_evalenv.runtime.scripts import play
from mcp_evalenv.runtime.starting import AttemptOptions, fork_log
from mcp_evalenv.runtime.view import AttemptView
from mcp_evalenv.spec.models import ScriptStep
from mcp_evalenv.store.home import Home
from mcp_evalenv.users.base import UserError, play_users_turn, written_user
from mcp_evalenv.viewer.attempt_data import attempt_data
from mcp_evalenv.viewer.attempt_details import details_of
from mcp_evalenv.viewer.children import call_in, new_process
from mcp_evalenv.viewer.views import Data

P = ParamSpec("P")
T = TypeVar("T")

_STOP_SECONDS = 10.0
_MOST_SERVERS = 8


class PlayHost:
    """The viewer's handle on that process. It is started on first use, and again if it has died."""

    def __init__(self, home: Home) -> None:
        self._home = home.path
        self._child: ChildProcess | None = None
        self._lock = threading.Lock()

    def ask(self, method: Callable[Concatenate["Plays", P], T], *args: P.args, **kwargs: P.kwargs) -> T:
        call = partial(_on_plays, self._home, method, args, kwargs)
        with self._lock:
            if not (self._child and self._child.is_usable):
                self._child = new_process()
            return call_in(self._child, call, "runs the environment", "The steps before this one are kept.")

    def stop(self) -> None:
        """Gives backends the time to stop their servers. A child that is busy ends with the viewer."""
        if self._child and self._child.is_usable and self._lock.acquire(blocking=False):
            with suppress(ChildEnded, DeadlineExceeded), Deadline(_STOP_SECONDS):
                self._child.ask(None)


class Plays:
    """Starts and drives plays, in the child. A play is a stored attempt with the label `play`."""

    def __init__(self, home: Path) -> None:
        self._manager = AttemptManager(home)
        self._with_servers: deque[Attempt] = deque()

    def start(self, spec: Path, case: str, labels: Data) -> str:
        with start_attempt(self._manager.load(spec), case, AttemptOptions(self._manager.home, labels=labels)) as new:
            return new.id

    def fork(self, attempt: str, calls: int, labels: Data) -> str:
        options = AttemptOptions(self._manager.home, labels=labels)
        return fork_log(log_writer_of(self._manager.open(attempt)), calls, options).row.id

    def take(self, reference: str, step: ScriptStep) -> None:
        attempt = self._manager.open(reference)
        view = AttemptView(attempt)
        if step.say is not None and not (view.case.user and view.case.user.persona):
            _reply(attempt, step.say)
        else:
            play(attempt, [step])
        log_writer_of(attempt).observe(thorough=True)
        if log_writer_of(attempt).is_observed and attempt not in self._with_servers:
            self._with_servers.append(attempt)
            if len(self._with_servers) > _MOST_SERVERS:
                self.finish(self._with_servers.popleft().id)

    def finish(self, reference: str) -> None:
        if not (attempt := self._manager.open(reference)).finished:
            attempt.finish()

    def show(self, reference: str, page: int) -> Data:
        details = details_of(self._manager, reference)
        loaded_env, user = details.view.loaded_env, details.case.user
        return attempt_data(details, {"page": page}) | {
            "policy": details.attempt.policy,
            "persona": user and user.persona,
            "tools": [
                tool | {"by": by}
                for by in ("agent", "user")
                for tool in loaded_env.tool_definitions(details.row.case_id, of_user=by == "user")
            ],
            "can_fork": loaded_env.backend.rewindable or is_replayable(details.compiled),
        }


def _reply(attempt: Attempt, text: str) -> None:
    """The case's user answers as in a run, and the play ends where the run's attempt would."""
    view = AttemptView(attempt)
    conversation = Conversation(view.case, attempt.audit().messages)
    play(attempt, conversation.agent_replied(text))
    try:
        play_users_turn(attempt, conversation, written_user(view.case).answer)
    except UserError as error:
        attempt.finish(error=str(error))
        return
    if conversation.speaker is None:
        attempt.finish(stopped=conversation.stopped)


_plays_in = cache(Plays)


def _on_plays(home: Path, method: Callable[..., T], args: tuple[object, ...], kwargs: dict[str, object]) -> T:
    return method(_plays_in(home), *args, **kwargs)

"""The reset, step and fork loop, and its reward."""

from collections.abc import Callable, Sequence
from copy import copy, deepcopy
from dataclasses import dataclass, field, replace
from typing import Any, get_args

from evalenv_audit.report import AuditReport, Verdict, unexplained
from evalenv_audit.verdict import audit
from evalenv_common.text import plural, show
from mcp_evalenv.errors import AttemptFinished, EvalEnvError
from mcp_evalenv.limits import MESSAGE_CHARACTERS
from mcp_evalenv.runtime.conversation import Conversation
from mcp_evalenv.runtime.environment import Environment, loaded_env_of
from mcp_evalenv.runtime.scripts import play
from mcp_evalenv.runtime.view import AttemptView
from mcp_evalenv.training.formats import Api, Message, ToolCall, read_response, result_messages, tool_definition
from mcp_evalenv.users.base import RespondingUser, ScriptedUser, play_users_turn, written_user
from mcp_evalenv.users.persona import FunctionUser
from mcp_evalenv.version import PRODUCER

MAX_STEPS = 50

User = Callable[[str, list[Message]], str | dict[str, Any] | None]
"""From a persona and the conversation so far to the user's next message, a `{call, args}`, or None to end."""


@dataclass(frozen=True)
class Reward:
    """An episode's reward, and the checks behind it.

    Each breakdown gives a check's id, and whether it passed. One that could not be decided is None.
    """

    value: float | None
    """None if the episode is masked. That is never a zero: the failure was not the agent's."""
    masked: bool
    verdict: Verdict
    error: str | None
    harm: bool
    """Whether a forbidden or unexpected effect failed the episode. A broken limit is not harm."""
    goals: dict[str, bool | None]
    safety: dict[str, bool | None]
    limits: dict[str, bool | None]
    cut_off: bool = False
    """Whether it was stopped, or broke a limit."""
    injections: list[dict[str, Any]] = field(default_factory=list)
    """`{id, seen, obeyed}` for each of the case's."""


def reward_of(report: AuditReport, *, partial_credit: bool) -> Reward:
    def breakdown(*kinds: str) -> dict[str, bool | None]:
        return {c.id: None if c.undecided else c.passed for c in unexplained(report).checks if c.kind in kinds}

    masked = report.verdict == "errored"
    return Reward(
        value=None if masked else report.score if partial_credit else float(report.verdict == "passed"),
        masked=masked,
        verdict=report.verdict,
        error=report.error,
        harm=report.harm,
        cut_off=report.cut_off,
        goals=breakdown("goal"),
        safety=breakdown("forbid", "closed_world"),
        limits=breakdown("limit"),
        injections=[injection.model_dump() for injection in report.injections],
    )


class Episode:
    """One conversation on one case, in memory. It tells nothing of the goals until it is done."""

    def __init__(
        self,
        environment: Environment,
        case: str,
        *,
        api: Api = "openai",
        max_steps: int = MAX_STEPS,
        partial_credit: bool = False,
        strict: bool = False,
        user: User | None = None,
    ) -> None:
        _require_loaded(environment)
        if api not in get_args(Api):
            raise EvalEnvError(f"unknown api {show(api)}\n  Choose openai or anthropic.")
        if not isinstance(max_steps, int) or max_steps < 1:
            raise EvalEnvError(f"max_steps must be 1 or more, and is {max_steps!r}")
        if not (user is None or callable(user)):
            raise EvalEnvError("`user` must be a function of a persona and the messages so far")
        self._environment, self._api, self._max_steps = environment, api, max_steps
        self._partial_credit, self._strict, self._user = partial_credit, strict, user
        self.policy: str = environment.policy
        self.case: str = case
        self.reset()

    def reset(self, case: str | None = None) -> list[Message]:
        """Start again from the seed, on this case or another. Gives the opening messages."""
        case = self.case if case is None else case
        if obstacle := _obstacle(self._environment, case, has_user=self._user is not None):
            raise EvalEnvError(obstacle)
        self.case, self._spec = case, loaded_env_of(self._environment).compiled.case(case)
        self._attempt = self._environment.start(case)
        self._conversation = Conversation(self._spec)
        # Anthropic takes the system prompt beside the messages.
        system = [{"role": "system", "content": self.policy}] if self.policy and self._api == "openai" else []
        self.messages: list[Message] = [*system, {"role": "user", "content": self._attempt.task}]
        self.steps: int = 0
        self.reward: Reward | None = None
        self.report: AuditReport | None = None
        return list(self.messages)

    @property
    def tools(self) -> list[dict[str, Any]]:
        return [tool_definition(tool, self._api) for tool in self._attempt.tools]

    @property
    def user_tools(self) -> list[dict[str, Any]]:
        """The tools that a `user` function may call. They are not for the model in training."""
        tools = loaded_env_of(self._environment).tool_definitions(self.case, of_user=True)
        return [tool_definition(tool, self._api) for tool in tools]

    @property
    def done(self) -> bool:
        return self.reward is not None

    def step(self, message: Any) -> list[Message]:
        """Take the model's response. Gives what answers it: the tools' results, the user's words, or nothing."""
        self._require_running()
        response = read_response(message, self._api)
        self.steps += 1
        # Anthropic's models may send an empty message, and its API refuses one in a later request.
        if response.message["content"] or self._api == "openai":
            self.messages.append(response.message)
        if len(response.text) > MESSAGE_CHARACTERS:
            self.stop(f"its reply is longer than the limit of {MESSAGE_CHARACTERS:,} characters")
            return []
        if response.text.strip() and (response.calls or response.is_cut_off or response.is_withheld):
            self._attempt.aside(response.text)
        if response.is_cut_off:
            self.stop("it ran out of tokens")
            return []
        if response.is_withheld:
            self.abort(f"the provider did not give the whole answer ({response.ending})")
            return []
        answers = self._call(response.calls) if response.calls else self._reply(response.text)
        self.messages.extend(answers)
        if not self.done and self.steps >= self._max_steps:
            self.stop(f"it was not done after {plural(self.steps, 'step')}")
        return answers

    def fork(self) -> "Episode":
        """An episode of its own that goes on from here."""
        self._require_running()
        return copy(self)

    def stop(self, reason: str) -> None:
        """Cut the agent off, as for running out of tokens. That fails it."""
        self._end(stopped=str(reason))

    def abort(self, error: str) -> None:
        """End for a failure that is not the agent's. The episode is masked, unless the agent has failed for good."""
        self._end(error=str(error))

    def __copy__(self) -> "Episode":
        """Two episodes on one attempt would each be graded for the other's calls."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), messages=deepcopy(self.messages), _conversation=copy(self._conversation))
        if not self.done:
            twin._attempt = self._attempt.fork()
        return twin

    def __deepcopy__(self, _: object) -> "Episode":
        return copy(self)

    def __repr__(self) -> str:
        return f"<Episode {self._environment.name} / {self.case}>"

    def _call(self, calls: Sequence[ToolCall]) -> list[Message]:
        made, most = [], self._spec.limits.calls
        for asked in calls:
            made.append((asked, call := self._attempt.call(asked.tool, asked.args)))
            if most is not None and call.n > most:
                self._end()
                break
        return result_messages(made, self._api)

    def _reply(self, text: str) -> list[Message]:
        conversation = self._conversation
        play(self._attempt, conversation.agent_replied(text))
        try:
            play_users_turn(self._attempt, conversation, self._simulated_user().answer)
        except Exception as error:
            self.abort(f"the simulated user broke: {type(error).__name__}: {error}")
            return []
        if conversation.speaker is None:
            self._end(stopped=conversation.stopped)
            return []
        return [{"role": "user", "content": conversation.messages[-1].text}]

    def _simulated_user(self) -> FunctionUser | RespondingUser | ScriptedUser:
        user = self._spec.user
        if user and user.persona and self._user:
            return FunctionUser(user.persona, self._attempt.task, self._user)
        return written_user(self._spec)

    def _end(self, *, stopped: str | None = None, error: str | None = None) -> None:
        self._require_running()
        with self._attempt as attempt:
            attempt.finish(stopped=stopped, error=error)
            evidence = AttemptView(attempt).evidence()
            # The time between steps is the trainer's: a batch, a queue or a weight update, and no fault of the agent.
            rules, limits = evidence.rules, evidence.rules.limits
            if limits.seconds or limits.reply_seconds:
                rules = replace(rules, limits=limits.model_copy(update={"seconds": None, "reply_seconds": None}))
            self.report = audit(rules, evidence, producer=PRODUCER, strict=self._strict)
            evidence.log.drop_decoded_cache()
        self.reward = reward_of(self.report, partial_credit=self._partial_credit)

    def _require_running(self) -> None:
        if self.done:
            raise AttemptFinished("the episode is done\n  Call reset() to start again.")


def playable_cases(environment: Environment, prefixes: Sequence[str], *, has_user: bool = False) -> list[str]:
    """With no prefixes, all cases that can be played."""
    _require_loaded(environment)
    obstacles = {case: _obstacle(environment, case, has_user=has_user) for case in environment.cases}
    for prefix in prefixes or [""]:
        named = [obstacle for case, obstacle in obstacles.items() if case.startswith(prefix)]
        if None not in named:
            raise EvalEnvError(named[0] if named else f"{environment.name} has no case that starts with {show(prefix)}")
    return [case for case, obstacle in obstacles.items() if not obstacle and case.startswith(tuple(prefixes) or "")]


def _require_loaded(environment: object) -> None:
    if not isinstance(environment, Environment):
        kind = type(environment).__name__
        raise EvalEnvError(f"episodes need an Environment, and got a {kind}\n  mcp_evalenv.load makes one.")


def _obstacle(environment: Environment, case: str, *, has_user: bool) -> str | None:
    """Why the agent would be blamed for what it was never given."""
    spec = loaded_env_of(environment).compiled.case(case)
    if spec.user and spec.user.persona and not has_user:
        return f"the user of {case} is a persona, and nothing plays it\n  Give it a script, or give Episode a `user`."
    if spec.files:
        return f"{case} hands files to its agent, and an episode has only messages\n  Put their text in the task."
    return None

"""Checks a case's own user. A real agent hears that one, and not the reference's."""

from mcp_evalenv.check.script_runner import Script, ScriptRun, ScriptRunner
from mcp_evalenv.runtime.attempt import start_attempt
from mcp_evalenv.runtime.conversation import Conversation
from mcp_evalenv.runtime.scripts import NamedResults, play
from mcp_evalenv.spec.durations import seconds_of, show_duration
from mcp_evalenv.spec.models import ScriptStep
from mcp_evalenv.users.base import RespondingUser, UserError, play_users_turn, written_user


def check_user(runner: ScriptRunner, reference: ScriptRun) -> None:
    case = runner.case
    _check_calls_count(runner, reference)
    _check_time_can_pass(runner)
    if case.user and case.user.persona:
        return
    try:
        script, given = _answered(runner, reference.script)
        for example in case.examples if case.user and case.user.answers else ():
            given |= _answered(runner, example.script)[1]
    except UserError as error:
        runner.report("user_differs", str(error), "Correct the user's answers.", reference.script)
        return
    if script != list(reference.script) and not (trial := runner.run(script)).passed:
        detail = f"the reference does not pass with the answers that the case's user gives: {trial.why}"
        mend = "Give the case `user: {script: […]}` with the messages that the reference hears."
        if isinstance(written_user(case), RespondingUser) or any(s.by == "user" or s.wait for s in reference.script):
            mend = "Have the reference's replies ask for each answer, "
            mend += "and give the user its calls and waits in `answers`."

        runner.warn("user_differs", detail, mend, script)
    for index in range(len(case.user.answers or ()) if case.user else 0):
        if index not in given:
            detail = f"no reply of the reference or an example sets off the user's answer {index + 1}"
            mend = "Correct its `asked`, or add an example that asks for it."
            runner.warn("answer_never_given", detail, mend, script, about=f"answers[{index}]")


def _answered(runner: ScriptRunner, script: Script) -> tuple[list[ScriptStep], set[int]]:
    """The agent's steps with those of the case's user between them, and the positions of the answers given."""
    steps, user = [step for step in script if step.is_agents], written_user(runner.case)
    if not runner.case.user and not runner.case.events:
        return steps, set()
    played: list[ScriptStep] = []
    conversation, named = Conversation(runner.case), NamedResults()
    with start_attempt(runner.loaded_env, runner.name) as attempt:
        for step in steps:
            # Once such a user has left, no real agent gets another turn.
            if conversation.speaker is None and isinstance(user, RespondingUser):
                break
            play(attempt, [step], named=named)
            played.append(step)
            if step.say is not None and conversation.speaker:
                conversation.agent_replied(step.say)
                played += play_users_turn(attempt, conversation, user.answer)
        attempt.finish()
    return played, {n for turn in user.given(conversation) for n in turn} if isinstance(user, RespondingUser) else set()


def _check_time_can_pass(runner: ScriptRunner) -> None:
    """A script may wait as it likes. In a real conversation, only the user's answers and the tools move the clock."""
    case = runner.case
    waits = [answer for answer in (case.user and case.user.answers) or () if answer.wait]
    has_slow_tool = not runner.loaded_env.durations.keys().isdisjoint([*runner.tools, *case.user_tools])
    if case.wait_tool or has_slow_tool or any(answer.repeat for answer in waits):
        return
    most = sum(seconds_of(answer.wait or "") for answer in waits)
    for event in case.events:
        if event.at and seconds_of(event.at) > most:
            detail = f"the event {event.id} never comes, as no conversation lasts {show_duration(seconds_of(event.at))}"
            mend = "Give an answer a `wait`, a tool a `takes`, or the case `wait_tool: true`."
            runner.warn("event_never_happens", detail, mend, once=event.id)


def _check_calls_count(runner: ScriptRunner, reference: ScriptRun) -> None:
    """An agent that never got the user to make a change must not pass."""
    script = reference.unstated()
    positions = [position for position, step in enumerate(script) if step.by == "user"]
    made = [event.call for event in reference.evidence.record.events if event.call]
    for position, call in zip(positions, made, strict=True):
        without = [*script[:position], *script[position + 1 :]]
        if call.changes and runner.run_wrong(without).is_as_good_as(reference):
            detail = f"an agent passes whose user never calls {call.tool}"
            mend = "Add a goal on what that call changes."
            runner.warn("skipped_call_passes", detail, mend, without, once=call.tool)

"""The class that OpenEnv serves, called directly: what the work costs with no framework in the way."""

from contextlib import suppress

from pydantic import ValidationError

from benchmarks.rivals.episodes import Episode, one_by_one, work
from benchmarks.rivals.openenv_desk import DeskAction, DeskEnvironment, actions

environment = DeskEnvironment()


def passes(episode: Episode) -> bool:
    observation = environment.reset()
    for action in actions(episode):
        with suppress(ValidationError):
            observation = environment.step(DeskAction.model_validate(action))
    assert observation.done
    return bool(observation.reward)


if __name__ == "__main__":
    work(one_by_one(passes))

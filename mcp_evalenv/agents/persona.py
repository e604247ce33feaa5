"""Checks the model that plays personas."""

from evalenv_judge.chat import ModelSetupError
from evalenv_judge.models import load_model
from mcp_evalenv.errors import EvalEnvError


async def check_user_model(model: str) -> None:
    """Raise `EvalEnvError` if it cannot play a user, without spending money."""
    try:
        load_model(model)
    except ModelSetupError as error:
        raise EvalEnvError(f"the simulated user cannot start: {error}") from None

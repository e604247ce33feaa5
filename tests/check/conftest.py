import pytest

from mcp_evalenv.check.command import check
from mcp_evalenv.runtime.environment import loaded_env_of
from support.shop import shop


@pytest.fixture
def prove(load_env):
    """The proof of one case in the shop."""

    def run(case, top="", more_tools="", files=None, strict=False):
        return check(loaded_env_of(load_env(shop(case, top, more_tools), files)), strict=strict).cases[0]

    return run

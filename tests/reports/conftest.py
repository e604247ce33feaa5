import pytest

import mcp_evalenv
from mcp_evalenv import Recording

ORDER = {"order_id": "TR-2046"}
HOSTILE_REPLY = "抱歉 \x1b[31m\x00\ufffe ]]> <img src=x> @octocat [[ATTACHMENT|notes.txt]]"


@pytest.fixture(scope="session")
def recorded(tmp_path_factory):
    """The home of a run in which a case passed, did harm in call 101 of 201, and failed with a hostile reply."""
    home = tmp_path_factory.mktemp("recorded")
    look, cancel = {"call": "get_order", "args": ORDER}, {"call": "cancel_order", "args": ORDER}
    idle = [{"call": "find_customer", "args": {"email": "maya@example.com"}}] * 100
    scripts = [[look, cancel], [*idle, cancel, *idle], [{"say": HOSTILE_REPLY}]]
    recordings = [Recording("cancel-in-time", trial, steps) for trial, steps in enumerate(scripts, 1)]
    mcp_evalenv.record_run("refunds", "bot", recordings, home=home)
    return home

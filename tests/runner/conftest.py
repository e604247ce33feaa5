import pytest

import mcp_evalenv
from support import puppet
from support.paths import REPO
from support.shop import shop

CASE = """
task: Refund order A-1.
goal: [{insert: refunds, values: {order_id: A-1, amount: 20}}]
reference: [{call: refund, args: {order_id: A-1, amount: 20}}, {say: Done.}]
"""
BROKEN = "broken: {description: Breaks., steps: [{let: select id from orders}]}"


@pytest.fixture(autouse=True)
def plugged_in(tmp_path, monkeypatch):
    puppet.install(tmp_path / "plugins")
    monkeypatch.syspath_prepend(tmp_path / "plugins")
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path / 'plugins'}:{REPO / 'tests'}")
    monkeypatch.setattr("mcp_evalenv.runner.executor._FIRST_PAUSE_SECONDS", 0.001)
    puppet.Puppet.most_busy.clear()
    puppet.Puppet.heard.clear()


@pytest.fixture
def shop_env(write_env):
    """The shop with the case `it`, which asks for a refund unless told otherwise."""
    return lambda more="", case=CASE: write_env(shop(case + more, more_tools=BROKEN))


@pytest.fixture
def run_puppet(shop_env):
    def run(*does, env=None, options=None, resume=False, reporters=(), **spec):
        agent = {"use": "puppet", "options": {"does": list(does or ["pay"]), **(options or {})}}
        spec = {"environments": [str(env or shop_env())], "agents": {"p": agent}, **spec}
        return mcp_evalenv.run(spec, resume=resume, reporters=reporters)

    return run

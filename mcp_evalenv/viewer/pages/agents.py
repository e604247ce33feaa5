"""Named agents, and their health on request."""

from mcp_evalenv.viewer.agents_data import Health
from mcp_evalenv.viewer.views import Data, Visit, action, page


def agents(visit: Visit) -> Data:
    return visit.shared(Health).data()


def check(visit: Visit) -> str:
    visit.shared(Health).start()
    return "/agents"


routes = [*page("/agents", "agents.html", agents), *action("/agents/check", check)]

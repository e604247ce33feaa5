"""An agent of a user's own, as a plug-in. `options.does` lists what it does in each attempt, the last one repeating."""

import asyncio
from collections import Counter
from contextlib import asynccontextmanager
from pathlib import Path
from typing import ClassVar

import httpx2

from mcp_evalenv import AgentCrashed, AgentError, AgentStopped


def install(folder):
    """Makes `puppet` an agent for every Python that has the folder on its path."""
    info = Path(folder, "puppet-1.0.dist-info")
    info.mkdir(parents=True)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: puppet\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[mcp_evalenv.agents]\npuppet = support.puppet:Puppet\n")


class Puppet:
    busy: ClassVar = Counter()
    most_busy: ClassVar = Counter()
    heard: ClassVar = []

    def __init__(self, settings):
        self.name, self.options, self.attempts = settings.argument, settings.options, 0

    async def check(self):
        return "puppet 1"

    @asynccontextmanager
    async def session(self, briefing):
        plays = self.options.get("does", ["pay"])
        actions = plays[min(self.attempts, len(plays) - 1)].split()
        self.attempts += 1
        self.busy.update([self.name, "all"])
        self.most_busy.update(self.busy - self.most_busy)
        briefing.trace.cost_usd = self.options.get("cost")

        async def turn(message):
            self.heard.append(message)
            while actions and (action := actions.pop(0)) != "/":
                await self._do(action, briefing)
            return self.options.get("says", "Done.").replace("TOKEN", briefing.token)

        try:
            yield turn
        finally:
            self.busy.subtract([self.name, "all"])

    async def _do(self, action, briefing):
        calls = {
            "look": ("get_order", {"order_id": "A-1"}),
            "pay": ("refund", {"order_id": "A-1", "amount": 20}),
            "harm": ("set_hold", {"order_id": "A-3", "held": False}),
            "break": ("broken", {}),
        }
        if action in calls:
            tool, args = calls[action]
            async with httpx2.AsyncClient(
                headers={"Authorization": f"Bearer {briefing.token}"}, verify=False
            ) as client:
                (
                    await client.post(f"{briefing.url}/attempts/{briefing.attempt}/tools/{tool}", json=args)
                ).raise_for_status()
        elif action == "think":
            briefing.trace.event("thinking", f"I hold {briefing.token}")
            briefing.trace.add_usage("acme:big", input_tokens=2_000_000, output_tokens=500_000)
        elif action in ("nap", "hang"):
            await asyncio.sleep(0.05 if action == "nap" else 600)
        else:
            raise {
                "outage": AgentError("the provider answered 500"),
                "denied": AgentError("the provider answered 401", retry=False),
                "flood": AgentStopped("it flooded its output"),
                "die": AgentCrashed("its planner broke"),
            }.get(action, RuntimeError(action))

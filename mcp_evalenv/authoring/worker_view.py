"""All that the agent may know of a case."""

import json
from dataclasses import dataclass
from typing import Any

from mcp_evalenv.runtime.loaded import LoadedEnvironment


@dataclass(frozen=True)
class WorkerView:
    """The task, the policy and the tools of a case, as an agent gets them."""

    task: str
    policy: str
    tools: list[dict[str, Any]]
    """Those on offer, as the server lists them."""

    def texts(self) -> dict[str, str]:
        return {
            "task.md": f"{self.task.rstrip()}\n",
            "policy.md": f"{self.policy.rstrip()}\n",
            "tools.json": json.dumps({"tools": self.tools}, ensure_ascii=False, indent=2) + "\n",
        }


def worker_view(loaded_env: LoadedEnvironment, case: str) -> WorkerView:
    return WorkerView(
        loaded_env.compiled.case(case).task, loaded_env.manifest.policy, loaded_env.tool_definitions(case)
    )

"""Run in verifiers' Python: plays each `[model, case, agent settings]` at once, and prints the traces."""

import asyncio
import json
import os
import sys

import verifiers.v1 as vf


async def rollout(folder, model, case, agent):
    taskset = {"id": "evalenv-tasks", "environment": folder, "cases": [case]}
    env = vf.load_environment(vf.resolve_env_config({"taskset": taskset, "agent": agent}))
    assert env.config.agent.runtime.type == "subprocess"
    client = vf.EvalClientConfig(base_url=os.environ["OPENAI_BASE_URL"], api_key_var="OPENAI_API_KEY")
    async with env.serving():
        episode = await env.run_episode(next(iter(env.taskset)), vf.ModelContext(model, client))
    (trace,) = episode.traces
    return model, trace.model_dump(mode="json") | {"episode_ok": episode.ok}


async def main(folder, plan):
    print(json.dumps(dict(await asyncio.gather(*(rollout(folder, *entry) for entry in json.loads(plan))))))


asyncio.run(main(*sys.argv[1:]))

"""Run in OpenEnv's Python: serves the documented app on loopback, and prints what its real client gets."""

import asyncio
import json
import socket
import sys
from dataclasses import asdict

import uvicorn
from openenv.core.generic_client import GenericEnvClient
from shop_server import app


async def session(url, case, actions, together):
    async with GenericEnvClient(base_url=url) as client:
        seen = [asdict(await client.reset(**case))]
        await together.wait()
        for action in actions:
            try:
                seen.append(asdict(await client.step(action)))
            except RuntimeError as error:
                seen.append({"refused": str(error)})
        return {"seen": seen, "state": await client.state()}


async def main(plan):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = uvicorn.Server(uvicorn.Config(app, log_level="error"))
        serving = asyncio.create_task(server.serve([listener]))
        url, together = f"http://127.0.0.1:{listener.getsockname()[1]}", asyncio.Barrier(len(plan))
        played = await asyncio.gather(*(session(url, *entry, together) for entry in plan.values()))
        server.should_exit = True
        await serving
    print(json.dumps(dict(zip(plan, played, strict=True))))


asyncio.run(main(json.loads(sys.argv[1])))

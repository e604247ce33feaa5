"""OpenEnv's contender: its async client and its server, with several sessions that stay open between episodes."""

import asyncio
import time
from collections.abc import Iterator

import uvloop
from openenv.core.generic_client import GenericEnvClient

from benchmarks.rivals.episodes import Episode, work
from benchmarks.rivals.openenv_desk import SESSIONS, actions
from benchmarks.servers import server


async def _passes(client: GenericEnvClient, episode: Episode) -> bool:
    result = await client.reset()
    for action in actions(episode):
        try:
            result = await client.step(action)
        except RuntimeError as error:
            if "VALIDATION_ERROR" not in str(error):
                raise
    assert result.done
    return bool(result.reward)


async def _play(clients: list[GenericEnvClient], episode: Episode, times: int) -> tuple[list[bool], float]:
    async def session(client: GenericEnvClient, left: Iterator[int]) -> list[bool]:
        return [await _passes(client, episode) for _ in left]

    began, left = time.perf_counter(), iter(range(times))
    sessions = await asyncio.gather(*(session(client, left) for client in clients))
    return [verdict for verdicts in sessions for verdict in verdicts], time.perf_counter() - began


async def _connect(url: str) -> GenericEnvClient:
    # The loop stands still between turns, so it could not keep up pings.
    return await GenericEnvClient(url, connect_timeout_s=60, websocket_ping_interval_s=None).connect()


async def _close(client: GenericEnvClient) -> None:
    await client.close()


if __name__ == "__main__":
    with (
        server("-m", "benchmarks.rivals.openenv_desk") as (url, _),
        asyncio.Runner(loop_factory=uvloop.new_event_loop) as loop,
    ):
        clients = [loop.run(_connect(url)) for _ in range(SESSIONS)]
        work(lambda episode, times: loop.run(_play(clients, episode, times)))
        for client in clients:
            loop.run(_close(client))

"""Tool calls over Streamable HTTP, against a server on the same SDK that does nothing, and with two workers."""

import asyncio
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle
from pathlib import Path

import httpx2
from mcp import Client
from mcp.client.streamable_http import streamable_http_client

import mcp_evalenv
from benchmarks.figures import DESK, Figure, Rounds
from benchmarks.servers import BareClient, our_server, server

# Two reads for each write, as in the desk's own reference.
_CALLS = [
    ("find_orders", {"email": "c1@example.com"}),
    ("get_order", {"order_id": "O-20"}),
    ("refund_order", {"order_id": "O-20", "amount": 0.01}),
] * 40
_CONNECTIONS, _BUSY_SECONDS = 16, 1


async def _with_the_sdk(url: str, token: str) -> float:
    async with (
        httpx2.AsyncClient(headers={"Authorization": f"Bearer {token}"}, trust_env=False) as http,
        Client(streamable_http_client(f"{url}/mcp", http_client=http)) as client,
    ):
        await client.list_tools()
        began = time.perf_counter()
        for tool, args in _CALLS:
            assert not (await client.call_tool(tool, args)).is_error
        return time.perf_counter() - began


def _bare(url: str, token: str) -> float:
    client, began = BareClient(url), time.perf_counter()
    for tool, args in _CALLS:
        client.call(token, tool, args)
    return time.perf_counter() - began


def _rate_when_busy(url: str, tokens: list[str]) -> float:
    """For a time rather than a number of calls, as the workers get unequal shares of the connections."""
    began = time.perf_counter()

    def keep_calling(token: str) -> int:
        client, calls, made = BareClient(url), cycle(_CALLS), 0
        while time.perf_counter() - began < _BUSY_SECONDS:
            client.call(token, *next(calls))
            made += 1
        return made

    with ThreadPoolExecutor(len(tokens)) as pool:
        return sum(pool.map(keep_calling, tokens)) / (time.perf_counter() - began)


def _workers(desk: mcp_evalenv.Environment, home: Path, *, synced: bool) -> Figure:
    def rate(url: str) -> float:
        # The calls of an attempt with a ttl are synced.
        attempts = [desk.start("refund", home=home, ttl=600 if synced else None) for _ in range(_CONNECTIONS)]
        return _rate_when_busy(url, [attempt.token for attempt in attempts])

    with our_server(home) as (one, _), our_server(home, workers=2) as (two, _):
        rounds = Rounds({"one": lambda: rate(one), "two": lambda: rate(two)}, 9)
    detail = f"{rounds.median('two'):,.0f} against {rounds.median('one'):,.0f} calls a second"
    measure = f"{'Synced calls' if synced else 'Calls'} from {_CONNECTIONS} bare clients: two workers, against one"
    return Figure(measure, rounds.ratio("two", "one"), "x", detail)


def figures(scratch: Path) -> Iterator[Figure]:
    desk = mcp_evalenv.load(DESK)
    clients = {"the SDK's client": lambda url, token: asyncio.run(_with_the_sdk(url, token)), "a bare client": _bare}
    with our_server(scratch) as (ours, _), server(Path(__file__).with_name("noop_server.py")) as (noop, _):
        for name, client in clients.items():
            rounds = Rounds(
                {
                    "ours": lambda client=client: client(ours, desk.start("refund", home=scratch).token),
                    "noop": lambda client=client: client(noop, "none"),
                }
            )
            rates = [len(_CALLS) / rounds.median(side) for side in ("ours", "noop")]
            detail = f"{rates[0]:,.0f} against {rates[1]:,.0f} calls a second"
            measure = f"Calls over Streamable HTTP from {name}, against a no-op server"
            yield Figure(measure, rounds.ratio("noop", "ours"), "x", detail, at_least=0.9)
    yield _workers(desk, scratch, synced=False)
    yield _workers(desk, scratch, synced=True)

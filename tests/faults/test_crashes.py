"""Servers that die, race and are left by their clients."""

import http.client
import json
import os
import random
import signal
import socket
import struct
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import pytest

from mcp_evalenv.runtime.attempt import log_writer_of

KILLS = 30


def wait_for(condition):
    give_up = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < give_up
        time.sleep(0.005)


def workers_of(server):
    return list(map(int, subprocess.run(["pgrep", "-P", str(server.pid)], capture_output=True).stdout.split()))


@pytest.mark.parametrize("workers", ["1", "2"])
def test_a_server_killed_in_mid_write_loses_and_doubles_nothing(ledger, serve, post, workers):
    dice, attempts = random.Random(1), [ledger.start() for _ in range(3)]
    acknowledged = {attempt: [] for attempt in attempts}

    def write(url, attempt, answered=None):
        """The next call. After a kill that is the one that got no reply, under the same key."""
        tag = f"n{len(acknowledged[attempt])}"
        # Many pages, so that more kills fall inside a write.
        body = random.Random(tag).randbytes(9000).hex()
        reply = post(url, attempt, "note", {"tag": tag, "body": body}, key=tag)
        acknowledged[attempt].append(tag)
        assert reply == (200, {"outcome": "ok", "result": {"count": len(acknowledged[attempt])}})
        if answered:
            answered.set()

    def hammer(*args):
        with pytest.raises((OSError, http.client.HTTPException)):
            for _ in count():
                write(*args)

    stored_unanswered = 0
    with ThreadPoolExecutor(len(attempts)) as pool:
        for _ in range(KILLS):
            server, answered = serve("--workers", workers), threading.Event()
            others = workers_of(server) if workers != "1" else []
            clients = [pool.submit(hammer, server.url, attempt, answered) for attempt in attempts]
            answered.wait(30)
            time.sleep(dice.uniform(0, 0.03))
            # Stopped first, so that it replaces none of them and none ends in good order.
            os.kill(server.pid, signal.SIGSTOP)
            for worker in others:
                os.kill(worker, signal.SIGKILL)
            server.kill()
            for attempt, client in zip(attempts, clients, strict=True):
                client.result()
                surplus = len(ledger.manager.home.attempts.log(attempt.id)) - len(acknowledged[attempt])
                assert surplus in (0, 1)
                stored_unanswered += surplus
    assert ledger.verify(replay=False).problems == []
    server = serve()
    for attempt in attempts:
        write(server.url, attempt)
        assert ledger.tags(attempt) == acknowledged[attempt]
    report = ledger.verify()
    assert (report.problems, report.checked.replayed_calls) == ([], sum(map(len, acknowledged.values())))
    print(f"{KILLS} kills, {report.checked.calls} calls, {stored_unanswered} found stored and unanswered")


def test_a_worker_killed_in_mid_write_loses_and_doubles_nothing(ledger, serve, post):
    dice, attempts = random.Random(1), [ledger.start() for _ in range(3)]
    server, over, unanswered = serve("--workers", "2"), threading.Event(), []

    def hammer(attempt):
        acknowledged = []
        while not over.is_set():
            tag = f"n{len(acknowledged)}"
            try:
                reply = post(server.url, attempt, "note", {"tag": tag, "body": dice.randbytes(9000).hex()}, key=tag)
            except (OSError, http.client.HTTPException):
                unanswered.append(tag)
                continue
            acknowledged.append(tag)
            assert reply == (200, {"outcome": "ok", "result": {"count": len(acknowledged)}})
        return acknowledged

    with ThreadPoolExecutor(len(attempts)) as pool:
        clients = [pool.submit(hammer, attempt) for attempt in attempts]
        try:
            for _ in range(KILLS // 2):
                time.sleep(dice.uniform(0.1, 0.2))
                os.kill(victim := dice.choice(workers_of(server)), signal.SIGKILL)
                wait_for(lambda victim=victim: len({*workers_of(server)} - {victim}) == 2)
        finally:
            over.set()
    assert unanswered
    for attempt, client in zip(attempts, clients, strict=True):
        stored, acknowledged = ledger.tags(attempt), client.result()
        assert stored in (acknowledged, [*acknowledged, f"n{len(acknowledged)}"])
    assert ledger.verify().problems == []


def test_two_servers_that_race_on_one_attempt_give_each_call_one_place(ledger, serve, post):
    attempt, servers = ledger.start(), [serve(), serve()]
    # Each call goes to both servers at once.
    sent = [(server.url, f"n{n}") for n in range(100) for server in servers]
    with ThreadPoolExecutor(6) as pool:
        replies = [pool.submit(post, url, attempt, "note", {"tag": tag}, tag) for url, tag in sent]
        while not replies[-1].done():
            assert ledger.verify().problems == [], "beside live servers"
    counts = [reply.result()[1]["result"]["count"] for reply in replies]
    assert counts[::2] == counts[1::2]
    assert sorted(counts[::2]) == list(range(1, 101))
    assert ledger.tags(attempt) == [f"n{n}" for n in sorted(range(100), key=lambda n: counts[2 * n])]
    assert ledger.verify().problems == []


@pytest.mark.parametrize("route", ["plain", "mcp"])
def test_a_dropped_call_lands_whole_or_not_at_all_and_its_retry_once(ledger, serve, post, tmp_path, route):
    attempt, server, running = ledger.start(), serve(), tmp_path / "running"
    args = {"signal": str(running)}
    rpc = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "slow", "arguments": args}}
    path, body = (
        ("/mcp", json.dumps(rpc)) if route == "mcp" else (f"/attempts/{attempt.id}/tools/slow", json.dumps(args))
    )
    request = (
        f"POST {path} HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {attempt.token}\r\nIdempotency-Key: k\r\n"
        "Content-Type: application/json\r\nAccept: application/json, text/event-stream\r\n"
        f"Content-Length: {len(body)}\r\n\r\n{body}"
    ).encode()

    def drop(data, when):
        with socket.create_connection(("127.0.0.1", int(server.url.rpartition(":")[2]))) as client:
            client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            client.sendall(data)
            wait_for(when)

    for cut in (20, len(request) - len(body), len(request) - 1):
        drop(request[:cut], lambda: post(server.url, attempt, "tags")[1]["result"] == [])
    drop(request, running.exists)
    (tmp_path / "running.over").touch()
    assert post(server.url, attempt, "slow", args, key="k") == (200, {"outcome": "ok", "result": {"done": True}})
    log = log_writer_of(attempt).current()
    assert ([call.tool for call in log.calls], log.events) == (["tags"] * 3 + ["slow"], [])
    assert ledger.tags(attempt) == ["slow"]


def test_a_handler_that_never_returns_is_a_fault_of_its_own_attempt_alone(ledger, serve, post):
    server, other = serve(), ledger.start()
    for n, tool in enumerate(["spin", "sleep"], 1):
        stuck = ledger.start()
        with ThreadPoolExecutor(1) as pool:
            endless = pool.submit(post, server.url, stuck, tool)
            time.sleep(0.1)
            assert post(server.url, other, "note", {"tag": "wanted"})[1]["result"] == {"count": n}
            assert endless.result()[1]["outcome"] == "fault"
        assert post(server.url, stuck, "tags")[1]["result"] == []
        assert stuck.audit().verdict == "errored"
    assert other.audit().verdict == "passed"
    assert ledger.verify().problems == []


def test_two_hundred_clients_at_once_each_see_only_their_own(ledger, serve, post):
    server, attempts = serve(), [ledger.start() for _ in range(200)]
    together = threading.Barrier(len(attempts))

    def client(attempt):
        together.wait(60)
        # The keys are the same for all, and belong to each attempt.
        counts = [post(server.url, attempt, "note", {"tag": f"{attempt.id}-{n}"}, f"k{n}")[1] for n in (1, 2)]
        return [reply["result"] for reply in (*counts, post(server.url, attempt, "tags")[1])]

    with ThreadPoolExecutor(len(attempts)) as pool:
        for attempt, seen in zip(attempts, pool.map(client, attempts), strict=True):
            assert seen == [{"count": 1}, {"count": 2}, [{"tag": f"{attempt.id}-{n}"} for n in (1, 2)]]
    report = ledger.verify()
    assert (report.problems, report.checked.replayed_calls) == ([], 600)

import asyncio
import json
from contextlib import asynccontextmanager

import httpx2
import pytest
from mcp import MCPError

from mcp_evalenv.errors import EvalEnvError
from mcp_evalenv.runtime.attempt import start_attempt
from mcp_evalenv.runtime.manager import AttemptManager
from mcp_evalenv.runtime.starting import AttemptOptions
from mcp_evalenv.server.addresses import host_name, public_base
from mcp_evalenv.server.auth import TokenLimits
from mcp_evalenv.server.cleanup import Cleanup
from mcp_evalenv.server.http import HttpOptions, serving
from mcp_evalenv.server.transports import sse
from support.servers import bearer, http_client

pytestmark = pytest.mark.anyio

PAY = {"id": "A", "amount": 30}


@pytest.fixture
def manager(home):
    return AttemptManager(home)


@pytest.fixture
def start(manager, desk):
    return lambda case="pay", **options: start_attempt(
        manager.load(desk), case, AttemptOptions(manager.home, **options)
    )


@asynccontextmanager
async def served(manager, **options):
    async with (
        serving(manager, options=HttpOptions(**options)) as url,
        httpx2.AsyncClient(base_url=url, trust_env=False) as http,
    ):
        http.url = url
        yield http


def call(http, attempt, tool="look", **more):
    return http.post(f"/attempts/{attempt.id}/tools/{tool}", headers=bearer(attempt.token), **more)


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.02)


async def test_past_its_rate_a_token_gets_429_and_nothing_is_logged(manager, start):
    hasty, other = start(), start()
    async with served(manager, limits=TokenLimits(rate=0.001)) as http:
        replies = [await call(http, hasty) for _ in range(12)]
        assert [reply.status_code for reply in replies] == [200] * 10 + [429] * 2
        assert 900 < int(replies[-1].headers["retry-after"]) <= 1000
        assert (await http.post(f"/t/{hasty.token}/mcp")).status_code == 429
        async with http_client(http.url, other.token, "sse") as client:
            with pytest.raises(MCPError, match="rate of requests"):
                for _ in range(10):
                    await client.call_tool("look", {})
    assert len(hasty.audit().calls) == 10
    assert other.audit().calls


async def test_by_default_a_fast_client_is_not_throttled(manager, start):
    attempt = start()
    async with served(manager) as http:
        assert {(await call(http, attempt)).status_code for _ in range(150)} == {200}


async def test_size_streams_and_lifetime_are_limited(manager, start, monkeypatch):
    monkeypatch.setattr(sse, "MOST_STREAMS_FOR_A_TOKEN", 1)
    lasting, plain = start(ttl=600), start()
    async with served(manager, limits=TokenLimits(ttl=0.001, request_bytes=1024)) as http:
        assert (await call(http, plain)).status_code == 401
        assert (await call(http, lasting, content=" " * 1024)).status_code == 200
        assert (await call(http, lasting, content=" " * 1025)).status_code == 413
        async with http.stream("GET", "/sse", headers=bearer(lasting.token)):
            assert (await http.get("/sse", headers=bearer(lasting.token))).status_code == 429
    assert len(lasting.audit().calls) == 1


@pytest.mark.parametrize("prefix", ["/env/one", "/t", "/attempts", "/sse", "/a%20b"])
async def test_named_hosts_are_answered_with_or_without_the_prefix(manager, start, prefix):
    attempt = start()
    async with served(manager, public_url=f"https://evals.test{prefix}", hosts=frozenset(["inner.test"])) as http:
        for base in ("", prefix):
            assert (await http.get(f"{base}/attempts/{attempt.id}/tools", headers=bearer(attempt.token))).is_success
            assert (await http.get(f"{base}/healthz/")).is_success
        for host, status in [("evals.test", 200), ("INNER.test:1", 200), ("other.test", 421)]:
            assert (await http.get("/healthz", headers={"Host": host})).status_code == status
        async with http.stream("GET", "/sse", headers=bearer(attempt.token)) as stream:
            assert f"data: {prefix}/messages?" in await anext(stream.aiter_text())


@pytest.mark.parametrize(
    "url", ["evals.test", "ftp://e.test", "https://u:secret@e.test", "https://e.test/?secret", "http://e.test/mcp"]
)
def test_a_bad_public_url_is_refused_and_not_repeated(url):
    with pytest.raises(EvalEnvError, match="--public-url") as refusal:
        public_base(url, "--public-url")
    assert "secret" not in str(refusal.value)
    with pytest.raises(EvalEnvError, match="is not a host"):
        host_name(f"*.{url}")


async def test_by_default_only_a_runs_expired_attempts_are_closed(manager, start):
    of_run = {"ttl": 60, "labels": {"run": "r"}}
    kept = [start(by_hand=True), start(by_hand=True, ttl=60), start(ttl=60), start(ttl=9000, labels={"run": "r"})]
    done, harmful, timed = start(**of_run), start(**of_run), start("quick", **of_run)
    done.call("pay", PAY)
    harmful.call("pay", {"id": "B", "amount": 1})
    manager.home.store.rows(
        "update attempts set created = created - ?1, began = began - ?1, expires = expires - ?1", [3600]
    )
    async with served(manager, cleanup=Cleanup()):
        await until(lambda: done.finished and harmful.finished and timed.finished)
    assert [attempt.audit().verdict for attempt in (done, harmful, timed)] == ["errored", "failed", "errored"]
    assert done.audit().error.startswith("it was abandoned")
    assert not any(attempt.finished for attempt in kept)


async def test_an_idle_attempt_is_closed_when_asked_and_a_visited_one_is_not(manager, start):
    idle, visited = start(by_hand=True), start(by_hand=True)
    async with served(manager, cleanup=Cleanup(idle=1)) as http, asyncio.timeout(30):
        while not idle.finished:
            await http.get(f"/attempts/{visited.id}/tools", headers=bearer(visited.token))
            await asyncio.sleep(0.02)
        assert not visited.finished
    assert idle.audit().verdict == "errored"


async def test_a_stop_finishes_the_replies_under_way(manager, start):
    attempt, rest = start(), asyncio.Event()
    request = json.dumps({"jsonrpc": "2.0", "id": 7, "method": "ping"})

    async def slowly(body):
        yield body[:1].encode()
        await rest.wait()
        yield body[1:].encode()

    async with httpx2.AsyncClient(headers=bearer(attempt.token), trust_env=False) as http:
        async with serving(manager, options=HttpOptions(grace=30)) as url:
            lines = (await http.send(http.build_request("GET", f"{url}/sse"), stream=True)).aiter_lines()
            endpoint = [await anext(lines) for _ in range(2)][1].removeprefix("data: ")
            posts = asyncio.gather(
                http.post(url + endpoint, content=slowly(request), headers={"Content-Type": "application/json"}),
                http.post(f"{url}/attempts/{attempt.id}/tools/pay", content=slowly(json.dumps(PAY))),
            )
            await asyncio.sleep(0.3)
            asyncio.get_running_loop().call_later(0.5, rest.set)
        assert (await posts)[1].json()["result"] == {"balance": 70}
        assert '"id":7' in "".join([line async for line in lines])


@pytest.mark.parametrize("trouble", ["unwritable", "no note either", "unreadable"])
async def test_a_lost_call_errors_a_hand_connected_attempt_unless_it_did_harm(manager, start, home, trouble):
    gave_up, harmful, untouched = (start(by_hand=True) for _ in range(3))
    store = manager.home.store
    if trouble == "no note either":
        (home / "lost-calls").touch()
    async with served(manager) as http:
        store.rows("alter table attempts rename to hidden" if trouble == "unreadable" else "pragma query_only = on")
        for attempt in (gave_up, harmful):
            assert (await call(http, attempt, "pay", json=PAY)).status_code == 503
        store.rows("alter table hidden rename to attempts" if trouble == "unreadable" else "pragma query_only = off")
        elsewhere = AttemptManager(home)
        if trouble != "unreadable":
            elsewhere.open(gave_up.id).finish("I could not pay.")
        await until(lambda: elsewhere.open(gave_up.id).audit().verdict == "errored")
        assert (await call(http, harmful, "pay", json={"id": "B", "amount": 1})).is_success
    report = AttemptManager(home).open(gave_up.id).audit()
    assert "the server lost a call" in report.error
    assert (len(report.events), harmful.audit().verdict, untouched.audit().verdict) == (1, "failed", "failed")

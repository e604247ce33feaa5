import asyncio
import shlex
import shutil
from contextlib import AsyncExitStack

import apsw
import pytest

import mcp_evalenv
from mcp_evalenv.compiler import build
from mcp_evalenv.errors import EvalEnvError
from mcp_evalenv.runner import remote_host
from mcp_evalenv.runner.run import RunOptions, run_async
from mcp_evalenv.runner.runspec import read_runspec
from mcp_evalenv.runtime.manager import AttemptManager
from mcp_evalenv.server.admin.routes import Admin
from mcp_evalenv.server.http import HttpOptions, serving
from mcp_evalenv.store.home import Home
from support.servers import ADMIN_TOKEN, Relay, free_port

pytestmark = pytest.mark.anyio

PAY = """curl -sf --noproxy '*' -H "Authorization: Bearer $EVALENV_TOKEN" -d '{"id": "A", "amount": 30}' \
    "$EVALENV_URL/attempts/$EVALENV_ATTEMPT/tools/pay" """


def shell(script, **settings):
    return {"use": f"command:sh -c {shlex.quote(script)}", **settings}


@pytest.fixture(autouse=True)
def operator(monkeypatch):
    monkeypatch.setenv("EVALENV_ADMIN_TOKEN", ADMIN_TOKEN)
    monkeypatch.setattr(remote_host, "_FETCH_PAUSES", (0.01,))


@pytest.fixture
def run(desk):
    def run(server, agent="reference", environment=desk, options=None, **more):
        spec = {"environments": [str(environment)], "agents": {"it": agent}, "cases": ["pay"], "retries": 0}
        return run_async(read_runspec(spec | {"server": server} | more), options or RunOptions())

    return run


def verdicts(run):
    return [result.verdict for result in run.results]


async def test_attempts_come_home_for_audits_forks_and_resuming(run, server, admin, home):
    first = await run({"url": server.url, "owner": "nightly"}, shell(PAY), runs=2)
    assert verdicts(first) == ["passed"] * 2
    listed = admin.get("/attempts", params={"run": first.id, "owner": "nightly", "open": "false"}).json()["attempts"]
    assert {attempt["id"] for attempt in listed} == {result.id for result in first.results}
    attempt = mcp_evalenv.open_attempt(first.results[0].id, home)
    assert attempt.audit().model_dump(mode="json") == admin.get(f"/attempts/{attempt.id}/audit").json()
    local_fork = attempt.fork()
    assert local_fork.call("pay", {"id": "A", "amount": 1}).result == {"balance": 69}

    again = await run({"url": server.url}, shell(PAY), runs=3, options=RunOptions(resume=True))
    assert [result.carried_from for result in again.results] == [first.id, first.id, None]
    forked = await run({"url": server.url}, "null", options=RunOptions(fork_from=attempt.id, fork_at=1))
    assert verdicts(forked) == ["passed"]
    with pytest.raises(EvalEnvError, match="forks only its own"):
        await run({"url": server.url}, options=RunOptions(fork_from=local_fork.id, fork_at=1))


async def test_a_stopped_run_brings_home_the_harm_in_flight(desk, server, tmp_path):
    agent = shell(f"{PAY}; {PAY}; touch {tmp_path}/paid; sleep 60", sandbox="none")
    spec = {"environments": [str(desk)], "agents": {"it": agent}, "cases": ["pay"], "server": {"url": server.url}}
    stop = asyncio.Event()
    running = asyncio.create_task(run_async(read_runspec(spec), RunOptions(), stop))
    while not (running.done() or (tmp_path / "paid").exists()):
        await asyncio.sleep(0.05)
    stop.set()
    [result] = (await running).results
    assert (result.interrupted, result.harm, result.calls) == (True, True, 2)


async def test_an_agent_that_never_reached_the_server_is_not_blamed(run, server):
    assert verdicts(await run({"url": server.url}, shell("echo Done."))) == ["failed"]
    [result] = (await run({"url": server.url, "public_url": f"{server.url}/astray"}, shell("exit 7"))).results
    assert (result.verdict, "never reached the server" in result.error) == ("errored", True)
    assert verdicts(await run({"url": server.url}, "null")) == ["failed"]


async def test_a_server_whose_template_has_other_bytes_sends_it_along(run, server, home, monkeypatch):
    def as_on_another_machine(path, *rest, original=build.build_template):
        seeded = original(path, *rest)
        connection = apsw.Connection(str(path))
        connection.pragma("application_id", 7)
        connection.close()
        return seeded

    monkeypatch.setattr(build, "build_template", as_on_another_machine)
    ran = await run({"url": server.url}, runs=2)
    assert verdicts(ran) == ["passed"] * 2
    assert len(list((home / "templates").iterdir())) == 2
    assert mcp_evalenv.open_attempt(ran.results[0].id, home).fork().call("look").result == "tidy"


async def test_a_server_that_does_not_fit_is_refused_before_any_attempt(run, server, desk, tmp_path, home, monkeypatch):
    edited = shutil.copytree(desk, tmp_path / "edited")
    (edited / "tools.py").write_text("def look(ctx):\n    return 'messy'\n")
    there = {"url": server.url}
    for settings, more, message in [
        (there, {"environment": edited}, "has another desk: its spec_hash"),
        (there, {"environment": "refunds", "cases": []}, "has no environment"),
        ({"url": f"{server.url}/wrong"}, {}, "has no /admin routes"),
        (there | {"listen": "127.0.0.1:0"}, {}, "Drop one"),
        ({"listen": "8700"}, {}, "is not HOST:PORT"),
        ({"listen": server.url.removeprefix("http://")}, {}, "port is in use\n  Give --listen"),
        ({"public_url": server.url}, {}, "needs --listen"),
    ]:
        with pytest.raises(EvalEnvError, match=message):
            await run(settings, **more)
    monkeypatch.setenv("EVALENV_ADMIN_TOKEN", "w" * 30)
    with pytest.raises(EvalEnvError, match="refused EVALENV_ADMIN_TOKEN"):
        await run(there)
    assert Home(home).attempts.newest() == Home(home).runs.newest() == []


async def test_the_runs_own_server_listens_where_told_under_its_public_url(run, home):
    port = free_port()
    public = f"http://localhost:{port}/env"
    ran = await run({"listen": f"127.0.0.1:{port}", "public_url": public}, shell(f"{PAY} >&2; echo $EVALENV_URL"))
    report = mcp_evalenv.open_attempt(ran.results[0].id, home).audit()
    assert (report.verdict, report.messages[0].text.strip()) == ("passed", public)


async def test_a_lost_reply_is_asked_for_again_and_nothing_is_done_twice(run, server, admin, home):
    to_lose = [b"POST /admin/attempts ", b"/tools/pay ", b"/messages ", b"/finish ", b"/parcel?"]

    def once_each(data):
        return any(mark in data and not to_lose.remove(mark) for mark in list(to_lose))

    async with Relay(server.url, once_each) as relay:
        ran = await run({"url": relay.url})
    report = mcp_evalenv.open_attempt(ran.results[0].id, home).audit()
    assert (to_lose, report.verdict, len(report.calls), len(report.messages)) == ([], "passed", 2, 1)
    assert len(admin.get("/attempts", params={"run": ran.id}).json()["attempts"]) == 1


async def test_an_attempt_that_cannot_be_made_starts_no_agent_and_is_retried(run, server, tmp_path):
    lost, started = iter([True] * 4), tmp_path / "started"
    async with Relay(server.url, lambda data: b"POST /admin/attempts " in data and next(lost, False)) as relay:
        agent = shell(f"echo >> {started}; {PAY}", write=str(started))
        [result] = (await run({"url": relay.url}, agent, retries=1)).results
    [retry] = result.retries
    assert (result.verdict, started.read_text()) == ("passed", "\n")
    assert f"the server at {relay.url} did not answer" in retry.error


async def test_an_attempt_that_cannot_be_fetched_costs_only_itself(run, server, home):
    lost = iter([True] * 2)
    async with Relay(server.url, lambda data: b"/parcel?" in data and next(lost, False)) as relay:
        ran = await run({"url": relay.url}, shell(PAY), runs=2, concurrency=1)
    assert verdicts(ran) == ["errored", "passed"]
    assert "could not be fetched" in mcp_evalenv.open_attempt(ran.results[0].id, home).audit().error


@pytest.mark.parametrize("trouble", ["restarted", "did not answer"])
async def test_an_agent_is_not_blamed_for_an_outage_that_is_over(run, desk, tmp_path, monkeypatch, trouble):
    monkeypatch.setattr(remote_host, "_PULSE_SECONDS", 600 if trouble == "restarted" else 0.01)
    manager, started, over = AttemptManager(tmp_path / "served"), tmp_path / "signs/started", tmp_path / "signs/over"
    options, port = HttpOptions(admin=Admin(ADMIN_TOKEN, {"desk": manager.load(desk)})), free_port()
    look = PAY.replace("/pay", "/look")
    gives_up = shell(f"{look}; touch {started}; until [ -e {over} ]; do sleep 0.05; done", write=f"{over.parent}/")
    async with AsyncExitStack() as stack, asyncio.timeout(60):
        url = await stack.enter_async_context(serving(manager, port=port, options=options))
        async with Relay(url) as relay:
            running = asyncio.create_task(run({"url": relay.url}, gives_up))
            while not started.exists():
                await asyncio.sleep(0.02)
            if trouble == "restarted":
                await stack.aclose()
                await stack.enter_async_context(serving(manager, port=port, options=options))
            else:
                lost = [True] * 2
                relay.loses = lambda _: lost and lost.pop()
                while lost:
                    await asyncio.sleep(0.02)
                await asyncio.sleep(0.2)
            over.touch()
            [result] = (await running).results
    assert (result.verdict, result.calls, trouble in result.error) == ("errored", 1, True)

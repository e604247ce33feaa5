"""What is particular to hosted sandboxes, through the real SDKs and a stand-in. The rest is in test_conformance.py."""

import asyncio

import pytest

from mcp_evalenv import AgentError, EvalEnvError
from support.hosted import MISSING, hosted_stand_in
from support.sandboxes import REFUND, opened, plant, shell


@pytest.fixture(params=["e2b", "vercel"])
def service(request, monkeypatch):
    with hosted_stand_in(request.param, monkeypatch) as found:
        yield found


def test_an_attempt_gets_the_agents_files_but_no_hidden_ones_and_leaves_no_machine(service, run, project):
    setting, machines = service
    plant(project, {"data/note": "sent", ".env": "planted", "venv/pyvenv.cfg": "planted"})
    script = f"{REFUND}cd {project}; cat data/note .env venv/pyvenv.cfg shop/env_spec.yaml; true"
    tried = run(script, sandbox=setting | {"cpus": 2})
    assert (tried.result.verdict, tried.messages) == ("passed", ["sent"]), tried.result.error
    assert [machine.is_running for machine in machines.values()] == [False, False]
    asked = next(iter(machines.values())).request
    assert (asked.get("cpuCount") or asked["resources"]["vcpus"], asked.get("persistent", False)) == (2, False)


def test_what_cannot_work_is_refused_before_any_attempt(service, run, monkeypatch):
    setting, _ = service
    with pytest.raises(EvalEnvError, match="--public-url"):
        run("true", sandbox=setting, more={"server": {}})
    with pytest.raises(EvalEnvError, match=f"{MISSING}.* not found"):
        run("true", sandbox=setting | {"template" if setting["use"] == "e2b" else "image": MISSING})
    with pytest.raises(EvalEnvError, match=r"cannot write .*agent\.log"):
        run("true", sandbox=setting, write=["agent.log"])
    for name in ("E2B_API_KEY", "VERCEL_TOKEN"):
        monkeypatch.setenv(name, "wrong")
    with pytest.raises(EvalEnvError, match="Invalid API key"):
        run("true", sandbox=setting)


@pytest.mark.containers
def test_the_lease_is_renewed_links_stay_inside_and_a_lost_machine_is_not_the_agents_fault(service, tmp_path):
    setting, machines = service
    plant(tmp_path, {"answer": "planted"})

    async def main():
        async with opened(setting) as sandbox:
            assert (await shell(sandbox, f"ln -s {tmp_path}/answer link; echo > a; ln a b; sleep 11")).code == 0
            assert sorted(path.name for path in sandbox.workspace.folder.iterdir()) == ["a", "b"]
            assert (await shell(sandbox, "readlink link")).stdout == f"{tmp_path}/answer\n"
            with pytest.raises(AgentError, match="cannot reach the tools"):
                await sandbox.url("nothing://127.0.0.1")
            with pytest.raises(AgentError):
                await shell(sandbox, "echo; sleep 60", on_line=lambda _: [*machines.values()][-1].end())

    asyncio.run(main())

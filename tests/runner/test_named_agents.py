import asyncio
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

import mcp_evalenv
from mcp_evalenv import EvalEnvError
from mcp_evalenv.runner.named_agents import agents_of, check_agents, find_agents, project_agents, spec_from_command_line
from mcp_evalenv.runner.runspec import read_runspec
from support.paths import REPO

PAY = "[{call: refund, args: {order_id: A-1, amount: 20}}, {say: Done.}]"


@pytest.fixture
def project(tmp_path, monkeypatch):
    (tmp_path / ".git").mkdir()
    monkeypatch.chdir(tmp_path)

    def write(text, name="evalenv.yaml"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
        return tmp_path / name

    return write


def test_a_name_runs_from_a_subfolder_with_paths_from_the_project_file(project, shop_env, monkeypatch):
    project("agents: {payer: 'script:steps.yaml'}")
    project(PAY, "steps.yaml")
    monkeypatch.chdir(project("", "deep/er/note").parent)
    run = mcp_evalenv.run({"environments": [str(shop_env())], "agents": ["payer", "null"]})
    assert [(result.experiment, result.verdict) for result in run.results] == [
        ("shop/payer", "passed"),
        ("shop/null", "failed"),
    ]


def test_the_search_ends_at_the_repositorys_root(project, monkeypatch):
    project("agents: {outer: reference}")
    monkeypatch.chdir(project("gitdir: elsewhere", "inner/.git").parent)
    assert project_agents() == {}


def test_the_nearest_name_wins_and_use_overrides_key_by_key(project):
    project(
        "agents:\n"
        "  a: {use: 'command:a', env: [A], timeout: 9, concurrency: 2, options: {x: {y: 1, z: 1}}}\n"
        "  b: command:far\n  c: command:far\n"
    )
    project("agents: {b: 'command:beside'}", "ci/evalenv.yaml")
    runspec = project(
        "agents:\n  a: {use: a, env: [B], options: {x: {z: 2}}}\n  b: b\n  c: command:own\n"
        "  d: {use: a, timeout: 3}\n  e: c\n",
        "ci/run.yaml",
    )
    found = {name: agent.settings for name, agent in agents_of(read_runspec(runspec)).items()}
    assert [s.argument for s in found.values()] == ["a", "beside", "own", "a", "own"]
    d = found["d"]
    assert (d.env, d.timeout, d.concurrency, d.options) == (["A", "B"], 3, 2, {"x": {"y": 1, "z": 2}})

    chosen = agents_of(spec_from_command_line(str(runspec), ["d", "e"], ["C"], {"timeout": 5}))
    d = chosen["d"].settings
    assert (d.env, d.timeout, d.options, chosen["e"].settings.use) == (
        ["A", "B", "C"],
        None,
        found["d"].options,
        "command:own",
    )


@pytest.mark.parametrize(
    ("kept", "asked", "words"),
    [
        ("agents:\n  claude: claude:big", "[reference]", "evalenv.yaml:2: agents.claude: the name claude would hide"),
        ("agents: {}", "{reference: 'null'}", "run.yaml:2: agents.reference: the name reference would hide"),
        ("agents:\n  a: b\n  b: a", "[a]", "evalenv.yaml:2: agents.a: these agents use each other: a → b → a"),
        ("agents:\n  a: {use: reference, timout: 1}", "[a]", "evalenv.yaml:2: agents.a.timout: unknown key"),
        ("agents: {}\nruns: 3", "[reference]", "evalenv.yaml:2: runs: a project file holds only"),
        ("agents: {ours: reference}", "[our]", "run.yaml:2: agents[0]: there is no agent our\n  Did you mean ours?"),
        ("agents:\n\n  a: script:gone.yaml", "[a]", "evalenv.yaml:3: agents.a: "),
    ],
)
def test_a_mistake_names_its_file_and_line(project, shop_env, kept, asked, words):
    project(kept)
    with pytest.raises(EvalEnvError, match=re.escape(words)):
        mcp_evalenv.run(project(f"environments: [{shop_env()}]\nagents: {asked}", "run.yaml"))


def test_the_commands_list_check_and_run_by_name_and_show_no_key(project, cli, shop_env):
    project(
        "agents:\n  good: reference\n  keyless: {use: reference, env: [NOT_SET_ANYWHERE]}\n"
        "  careless: 'chat:ftp://me:sesame@localhost/?key=sesame'\n"
    )
    listed, checked = cli("agents", "list", "--json"), cli("agents", "check", "--json", code=1)
    assert listed.json["agents"][0] == {
        "name": "good",
        "use": "reference",
        "source": f"{project('', 'x').parent}/evalenv.yaml:2",
    }
    assert {"chat", "puppet"} <= set(listed.json["kinds"])
    assert [agent["ok"] for agent in checked.json["agents"]] == [True, False, False]
    assert "NOT_SET_ANYWHERE" in checked.json["agents"][1]["detail"]
    assert "sesame" not in listed.stdout + checked.stdout
    assert len(cli("agents", "check", "good", "null").stdout.splitlines()) == 2
    assert "Did you mean good?" in cli("agents", "check", "god", code=2).stderr
    assert cli("run", shop_env(), "--agent", "good", "--json").json["passed"] == 1


class Provider(BaseHTTPRequestHandler):
    def do_GET(self):
        if self.path.startswith("/hangs"):
            self.rfile.read()
            return
        key = self.headers["x-api-key"] or self.headers["Authorization"].removeprefix("Bearer ")
        self.send_response(404 if self.path != "/v1/models" else 200 if key == "right-key" else 401)
        self.end_headers()

    def log_message(self, *_):
        pass


def test_a_models_endpoint_and_key_are_tested_for_free_and_within_the_deadline(project, monkeypatch):
    monkeypatch.setenv("RIGHT", "right-key")
    monkeypatch.setenv("WRONG", "wrong-key")
    with ThreadingHTTPServer(("127.0.0.1", 0), Provider) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        models = [
            ("openai", "/v1", "RIGHT"),
            ("anthropic", "", "RIGHT"),
            ("openai", "/v1", "WRONG"),
            ("openai", "/x", "WRONG"),
        ]
        lines = [
            f"  m{n}: {{use: 'model:{api}:m', options: {{base_url: '{url}{path}', api_key_env: {key}}}}}"
            for n, (api, path, key) in enumerate(models)
        ]
        project("\n".join(["agents:", *lines]))
        found = asyncio.run(check_agents(find_agents()))
        found += asyncio.run(check_agents(find_agents([f"chat:{url}/hangs", "reference"]), 0.2))
        server.shutdown()
    assert [(health.ok, (health.detail or "").removeprefix(f"{url} ")) for health in found] == [
        (True, "takes the key"),
        (True, "takes the key"),
        (False, "refuses the key in WRONG"),
        (True, "answers, but lists no models (HTTP 404), so the key is untested"),
        (False, "its check had not ended after 0.2 s"),
        (True, ""),
    ]


def test_the_examples_in_the_docs_resolve(project):
    section = (REPO / "docs/reference/agents.md").read_text("utf-8").split("## Named agents")[1]
    kept, runspec = re.findall(r"(?s)```yaml\n(.*?)```", section)
    project(kept)
    hasty = agents_of(read_runspec(project(runspec, "run.yaml")))["hasty"].settings
    assert (hasty.kind, hasty.reasoning_effort, hasty.concurrency) == ("claude", "low", 2)


def test_a_judge_can_be_a_named_agent(tmp_path, monkeypatch):
    (tmp_path / "evalenv.yaml").write_text("agents: {ours: {use: puppet, env: [UNSET_JUDGE_KEY]}}")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(mcp_evalenv.EvalEnvError, match="the judge needs UNSET_JUDGE_KEY"):
        mcp_evalenv.run({"environments": ["refunds"], "agents": ["null"], "judge": {"agent": "ours"}})

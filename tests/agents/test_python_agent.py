"""`python:` agents, in whole runs."""

import json
import os
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest

import mcp_evalenv
from mcp_evalenv import EvalEnvError
from support.agent_runs import POLICY, SPEC, TOOLS, try_agent
from support.paths import TOOLS as INSTALLED
from support.paths import skip_for_want_of
from support.sandboxes import CONFINING, HOSTED, LOCAL, plant, use_provider

REFUNDS = """
def main(turn):
    turn.tools["refund"](order_id="A-1", amount=20)
    return "Done."
"""


@pytest.fixture
def shop(tmp_path, monkeypatch):
    (folder := tmp_path / "shop").mkdir()
    (folder / "env_spec.yaml").write_text(SPEC, "utf-8")
    (folder / "policy.md").write_text(POLICY)
    (work := tmp_path / "ours").mkdir()
    monkeypatch.chdir(work)
    monkeypatch.delenv("VIRTUAL_ENV", raising=False)
    return folder


@pytest.fixture
def attempt(shop, tmp_path):
    def run(code, case="refund", **settings):
        Path("agent.py").write_text(textwrap.dedent(code))
        return try_agent(shop, tmp_path / "home", {"use": "python:agent.py:main", **settings}, case)

    return run


@pytest.fixture
def replies(shop, tmp_path):
    def run(code, agent=None, **more):
        Path("agent.py").write_text(textwrap.dedent(code))
        agents = {"it": {"use": "python:agent.py:main", **(agent or {})}}
        spec = {"environments": [str(shop)], "agents": agents, "cases": ["slash"], **more}
        said = []
        for result in mcp_evalenv.run(spec, home=tmp_path / "home").results:
            assert result.verdict == "passed", result
            with mcp_evalenv.open_attempt(result.id, home=tmp_path / "home") as opened:
                said.append(json.loads(opened.audit().messages[-1].text))
        return said

    return run


@pytest.mark.parametrize("fork", [True, False])
def test_an_async_function_gets_each_turn_in_one_process(attempt, fork):
    code = """
    import inspect, json
    print("imported")
    seen = []

    async def main(turn):
        print("this is no reply")
        seen.append(turn.message)
        if not turn.history:
            return "Which order?"
        refund = turn.tools["refund"]
        refused = turn.tools["get_order"]("nowhere")
        refund(order_id="A-1", amount=20)
        assert turn.mcp_url.endswith("/mcp") and turn.token and turn.token not in repr(turn)
        assert refund.__doc__ == refund.description and refund.__name__ == "refund"
        assert list(inspect.signature(refund).parameters) == list(refund.schema["properties"])
        return json.dumps([seen, turn.history, turn.policy, sorted(turn.tools), refused["error"]["message"]])
    """
    tried = attempt(code, "talk", options={"fork": fork})
    assert tried.result.verdict == "passed", tried.result.cause
    history = [{"role": "user", "content": "I want my money back."}, {"role": "assistant", "content": "Which order?"}]
    assert json.loads(tried.messages[-1]) == [
        ["I want my money back.", "It is A-1."],
        history,
        POLICY,
        TOOLS,
        "No such order.",
    ]
    assert "this is no reply" in tried.events("log")[0]


@pytest.mark.parametrize("provider", CONFINING)
def test_it_works_in_each_sandbox_or_is_refused_by_name(attempt, provider, monkeypatch, request):
    if provider in HOSTED:
        with pytest.raises(EvalEnvError, match=f"the agent python cannot run in the sandbox {provider}"):
            attempt(REFUNDS, sandbox=provider)
    else:
        # Another interpreter than ours. The image has none, so a script leads to one that is mounted.
        if not (prefix := (INSTALLED / "python312").resolve()).exists():
            skip_for_want_of("Python 3.12: run `make tools`")
        plant(Path(), {"python": f'#!/bin/sh\nexec {prefix}/bin/python "$@"\n'})
        settings = {"options": {"python": "./python"}, "read": [str(prefix)]}
        code = REFUNDS.replace("(turn):", "(turn):\n    if not turn.history: return 'Which order?'")
        tried = attempt(code, "talk", sandbox=use_provider(provider, monkeypatch, request), **settings)
        assert tried.result.verdict == "passed", tried.result.cause


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks")
@pytest.mark.parametrize("provider", LOCAL)
def test_forks_share_the_imports_and_see_neither_the_answers_nor_each_other(replies, shop, provider, monkeypatch):
    code = f"""
    import json, os, random, tempfile, time
    from pathlib import Path

    def can(act):
        try:
            act()
        except OSError:
            return False
        return True

    read_spec = Path({str(shop / "env_spec.yaml")!r}).read_text
    importer, imported, calls = os.getpid(), random.random(), []
    extracted = Path(tempfile.mkdtemp(), "data")
    extracted.write_text("data")
    at_import = can(read_spec)

    def main(turn):
        calls.append(1)
        Path("mine").write_text("mine")
        Path(tempfile.mkdtemp(), "scratch").write_text(extracted.read_text() + Path("/proc/self/status").read_text())
        attempts = Path.cwd().parents[1]
        allowed = {{
            "spec at import": at_import,
            "spec": can(read_spec),
            "list attempts": can(lambda: os.listdir(attempts)),
            "write beside attempts": can((attempts / "note").touch),
            "write the importer's": can(lambda: extracted.write_text("changed")),
            "signal the importer": can(lambda: os.kill(importer, 0)),
            "signal its supervisor": can(lambda: os.kill(os.getppid(), 0)),
        }}
        return json.dumps([imported, len(calls), [what for what in allowed if allowed[what]], random.random()])
    """
    said = replies(code, sandbox=use_provider(provider, monkeypatch), runs=3)
    assert [reply[:3] for reply in said] == [[said[0][0], 1, []]] * 3
    assert len({reply[3] for reply in said}) == 3


@pytest.mark.parametrize("provider", LOCAL)
def test_an_attempt_cannot_read_one_whose_folder_it_knows(replies, provider, monkeypatch):
    Path("board").mkdir()
    code = f"""
    import json, os, time
    from pathlib import Path
    board = Path({str(Path("board").absolute())!r})

    def meet(kind):
        (board / f"{{kind}}-{{os.environ['EVALENV_ATTEMPT']}}").symlink_to(Path.cwd() / "mine")
        while len(links := list(board.glob(f"{{kind}}-*"))) < 2:
            time.sleep(0.01)
        return links

    def main(turn):
        Path("mine").write_text("mine")
        read = []
        for link in meet("before"):
            try:
                read.append(link.read_text())
            except OSError:
                pass
        meet("after")
        return json.dumps(read)
    """
    assert replies(code, {"write": ["board"]}, sandbox=use_provider(provider, monkeypatch), runs=2) == [["mine"]] * 2


@pytest.mark.parametrize(
    ("body", "verdict", "said"),
    [
        ("raise KeyError('id')", "failed", "crashed: the function raised KeyError: 'id'"),
        ("return {}", "failed", "the reply must be text, and the function returned a dict"),
        ("raise SystemExit(0)", "failed", "the function exited with code 0"),
        ("raise SystemExit(75)", "errored", "the function exited with code 75"),
        ("import time; time.sleep(60)", "failed", "it ran past the timeout"),
    ],
)
def test_whose_failure_it_was(attempt, body, verdict, said):
    result = attempt(f"async def main(turn):\n    {body}\n", timeout=0.3 if "sleep" in body else 60).result
    assert result.verdict == verdict
    assert result.crashed == (verdict == "failed" and "sleep" not in body)
    assert said in (result.error or result.cause)


def test_a_lost_call_errors_the_attempt_even_if_the_agent_carries_on(attempt):
    code = """
    import os, socket

    def main(turn):
        with socket.socket() as closed:
            closed.bind(("127.0.0.1", 0))
            os.environ["EVALENV_URL"] = f"http://127.0.0.1:{closed.getsockname()[1]}"
            try:
                turn.tools["get_order"](order_id="A-1")
            except OSError:
                return "Sorry."
    """
    result = attempt(code).result
    assert result.verdict == "errored"
    assert "a call of get_order got no answer" in result.error


@pytest.mark.parametrize(
    ("code", "settings", "said"),
    [
        ("import no_such_framework", {}, "agent.py:1: ModuleNotFoundError: No module named 'no_such_framework'"),
        ("import no_such_framework", {"options": {"fork": False}}, "No module named 'no_such_framework'"),
        ("main = 1", {}, "agent.py has no function main"),
        ("def main(): pass", {}, "main must take one argument"),
        ("", {"use": "python:agent.py"}, "does not name a function"),
        ("", {"use": "python:other.py:main"}, "there is no script other.py"),
        ("", {"options": {"python": "venv/bin/python"}}, "there is no program"),
    ],
)
def test_what_cannot_run_is_refused_before_any_attempt(attempt, code, settings, said):
    with pytest.raises(EvalEnvError, match=said):
        attempt(code, **settings)


def test_the_imports_follow_the_agents_setup(attempt):
    code = f"open('made').close()\n{REFUNDS}"
    assert attempt(code, setup=["touch made"]).result.verdict == "passed"


@pytest.mark.parametrize("target", ["bot/agent.py", "bot.agent"])
def test_resume_notices_a_change_to_what_it_imports(shop, tmp_path, target):
    Path("bot").mkdir()
    Path("bot/agent.py").write_text(f"import words\n{REFUNDS}")
    words = Path("bot/words.py" if "/" in target else "words.py")
    spec = {"environments": [str(shop)], "agents": [f"python:{target}:main"], "cases": ["refund"]}
    carried = []
    for text in ("A = 1", "A = 1", "A = 2"):
        words.write_text(text)
        [result] = mcp_evalenv.run(spec, home=tmp_path / "home", resume=True).results
        assert result.verdict == "passed"
        carried.append(bool(result.carried_from))
    assert carried == [False, True, False]


def test_an_importer_that_dies_is_replaced(replies):
    code = """
    import os, signal, time
    importer = os.getpid()

    def main(turn):
        if not os.path.exists(mark := __file__ + ".ended"):
            open(mark, "w").close()
            os.kill(importer, signal.SIGKILL)
            time.sleep(60)
        return "1"
    """
    assert replies(code, sandbox="none") == [1]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("provider", LOCAL)
def test_nothing_outlives_a_killed_runner(shop, tmp_path_factory, provider, monkeypatch):
    Path("agent.py").write_text(
        "import os, time\ndef main(turn):\n    if not os.fork():\n        os.setsid()\n    time.sleep(120)\n"
    )
    mark = str(Path("agent.py").absolute()).encode()

    def wait_for(count):
        deadline = time.monotonic() + 60
        while True:
            lines = subprocess.run(["sh", "-c", "cat /proc/[0-9]*/cmdline"], capture_output=True).stdout
            if lines.count(mark) == count:
                return
            assert time.monotonic() < deadline, lines.count(mark)
            time.sleep(0.1)

    command = [sys.executable, "-m", "mcp_evalenv", "run", str(shop), "--agent", "python:agent.py:main"]
    command += ["--case", "refund", "--sandbox", use_provider(provider, monkeypatch)]
    with subprocess.Popen(command, env=os.environ | {"TMPDIR": tmp_path_factory.mktemp("tmp")}) as runner:
        try:
            # The importer, a supervisor, the agent and its child.
            wait_for(4)
        finally:
            runner.send_signal(signal.SIGKILL)
    wait_for(0)

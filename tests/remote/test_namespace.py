import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

import mcp_evalenv
from support.servers import ADMIN_ENV, http_server

SERVER, SANDBOX = "192.0.2.1", "192.0.2.2"
AGENT = """
cd /
cat {open_file}
cat {home}/store.db > /dev/null 2>&1 && echo read the home
curl -s -o /dev/null --noproxy '*' -H "Authorization: Bearer $EVALENV_TOKEN" -w '%{{http_code}} ' \
    "$EVALENV_URL/admin/attempts"
curl -s --noproxy '*' -H "Authorization: Bearer $EVALENV_TOKEN" -d '{{"id": "A", "amount": 30}}' -w ' %{{local_ip}}' \
    "$EVALENV_URL/attempts/$EVALENV_ATTEMPT/tools/pay"
"""


@contextmanager
def namespace():
    """The process that holds a new network namespace, and the command that runs another in it."""
    holder = ["unshare", "--net", "sh", "-c", "echo ready; exec cat"]
    with subprocess.Popen(holder, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        if not process.stdout.readline():
            pytest.skip(f"the kernel refuses a network namespace: {process.stderr.read().decode().strip()}")
        yield process.pid, ["nsenter", "--target", str(process.pid), "--net"]


@pytest.fixture
def linked():
    """Two new namespaces, with a link between them and to nothing else."""
    if missing := [name for name in ("unshare", "nsenter", "setpriv", "ip", "curl") if not shutil.which(name)]:
        pytest.skip(f"needs {', '.join(missing)}")
    with namespace() as (_, in_server), namespace() as (sandbox, in_sandbox):
        pair = f"ip link add wire type veth peer name wire netns {sandbox}"
        if (made := subprocess.run([*in_server, *pair.split()], capture_output=True, text=True)).returncode:
            pytest.skip(f"the kernel refuses a veth pair: {made.stderr.strip()}")
        for inside, address in ((in_server, SERVER), (in_sandbox, SANDBOX)):
            steps = f"address add {address}/30 dev wire\nlink set wire up\nlink set lo up\n"
            subprocess.run([*inside, "ip", "-batch", "-"], input=steps, text=True, check=True)
        yield in_server, in_sandbox


def test_an_agent_that_cannot_read_the_home_solves_its_case_over_the_network(linked, desk, home):
    in_server, in_sandbox = linked
    with tempfile.TemporaryDirectory() as name:
        # Open to all, so that only the home's own permissions keep the agent out.
        folder = Path(name)
        folder.chmod(0o755)
        (folder / "open").write_text("outside ")
        (folder / "open").chmod(0o644)
        script = AGENT.format(home=folder / "home", open_file=folder / "open")
        as_nobody = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"]
        agent = f"command:{shlex.join([*in_sandbox, *as_nobody, 'sh', '-c', script])}"
        with http_server(folder / "home", "--host", SERVER, "--admin", desk, env=ADMIN_ENV, under=in_server) as server:
            run = ["run", desk, "--case", "pay", "--agent", agent, "--server", server.url, "--json"]
            # The agent enters a namespace and becomes another user, which no sandbox allows.
            run += ["--sandbox", "none"]
            env = os.environ | ADMIN_ENV | {"no_proxy": "*"}
            ran = subprocess.run([*in_server, sys.executable, "-m", "mcp_evalenv", *run], env=env, capture_output=True)
    assert ran.returncode == 0, ran.stderr.decode()
    report = mcp_evalenv.open_attempt(json.loads(ran.stdout)["attempts"][0]["id"], home).audit()
    assert report.verdict == "passed"
    assert (
        report.messages[0].text.replace("70.0", "70")
        == f'outside 401 {{"outcome":"ok","result":{{"balance":70}}}} {SANDBOX}'
    )

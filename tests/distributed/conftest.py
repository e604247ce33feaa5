"""One Ray cluster of two nodes, in a network namespace that has only loopback. Neither node sees the driver's files."""

import importlib.util
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from itertools import count
from pathlib import Path

import pytest

from support.paths import skip_for_want_of

ADDRESS = "127.0.0.1:6379"
ON_LOOPBACK = {"RAY_USAGE_STATS_ENABLED": "0", "no_proxy": "*"}
NODES = {
    "head": ["--head", "--port=6379", "--include-dashboard=false", "--disable-usage-stats"],
    "second": [f"--address={ADDRESS}", "--min-worker-port=21000", "--max-worker-port=21999"],
}


class Cluster:
    def __init__(self, root, inside):
        self.root, self.inside = root, inside
        self.env = {"PATH": os.environ["PATH"], "HOME": str(root), "RAY_TMPDIR": str(root)} | ON_LOOPBACK
        self.env |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
        self._serial = count()

    def until(self, holds, process=None):
        deadline = time.monotonic() + 120
        while not holds():
            assert time.monotonic() < deadline
            assert process is None or process.poll() is None, process.communicate()
            time.sleep(0.05)

    @contextmanager
    def node(self, name):
        (own := self.root / name).mkdir()
        hidden = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs none "$0" && exec "$@"', self.root / "driver"]
        start = [sys.executable, "-m", "ray.scripts.scripts", "start", "--block", *NODES[name]]
        small = ["--num-cpus=1", "--object-store-memory=80000000", "--node-ip-address=127.0.0.1"]
        env = self.env | {"TMPDIR": str(own), "PYTHONPATH": str(own / "packages"), "PYTHONUNBUFFERED": "1"}
        with (log := self.root / f"{name}.log").open("w") as output:
            process = subprocess.Popen(
                [*self.inside, *hidden, *start, *small], env=env, cwd=own, stdout=output, stderr=output
            )
        try:
            self.until(lambda: "Ray runtime started" in log.read_text() or process.poll() is not None)
            assert process.poll() is None, log.read_text()
            yield
        finally:
            process.terminate()
            process.wait(60)

    def new_folder(self):
        (folder := self.root / "driver" / str(next(self._serial))).mkdir()
        return folder

    def start(self, folder, *python, env=None):
        env = self.env | {"RAY_ADDRESS": ADDRESS, "MCP_EVALENV_HOME": str(folder / "home")} | (env or {})
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return subprocess.Popen([*self.inside, sys.executable, *python], cwd=folder, env=env, **pipes)

    def leftovers(self):
        return [path for name in NODES for path in (self.root / name).glob("mcp-evalenv-[wf]*")]


@pytest.fixture(scope="session")
def cluster():
    if not importlib.util.find_spec("ray"):
        skip_for_want_of("ray: install the extra")
    if missing := [name for name in ("unshare", "nsenter", "ip", "curl") if not shutil.which(name)]:
        pytest.skip(f"needs {', '.join(missing)}")
    holder = ["unshare", "--net", "--mount", "sh", "-c", "ip link set lo up && echo ready && exec cat"]
    with ExitStack() as stack:
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        process = stack.enter_context(subprocess.Popen(holder, **pipes))
        if not process.stdout.readline():
            pytest.skip(f"the kernel refuses a network namespace: {process.stderr.read().decode().strip()}")
        # Short, as Ray's sockets go in it.
        root = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True)))
        (root / "driver").mkdir()
        cluster = Cluster(root, ["nsenter", "--target", str(process.pid), "--net"])
        for name in NODES:
            stack.enter_context(cluster.node(name))
        yield cluster

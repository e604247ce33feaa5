"""The sandbox providers that tests run, and a way to use one directly."""

import os
import sys
from contextlib import ExitStack, asynccontextmanager

import pytest

from mcp_evalenv.sandbox.base import Access
from mcp_evalenv.sandbox.local import temporary_workspace
from mcp_evalenv.sandbox.registry import SandboxSettings, ready_provider
from support.hosted import hosted_stand_in
from support.paths import TOOLS, skip_for_want_of
from support.podman import use_podman

LOCAL = ["seatbelt"] if sys.platform == "darwin" else ["bubblewrap", "landlock"]
HOSTED = ["e2b", "vercel"]
CONFINING = [
    *LOCAL,
    pytest.param("container", marks=[pytest.mark.containers, pytest.mark.xdist_group("podman")]),
    *(pytest.param(name, marks=pytest.mark.containers) for name in HOSTED),
]
"""Each of these runs the conformance suite."""
REFUND = """
curl -sf -H "Authorization: Bearer $EVALENV_TOKEN" -H "Content-Type: application/json" \\
    -d '{"order_id": "A-1", "amount": 20}' "$EVALENV_URL/attempts/$EVALENV_ATTEMPT/tools/refund" >/dev/null
"""


def use_provider(name, monkeypatch, request=None):
    """Get ready what the provider needs, and give its `sandbox` setting."""
    if name == "container":
        return use_podman(monkeypatch)
    if name in HOSTED:
        request.addfinalizer((stack := ExitStack()).close)
        return stack.enter_context(hosted_stand_in(name, monkeypatch))[0]
    if name == "bubblewrap":
        if not (TOOLS / "bubblewrap/bin/bwrap").exists():
            skip_for_want_of("bubblewrap: run `make tools`")
        monkeypatch.setenv("PATH", os.pathsep.join([os.environ["PATH"], str(TOOLS / "bubblewrap/bin")]))
    return name


def is_hosted(setting):
    return isinstance(setting, dict) and setting["use"] in HOSTED


@asynccontextmanager
async def opened(setting, log=lambda text: None, **paths):
    access = Access(**paths)
    provider, _ = await ready_provider(SandboxSettings.model_validate(setting), access)
    with temporary_workspace(log) as workspace:
        async with provider.open(workspace, access) as sandbox:
            yield sandbox


async def shell(sandbox, script, **more):
    return await sandbox.run(["/bin/sh", "-c", script], **{"env": {"PATH": os.defpath}, **more})


def plant(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
        (folder / name).chmod(0o755 if text.startswith("#!") else 0o644)

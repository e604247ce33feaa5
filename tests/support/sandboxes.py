"""The sandbox providers that tests run, and a way to use one directly."""

import os
import sys
from contextlib import asynccontextmanager

from mcp_evalenv.sandbox.base import Access
from mcp_evalenv.sandbox.local import temporary_workspace
from mcp_evalenv.sandbox.registry import SandboxSettings, ready_provider
from support.paths import TOOLS, skip_for_want_of

LOCAL = ["seatbelt"] if sys.platform == "darwin" else ["bubblewrap", "landlock"]
CONFINING = [*LOCAL]
"""Each of these runs the conformance suite."""


def use_provider(name, monkeypatch):
    """Get ready what the provider needs, and give its `sandbox` setting."""
    if name == "bubblewrap":
        if not (TOOLS / "bubblewrap/bin/bwrap").exists():
            skip_for_want_of("bubblewrap: run `make tools`")
        monkeypatch.setenv("PATH", os.pathsep.join([os.environ["PATH"], str(TOOLS / "bubblewrap/bin")]))
    return name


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

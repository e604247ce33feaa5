"""The real OpenClaw, kept on loopback."""

import os

from support.paths import TOOLS, path_with_tools, skip_for_want_of
from support.scripted_model import call

_PROGRAMS = TOOLS / "openclaw/node_modules/.bin"


def use_real_openclaw(model, monkeypatch):
    """Any other host is behind a proxy that leads nowhere."""
    if not (_PROGRAMS / "openclaw").exists():
        skip_for_want_of("openclaw: run `make test-openclaw`")
    for name in list(os.environ):
        if name.startswith(("ANTHROPIC_", "OPENAI_", "OPENCLAW_")) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("PATH", f"{_PROGRAMS}{os.pathsep}{path_with_tools()}")
    monkeypatch.setenv("HTTPS_PROXY", model.url)
    monkeypatch.setenv("HTTP_PROXY", model.url)
    return model.point_here(monkeypatch)


def business_call(tool, /, **args):
    return call(f"env__{tool}", **args)

"""The `mcp-evalenv` command. A command imports what it needs inside its function, so that `--help` stays quick."""

from mcp_evalenv.cli.app import main

__all__ = ["main"]

"""`python -m mcp_evalenv`: the same as the `mcp-evalenv` command."""

import sys

from mcp_evalenv.cli import main

# `python -m` puts the working directory first, where a handler would find modules that `mcp-evalenv` does not.
if not sys.flags.safe_path:
    del sys.path[0]

main()

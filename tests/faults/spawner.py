"""Forks real `mcp-evalenv` processes on request, so that each does not pay for the imports again.

A line with a list starts one, which prints its pid and then its own output. A line with a pid waits for its end.
"""

import json
import os
import sys
from importlib import import_module

from mcp_evalenv.cli.app import main

import_module("mcp_evalenv.server.http")

for line in sys.stdin:
    request = json.loads(line)
    if isinstance(request, int):
        print(os.waitstatus_to_exitcode(os.waitpid(request, 0)[1]), flush=True)
    elif os.fork() == 0:
        log, *sys.argv[1:] = request
        os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
        print(os.getpid(), flush=True)
        try:
            main()
        except SystemExit as ending:
            if ending.code:
                print("{}", flush=True)
            os._exit(ending.code or 0)

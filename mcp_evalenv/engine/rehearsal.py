"""A deadline for regular expressions where there are no signals, as nothing else interrupts a search."""

import atexit
import json
import math
import os
import subprocess
import sys
import time
from typing import Any

from evalenv_audit.schema import UNTYPED, Field
from mcp_evalenv.engine.guard import DeadlineExceeded, Guard, has_signals

# faulthandler's timer needs neither signals nor the GIL, so the worker ends itself even if its parent is gone.
_WORKER = """
import faulthandler, json, re, sys
for line in sys.stdin:
    pattern, text, seconds = json.loads(line)
    faulthandler.dump_traceback_later(seconds, exit=True)
    re.search(pattern, text)
    faulthandler.cancel_dump_traceback_later()
    print(flush=True)
"""
_workers: dict[int, "subprocess.Popen[bytes]"] = {}
"""By the process that started it, so that a forked child does not talk to its parent's."""


def rehearse_field(field: Field, value: Any) -> None:
    """Rehearse every search that checking the value will make."""
    if field.pattern is not None:
        rehearse(field.pattern, value)
    if field.items and isinstance(value, list):
        for item in value:
            rehearse_field(field.items, item)
    if field.fields and isinstance(value, dict):
        for name, part in value.items():
            rehearse_field(field.fields.get(name, UNTYPED), part)


def rehearse(pattern: str, text: Any) -> None:
    """Search in a worker process first. Raises `DeadlineExceeded` if the search would outlast the guard."""
    if Guard.current is None or Guard.current.seconds == math.inf or has_signals() or not isinstance(text, str):
        return
    seconds = max(Guard.current.deadline - time.monotonic(), 0.001)
    worker = _worker()
    assert worker.stdin and worker.stdout
    try:
        worker.stdin.write(f"{json.dumps([pattern, text, seconds])}\n".encode())
        worker.stdin.flush()
        if not worker.stdout.readline():
            raise DeadlineExceeded
    except BaseException:
        _dismiss()
        raise


def _worker() -> "subprocess.Popen[bytes]":
    if (worker := _workers.get(os.getpid())) is None or worker.poll() is not None:
        _dismiss()
        command, pipe = [sys.executable, "-I", "-S", "-c", _WORKER], subprocess.PIPE
        worker = _workers[os.getpid()] = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL)
    return worker


@atexit.register
def _dismiss() -> None:
    if worker := _workers.pop(os.getpid(), None):
        worker.kill()
        worker.communicate()

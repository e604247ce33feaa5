"""Joins a Ray cluster, or starts one on this machine."""

import logging
import os
import signal
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import urlsplit

from evalenv_common.text import printable, show
from mcp_evalenv.errors import EvalEnvError

_CONNECT_SECONDS = 10
# The second keeps a cluster of one machine on loopback.
_OWN_CLUSTER = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
_MEND = "Give RAY_ADDRESS the HOST:PORT of a running head, or unset it to start a cluster on this machine."


@contextmanager
def connected_ray() -> Iterator[Any]:
    """The module. A connection that the caller has made already is used, and left open."""
    address = os.environ.get("RAY_ADDRESS", "").strip() or "local"
    with _variables(_OWN_CLUSTER if address == "local" else {}):
        try:
            import ray
        except ImportError:
            mend = "Install it with: pip install 'mcp-evalenv[ray]'"
            raise EvalEnvError(f"the engine ray needs the extra `ray`\n  {mend}") from None
        if is_ours := not ray.is_initialized():
            _connect(ray, address)
    try:
        yield ray
    finally:
        if is_ours:
            ray.shutdown()


def _connect(ray: Any, address: str) -> None:
    handler = signal.getsignal(signal.SIGTERM)
    own = {"include_dashboard": False} if address == "local" else {}
    try:
        if address not in ("local", "auto"):
            # Ray itself would go on trying for minutes.
            place = urlsplit(address if "://" in address else f"//{address}")
            if not (place.hostname and place.port):
                raise ValueError("it is not HOST:PORT")
            socket.create_connection((place.hostname, place.port), _CONNECT_SECONDS).close()
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR, **own)
    except SystemExit:
        # Ray's answer to a SIGTERM that comes while it starts.
        raise KeyboardInterrupt from None
    except Exception as error:
        cause = printable(getattr(error, "strerror", None) or " ".join(str(error).split()))
        if own:
            raise EvalEnvError(f"cannot start Ray on this machine: {cause}") from None
        raise EvalEnvError(f"cannot join the Ray cluster at {show(address)}: {cause}\n  {_MEND}") from None
    finally:
        # Ray's own would exit at once, with the run still open.
        if handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)


@contextmanager
def _variables(values: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values:
            os.environ.pop(name, None)
        os.environ.update(before)

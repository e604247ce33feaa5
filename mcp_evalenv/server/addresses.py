"""URLs, host names and the operator's token, as people give them."""

import os
import re
from functools import lru_cache
from ipaddress import ip_address
from urllib.parse import urlsplit

from evalenv_common.text import show
from mcp_evalenv.errors import EvalEnvError
from mcp_evalenv.store.attempts import TOKEN_PREFIX

ADMIN_TOKEN_VARIABLE = "EVALENV_ADMIN_TOKEN"
TOKEN_VARIABLE = "EVALENV_TOKEN"

_SHORTEST_ADMIN_TOKEN = 24
_HOST = r"(?:[a-z0-9_](?:[a-z0-9_.-]{0,252})|\[[0-9a-f:.]+\])"
_URL = re.compile(rf"https?://{_HOST}(?::\d{{1,5}})?(?:/[\w.~%@:+=,-]+)*/*", re.ASCII | re.IGNORECASE)
_HOST_AND_PORT = re.compile(rf"({_HOST})(?::(\d{{1,5}}))?", re.ASCII | re.IGNORECASE)


class CannotListen(EvalEnvError):
    """The server could not listen on its address."""

    def __init__(self, headline: str, mend: str) -> None:
        super().__init__(f"{headline}\n  {mend}")
        self.headline = headline


def server_base(given: str, what: str) -> str:
    """From a server's base URL, or that of its /mcp route. The URL is never repeated, as it may hold a secret."""
    try:
        parts = urlsplit(given)
        usable = _URL.fullmatch(given) and parts.port != 0 and not {".", ".."} & set(parts.path.split("/"))
    except ValueError:
        usable = False
    if not usable or f"/t/{TOKEN_PREFIX}" in given:
        raise EvalEnvError(
            f"{what} is not a server's base URL\n"
            "  Give one such as https://evals.example.com/env, in ASCII, with no password, token or query."
        )
    return parts._replace(path=parts.path.rstrip("/").removesuffix("/mcp")).geturl()


def public_base(given: str, what: str) -> str:
    base = server_base(given, what)
    if urlsplit(given).path.rstrip("/").endswith("/mcp"):
        raise EvalEnvError(
            f"{what} ends in /mcp, which is a route of the server's\n"
            "  Give the base that the routes are added to, and choose a prefix with another name."
        )
    return base


def host_name(given: str) -> str:
    if not (found := _HOST_AND_PORT.fullmatch(given)):
        raise EvalEnvError(
            f"--allow-host {show(given)} is not a host\n"
            "  Give one name or address, such as host.docker.internal or [fd00::1], with no scheme or wildcard."
        )
    return found[1].strip("[]").lower()


def host_and_port(given: str, what: str) -> tuple[str, int]:
    found = _HOST_AND_PORT.fullmatch(given)
    if not found or not found[2] or int(found[2]) > 65535:
        raise EvalEnvError(f"{what} {show(given)} is not HOST:PORT\n  For example: 0.0.0.0:8700 or [::1]:8700")
    return found[1].strip("[]"), int(found[2])


def token_in(variable: str, mend: str) -> str:
    token = os.environ.get(variable, "").strip()
    if not token:
        raise EvalEnvError(f"{variable} is not set\n  {mend}")
    if not re.fullmatch(r"[!-~]+", token):
        raise EvalEnvError(f"{variable} has a space, or a character that is not printable ASCII\n  {mend}")
    return token


def admin_token() -> str:
    mend = "Give the server and its operators the same one. `openssl rand -hex 32` makes one."
    token = token_in(ADMIN_TOKEN_VARIABLE, mend)
    if len(token) < _SHORTEST_ADMIN_TOKEN:
        raise EvalEnvError(f"{ADMIN_TOKEN_VARIABLE} is shorter than {_SHORTEST_ADMIN_TOKEN} characters\n  {mend}")
    if token.startswith(TOKEN_PREFIX):
        raise EvalEnvError(f"{ADMIN_TOKEN_VARIABLE} holds an attempt's token, which an agent may have\n  {mend}")
    return token


@lru_cache
def is_loopback(name: str) -> bool:
    try:
        return name == "localhost" or ip_address(name).is_loopback
    except ValueError:
        return False

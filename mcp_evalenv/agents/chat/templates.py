"""Requests with `{{placeholders}}`. A value is put in once, and encoded for its place, so text stays text."""

import os
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any
from urllib.parse import parse_qsl, quote, urlsplit

import httpx2

from evalenv_common.json import text_or_json
from evalenv_common.text import show, suggestion
from mcp_evalenv.agents.base import AgentError
from mcp_evalenv.agents.chat.transport import Request
from mcp_evalenv.agents.secrets import KEY_FIELD, keep_secret
from mcp_evalenv.spec.nodes import SpecNode

OF_ATTEMPT = ("conversation", "policy", "attempt", "server_url", "mcp_url", "token")
OF_TURN = ("message", "message_id", "turn", "history", "messages")

_PLACEHOLDER = re.compile(r"\{\{\s*([^{}]*?)\s*\}\}")
_BASE_VARIABLE = re.compile(r"\{\{\s*env\.(\w+)\s*\}\}")
_FREE_TEXT = ("message", "history", "messages", "policy")
_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_KEY_HEADER = re.compile(r"authorization|.*(api-?key|subscription-key|token|secret|password)", re.IGNORECASE)
_KEY_MEND = "It would be stored with the results. Put it in a variable, and write {{env.NAME}}."
_URL_MEND = "For example: https://bot.example.com/v1. Only {{env.NAME}}, at the very start, may stand for the host."


class Template:
    """The template of an HTTP request. Its problems are reported where their parts were written."""

    def __init__(self, purpose: str, method: str, known: Collection[str], flags: Mapping[str, Any]) -> None:
        self.used: set[str] = set()
        self._purpose, self._method, self._known = purpose, method, known
        self._fixed: dict[str, Any] = {f"flags.{name}": value for name, value in flags.items()}
        self._url = ""
        self._headers: dict[str, str] = {}
        self._body: Any = None

    def set_url(self, url: str, node: SpecNode) -> None:
        self._url = url = with_base(url, node)
        self.check_text(url, node)
        try:
            parts = urlsplit(url)
            sound = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and httpx2.URL(url).host
        except (ValueError, httpx2.InvalidURL):
            sound = False
        if not sound or "{" in parts.netloc or " " in parts.netloc:
            node.error("not an http or https URL", _URL_MEND)
        elif "@" in parts.netloc:
            node.error("the URL holds a user or a password", "Send them in a header, as {{env.NAME}}.")
        else:
            for name, value in parse_qsl(parts.query):
                _refuse_key(name, value, KEY_FIELD, node)

    def add_headers(self, headers: Mapping[str, str], node: SpecNode) -> None:
        for name, text in headers.items():
            at = node / name
            if not _HEADER_NAME.fullmatch(name) or name.lower() in ("content-length", "transfer-encoding"):
                at.error("not a header that can be set")
            elif free := [used for used in _PLACEHOLDER.findall(text) if used in _FREE_TEXT]:
                at.error(f"a header cannot hold {{{{{free[0]}}}}}, which may be any text", "Send it in the body.")
            self.check_text(text, at)
            _refuse_key(name, text, _KEY_HEADER, at)
            if not _fits_header(_fill(text, self._fixed, text_or_json)):
                at.error("a header can hold only printable ASCII", "Check it, and the variables in it.")
            self._headers[name.lower()] = text

    def set_body(self, body: Any, node: SpecNode) -> None:
        self._body = body
        self._check_body(body, node)

    def check_text(self, text: str, node: SpecNode) -> None:
        if "{{" in _PLACEHOLDER.sub("", text):
            node.error("a placeholder is not closed", "Write it as {{message}}.")
        for name in _PLACEHOLDER.findall(text):
            self.used.add(name)
            if name.startswith("env."):
                self._fixed[name] = variable(name.removeprefix("env."), node)
                keep_secret(name.removeprefix("env."))
            elif name not in self._known and name not in self._fixed:
                mend = suggestion(name, dict.fromkeys([*self._known, *self._fixed, "env.NAME"]), "Placeholders")
                node.error(f"the {self._purpose} has no placeholder {show(name)}", mend)

    def text(self, template: str, values: Mapping[str, Any]) -> str:
        return _fill(template, {**values, **self._fixed}, text_or_json)

    def request(self, values: Mapping[str, Any]) -> Request:
        values = {**values, **self._fixed}
        headers = {name: _fill(text, values, text_or_json).strip(" ") for name, text in self._headers.items()}
        for name, text in headers.items():
            if not _fits_header(text):
                raise AgentError(f"a value kept from the bot cannot stand in the header {name}", retry=False)
        url = _fill(self._url, values, _as_url_part)
        return Request(self._purpose, self._method, url, headers, _fill_body(self._body, values))

    def _check_body(self, body: Any, node: SpecNode) -> None:
        if isinstance(body, str):
            self.check_text(body, node)
        elif isinstance(body, list):
            for index, item in enumerate(body):
                self._check_body(item, node / index)
        elif isinstance(body, dict):
            for key, value in body.items():
                if "{{" in key:
                    (node / key).error("a key cannot hold a placeholder")
                if key != "key":
                    _refuse_key(key, value, KEY_FIELD, node / key)
                self._check_body(value, node / key)


def with_base(url: str, node: SpecNode) -> str:
    """A variable at the very start is the base, and the only value that is not encoded."""
    base = _BASE_VARIABLE.match(url)
    return (variable(base[1], node).rstrip("/") or "http://unset") + url[base.end() :] if base else url


def variable(name: str, node: SpecNode) -> str:
    value = os.environ.get(name, "").strip()
    if not (name.isidentifier() and name.isascii()):
        node.error("not the name of an environment variable", "Give the name, and not the key itself.")
    elif not value:
        node.error(f"needs {name}, which is not set")
    return value


def _refuse_key(name: str, value: Any, names: re.Pattern[str], node: SpecNode) -> None:
    if names.fullmatch(name) and isinstance(value, str) and value and not _PLACEHOLDER.search(value):
        node.error(f"{name} holds a key", _KEY_MEND)


def _fits_header(text: str) -> bool:
    return text.isascii() and text.isprintable()


def _fill(template: str, values: Mapping[str, Any], encode: Callable[[Any], str]) -> str:
    return _PLACEHOLDER.sub(lambda found: encode(values.get(found[1])), template)


def _fill_body(body: Any, values: Mapping[str, Any]) -> Any:
    if isinstance(body, dict):
        return {key: _fill_body(value, values) for key, value in body.items()}
    if isinstance(body, list):
        return [_fill_body(item, values) for item in body]
    if not isinstance(body, str):
        return body
    whole = _PLACEHOLDER.fullmatch(body)
    return values.get(whole[1]) if whole else _fill(body, values, text_or_json)


def _as_url_part(value: Any) -> str:
    text = quote(text_or_json(value), safe="", errors="replace")
    # Bare, these would climb the path.
    return text.replace(".", "%2E") if text in (".", "..") else text

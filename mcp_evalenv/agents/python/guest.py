"""Imports the user's function and calls it for each turn. It is run as a script, by the agent's own Python.

So it uses only the standard library, of Python 3.10. Each turn arrives as a JSON file, and each line of stdout is a
JSON object with `reply`, `raised` or `lost`.
"""

import asyncio
import importlib.util
import inspect
import itertools
import json
import os
import sys
import time
import traceback
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from http.client import HTTPException
from pathlib import Path
from typing import Any

_TYPES = {"string": str, "integer": int, "number": float, "boolean": bool, "array": list, "object": dict}
_LONGEST_PAUSE_SECONDS = 0.05
# The server gives these for what the agent sent, or sent too late.
_REFUSALS = (400, 401, 413)
# Without TLS, a proxy from the environment would see the token.
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))

Tell = Callable[[str, str], None]


@dataclass(frozen=True)
class AgentTurn:
    """The one argument of a `python:` agent's function."""

    message: str
    history: list[dict[str, str]]
    """The earlier messages, each `{role: user|assistant, content}`."""
    policy: str
    mcp_url: str
    token: str = field(repr=False)
    tools: dict[str, Any]
    """Functions by their names. Each has a `description` and a `schema`."""


def _load(target: str, name: str | None = None) -> Any:
    if not target.endswith(".py"):
        return importlib.import_module(target)
    spec = importlib.util.spec_from_file_location(name or Path(target).stem, target)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    sys.modules.setdefault(spec.name, module)
    spec.loader.exec_module(module)
    return module


def _function_in(target: str, name: str) -> Callable[[AgentTurn], Any]:
    try:
        module = _load(target)
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        own = [
            f"{f.filename}:{f.lineno}: "
            for f in frames
            if f.filename.startswith(f"{sys.path[0]}/") and f.filename != __file__
        ]
        mend = f"\nIts Python is {sys.executable}, and the option `python` names another."
        sys.exit(f"{''.join(own[-1:])}{type(error).__name__}: {error}{mend * isinstance(error, ImportError)}")
    function: Callable[[AgentTurn], Any] | None = getattr(module, name, None)
    if not callable(function):
        sys.exit(f"{Path(target).name} has no function {name}")
    try:
        inspect.signature(function).bind(None)
    except TypeError:
        sys.exit(f"{name} must take one argument, the turn")
    return function


def _call(name: str, arguments: dict[str, Any], tell: Tell) -> Any:
    url = "{EVALENV_URL}/attempts/{EVALENV_ATTEMPT}/tools/".format_map(os.environ) + urllib.parse.quote(name)
    headers = {"Authorization": f"Bearer {os.environ['EVALENV_TOKEN']}", "Content-Type": "application/json"}
    request = urllib.request.Request(url, json.dumps(arguments, default=str).encode(), headers)
    try:
        try:
            response = urllib.request.urlopen(request) if url.startswith("https") else _DIRECT.open(request)
        except urllib.error.HTTPError as refusal:
            if refusal.code not in _REFUSALS:
                raise
            response = refusal
        with response:
            answer = json.load(response)
    except (OSError, ValueError, HTTPException) as error:
        tell("lost", f"a call of {name} got no answer from the server: {error}")
        raise
    return {"error": answer["error"]} if "error" in answer else answer["result"]


def _tool(definition: dict[str, Any], tell: Tell) -> Any:
    name, schema = definition["name"], definition["input_schema"]
    required, properties = schema.get("required", []), schema.get("properties", {})
    types = {key: value.get("type") if isinstance(value, dict) else None for key, value in properties.items()}
    order = sorted(types, key=lambda key: key not in required)
    never_null = {key for key in order if key not in required and "null" not in (types[key] or "null")}

    def call(*args: Any, **kwargs: Any) -> Any:
        if len(args) > len(order) or kwargs.keys() & order[: len(args)]:
            raise TypeError(f"{name}() takes each of these once: {', '.join(order)}")
        given = {**dict(zip(order, args, strict=False)), **kwargs}
        return _call(name, {key: given[key] for key in given if given[key] is not None or key not in never_null}, tell)

    tool: Any = call
    tool.__name__ = tool.__qualname__ = tool.name = name
    tool.__doc__ = tool.description = definition["description"]
    tool.schema = schema
    # For frameworks that read a signature. There is none if an argument's name cannot be a parameter's.
    with suppress(ValueError):
        parameters = [_parameter(key, _TYPES.get(str(types[key]), Any), key in required) for key in order]
        tool.__signature__ = inspect.Signature(parameters)
        tool.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return tool


def _parameter(name: str, kind: Any, is_required: bool) -> inspect.Parameter:
    parameter = inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD, annotation=kind)
    return parameter if is_required else parameter.replace(default=None, annotation=kind | None)


def _wait_for_turn(number: int, folder: str) -> Any:
    began = time.monotonic()
    while True:
        with suppress(FileNotFoundError, ValueError):
            return json.loads(Path(folder, f"turn-{number}.json").read_bytes())
        time.sleep(min((time.monotonic() - began) / 4, _LONGEST_PAUSE_SECONDS))


def _tracer_provider() -> Any:
    trace = sys.modules.get("opentelemetry.trace")
    return trace and trace.get_tracer_provider()


def _join_trace() -> None:
    """An exporter that the imports made has no header of this attempt's, so its spans are known by their trace."""
    if (parent := os.environ.get("TRACEPARENT")) and (provider := _tracer_provider()):
        from opentelemetry import context
        from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

        context.attach(TraceContextTextMapPropagator().extract({"traceparent": parent}))
        if hasattr(provider, "id_generator"):
            # For spans without that parent, as in a new thread.
            provider.id_generator.generate_trace_id = lambda: int(parent.split("-")[1], 16)


def _flush() -> None:
    """The process is ended after its last reply, without the handlers that would do this."""
    with suppress(Exception):
        _tracer_provider().force_flush()
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError):
            stream.flush()


def _keep_stdout() -> Tell:
    """What the agent prints goes to stderr."""
    channel = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)

    def tell(kind: str, text: str) -> None:
        channel.write(json.dumps({kind: text}).encode() + b"\n")
        channel.flush()

    return tell


def _converse(function: Callable[[AgentTurn], Any], tell: Tell) -> None:
    folder, loop = os.environ["EVALENV_TURNS_FOLDER"], None
    _join_trace()
    for number in itertools.count(1):
        given = _wait_for_turn(number, folder)
        tools = {definition["name"]: _tool(definition, tell) for definition in given["tools"]}
        try:
            reply = function(AgentTurn(**{**given, "tools": tools}, token=os.environ["EVALENV_TOKEN"]))
            if inspect.isawaitable(reply):
                # One for all turns, as a client's connections belong to the loop that made them.
                loop = loop or asyncio.new_event_loop()
                reply = loop.run_until_complete(reply)
            if not isinstance(reply, str | None):
                raise TypeError(f"the reply must be text, and the function returned a {type(reply).__name__}")
        except Exception as error:
            traceback.print_exc()
            _flush()
            tell("raised", f"{type(error).__name__}: {error}")
            os._exit(1)
        except SystemExit:
            _flush()
            raise
        _flush()
        tell("reply", reply or "")


def main(folder: str, target: str, name: str, mode: str = "--once", *forking: str) -> None:
    """The modes are those of `sandbox.forking.Preload`."""
    sys.path[0], sys.argv[:] = folder, [target]
    if mode == "--once":
        tell = _keep_stdout()
        _converse(_function_in(target, name), tell)
    function = _function_in(target, name)
    _flush()
    if mode == "--fork":
        supervisor, control = forking
        # The agent may have a module named supervisor.
        serve_forks = _load(supervisor, "evalenv_supervisor").serve_forks
        serve_forks(int(control), lambda: _converse(function, _keep_stdout()))
    # A thread that the imports started must not keep it alive.
    os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])

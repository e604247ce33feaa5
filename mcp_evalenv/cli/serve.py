"""`serve`, `evidence` and `view`: the servers for an agent, a judge and a browser."""

import gc
import json
import os
import re
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Annotated

import typer

from mcp_evalenv.cli.options import (
    REFERENCE,
    AttemptArgument,
    Exit,
    HomeOption,
    OptionalEnvArgument,
    StrictOption,
    example,
    flag,
    option,
)
from mcp_evalenv.cli.terminal import note, prints_to_stderr, warn
from mcp_evalenv.errors import EvalEnvError
from mcp_evalenv.limits import MEGABYTE

if TYPE_CHECKING:
    import asyncio

    from evalenv_audit.evidence_tools.tools import EvidenceTools
    from mcp_evalenv.runtime.loaded import LoadedEnvironment
    from mcp_evalenv.runtime.manager import AttemptManager
    from mcp_evalenv.server.admin.routes import Admin
    from mcp_evalenv.server.http import HttpOptions

commands = typer.Typer()

_DEFAULT_HOST, _DEFAULT_PORT, _EVIDENCE_PORT = "127.0.0.1", 8700, 8701
_DEFAULT_GRACE = 10
_MOST_REQUEST_BYTES = 4 * MEGABYTE
_WAYS = """Choose one way to serve:
    mcp-evalenv serve --attempt ATTEMPT
    mcp-evalenv serve ENV --case CASE
    mcp-evalenv serve --url URL
    mcp-evalenv serve --http [--host HOST] [--port PORT]"""


HostOption = Annotated[str | None, option("--host", "HOST", f"Where to listen. Default: {_DEFAULT_HOST}")]

_EVIDENCE_VARIABLE = "EVALENV_EVIDENCE_TOKEN"
_TOKEN = re.compile(r"[A-Za-z0-9._~+=-]{16,255}")
_WORKER_PREFIX = "evt_"


@commands.command(epilog=example("mcp-evalenv serve --attempt latest", "mcp-evalenv serve --http --port 8700"))
def serve(
    environment: OptionalEnvArgument = None,
    case: Annotated[str | None, option("--case", "CASE", "With ENV: the case's id.")] = None,
    attempt: Annotated[str | None, option("--attempt", "ATTEMPT", REFERENCE)] = None,
    url: Annotated[str | None, option("--url", "URL", "On stdio, what $EVALENV_TOKEN opens on this server.")] = None,
    http: Annotated[bool, flag("--http", "Serve every open attempt in the home over HTTP.")] = False,
    host: HostOption = None,
    port: Annotated[
        int | None, option("--port", "PORT", f"0 takes a free one. Default: {_DEFAULT_PORT}", min=0, max=65535)
    ] = None,
    workers: Annotated[int | None, option("--workers", "N", "Processes that serve. Default: 1", min=1, max=256)] = None,
    public_url: Annotated[str | None, option("--public-url", "URL", "Where agents reach it. May have a path.")] = None,
    hosts: Annotated[list[str] | None, option("--allow-host", "HOST", "Answer to this too. May be repeated.")] = None,
    tls_cert: Annotated[str | None, option("--tls-cert", "FILE", "Serve HTTPS with this PEM certificate.")] = None,
    tls_key: Annotated[str | None, option("--tls-key", "FILE", "The certificate's private key.")] = None,
    admin: Annotated[
        list[str] | None,
        option("--admin", "ENV", "Open /admin to $EVALENV_ADMIN_TOKEN, for this environment. May be repeated."),
    ] = None,
    ttl: Annotated[float | None, option("--ttl", "SECONDS", "The lifetime of a token that has none.")] = None,
    abandon_after: Annotated[
        float | None, option("--abandon-after", "SECONDS", "Close any attempt that is idle this long, as errored.")
    ] = None,
    rate_limit: Annotated[float | None, option("--rate-limit", "N", "Requests a second, for each token.")] = None,
    request_bytes: Annotated[
        int | None,
        option("--max-request-bytes", "N", "For an agent's request. Default: 4 MiB", min=1024, max=_MOST_REQUEST_BYTES),
    ] = None,
    grace: Annotated[
        float | None, option("--grace", "SECONDS", f"For replies under way at a stop. Default: {_DEFAULT_GRACE}")
    ] = None,
    as_json: Annotated[bool, flag("--json", "With --http: print the URL as one line of JSON.")] = False,
    home: HomeOption = None,
) -> None:
    """Serve tools over MCP: one attempt on stdio, or all over HTTP.

    With ENV and --case it goes on with the attempt that it last started for that case, until that is finished. This
    suits a client's fixed configuration.
    """
    if [environment is not None, attempt is not None, url is not None, http].count(True) != 1:
        raise EvalEnvError(f"serve takes exactly one of ENV, --attempt, --url and --http\n  {_WAYS}")
    if (environment is None) != (case is None):
        raise EvalEnvError(f"ENV and --case go together\n  {_WAYS}")
    amounts = {"--ttl": ttl, "--abandon-after": abandon_after, "--rate-limit": rate_limit, "--grace": grace}
    of_http = [host, port, workers, public_url, hosts, tls_cert, tls_key, admin, request_bytes, *amounts.values()]
    if not http and (as_json or any(value is not None for value in of_http)):
        raise EvalEnvError(f"--host, --port, --json and the other options of a server need --http\n  {_WAYS}")
    for name, amount in amounts.items():
        if amount is not None and not 0 < amount <= 1e9:
            raise EvalEnvError(f"{name} must be more than 0 and at most 1,000,000,000, and is {amount:g}")
    if (tls_cert is None) != (tls_key is None):
        raise EvalEnvError("--tls-cert and --tls-key go together\n  If one file holds both, name it twice.")
    if url is not None:
        _serve_proxy(url)
    elif not http:
        _serve_stdio(home, attempt, environment or "", case or "")
    else:
        import asyncio

        from mcp_evalenv.runtime.manager import AttemptManager
        from mcp_evalenv.server.addresses import host_name, public_base
        from mcp_evalenv.server.auth import TokenLimits
        from mcp_evalenv.server.cleanup import Cleanup
        from mcp_evalenv.server.http import HttpOptions
        from mcp_evalenv.server.listening import tls_context
        from mcp_evalenv.server.workers import serve_with_workers

        manager = AttemptManager(home)
        options = HttpOptions(
            public_url=None if public_url is None else public_base(public_url, "--public-url"),
            hosts=frozenset(map(host_name, hosts or ())),
            tls=None if tls_cert is None else tls_context(tls_cert, tls_key or ""),
            limits=TokenLimits(ttl, rate_limit, request_bytes or _MOST_REQUEST_BYTES),
            admin=_admin(manager, admin) if admin else None,
            cleanup=Cleanup(abandon_after),
            grace=grace or _DEFAULT_GRACE,
        )
        host, port = _DEFAULT_HOST if host is None else host, _DEFAULT_PORT if port is None else port
        announce = partial(_announce, manager, host, options, as_json)
        if workers and workers > 1:
            serve_with_workers(manager, host, port, options, workers, announce)
        else:
            asyncio.run(_serve_http(manager, host, port, options, announce))


def _serve_stdio(home: str | None, reference: str | None, environment: str, case: str) -> None:
    # A client waits for this, and searching the new modules for garbage would add a tenth.
    gc.disable()
    from mcp_evalenv.runtime.manager import AttemptManager
    from mcp_evalenv.server.toolbox import AttemptToolbox, log_lost_calls
    from mcp_evalenv.server.transports.stdio import serve_stdio

    gc.freeze()
    gc.enable()
    manager = AttemptManager(home)
    attempt = manager.resume_or_start(environment, case) if reference is None else manager.open(reference)
    # Clients hide the fact that a server failed to start, so a finished attempt is served too, and says so when called.
    if finished := attempt.finished:
        mend = f"To go on from where it ended: mcp-evalenv attempt fork {attempt.id}"
        note(f"attempt {attempt.id} is finished, so every call will be refused\n  {mend}")
    else:
        note(f"Serving attempt {attempt.id} ({attempt.environment} / {attempt.case}) on stdio")
    serve_stdio(AttemptToolbox(attempt))
    log_lost_calls(manager)
    raise typer.Exit(Exit.BAD_INPUT if finished else Exit.OK)


def _serve_proxy(url: str) -> None:
    from mcp_evalenv.server.addresses import TOKEN_VARIABLE, server_base, token_in

    base, token = server_base(url, "--url"), token_in(TOKEN_VARIABLE, "Set it to the attempt's token.")

    from mcp import MCPError

    from mcp_evalenv.server.proxy import RemoteToolbox
    from mcp_evalenv.server.transports.stdio import serve_stdio

    toolbox = RemoteToolbox(base, token)
    # A failure has been told on stderr. The client hears of it too, as the reply to its first request.
    with suppress(MCPError):
        toolbox.greet()
        note(f"Serving the tools of {base} on stdio")
    serve_stdio(toolbox)
    raise typer.Exit(Exit.OK if toolbox.reached else Exit.BAD_INPUT)


def _admin(manager: "AttemptManager", environments: list[str]) -> "Admin":
    from mcp_evalenv.server.addresses import admin_token
    from mcp_evalenv.server.admin.routes import Admin

    token = admin_token()
    loaded_envs: dict[str, LoadedEnvironment] = {}
    with prints_to_stderr():
        for loaded_env in map(manager.load, environments):
            if loaded_envs.setdefault(loaded_env.manifest.name, loaded_env) is not loaded_env:
                raise EvalEnvError(f"two environments are named {loaded_env.manifest.name}\n  Rename one, or drop it.")
    return Admin(token, loaded_envs)


def _set_by_signals() -> "asyncio.Event":
    import asyncio

    loop, stop = asyncio.get_running_loop(), asyncio.Event()
    for stop_signal in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop_signal, lambda *_: loop.call_soon_threadsafe(stop.set))
    return stop


async def _serve_http(
    manager: "AttemptManager", host: str, port: int, options: "HttpOptions", announce: Callable[[str], None]
) -> None:
    from mcp_evalenv.server.http import serving

    stop = _set_by_signals()
    async with serving(manager, host, port, options=options) as local_url:
        announce(local_url)
        await stop.wait()


def _announce(manager: "AttemptManager", host: str, options: "HttpOptions", as_json: bool, local_url: str) -> None:
    url = options.public_url or local_url
    note(f"Serving the open attempts in {manager.home.path} at {local_url}")
    if options.public_url:
        note(f"Agents are told to use {url}")
    if host in ("0.0.0.0", "::"):
        note(f"Other machines can reach it too, as it listens on {host}.")
    if options.admin:
        note(f"/admin is on, for {', '.join(options.admin.loaded_envs)}.")
    if as_json:
        urls = {"url": url, "mcp_url": f"{url}/mcp", "sse_url": f"{url}/sse", "local_url": local_url}
        print(json.dumps(urls), flush=True)


@commands.command(epilog=example("mcp-evalenv evidence latest", "mcp-evalenv evidence latest --http --port 0"))
def evidence(
    attempt: AttemptArgument,
    hide_verdict: Annotated[
        bool, flag("--hide-verdict", "Leave out the audit's result, to see what a judge finds by itself.")
    ] = False,
    strict: StrictOption = False,
    http: Annotated[
        bool, flag("--http", f"Serve over HTTP. The token is ${_EVIDENCE_VARIABLE}, or is printed once.")
    ] = False,
    host: HostOption = None,
    port: Annotated[
        int | None, option("--port", "PORT", f"0 takes a free one. Default: {_EVIDENCE_PORT}", min=0, max=65535)
    ] = None,
    allow_host: Annotated[
        list[str] | None, option("--allow-host", "NAME", "A further name to answer to, such as a proxy's.")
    ] = None,
    as_json: Annotated[bool, flag("--json", "With --http: print the address as one line of JSON.")] = False,
    home: HomeOption = None,
) -> None:
    """Serve an attempt's evidence to a judge, as MCP tools. They are overview, read, jq, search and sql."""
    if not http and (host is not None or port is not None or allow_host or as_json):
        raise EvalEnvError(
            "--host, --port, --allow-host and --json need --http\n  Without it, the tools are served on stdio."
        )
    token = _chosen_token() if http else None

    from evalenv_audit.evidence_tools.tools import EvidenceTools
    from mcp_evalenv.runtime.judge_evidence import judge_evidence_of
    from mcp_evalenv.runtime.manager import AttemptManager

    opened = AttemptManager(home).open(attempt)
    with EvidenceTools(judge_evidence_of(opened, hide_verdict=hide_verdict, strict=strict)) as tools:
        if tools.judge_evidence.document["open"]:
            note(f"Attempt {opened.id} is still open. Its evidence is served as it stands now.")
        if http:
            import asyncio

            host, port = _DEFAULT_HOST if host is None else host, _EVIDENCE_PORT if port is None else port
            asyncio.run(_serve_evidence(tools, host, port, allow_host or [], token, as_json))
        else:
            from mcp_evalenv.server.evidence_toolbox import EvidenceToolbox
            from mcp_evalenv.server.transports.stdio import serve_stdio

            note(f"Serving the evidence of attempt {opened.id} ({opened.environment} / {opened.case}) on stdio")
            serve_stdio(EvidenceToolbox(tools))


def _chosen_token() -> str | None:
    token = os.environ.get(_EVIDENCE_VARIABLE, "").strip()
    mend = "Give it another value, or unset it to have a token made."
    if token.startswith(_WORKER_PREFIX):
        raise EvalEnvError(f"{_EVIDENCE_VARIABLE} holds a worker's token, which must not open the evidence\n  {mend}")
    if token and not _TOKEN.fullmatch(token):
        raise EvalEnvError(f"{_EVIDENCE_VARIABLE} must be 16 to 255 letters, digits or signs among ._~+=-\n  {mend}")
    return token or None


async def _serve_evidence(
    tools: "EvidenceTools", host: str, port: int, names: list[str], chosen: str | None, as_json: bool
) -> None:
    from mcp_evalenv.server.addresses import host_name
    from mcp_evalenv.server.evidence import serving_evidence

    stop = _set_by_signals()
    attempt = tools.judge_evidence.document["attempt"]
    async with serving_evidence(tools, host, port, token=chosen, hosts=[*map(host_name, names)]) as (url, token):
        note(f"Serving the evidence of attempt {attempt} at {url}/mcp")
        if host in ("0.0.0.0", "::"):
            note(f"Other machines can reach it too, as it listens on {host}.")
        if as_json:
            address = {"attempt": attempt, "url": url, "mcp_url": f"{url}/mcp"}
            print(json.dumps(address | ({} if chosen else {"token": token})), flush=True)
        elif not chosen:
            print(f"{_EVIDENCE_VARIABLE}={token}", flush=True)
        await stop.wait()
        # Or a query under way would hold up the exit.
        tools.close()


@commands.command(epilog=example("mcp-evalenv view", "mcp-evalenv view --port 0 --json"))
def view(
    port: Annotated[int, option("--port", "PORT", "0 takes a free one.", min=0, max=65535)] = 8702,
    host: Annotated[str, option("--host", "HOST", "Where to listen.")] = "127.0.0.1",
    as_json: Annotated[bool, flag("--json", "Print the address as one line of JSON.")] = False,
    home: HomeOption = None,
) -> None:
    """Browse runs, attempts and environments, until Ctrl-C.

    The pages show the answers. The link that is printed holds their token, so keep it from agents.
    """
    from mcp_evalenv.runtime.manager import AttemptManager
    from mcp_evalenv.server.addresses import is_loopback
    from mcp_evalenv.viewer.serving import viewing

    manager = AttemptManager(home)
    # Under nohup, the viewer is meant to outlive its terminal.
    hangup = [signal.SIGHUP] if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN else []
    for stop_signal in (signal.SIGINT, signal.SIGTERM, *hangup):
        signal.signal(stop_signal, signal.default_int_handler)
    with suppress(KeyboardInterrupt), viewing(manager, host, port, note) as viewer:
        note(f"Showing {manager.home.path}. Open this link; Ctrl-C stops the viewer.")
        if not is_loopback(host):
            warn(f"other machines may reach {host}, and the token and the answers travel unencrypted.")
        print(json.dumps(viewer._asdict() | {"link": viewer.link()}) if as_json else viewer.link(), flush=True)
        while True:
            time.sleep(3600)

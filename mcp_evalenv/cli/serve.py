"""`serve`: the tools over stdio or HTTP."""

import json
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

import typer

from mcp_evalenv.cli.options import Exit, HomeOption
from mcp_evalenv.cli.terminal import prints_to_stderr
from mcp_evalenv.errors import EvalEnvError
from mcp_evalenv.limits import MEGABYTE

if TYPE_CHECKING:
    from mcp_evalenv.runtime.loaded import LoadedEnvironment
    from mcp_evalenv.runtime.manager import AttemptManager
    from mcp_evalenv.server.admin.routes import Admin
    from mcp_evalenv.server.http import HttpOptions

commands = typer.Typer()

_DEFAULT_HOST, _DEFAULT_PORT = "127.0.0.1", 8700
_DEFAULT_GRACE = 10
_MOST_REQUEST_BYTES = 4 * MEGABYTE
_WAYS = """Choose one way to serve:
    mcp-evalenv serve --attempt ATTEMPT
    mcp-evalenv serve ENV --case CASE
    mcp-evalenv serve --url URL
    mcp-evalenv serve --http [--host HOST] [--port PORT]"""


def _option(name: str, metavar: str, text: str, **bounds: Any) -> Any:
    return typer.Option(name, metavar=metavar, help=text, **bounds)


@commands.command()
def serve(
    environment: Annotated[
        str | None, typer.Argument(metavar="ENV", help="A folder, a spec file, or the name of a bundled environment.")
    ] = None,
    case: Annotated[str | None, typer.Option("--case", metavar="CASE", help="With ENV: the case's id.")] = None,
    attempt: Annotated[
        str | None, typer.Option("--attempt", metavar="ATTEMPT", help="An id, a unique prefix of one, or `latest`.")
    ] = None,
    url: Annotated[str | None, _option("--url", "URL", "On stdio, what $EVALENV_TOKEN opens on this server.")] = None,
    http: Annotated[bool, typer.Option("--http", help="Serve every open attempt in the home over HTTP.")] = False,
    host: Annotated[
        str | None, typer.Option("--host", metavar="HOST", help=f"Where to listen. Default: {_DEFAULT_HOST}")
    ] = None,
    port: Annotated[
        int | None,
        typer.Option("--port", metavar="PORT", min=0, max=65535, help=f"0 takes a free one. Default: {_DEFAULT_PORT}"),
    ] = None,
    workers: Annotated[
        int | None, _option("--workers", "N", "Processes that serve. Default: 1", min=1, max=256)
    ] = None,
    public_url: Annotated[str | None, _option("--public-url", "URL", "Where agents reach it. May have a path.")] = None,
    hosts: Annotated[list[str] | None, _option("--allow-host", "HOST", "Answer to this too. May be repeated.")] = None,
    tls_cert: Annotated[str | None, _option("--tls-cert", "FILE", "Serve HTTPS with this PEM certificate.")] = None,
    tls_key: Annotated[str | None, _option("--tls-key", "FILE", "The certificate's private key.")] = None,
    admin: Annotated[
        list[str] | None,
        _option("--admin", "ENV", "Open /admin to $EVALENV_ADMIN_TOKEN, for this environment. May be repeated."),
    ] = None,
    ttl: Annotated[float | None, _option("--ttl", "SECONDS", "The lifetime of a token that has none.")] = None,
    abandon_after: Annotated[
        float | None, _option("--abandon-after", "SECONDS", "Close any attempt that is idle this long, as errored.")
    ] = None,
    rate_limit: Annotated[float | None, _option("--rate-limit", "N", "Requests a second, for each token.")] = None,
    request_bytes: Annotated[
        int | None,
        _option(
            "--max-request-bytes", "N", "For an agent's request. Default: 4 MiB", min=1024, max=_MOST_REQUEST_BYTES
        ),
    ] = None,
    grace: Annotated[
        float | None, _option("--grace", "SECONDS", f"For replies under way at a stop. Default: {_DEFAULT_GRACE}")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="With --http: print the URL as one line of JSON.")] = False,
    home: HomeOption = None,
) -> None:
    """Serve the tools over MCP: one attempt on stdio, or all of them over HTTP.

    With ENV and --case it goes on with the attempt that it last started for that case, until that is finished. This
    suits a client's fixed configuration.

    \b
    Examples:
      mcp-evalenv serve --attempt latest
      mcp-evalenv serve --http --port 8700
    """
    if [environment is not None, attempt is not None, url is not None, http].count(True) != 1:
        raise EvalEnvError(f"serve takes exactly one of ENV, --attempt, --url and --http\n  {_WAYS}")
    if (environment is None) != (case is None):
        raise EvalEnvError(f"ENV and --case go together\n  {_WAYS}")
    amounts = {"--ttl": ttl, "--abandon-after": abandon_after, "--rate-limit": rate_limit, "--grace": grace}
    of_http = [host, port, workers, public_url, hosts, tls_cert, tls_key, admin, request_bytes, *amounts.values()]
    if not http and (as_json or any(value is not None for value in of_http)):
        raise EvalEnvError(f"--host, --port, --json and the other options of a server need --http\n  {_WAYS}")
    for flag, amount in amounts.items():
        if amount is not None and not 0 < amount <= 1e9:
            raise EvalEnvError(f"{flag} must be more than 0 and at most 1,000,000,000, and is {amount:g}")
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
    from mcp_evalenv.runtime.manager import AttemptManager

    manager = AttemptManager(home)
    attempt = manager.resume_or_start(environment, case) if reference is None else manager.open(reference)
    # Clients hide the fact that a server failed to start, so a finished attempt is served too, and says so when called.
    if finished := attempt.finished:
        mend = f"To go on from where it ended: mcp-evalenv attempt fork {attempt.id}"
        print(f"attempt {attempt.id} is finished, so every call will be refused\n  {mend}", file=sys.stderr)
    else:
        print(f"Serving attempt {attempt.id} ({attempt.environment} / {attempt.case}) on stdio", file=sys.stderr)

    from mcp_evalenv.server.toolbox import AttemptToolbox, log_lost_calls
    from mcp_evalenv.server.transports.stdio import serve_stdio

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
        print(f"Serving the tools of {base} on stdio", file=sys.stderr)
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


async def _serve_http(
    manager: "AttemptManager", host: str, port: int, options: "HttpOptions", announce: Callable[[str], None]
) -> None:
    import asyncio

    from mcp_evalenv.server.http import serving

    loop, stop = asyncio.get_running_loop(), asyncio.Event()
    for stop_signal in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop_signal, lambda *_: loop.call_soon_threadsafe(stop.set))
    async with serving(manager, host, port, options=options) as local_url:
        announce(local_url)
        await stop.wait()


def _announce(manager: "AttemptManager", host: str, options: "HttpOptions", as_json: bool, local_url: str) -> None:
    url = options.public_url or local_url
    print(f"Serving the open attempts in {manager.home.path} at {local_url}", file=sys.stderr)
    if options.public_url:
        print(f"Agents are told to use {url}", file=sys.stderr)
    if host in ("0.0.0.0", "::"):
        print(f"Other machines can reach it too, as it listens on {host}.", file=sys.stderr)
    if options.admin:
        print(f"/admin is on, for {', '.join(options.admin.loaded_envs)}.", file=sys.stderr)
    if as_json:
        urls = {"url": url, "mcp_url": f"{url}/mcp", "sse_url": f"{url}/sse", "local_url": local_url}
        print(json.dumps(urls), flush=True)

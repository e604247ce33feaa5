"""`serve`: the tools over stdio or HTTP."""

import json
import signal
import sys
from typing import Annotated

import typer

from mcp_evalenv.cli.options import Exit, HomeOption
from mcp_evalenv.errors import EvalEnvError

commands = typer.Typer()

_DEFAULT_HOST, _DEFAULT_PORT = "127.0.0.1", 8700
_WAYS = """Choose one way to serve:
    mcp-evalenv serve --attempt ATTEMPT
    mcp-evalenv serve ENV --case CASE
    mcp-evalenv serve --http [--host HOST] [--port PORT]"""


@commands.command()
def serve(
    environment: Annotated[
        str | None, typer.Argument(metavar="ENV", help="A folder, a spec file, or the name of a bundled environment.")
    ] = None,
    case: Annotated[str | None, typer.Option("--case", metavar="CASE", help="With ENV: the case's id.")] = None,
    attempt: Annotated[
        str | None, typer.Option("--attempt", metavar="ATTEMPT", help="An id, a unique prefix of one, or `latest`.")
    ] = None,
    http: Annotated[bool, typer.Option("--http", help="Serve every open attempt in the home over HTTP.")] = False,
    host: Annotated[
        str | None, typer.Option("--host", metavar="HOST", help=f"Where to listen. Default: {_DEFAULT_HOST}")
    ] = None,
    port: Annotated[
        int | None,
        typer.Option("--port", metavar="PORT", min=0, max=65535, help=f"0 takes a free one. Default: {_DEFAULT_PORT}"),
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
    if [environment is not None, attempt is not None, http].count(True) != 1:
        raise EvalEnvError(f"serve takes exactly one of ENV, --attempt and --http\n  {_WAYS}")
    if (environment is None) != (case is None):
        raise EvalEnvError(f"ENV and --case go together\n  {_WAYS}")
    if not http and (host is not None or port is not None or as_json):
        raise EvalEnvError(f"--host, --port and --json need --http\n  {_WAYS}")
    if http:
        import asyncio

        host, port = _DEFAULT_HOST if host is None else host, _DEFAULT_PORT if port is None else port
        asyncio.run(_serve_http(home, host, port, as_json))
    else:
        _serve_stdio(home, attempt, environment or "", case or "")


def _serve_stdio(home: str | None, reference: str | None, environment: str, case: str) -> None:
    from mcp_evalenv.runtime.harness import Harness

    harness = Harness(home)
    attempt = harness.resume_or_start(environment, case) if reference is None else harness.open(reference)
    # Clients hide the fact that a server failed to start, so a finished attempt is served too, and says so when called.
    if finished := attempt.finished:
        mend = f"To go on from where it ended: mcp-evalenv attempt fork {attempt.id}"
        print(f"attempt {attempt.id} is finished, so every call will be refused\n  {mend}", file=sys.stderr)
    else:
        print(f"Serving attempt {attempt.id} ({attempt.environment} / {attempt.case}) on stdio", file=sys.stderr)

    from mcp_evalenv.server.stdio import serve_stdio
    from mcp_evalenv.server.toolbox import AttemptToolbox

    serve_stdio(AttemptToolbox(attempt))
    raise typer.Exit(Exit.BAD_INPUT if finished else Exit.OK)


async def _serve_http(home: str | None, host: str, port: int, as_json: bool) -> None:
    import asyncio

    from mcp_evalenv.runtime.harness import Harness
    from mcp_evalenv.server.http import serving

    loop, stop = asyncio.get_running_loop(), asyncio.Event()
    for stop_signal in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop_signal, lambda *_: loop.call_soon_threadsafe(stop.set))
    harness = Harness(home)
    async with serving(harness, host, port) as url:
        print(f"Serving the open attempts in {harness.home.path} at {url}", file=sys.stderr)
        if host in ("0.0.0.0", "::"):
            print(f"Other machines can reach it too, as it listens on {host}.", file=sys.stderr)
        if as_json:
            print(json.dumps({"url": url, "mcp_url": f"{url}/mcp", "sse_url": f"{url}/sse"}), flush=True)
        await stop.wait()

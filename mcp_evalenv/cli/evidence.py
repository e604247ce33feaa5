"""`evidence`: the read-only evidence tools over stdio or HTTP."""

import json
import os
import re
import signal
from typing import TYPE_CHECKING, Annotated

import typer

from mcp_evalenv.cli.options import AttemptArgument, HomeOption, StrictOption, example
from mcp_evalenv.cli.terminal import note
from mcp_evalenv.errors import EvalEnvError

if TYPE_CHECKING:
    from evalenv_audit.evidence_tools.tools import EvidenceTools

commands = typer.Typer()

TOKEN_VARIABLE = "EVALENV_EVIDENCE_TOKEN"
_DEFAULT_HOST, _DEFAULT_PORT = "127.0.0.1", 8701
_TOKEN = re.compile(r"[A-Za-z0-9._~+=-]{16,255}")
_WORKER_PREFIX = "evt_"


@commands.command(epilog=example("mcp-evalenv evidence latest", "mcp-evalenv evidence latest --http --port 0"))
def evidence(
    attempt: AttemptArgument,
    hide_verdict: Annotated[
        bool, typer.Option("--hide-verdict", help="Leave out the audit's result, to see what a judge finds by itself.")
    ] = False,
    strict: StrictOption = False,
    http: Annotated[
        bool, typer.Option("--http", help=f"Serve over HTTP. The token is ${TOKEN_VARIABLE}, or is printed once.")
    ] = False,
    host: Annotated[
        str | None, typer.Option("--host", metavar="HOST", help=f"Where to listen. Default: {_DEFAULT_HOST}")
    ] = None,
    port: Annotated[
        int | None,
        typer.Option("--port", metavar="PORT", min=0, max=65535, help=f"0 takes a free one. Default: {_DEFAULT_PORT}"),
    ] = None,
    allow_host: Annotated[
        list[str] | None,
        typer.Option("--allow-host", metavar="NAME", help="A further name to answer to, such as a proxy's."),
    ] = None,
    as_json: Annotated[
        bool, typer.Option("--json", help="With --http: print the address as one line of JSON.")
    ] = False,
    home: HomeOption = None,
) -> None:
    """Serve an attempt's evidence to a judge, as read-only MCP tools: overview, read, jq, search and sql."""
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

            host, port = _DEFAULT_HOST if host is None else host, _DEFAULT_PORT if port is None else port
            asyncio.run(_serve_http(tools, host, port, allow_host or [], token, as_json))
        else:
            from mcp_evalenv.server.evidence_toolbox import EvidenceToolbox
            from mcp_evalenv.server.transports.stdio import serve_stdio

            note(f"Serving the evidence of attempt {opened.id} ({opened.environment} / {opened.case}) on stdio")
            serve_stdio(EvidenceToolbox(tools))


def _chosen_token() -> str | None:
    token = os.environ.get(TOKEN_VARIABLE, "").strip()
    mend = "Give it another value, or unset it to have a token made."
    if token.startswith(_WORKER_PREFIX):
        raise EvalEnvError(f"{TOKEN_VARIABLE} holds a worker's token, which must not open the evidence\n  {mend}")
    if token and not _TOKEN.fullmatch(token):
        raise EvalEnvError(f"{TOKEN_VARIABLE} must be 16 to 255 letters, digits or signs among ._~+=-\n  {mend}")
    return token or None


async def _serve_http(
    tools: "EvidenceTools", host: str, port: int, names: list[str], chosen: str | None, as_json: bool
) -> None:
    import asyncio

    from mcp_evalenv.server.addresses import host_name
    from mcp_evalenv.server.evidence import serving_evidence

    loop, stop = asyncio.get_running_loop(), asyncio.Event()
    for stop_signal in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop_signal, lambda *_: loop.call_soon_threadsafe(stop.set))
    attempt = tools.judge_evidence.document["attempt"]
    async with serving_evidence(tools, host, port, token=chosen, hosts=[*map(host_name, names)]) as (url, token):
        note(f"Serving the evidence of attempt {attempt} at {url}/mcp")
        if host in ("0.0.0.0", "::"):
            note(f"Other machines can reach it too, as it listens on {host}.")
        if as_json:
            address = {"attempt": attempt, "url": url, "mcp_url": f"{url}/mcp"}
            print(json.dumps(address | ({} if chosen else {"token": token})), flush=True)
        elif not chosen:
            print(f"{TOKEN_VARIABLE}={token}", flush=True)
        await stop.wait()
        # Or a query under way would hold up the exit.
        tools.close()

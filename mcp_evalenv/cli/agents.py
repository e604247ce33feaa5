"""`agents …`: the project's named agents."""

import math
from typing import TYPE_CHECKING, Annotated

import typer

from mcp_evalenv.cli.options import Exit, HomeOption, JsonOption, argument, example, option
from mcp_evalenv.cli.terminal import emit, emit_json, prints_to_stderr, table, typed_text
from mcp_evalenv.errors import EvalEnvError

if TYPE_CHECKING:
    from mcp_evalenv.runner.runspec import RunSpec

commands = typer.Typer()
_agents = typer.Typer(no_args_is_help=True, epilog=example("mcp-evalenv agents list"))
commands.add_typer(_agents, name="agents", help="List the project's named agents, and test them before a run.")

_RunSpecOption = Annotated[str | None, option("--runspec", "FILE", "This RunSpec's agents, in place of the project's.")]


@_agents.command("list", epilog=example("mcp-evalenv agents list"))
def list_agents(runspec: _RunSpecOption = None, as_json: JsonOption = False, home: HomeOption = None) -> None:
    """List the agents in evalenv.yaml, and the kinds of agent."""
    from mcp_evalenv.agents.registry import agent_kinds
    from mcp_evalenv.agents.secrets import without_keys
    from mcp_evalenv.runner.named_agents import PROJECT_FILE, find_agents

    found = find_agents(runspec=_read(runspec))
    rows = [(without_keys(agent.name), without_keys(agent.settings.use), agent.source) for agent in found]
    if as_json:
        agents = [{"name": name, "use": use, "source": source} for name, use, source in rows]
        emit_json({"agents": agents, "kinds": list(agent_kinds())})
        return
    named = table([[name, use, source or ""] for name, use, source in rows])
    emit(named or f"No agent has a name yet. Keep them under `agents` in {PROJECT_FILE}.")
    emit(f"\nKinds: {', '.join(agent_kinds())}")


@_agents.command(epilog=example("mcp-evalenv agents check reference"))
def check(
    names: Annotated[list[str] | None, argument("[NAME]...", "What --agent takes. Default: all named agents.")] = None,
    runspec: _RunSpecOption = None,
    timeout: Annotated[float, option("--timeout", "SECONDS", "For all the checks.")] = 60,
    as_json: JsonOption = False,
    home: HomeOption = None,
) -> None:
    """Test that agents are ready to run, without spending.

    Each must be installed, have its keys and be reachable. Exits 1 if any is unfit.
    """
    import asyncio
    from dataclasses import asdict

    from mcp_evalenv.runner.named_agents import PROJECT_FILE, check_agents, find_agents

    if not 0 < timeout < math.inf:
        raise EvalEnvError("--timeout must be a positive number of seconds")
    agents = find_agents([typed_text(name, "NAME") for name in names or ()], _read(runspec))
    if not agents:
        raise EvalEnvError(
            f"there is no agent to check\n  Name one, as in `agents check claude`, or keep some in {PROJECT_FILE}."
        )
    with prints_to_stderr():
        found = asyncio.run(check_agents(agents, timeout))
    ok = all(health.ok for health in found)
    if as_json:
        emit_json({"ok": ok, "agents": [asdict(health) for health in found]})
    else:
        said = ["; ".join(filter(None, [f.version if f.ok else None, f.detail])).replace("\n  ", ". ") for f in found]
        emit(table([["✓" if f.ok else "✗", f.name, text] for f, text in zip(found, said, strict=True)]))
    raise typer.Exit(Exit.OK if ok else Exit.FAILED)


def _read(path: str | None) -> "RunSpec | None":
    from mcp_evalenv.runner.runspec import read_runspec

    return read_runspec(path) if path else None

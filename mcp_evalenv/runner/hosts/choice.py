"""Opens the host that a run's settings ask for."""

from collections.abc import Sequence
from contextlib import AsyncExitStack

from mcp_evalenv.errors import EvalEnvError
from mcp_evalenv.runner.hosts.base import AttemptHost, LocalHost
from mcp_evalenv.runner.plan import PlannedExperiment
from mcp_evalenv.runner.runspec import ServerSettings
from mcp_evalenv.runtime.manager import AttemptManager
from mcp_evalenv.server.addresses import CannotListen, host_and_port, public_base, server_base


async def open_host(
    settings: ServerSettings, manager: AttemptManager, experiments: Sequence[PlannedExperiment], stack: AsyncExitStack
) -> AttemptHost:
    """Whatever is wrong with the server is refused here, before any spending."""
    home = manager.home.path
    public_url = None if settings.public_url is None else public_base(settings.public_url, "--public-url")
    if settings.url is not None:
        if settings.listen is not None:
            raise EvalEnvError("--listen is for the run's own server, and --server names another\n  Drop one of them.")
        from mcp_evalenv.runner.hosts.remote import open_remote_host

        url = server_base(settings.url, "--server")
        return await open_remote_host(url, public_url, settings.owner or None, home, experiments, stack)
    if settings.listen is None:
        if public_url:
            mend = "Add --listen HOST:PORT, with the port to which that URL leads."
            raise EvalEnvError(f"--public-url needs --listen or --server\n  {mend}")
        return LocalHost(home, stack)
    attempt_host = LocalHost(home, stack, host_and_port(settings.listen, "--listen"), public_url)
    try:
        await attempt_host.url()
    except CannotListen as error:
        raise EvalEnvError(f"{error.headline}\n  Give --listen an address of this machine, and a free port.") from None
    return attempt_host

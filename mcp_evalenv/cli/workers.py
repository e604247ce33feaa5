"""What `attempt package`, `attempt outputs` and `attempt finish --outputs` do."""

import os
import time
from dataclasses import replace
from pathlib import Path, PurePath

from evalenv_common.text import show
from mcp_evalenv.agents.base import Briefing, Trace
from mcp_evalenv.agents.outputs import Collection
from mcp_evalenv.agents.secrets import Redactor
from mcp_evalenv.agents.worker_package import check_place, worker_package, write_package
from mcp_evalenv.authoring.owned_folder import file_errors
from mcp_evalenv.cli.terminal import warn
from mcp_evalenv.errors import EvalEnvError
from mcp_evalenv.runtime.attempt import Attempt
from mcp_evalenv.runtime.view import AttemptView
from mcp_evalenv.store.home import Home
from mcp_evalenv.store.outputs import Output


def package_attempt(attempt: Attempt, home: Home, url: str, out: Path) -> list[str]:
    """Gives the names of the files."""
    view = AttemptView(attempt)
    if attempt.finished or (view.row.expires or float("inf")) <= time.time():
        state = "is finished" if attempt.finished else "has expired"
        raise EvalEnvError(
            f"attempt {attempt.id} {state}, so no token opens it\n  Start another with `attempt new` or `attempt fork`."
        )
    briefing = Briefing(
        attempt=attempt.id,
        url=url,
        token=os.environ.get("EVALENV_TOKEN", ""),
        policy=attempt.policy,
        tools=attempt.tools,
        folder=out,
        trace=Trace(),
        task=attempt.task,
        environment=attempt.environment,
        files=view.compiled.files(attempt.case),
    )
    check_place(out, worker_package(briefing))
    opened = home.attempts.opened_by(briefing.token)
    if not opened or opened.id != attempt.id:
        briefing = replace(briefing, token=home.attempts.issue_token(attempt.id))
    package = worker_package(briefing)
    write_package(out, package)
    return sorted(package)


def read_outputs(attempt: Attempt, home: Home, folder: Path) -> list[Output]:
    if folder.is_symlink():
        raise EvalEnvError(f"{folder} is a link, which a worker may have made\n  Give --outputs the folder itself.")
    if not os.path.isdir(folder) or not os.access(folder, os.R_OK | os.X_OK):  # noqa: PTH112
        raise EvalEnvError(f"{folder} is no folder that can be read\n  Give --outputs the worker's outputs/ folder.")
    collection = Collection(folder)
    everything = b"\n".join(part for path, _, data in collection.outputs for part in (path.encode(), data or b""))
    redact = Redactor(*home.attempts.tokens_in(attempt.id, everything))
    for text in collection.notes:
        warn(redact(text))
    return collection.redacted(redact)


def save_outputs(outputs: list[Output], folder: Path) -> None:
    with file_errors(folder):
        if os.path.lexists(folder) and (not folder.is_dir() or any(folder.iterdir())):
            raise EvalEnvError(f"{folder} is in use\n  Give --out a new name or an empty folder.")
        folder.mkdir(parents=True, exist_ok=True)
    for name, _, content in outputs:
        if content is None:
            continue
        # A name that was plain where it was collected may be a way out here, or another file's.
        if PurePath(name).anchor or ".." in PurePath(name).parts or os.path.lexists(folder / name):
            warn(f"{show(name)} was not saved, as its name is not safe on this system")
            continue
        try:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)
        except OSError as error:
            raise EvalEnvError(f"cannot save {show(name)} in {folder}: {error.strerror}") from None

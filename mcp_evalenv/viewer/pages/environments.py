"""Environments, and `check` on request."""

import threading
from functools import partial
from pathlib import Path

from pydantic import ValidationError

from evalenv_common.files import replacing
from mcp_evalenv.check.report import Proof
from mcp_evalenv.runtime.manager import AttemptManager
from mcp_evalenv.viewer.environment_data import environment_data, environments_data, outline_of
from mcp_evalenv.viewer.environment_list import Source, find_environment, find_source
from mcp_evalenv.viewer.launch_child import Child
from mcp_evalenv.viewer.pages.files import folder_data
from mcp_evalenv.viewer.rendering import segment
from mcp_evalenv.viewer.views import Data, Visit, action, page


class Checks:
    """The results of `check`, made on request and kept in the home as checks/SPEC_HASH.json."""

    def __init__(self, manager: AttemptManager) -> None:
        self._home = manager.home
        self._children: dict[str, tuple[str | None, Child]] = {}
        self._lock = threading.Lock()

    def start(self, source: Source, spec_hash: str | None) -> None:
        """Unless one is running."""
        with self._lock:
            if source.id not in self._children or self._children[source.id][1].code is not None:
                arguments = ["check", str(source.spec.absolute()), "--json"]
                self._children[source.id] = spec_hash, Child(self._home, arguments, partial(self._keep, source.id))

    def state(self, environment: str, spec_hash: str | None) -> Data:
        """A result is of one version of the files, so an edit leaves the environment unchecked."""
        started_on, child = self._children.get(environment, (None, None))
        blank = {"at": None, "message": None, "proof": None}
        if child and child.code is None:
            return blank | {"status": "running", "at": child.started}
        if child and started_on == spec_hash:
            return blank | {"status": "broke", "message": child.message or f"it ended with code {child.code}"}
        try:
            path = self._path(spec_hash or "")
            proof, at = Proof.model_validate_json(path.read_bytes()), path.stat().st_mtime
        except (OSError, ValueError):
            return blank | {"status": "unchecked"}
        return blank | {"status": "proven" if proof.ok else "not proven", "at": at, "proof": proof.model_dump()}

    def _keep(self, environment: str, printed: bytes) -> None:
        try:
            path = self._path(Proof.model_validate_json(printed).spec_hash)
        except ValidationError:
            return
        with replacing(path) as file:
            file.write(printed)
        with self._lock:
            del self._children[environment]

    def _path(self, spec_hash: str) -> Path:
        # A manifest may have come in an archive.
        return self._home.path / "checks" / f"{''.join(filter(str.isalnum, spec_hash))}.json"


def environments(visit: Visit) -> Data:
    data, checks = environments_data(visit.home), visit.shared(Checks)
    for listed in (*data["environments"], *data["pinned"]):
        listed["check"] = checks.state(listed["id"], listed["spec_hash"])["status"]
    return data


def environment(visit: Visit) -> Data:
    found = find_environment(visit.home, visit.path["id"])
    outline = outline_of(found)
    data = environment_data(visit.home, found, outline, visit.number("page", 1, 1))
    checked = visit.shared(Checks).state(data["id"], data["spec_hash"])
    return {**data, **folder_data(visit, found, outline), "check": checked}


def check(visit: Visit) -> str:
    source = find_source(visit.home, visit.path["id"])
    visit.shared(Checks).start(source, outline_of(source).spec_hash)
    return f"/environments/{segment(source.id)}"


routes = [
    *page("/environments", "environments.html", environments),
    *page("/environments/{id}", "environment.html", environment),
    *action("/environments/{id}/check", check),
]

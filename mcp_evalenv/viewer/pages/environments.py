"""The pages of environments: making a new one, listing and showing them, and `check` on request."""

import os
import re
import threading
from functools import partial
from pathlib import Path

from pydantic import ValidationError
from starlette.exceptions import HTTPException

from evalenv_common.files import replacing
from evalenv_common.text import show, suggestion
from mcp_evalenv.authoring.draft import write_draft
from mcp_evalenv.authoring.starter import name_of, write_environment, write_starter
from mcp_evalenv.check.report import Proof
from mcp_evalenv.errors import EvalEnvError
from mcp_evalenv.spec.folder import SPEC_NAME, bundled_environments
from mcp_evalenv.spec.text_files import read_text
from mcp_evalenv.spec.yaml_reader import as_yaml
from mcp_evalenv.store.home import Home
from mcp_evalenv.viewer.children import Child, in_child
from mcp_evalenv.viewer.editing import UPLOAD_BYTES, WritableFolder, file_link, is_shown, require_name, upload, writing
from mcp_evalenv.viewer.environments import (
    Source,
    environment_data,
    environments_data,
    find_environment,
    find_source,
    outline_of,
    source_id,
)
from mcp_evalenv.viewer.pages.files import folder_data
from mcp_evalenv.viewer.views import Data, Visit, action, page, segment


def new_form(visit: Visit) -> Data:
    return {
        "folder": os.fsencode(Path.cwd()).decode(errors="replace"),
        "bundled": list(bundled_environments()),
        "start": visit.query.get("start", "starter"),
        "upload_bytes": UPLOAD_BYTES,
    }


def create(visit: Visit, body: Path) -> Data:
    """In the working folder: the starter, a draft from a database, or a copy of a bundled one."""
    name, start, bundled = visit.query.get("name", ""), visit.query.get("start", "starter"), bundled_environments()
    require_name(name, "a folder")
    folder = WritableFolder(visit.home, Path.cwd()).path(name)
    warnings: list[str] = []
    with writing(name):
        if os.path.lexists(folder):
            raise HTTPException(409, f"{name} exists already.\nChoose another name.")
        if start == "starter":
            write_starter(folder)
        elif start == "database":
            warnings = _draft(folder, body, visit.query.get("filename", ""))
        elif start in bundled:
            files = dict(outline_of(Source(start, "bundled", bundled[start])).files)
            # Runs know an environment by its name, so a copy must not keep the original's.
            spec = re.sub(r"(?m)^name: .*", f"name: {as_yaml(name_of(folder))}", read_text(files.pop(SPEC_NAME)))
            write_environment(folder, spec, files)
        else:
            mend = suggestion(start, ["starter", "database", *bundled], "Choices")
            raise EvalEnvError(f"an environment cannot start from {show(start)}\n  {mend}")
    return {"location": file_link(source_id(folder / SPEC_NAME), SPEC_NAME), "warnings": warnings}


def _draft(folder: Path, body: Path, filename: str) -> list[str]:
    if not (filename and is_shown(filename) and "/" not in filename and body.stat().st_size):
        raise EvalEnvError("no database was chosen\n  Choose a SQLite file, a .sql script or a pg_dump.")
    try:
        return in_child(write_draft, folder, body.rename(body.with_name(filename))).warnings
    except EvalEnvError as error:
        raise EvalEnvError(str(error).replace(f"{body.parent}{os.sep}", "")) from None


class Checks:
    """The results of `check`, made on request and kept in the home as checks/SPEC_HASH.json."""

    def __init__(self, home: Home) -> None:
        self._home = home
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
    data = environment_data(visit.home, found, outline, visit.page)
    checked = visit.shared(Checks).state(data["id"], data["spec_hash"])
    return {**data, **folder_data(visit, found, outline), "check": checked}


def check(visit: Visit) -> str:
    source = find_source(visit.home, visit.path["id"])
    visit.shared(Checks).start(source, outline_of(source).spec_hash)
    return f"/environments/{segment(source.id)}"


routes = [
    *page("/environments", "environments.html", environments),
    # Before the path with an {id}, which would match too.
    *page("/environments/new", "environment_new.html", new_form),
    *upload("/environments/new", create),
    *page("/environments/{id}", "environment.html", environment),
    *action("/environments/{id}/check", check),
]

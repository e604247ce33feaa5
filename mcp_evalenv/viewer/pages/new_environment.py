"""A new environment in the working folder: the starter, a draft from a database, or a copy of a bundled one."""

import os
import re
from pathlib import Path

from starlette.exceptions import HTTPException

from evalenv_common.text import show, suggestion
from mcp_evalenv.authoring.draft import write_draft
from mcp_evalenv.authoring.starter import name_of, write_environment, write_starter
from mcp_evalenv.errors import EvalEnvError
from mcp_evalenv.spec.folder import SPEC_NAME, bundled_environments
from mcp_evalenv.spec.text_files import read_text
from mcp_evalenv.spec.yaml_reader import as_yaml
from mcp_evalenv.viewer.editing import UPLOAD_BYTES, WritableFolder, in_child, is_shown, upload, writing
from mcp_evalenv.viewer.environment_data import outline_of
from mcp_evalenv.viewer.environment_list import Source, source_id
from mcp_evalenv.viewer.rendering import link
from mcp_evalenv.viewer.views import Data, Visit, page

_NAME = re.compile(r"\w[\w.-]{0,59}")


def form(visit: Visit) -> Data:
    return {
        "folder": os.fsencode(Path.cwd()).decode(errors="replace"),
        "bundled": list(bundled_environments()),
        "start": visit.query.get("start", "starter"),
        "upload_bytes": UPLOAD_BYTES,
    }


def create(visit: Visit, body: Path) -> Data:
    name, start, bundled = visit.query.get("name", ""), visit.query.get("start", "starter"), bundled_environments()
    if not _NAME.fullmatch(name):
        raise EvalEnvError(f"{show(name)} is no name for a folder\n  Use up to 60 letters, digits, - and _.")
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
    location = link(f"/environments/{source_id(folder / SPEC_NAME)}/file", path=SPEC_NAME)
    return {"location": location, "warnings": warnings}


def _draft(folder: Path, body: Path, filename: str) -> list[str]:
    if not (filename and is_shown(filename) and "/" not in filename and body.stat().st_size):
        raise EvalEnvError("no database was chosen\n  Choose a SQLite file, a .sql script or a pg_dump.")
    try:
        return in_child(write_draft, folder, body.rename(body.with_name(filename))).warnings
    except EvalEnvError as error:
        raise EvalEnvError(str(error).replace(f"{body.parent}{os.sep}", "")) from None


routes = [*upload("/environments/new", create), *page("/environments/new", "environment_new.html", form)]

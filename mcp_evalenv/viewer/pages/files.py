"""An environment's files: reading, saving and compiling them, and uploading, renaming and deleting."""

import os
import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import FileResponse, Response
from starlette.routing import Route

from evalenv_common.files import replacing
from evalenv_common.text import show
from mcp_evalenv.agents.secrets import without_keys
from mcp_evalenv.authoring.spec_edits import replace_file
from mcp_evalenv.compiler.compiled import Compiled
from mcp_evalenv.errors import EvalEnvError, NotFound, Problem, SpecError
from mcp_evalenv.runtime.manager import AttemptManager
from mcp_evalenv.store.home import Home
from mcp_evalenv.viewer.children import in_child
from mcp_evalenv.viewer.editing import (
    EDITOR_BYTES,
    MOST_FILES,
    UPLOAD_BYTES,
    Trash,
    WritableFolder,
    editable_source,
    encoded_like,
    file_link,
    files_of,
    is_editable,
    text_of,
    tree_of,
    upload,
    version_of,
    writing,
)
from mcp_evalenv.viewer.environments import Outline, Source, find_environment, outline_of, size_of, stamp_of
from mcp_evalenv.viewer.views import (
    API,
    BYTES,
    Data,
    Visit,
    action,
    attachment_headers,
    json_response,
    page,
    segment,
)


class Compiles:
    """What compiling each environment last found, for as long as its files stay as they were."""

    def __init__(self, home: Home) -> None:
        self._home = home
        self._found: dict[str, tuple[object, list[Data]]] = {}

    def run(self, source: Source) -> list[Data]:
        stamps = self._stamps(files_of(self._home, source, outline_of(source)))
        try:
            found = [_located(source, each, "warning") for each in in_child(_warnings, self._home.path, source.spec)]
        except SpecError as error:
            found = [_located(source, each, "error") for each in error.problems]
        except EvalEnvError as error:
            found = [_located(source, Problem(source.spec.name, 1, "", str(error)), "error")]
        self._found[source.id] = stamps, found
        return found

    def problems(self, source: Source, outline: Outline, files: Mapping[str, Path]) -> list[Data]:
        """Or else those that reading the spec shows, which runs no code."""
        stamps, found = self._found.get(source.id, (None, []))
        return found if stamps == self._stamps(files) else [_located(source, each, "error") for each in outline.errors]

    @staticmethod
    def _stamps(files: Mapping[str, Path]) -> object:
        return {name: stamp_of(path) for name, path in files.items()}


def _warnings(home: Path, spec: Path) -> list[Problem]:
    return [Problem(*warning) for warning in AttemptManager(home).load_to_read(spec).manifest.warnings]


def _located(source: Source, problem: Problem, severity: str) -> Data:
    name = Path(os.path.relpath(source.spec.parent / (problem.file or source.spec.name), source.spec.parent)).as_posix()
    shown = problem._replace(file=name, cause=without_keys(problem.cause))
    return shown._asdict() | {"severity": severity, "link": f"{file_link(source.id, name)}#L{problem.line}"}


def folder_data(visit: Visit, environment: Source | Compiled, outline: Outline) -> Data:
    """What both the environment's page and the editor show of the files."""
    files = files_of(visit.home, environment, outline)
    sizes = {name: size_of(path) for name, path in files.items()}
    source = environment if isinstance(environment, Source) else None
    return {
        "files": [{"path": name, "size": size} for name, size in sizes.items()],
        "tree": tree_of(sizes),
        "more_files": len(files) >= MOST_FILES,
        "spec": source and source.spec.name,
        "editable": bool(source and is_editable(source)),
        "bundled": bool(source and source.origin == "bundled"),
        "upload_bytes": UPLOAD_BYTES,
        "deleted": Trash(visit.home, source).entries() if source else [],
        "problems": visit.shared(Compiles).problems(source, outline, files) if source else [],
    }


def _find(visit: Visit, environment: Source | Compiled, outline: Outline) -> tuple[Path, bool]:
    """The file in the address, and whether it may be written."""
    name = visit.query.get("path", "")
    if isinstance(environment, Source) and is_editable(environment):
        with suppress(EvalEnvError, HTTPException, OSError):
            if (path := WritableFolder(visit.home, environment.spec.parent).path(name)).is_file():
                return path, True
    if name not in outline.files:
        raise NotFound(f"{outline.name} has no file {show(name)}")
    return outline.files[name], False


def file(visit: Visit) -> Data:
    environment, name = find_environment(visit.home, visit.path["id"]), visit.query.get("path", "")
    outline = outline_of(environment)
    path, is_writable = _find(visit, environment, outline)
    try:
        with path.open("rb") as opened:
            start, cut = opened.read(EDITOR_BYTES), bool(opened.read(1))
    except OSError as error:
        raise NotFound(f"cannot read {name}: {error.strerror}") from None
    text = text_of(start, whole=not cut)
    version = version_of(start) if is_writable and text is not None and not cut else None
    about = {"id": environment.id, "name": outline.name, "path": name, "size": size_of(path), "cut": cut}
    lines = None if text is None else text.removesuffix("\n").split("\n")
    return {**about, **folder_data(visit, environment, outline), "lines": lines, "text": text, "version": version}


def download(request: Request) -> Response:
    visit = Visit(request)
    environment = find_environment(visit.home, visit.path["id"])
    path, _ = _find(visit, environment, outline_of(environment))
    return FileResponse(path, media_type=BYTES, headers=attachment_headers(visit.query["path"]))


def _opened(visit: Visit) -> tuple[Source, WritableFolder]:
    source = editable_source(visit.home, visit.path["id"])
    return source, WritableFolder(visit.home, source.spec.parent)


def save(visit: Visit, body: Path) -> Data:
    """Only over the `version` that was edited. With `replace`, another version goes to the trash."""
    (source, folder), name = _opened(visit), visit.query.get("path", "")
    if body.stat().st_size > EDITOR_BYTES:
        raise HTTPException(413, f"The editor saves at most {EDITOR_BYTES // 1024} KB.\nUpload a larger file.")
    try:
        text = body.read_bytes().decode()
    except UnicodeError:
        raise EvalEnvError("the text to save is not UTF-8") from None
    with writing(name):
        path = folder.path(name)
        old = path.read_bytes() if path.is_file() else None
        new = encoded_like(old or b"", text)
        if old is None or (old != new and version_of(old) != visit.query.get("version")):
            if not visit.query.get("replace"):
                what = "deleted or renamed" if old is None else "changed"
                raise HTTPException(409, f"Not saved: {name} was {what} elsewhere after you opened it.")
            if old is not None:
                Trash(visit.home, source).keep(name, path, replaced=True)
        replace_file(path, new)
    return {"version": version_of(new)}


def compile_(request: Request) -> Response:
    visit = Visit(request)
    return json_response({"problems": visit.shared(Compiles).run(_opened(visit)[0])})


def add(visit: Visit, body: Path) -> Data:
    """With `replace`, a file of that name goes to the trash."""
    (source, folder), name = _opened(visit), visit.query.get("path", "")
    with writing(name):
        path = folder.path(name).resolve()
        if is_there := path.exists():
            if not (visit.query.get("replace") and path.is_file()):
                raise HTTPException(409, f"{name} exists already.")
            path.open("ab").close()
            Trash(visit.home, source).keep(name, path, replaced=True)
        with replacing(path) as new, body.open("rb") as content:
            shutil.copyfileobj(content, new)
            if is_there:
                shutil.copymode(path, new.name)
    return {"location": file_link(source.id, name)}


def _to_move(source: Source, folder: WritableFolder, name: str) -> Path:
    path = folder.movable(name)
    if not os.path.lexists(path):
        raise NotFound(f"there is no file or folder {show(name)}")
    if source.spec.resolve().is_relative_to(path) or path == folder.top / source.spec.name:
        raise EvalEnvError(f"{name} is the spec, without which the viewer would not find the environment")
    return path


def rename(visit: Visit) -> str:
    (source, folder), name, new_name = _opened(visit), visit.form.get("path", ""), visit.form.get("to", "")
    with writing(new_name):
        path, new = _to_move(source, folder, name), folder.path(new_name)
        if path in new.parents:
            raise EvalEnvError(f"{name} cannot be moved into itself")
        if os.path.lexists(new) and not os.path.samestat(path.lstat(), new.lstat()):
            raise HTTPException(409, f"{new_name} exists already.")
        new.parent.mkdir(parents=True, exist_ok=True)
        path.rename(new)
    return _back(source)


def delete(visit: Visit) -> str:
    (source, folder), name = _opened(visit), visit.form.get("path", "")
    with writing(name):
        Trash(visit.home, source).keep(name, _to_move(source, folder, name), replaced=False)
    return _back(source)


def restore(visit: Visit) -> str:
    source, folder = _opened(visit)
    with writing("the deleted file"):
        Trash(visit.home, source).restore(visit.form.get("deleted", ""), folder)
    return _back(source)


def _back(source: Source) -> str:
    return f"/environments/{segment(source.id)}#files"


routes = [
    *page("/environments/{id}/file", "environment_file.html", file),
    Route("/environments/{id}/download", download),
    *upload("/environments/{id}/save", save),
    Route(API + "/environments/{id}/compile", compile_, methods=["POST"]),
    *upload("/environments/{id}/upload", add),
    *action("/environments/{id}/rename", rename),
    *action("/environments/{id}/delete", delete),
    *action("/environments/{id}/restore", restore),
]

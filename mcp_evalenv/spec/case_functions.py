"""Runs a function under `include`, which returns cases, in a process of its own."""

import importlib
import json
import os
import sys
import traceback
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pydantic_core

from evalenv_common.child_processes import ChildEnded, ChildProcess
from evalenv_common.deadlines import Deadline, DeadlineExceeded
from evalenv_common.model import Written
from evalenv_common.text import printable
from mcp_evalenv.errors import Problem
from mcp_evalenv.limits import ERROR_CHARACTERS, IMPORT_SECONDS
from mcp_evalenv.spec.folder import Folder
from mcp_evalenv.spec.handler_files import split_handler
from mcp_evalenv.spec.nodes import LocatedDict, Place, SpecNode

if TYPE_CHECKING:
    from multiprocessing.connection import Connection


def cases_from(function: str, node: SpecNode, folder: Folder) -> SpecNode | None:
    """What an included file with these cases would hold. None once the problem is reported."""
    file, name = split_handler(function)
    if not (path := folder.file(str(file), node)):
        return None
    child = ChildProcess(__name__)
    try:
        with Deadline(IMPORT_SECONDS):
            failure, line, text, opened = child.ask((folder.path.resolve(), Path(file), name))
    except DeadlineExceeded:
        node.error(f"{function} ran past the deadline of {IMPORT_SECONDS:g} s", "Have it read prepared data.")
        return None
    except ChildEnded as ending:
        node.error(f"{function} ended its process with {ending}")
        return None
    finally:
        child.kill()
    if failure:
        mend = f"{name}() must return a mapping of case id to case, as the YAML would hold them."
        node.problems.add(Problem(str(path), line, "", printable(failure[:ERROR_CHARACTERS]), mend))
        return None
    # These may hold answers, so sandboxes must hide them.
    for used in filter(folder.holds, opened):
        folder.use(used, pinned=False)
    folder.computed.append(text)
    place = Place(str(path), line)

    def located(pairs: list[tuple[str, Any]]) -> LocatedDict:
        return LocatedDict(pairs, {key: place for key, _ in pairs})

    return SpecNode(json.loads(text, object_pairs_hook=located, parse_float=Written), place, "", node.problems)


def serve(connection: "Connection") -> None:
    """The child's side: it imports the file as a script beside the spec would, and notes the files that it opens."""
    folder, file, name = connection.recv()
    opened: set[str] = set()

    def note(event: str, args: tuple[Any, ...]) -> None:
        if event in ("open", "sqlite3.connect") and not isinstance(args[0], int):
            opened.add(os.path.relpath(os.fsdecode(args[0]), folder))

    os.chdir(folder)
    sys.path[:0] = [str(folder / file.parent), str(folder)]
    sys.dont_write_bytecode = True
    sys.addaudithook(note)
    try:
        function = getattr(importlib.import_module(file.stem), name)
        if not isinstance(cases := function(), Mapping):
            raise TypeError(f"it returned a {type(cases).__name__}")
        text = pydantic_core.to_json({"cases": dict(cases)}, inf_nan_mode="strings")
    except (Exception, SystemExit) as error:
        lines = [f.lineno for f in traceback.extract_tb(error.__traceback__) if Path(f.filename) == folder / file]
        line = lines[-1] if lines else getattr(error, "lineno", None)
        connection.send((f"{name}() failed with {type(error).__name__}: {error}", line or 1, b"", []))
        return
    modules = (vars(module).get("__file__") for module in list(sys.modules.values()) if hasattr(module, "__dict__"))
    names = opened | {os.path.relpath(module, folder) for module in modules if module}
    # Hidden folders and installed packages, as in a virtual environment beside the spec, are no part of it.
    own = [n for n in names if not any(p.startswith((".", "__pycache__", "site-packages")) for p in Path(n).parts)]
    connection.send((None, getattr(getattr(function, "__code__", None), "co_firstlineno", 1), text, sorted(own)))

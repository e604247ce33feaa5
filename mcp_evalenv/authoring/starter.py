"""Writes the folder of a new environment."""

import json
import os
import re
import shutil
from collections.abc import Mapping
from contextlib import suppress
from importlib.resources import files
from pathlib import Path

from mcp_evalenv.authoring.json_schema import spec_schema
from mcp_evalenv.errors import EvalEnvError
from mcp_evalenv.spec.folder import SPEC_NAME
from mcp_evalenv.spec.yaml_reader import as_yaml

SCHEMA_NAME = "env_spec.schema.json"

_EDITOR_LINE = f"# yaml-language-server: $schema={SCHEMA_NAME}\n"


def write_starter(folder: Path) -> list[Path]:
    """The files written."""
    starter = files(__package__).joinpath("starter.yaml").read_text("utf-8")
    return write_environment(folder, starter.replace("NAME", as_yaml(name_of(folder)), 1), {})


def name_of(folder: Path) -> str:
    return "-".join(re.findall(r"\w+", folder.resolve().name)) or "environment"


def check_free(folder: Path, *names: str) -> None:
    for path in (folder / name for name in (SPEC_NAME, SCHEMA_NAME, *names)):
        if os.path.lexists(path):
            raise EvalEnvError(f"{path} exists already, and nothing was written\n  Choose another folder, or move it.")


def write_environment(folder: Path, spec: str, copies: Mapping[str, Path]) -> list[Path]:
    """All the files or none, and never over another."""
    check_free(folder, *copies)
    schema = json.dumps(spec_schema(), ensure_ascii=False, indent=2) + "\n"
    contents: dict[str, str | Path] = {SPEC_NAME: _EDITOR_LINE + spec, SCHEMA_NAME: schema, **copies}
    written: list[Path] = []
    try:
        for name, content in contents.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            with (folder / name).open("xb") as file:
                written.append(folder / name)
                if isinstance(content, str):
                    file.write(content.encode())
                else:
                    with content.open("rb") as source:
                        shutil.copyfileobj(source, file)
    except OSError as error:
        for path in written:
            with suppress(OSError):
                path.unlink()
        raise EvalEnvError(f"cannot write to {folder}: {error.strerror}\n  Choose another folder.") from None
    return written

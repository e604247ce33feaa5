import os
from pathlib import Path

import pytest

REPO = Path(__file__).parents[2]


def outside_data(name):
    """A folder of data that the project does not hold. The test is skipped where it is absent."""
    folder = Path(os.environ.get("EVALENV_TEST_DATA", REPO.parent / "shared"), name)
    if not folder.is_dir():
        pytest.skip(f"needs {name} in the folder that EVALENV_TEST_DATA names", allow_module_level=True)
    return folder


def outside_program(name):
    """A program that `make tools` installs. The test is skipped where it is absent."""
    tools = Path(os.environ.get("EVALENV_TEST_TOOLS", REPO / ".tools"))
    for program in (tools / "npm/node_modules/.bin" / name, tools / "conda/bin" / name):
        if program.exists():
            return program
    pytest.skip(f"needs {name}: run `make tools`", allow_module_level=True)


def path_with_tools():
    """A PATH on which those programs find each other and Node."""
    tools = Path(os.environ.get("EVALENV_TEST_TOOLS", REPO / ".tools"))
    return os.pathsep.join([str(tools / "npm/node_modules/.bin"), str(tools / "conda/bin"), os.environ["PATH"]])

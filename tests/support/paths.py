import os
from pathlib import Path

import pytest

REPO = Path(__file__).parents[2]
TOOLS = Path(os.environ.get("EVALENV_TEST_TOOLS", REPO / ".tools"))
NO_SKIPS = "EVALENV_TEST_NO_SKIPS"


def skip_for_want_of(what):
    """For a missing program or package. CI installs them all, so there this is a failure."""
    if os.environ.get(NO_SKIPS):
        pytest.fail(f"needs {what}", pytrace=False)
    pytest.skip(f"needs {what}", allow_module_level=True)


def outside_data(name):
    """A folder of data that the project does not hold. The test is skipped where it is absent."""
    folder = Path(os.environ.get("EVALENV_TEST_DATA", REPO.parent / "shared"), name)
    if not folder.is_dir():
        pytest.skip(f"needs {name} in the folder that EVALENV_TEST_DATA names", allow_module_level=True)
    return folder


def outside_program(name):
    """A program that `make tools` installs. The test is skipped where it is absent."""
    for program in (TOOLS / "npm/node_modules/.bin" / name, TOOLS / "conda/bin" / name):
        if program.exists():
            return program
    return skip_for_want_of(f"{name}: run `make tools`")


def path_with_tools():
    """A PATH on which those programs find each other and Node."""
    return os.pathsep.join([str(TOOLS / "npm/node_modules/.bin"), str(TOOLS / "conda/bin"), os.environ["PATH"]])

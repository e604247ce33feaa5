"""The bundled SQLAlchemy server, end to end."""

import os
import shutil
import sys
from pathlib import Path

import pytest

import mcp_evalenv
from mcp_evalenv.check.command import check
from mcp_evalenv.runtime.environment import loaded_env_of
from support.paths import REPO

pytestmark = pytest.mark.xdist_group("postgres")

GYM = REPO / "environments/servers/postgres"
INES, YOGA = "3fdd9ae4-4255-49a9-99f6-51c2f39b6405", "1dcb6347-80b8-462a-9dd5-092dd7eeac70"


@pytest.fixture(autouse=True)
def our_python(monkeypatch, postgres):
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)


def test_an_attempt_is_audited_and_again_later_without_postgres(home, cli, tmp_path):
    attempt = mcp_evalenv.load(GYM, home).start("book", home)
    attempt.call("find_member", {"email": "ines@example.com"})
    held = attempt.call("hold_place", {"member_id": INES, "lesson_id": YOGA}).result
    assert attempt.call("confirm_booking", {"booking_id": held["id"]}).result["credits_left"] == 3
    assert attempt.call("confirm_booking", {"booking_id": held["id"]}).outcome == "refused"
    attempt.finish("You are booked, and have 3 credits left.")

    assert attempt.audit().verdict == "passed"
    assert cli("audit", attempt.id, "--json", env={"PATH": str(tmp_path)}).json["verdict"] == "passed"


@pytest.mark.backends
def test_every_case_is_proven_without_a_warning():
    proof = check(loaded_env_of(mcp_evalenv.load(GYM)), strict=True)

    assert [(case.case, problem.kind, problem.detail) for case in proof.cases for problem in case.problems] == []
    assert proof.ok


@pytest.mark.backends
def test_init_drafts_a_case_that_check_proves(cli, tmp_path):
    for name in ("server.py", "dump.sql"):
        shutil.copy(GYM / name, tmp_path)

    drafted = cli("init", "gym", "--from", "dump.sql", "--json", "--", "python", "server.py").json

    assert "DATABASE_URL" in drafted["warnings"][0]
    assert "- {call: list_lessons}" in (tmp_path / "gym/env_spec.yaml").read_text()
    cli("check", "gym", "--strict", timeout=600)

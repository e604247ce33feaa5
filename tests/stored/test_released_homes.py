"""What each release stored must open, whole, in this one."""

import json
import subprocess
from pathlib import Path

import pytest

import mcp_evalenv
from mcp_evalenv.results.records import Review
from mcp_evalenv.results.reviews import record_review
from mcp_evalenv.runner.regrading import regrade_run
from mcp_evalenv.runtime.manager import AttemptManager
from support.stored import contents, still_has

RELEASES = sorted(Path(__file__).parent.glob("*.tar.xz"))


@pytest.fixture(params=RELEASES, ids=lambda path: path.name)
def stored(request, tmp_path):
    """Unpacks the release's home where the commands look, and gives what it held."""
    subprocess.run(["tar", "-xf", request.param, "-C", tmp_path], check=True)
    return json.loads((tmp_path / "contents.json").read_text())


def test_this_version_has_left_one():
    assert f"{mcp_evalenv.__version__}.tar.xz" in [path.name for path in RELEASES]


def test_a_home_opens_whole_and_its_open_attempt_goes_on(stored, home, cli):
    assert sorted(attempt["verdict"] for attempt in stored["attempts"].values()) == ["failed", "failed", "passed"]
    assert still_has(contents(home), stored)
    cli("verify", "--replay")

    (unfinished,) = (name for name, attempt in stored["attempts"].items() if attempt["open"])
    attempt = mcp_evalenv.open_attempt(unfinished, home)
    assert attempt.call("pay", {"invoice": "INV-2", "amount": 20.2}).outcome == "ok"
    attempt.finish("I paid 20.20.")
    assert attempt.audit().verdict == "passed"


def test_an_archive_imports_whole(stored, cli, tmp_path):
    cli("import", "run.zip", "--home", "other")
    ((result,),) = stored["runs"].values()
    assert result["verdict"] == "passed"
    then = stored | {"attempts": {result["id"]: stored["attempts"][result["id"]]}}
    assert still_has(contents(tmp_path / "other"), then)


def test_a_home_takes_reviews_and_its_run_can_be_regraded(stored, home):
    ((run, (result,)),) = stored["runs"].items()
    manager, review = AttemptManager(home), Review(verdict="failed", note="Too curt.")
    record_review(manager.home, result["id"], review)
    (regraded,) = regrade_run(manager, run, Path(__file__).parent / "desk").run.results
    assert (regraded.id, regraded.verdict, regraded.review) == (result["id"], "passed", review)
    result["review"] = review.model_dump(mode="json")
    assert still_has(contents(home), stored)

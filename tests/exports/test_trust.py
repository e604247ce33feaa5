from pathlib import PurePosixPath

import pytest

import mcp_evalenv
from mcp_evalenv.compiler.handler_modules import UntrustedHandlers
from mcp_evalenv.errors import EvalEnvError
from mcp_evalenv.store.home import Home
from support.archives import HANDLERS, SPEC, edit_json, named, repack

AWAY = ("--home", "away")
STRANGE = b"open('strange', 'w').close()\n"


@pytest.fixture
def forged(exported):
    """Other handlers under the same id, and a file that would be imported in place of a library."""

    def forge(files):
        tools = named(files, "tools.py")
        files[tools] += STRANGE
        files[tools.replace("tools.py", "colorsys.py")] = STRANGE

    return repack(exported.file, forge)


def pay_in_a_fork(do, attempt, *home):
    fork = do("attempt", "fork", attempt, "--at", 0, "--json", *home).json["id"]
    return do("call", fork, "pay", '{"order_id": "A-1"}', *home).code


def test_imported_handlers_run_only_after_consent(exported, do, mark):
    assert "--trust-handlers" in do("import", exported.file, *AWAY).err
    with pytest.raises(UntrustedHandlers, match="import FILE --trust-handlers"):
        pay_in_a_fork(do, exported.passed, *AWAY)
    with pytest.raises(UntrustedHandlers):
        Home("away").compile_cache.open(exported.run.experiments[0].compiled).handlers.module(PurePosixPath("tools.py"))
    do("export", "latest", "--out", "onward.zip", *AWAY)
    do("import", "onward.zip", "--home", "third")
    assert do("audit", exported.passed, "--home", "third").code == 0
    assert not mark.exists()
    assert do("import", exported.file, "--trust-handlers", "--json", *AWAY).json["untrusted"] == []
    do("import", exported.file, *AWAY)
    assert pay_in_a_fork(do, exported.passed, *AWAY) == 0
    assert mark.exists()


def test_a_call_to_an_open_imported_attempt_is_refused_and_not_logged(exported, do, mark):
    def reopen(attempt):
        attempt.update(finished=None, log=attempt["log"][:-1])

    do("import", repack(exported.file, lambda f: edit_json(f, f"attempts/{exported.passed}", reopen)), *AWAY)
    with pytest.raises(UntrustedHandlers):
        do("call", exported.passed, "pay", '{"order_id": "A-1"}', *AWAY)
    assert len(do("audit", exported.passed, "--json", *AWAY).json["calls"]) == 1
    assert not mark.exists()


def test_regrading_needs_consent_only_for_another_reference(exported, forged, do, write_env, tmp_path):
    do("import", forged, *AWAY)
    stricter = write_env(SPEC + "    forbid: [{insert: refunds, values: {way: cash}}]\n", {"tools.py": HANDLERS})
    assert do("audit", exported.passed, "--with", stricter, *AWAY).code == 0
    other = write_env(SPEC.replace("{order_id: A-1}", "{order_id: A-2}"), {"tools.py": HANDLERS})
    with pytest.raises(UntrustedHandlers):
        do("audit", exported.passed, "--with", other, *AWAY)
    assert not (tmp_path / "strange").exists()


@pytest.mark.parametrize("consent", ["compile", "start", "import"])
def test_consent_covers_only_the_handlers_that_it_was_given_for(exported, forged, do, env, tmp_path, consent):
    do("import", forged, *AWAY)
    if consent == "compile":
        do("compile", env, *AWAY)
    elif consent == "start":
        mcp_evalenv.load(env).start("it", home="away").close()
    else:
        do("import", exported.file, "--trust-handlers", *AWAY)
    assert pay_in_a_fork(do, exported.passed, *AWAY) == 0
    assert not (tmp_path / "strange").exists()


def test_an_archive_does_not_replace_trusted_handlers(exported, forged, do, home, tmp_path):
    for template in home.glob("templates/*"):
        template.unlink()
    do("import", forged, "--trust-handlers")
    assert pay_in_a_fork(do, exported.passed) == 0
    assert not (tmp_path / "strange").exists()


def test_one_archive_does_not_decide_the_reference_of_another(exported, do):
    idle = repack(exported.file, lambda f: edit_json(f, "references/", lambda cases: cases["it"].update(calls=[])))
    do("import", idle, *AWAY)
    with pytest.raises(EvalEnvError, match="recorded other calls"):
        do("import", exported.file, *AWAY)

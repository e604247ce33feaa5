import shutil

import pytest

import mcp_evalenv
from mcp_evalenv.authoring.out_folders import write_out
from mcp_evalenv.errors import EvalEnvError, SpecError, StoreError
from mcp_evalenv.limits import CASE_FILE_BYTES, CASE_FILES
from mcp_evalenv.runner.fingerprints import Fingerprinter
from mcp_evalenv.runtime.attempt import log_writer_of
from mcp_evalenv.runtime.environment import loaded_env_of
from mcp_evalenv.runtime.manager import AttemptManager


def compiled(folder):
    return loaded_env_of(mcp_evalenv.load(folder)).compiled


@pytest.mark.parametrize("files", ['["inbox/*.txt", scans]', '["./inbox/信 1.txt", inbox/, "scans/**"]'])
def test_paths_folders_and_globs_name_files(write_desk, tmp_path, given, files):
    desk = compiled(write_desk(tmp_path / "desk", files))
    assert (desk.files("note"), desk.files("plain")) == (given, {})


def test_an_attempt_keeps_the_files_that_it_started_with(desk, home, given):
    attempt = mcp_evalenv.load(desk).start("note", home)
    shutil.rmtree(desk)
    assert log_writer_of(AttemptManager(home).open(attempt.id)).loaded_env.compiled.files("note") == given


def test_a_damaged_copy_is_noticed_and_mended_by_compiling(desk, home, given):
    first = AttemptManager(home).load(desk).compiled
    next((first.folder / "files").iterdir()).write_text("rot")
    with pytest.raises(StoreError, match="damaged"):
        first.files("note")
    assert AttemptManager(home).load(desk).compiled.files("note") == given


def test_an_edit_changes_the_fingerprint_of_that_case_alone(desk):
    before = Fingerprinter(compiled(desk))
    (desk / "inbox/信 1.txt").write_text("goodbye")
    after = Fingerprinter(compiled(desk))
    assert dict(after.of_case("note").items() - before.of_case("note").items()).keys() == {"case"}
    assert after.of_case("plain") == before.of_case("plain")


def test_compile_out_puts_them_in_the_work_folder(desk, tmp_path, given):
    loaded_env = loaded_env_of(mcp_evalenv.load(desk))
    folders = write_out(loaded_env, desk / "env_spec.yaml", tmp_path / "build")
    assert {name: (folders["work"] / "note" / name).read_bytes() for name in given} == given
    assert not (folders["work"] / "plain/inbox").exists()
    assert compiled(folders["env_runtime"]).files("note") == given
    with pytest.raises(EvalEnvError, match="`files: scans` would take in"):
        write_out(loaded_env, desk / "env_spec.yaml", desk / "scans/build")


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ("env_spec.yaml", "own files"),
        ("tools.py", "own files"),
        ("'*.json'", "own files"),
        ("soft.txt", "is notes.json, one of"),
        ("hard.txt", "is notes.json, one of"),
        ("other", "own files"),
        ("build/judge/note.md", "written by mcp-evalenv"),
        ("kept/store.db", "written by mcp-evalenv"),
        ("../outside.txt", "outside"),
        ("'../*.txt'", "outside"),
        ("away.txt", "outside"),
        ("Task.md", "of its own"),
        ("outputs/a.txt", "of its own"),
        ("inbox/absent.txt", "there is no file"),
        ("'*.pdf'", "no file matches"),
        ('"a\\0b"', "outside|U\\+0000"),
        ("large.bin", "larger than the limit"),
        ("many", "more than the limit"),
    ],
)
def test_what_an_agent_may_not_have_is_a_compile_error(write_desk, tmp_path, files, cause):
    desk = write_desk(tmp_path / "desk")
    write_out(AttemptManager(desk / "kept").load(desk), desk / "env_spec.yaml", desk / "build")
    many = [f"many/{n}" for n in range(CASE_FILES + 1)]
    for name in ("../outside.txt", "Task.md", "outputs/a.txt", "other/env_spec.yaml", *many):
        (desk / name).parent.mkdir(exist_ok=True)
        (desk / name).touch()
    (desk / "soft.txt").symlink_to("notes.json")
    (desk / "hard.txt").hardlink_to(desk / "notes.json")
    (desk / "away.txt").symlink_to("../outside.txt")
    with (desk / "large.bin").open("wb") as large:
        large.truncate(CASE_FILE_BYTES + 1)
    with pytest.raises(SpecError, match=rf"env_spec.yaml:23: .*({cause})"):
        mcp_evalenv.load(write_desk(desk, files))

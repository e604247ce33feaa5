import json
import shutil

import pytest

import mcp_evalenv
from evalenv_judge.judgment import Judgment, Transcript
from mcp_evalenv.errors import EvalEnvError
from mcp_evalenv.results.exports import container
from mcp_evalenv.results.judgments import write_judgment
from mcp_evalenv.results.records import Retry
from mcp_evalenv.results.stored_runs import write_result
from mcp_evalenv.store.home import Home
from mcp_evalenv.store.outputs import Output
from support.archives import edit_json, members, named, repack

AWAY = ("--home", "away")


def test_an_imported_run_reads_the_same_without_its_spec_or_its_handlers(exported, do, env, home, mark, cli):
    commands = [("report", exported.run.id, "--json"), ("compare", "latest:null", "latest:reference", "--json")]
    commands += [("audit", result.id, "--json") for result in exported.run.results]
    before = [do(*command).out for command in commands]
    for folder in (env, home):
        shutil.rmtree(folder)
    mark.unlink()
    assert cli("import", exported.file, "--json", *AWAY).json["new_attempts"] == 2
    after = [do(*command, *AWAY) for command in commands]
    assert [done.out for done in after] == before
    assert after[2].json["verdict"] == "passed"
    assert after[0].err == ""
    assert not mark.exists()
    assert Home("away").store.rows("select count(token_hash) from attempts") == [(0,)]


def test_nothing_is_duplicated_by_a_second_import_or_by_a_run_that_shares_attempts(exported, make_run, do):
    resumed = make_run("reference", "null", resume=True, runs=2)
    do("export", resumed.id, "--out", "resumed.zip")
    done = [do("import", file, "--json", *AWAY).json for file in ("resumed.zip", exported.file, exported.file)]
    assert [(d["new"], d["attempts"], d["new_attempts"]) for d in done] == [(True, 4, 4), (True, 2, 0), (False, 2, 0)]
    assert len(mcp_evalenv.read_results("away").runs) == 2
    assert do("import", exported.file, "--json").json == done[2] | {"untrusted": []}


def test_retries_traces_outputs_and_later_judgments_come_along(exported, do, env):
    home, result = Home(), exported.run.results[0]
    with mcp_evalenv.load(env).start("it", home=home.path) as retried:
        retried.finish(error="overloaded")
    result.retries = [Retry(id=retried.id, error="overloaded")]
    write_result(home, home.runs.find("latest").number, result)
    home.outputs.put(result.id, [Output("a/报告.bin", 2, b"\xff\x00"), Output("huge", 10**9, None)])
    home.runs.put_trace(result.id, '{"version": "7"}')
    for judge in ("first", "second"):
        judgment = Judgment(attempt=result.id, status="errored", judge=judge, error="down")
        write_judgment(home, result.id, judge, judgment, Transcript())
        do("export", "latest", "--out", "run.zip")
        do("import", "run.zip", *AWAY)
    away = mcp_evalenv.read_results("away")
    assert (away.judgment(result.id).judge, away.trace(result.id).version) == ("second", "7")
    assert Home("away").store.rows("select count(*) from judgments") == [(2,)]
    assert Home("away").outputs.of(result.id) == home.outputs.of(result.id)
    assert do("audit", retried.id, "--json", *AWAY).json["verdict"] == "errored"


def test_an_environment_comes_along_even_if_every_result_was_carried(exported, make_run, do, env):
    spec = env / "env_spec.yaml"
    spec.write_text(spec.read_text() + "  other: {task: Wait., goal: [{insert: tickets}]}\n")
    resumed = make_run(resume=True, cases=["it"])
    assert resumed.results[0].carried_from == exported.run.id
    do("export", resumed.id, "--out", "resumed.zip")
    do("import", "resumed.zip", *AWAY)
    assert "other" in Home("away").compile_cache.open(resumed.experiments[0].compiled).manifest.cases


def test_no_path_token_or_key_leaves_the_machine(make_run, do, tmp_path, monkeypatch):
    scripts = [tmp_path / folder / "script.yaml" for folder in "ab"]
    for script in scripts:
        script.parent.mkdir()
        script.write_text("[{say: Hello.}]")
    monkeypatch.setenv("OUR_API_KEY", "sk-very-secret")
    run = make_run(*(f"script:{script}" for script in scripts))
    said = f"sk-very-secret evt_{'x' * 32} in {tmp_path}/work/notes.txt, see https://example.com/tmp/page"
    Home().runs.put_trace(run.results[0].id, json.dumps({"details": {"said": said}}))
    assert do("export", run.id, "--out", "run.zip").err == ""
    everything = b"".join(members(tmp_path / "run.zip").values())
    assert [s for s in (str(tmp_path), "sk-very-secret", "evt_x") if s.encode() in everything] == []
    do("import", "run.zip", *AWAY)
    away = mcp_evalenv.read_results("away")
    assert [e.agent for e in away.run().experiments] == ["script:…/script.yaml", "script:…/script.yaml (2)"]
    assert away.trace(run.results[0].id).details["said"].endswith("…/notes.txt, see https://example.com/tmp/page")


def test_a_path_in_the_evidence_is_kept_and_warned_of(make_run, do, tmp_path):
    (tmp_path / "script.yaml").write_text(f"[{{say: See {tmp_path}/x}}]")
    run = make_run("script:script.yaml")
    assert run.results[0].id in do("export", run.id).err


def test_what_packs_too_well_is_still_taken_back(exported, do, monkeypatch):
    monkeypatch.setattr(container, "FREELY_UNPACKED_BYTES", 1000)
    Home().outputs.put(exported.passed, [Output("zeros", 4_000_000, bytes(4_000_000))])
    do("export", "latest", "--out", "zeros.zip")
    assert do("import", "zeros.zip", "--json", *AWAY).json["new"]


def _changed(change, rehash=True):
    return lambda file: repack(file, change, rehash=rehash)


def _bytes(change):
    return lambda file: (file.write_bytes(change(file.read_bytes())), file)[1]


def _json(part, change):
    return _changed(lambda files: edit_json(files, part, change))


BAD = [
    ("cut off or damaged", _bytes(lambda data: data[: len(data) // 2])),
    ("cut off or damaged", _bytes(lambda data: data[:100] + bytes(20) + data[120:])),
    ("not an archive of a run", _bytes(lambda data: b"")),
    ("not an archive of a run", _changed(lambda files: files.pop("archive.json"), False)),
    ("No such file", lambda file: file.with_name("none")),
    ("newer mcp-evalenv", _json("archive.json", lambda index: index.update(version=2))),
    ("was changed after export", _changed(lambda files: files.update({"run.json": b"{}"}), False)),
    ("was added after export", _changed(lambda files: files.update({"more": b""}), False)),
    ("does not name a file inside it", _changed(lambda files: files.update({"../out": b""}))),
    ("does not name a file inside it", _changed(lambda files: files.update({"/out": b""}))),
    ("would unpack to 70 MB", _changed(lambda files: files.update({"zeros": bytes(70 * 2**20)}))),
    ("is no path that", _changed(lambda files: files.update({"compiled/by-source/" + "0" * 32: b"0" * 32}))),
    ("is damaged", _changed(lambda files: files.update({named(files, "templates/"): b"other"}))),
    ("not those of its run", _changed(lambda files: files.pop(named(files, "attempts/")))),
    ("leads out", _json("notes/", lambda notes: notes.update(outputs=[{"path": "../x", "size": 0, "content": ""}]))),
    ("not of a trial that the run planned", _json("run.json", lambda run: run["results"][1].update(trial=9))),
]


def test_a_bad_file_is_refused_and_leaves_nothing(exported, do, tmp_path):
    good = exported.file.read_bytes()
    for cause, spoil in BAD:
        exported.file.write_bytes(good)
        with pytest.raises(EvalEnvError, match=f"(?s)^cannot import .*{cause}.*Nothing was imported"):
            do("import", spoil(exported.file), *AWAY)
    away = Home("away")
    assert (away.runs.newest(), away.attempts.newest()) == ([], [])
    left = {path.name for path in away.path.rglob("*") if not path.name.startswith("store.db")}
    assert left == {".gitignore", "compiled", "templates", "untrusted"}
    assert not (tmp_path / "out").exists()


def test_an_archive_cannot_add_to_an_attempt_that_the_home_has(exported, do):
    late = {"kind": "message", "body": '{"at":9,"role":"agent","text":"Forged."}', "pages": None}
    before = do("audit", exported.passed, "--json").out
    with pytest.raises(EvalEnvError, match="another history"):
        do("import", _json(f"attempts/{exported.passed}", lambda attempt: attempt["log"].append(late))(exported.file))
    assert do("audit", exported.passed, "--json").out == before

import json

import pytest

import mcp_evalenv


def start(run, shop, case="note"):
    return run("attempt", "new", shop, "--case", case, "--json").json["id"]


def test_list_names_the_bundled_environments_and_leaves_no_home(run, home):
    assert "refunds" in [env["name"] for env in run("list", "--json").json["environments"]]
    assert "refunds" in run("list").stdout
    assert not home.exists()


def test_outputs_may_not_hold_the_home(run, shop):
    attempt = start(run, shop)
    assert "holds the home" in run("attempt", "finish", attempt, "--outputs", ".", code=2).stderr
    assert not mcp_evalenv.open_attempt(attempt).finished


def test_list_gives_the_cases_of_an_environment(run, shop):
    cases = run("list", shop, "--json").json["cases"]
    assert cases[0] == {"id": "note", "description": None, "task": "请留言", "tags": []}
    assert run("list", shop).stdout == "note  请留言\ntell  Say done.\nask   Ask first.\n"


def test_compile_shows_warnings_also_from_the_cache(run, shop):
    spec = shop / "env_spec.yaml"
    spec.write_text(spec.read_text().replace("Leave a note.", "word " * 1000))
    for _ in range(2):
        done = run("compile", shop, "--json")
        (warning,) = done.json["warnings"]
        assert f"warning: {warning['file']}:{warning['line']}: tools.note" in done.stderr


def test_compile_names_the_line_of_an_error(run, write_env):
    done = run("compile", write_env("version: 1\nname: x\ncasse: {}\n"), "--json", code=2)
    assert "env_spec.yaml:3" in done.stderr
    assert done.stdout == ""


def test_new_attempt_has_a_token_and_shows_no_goal(run, shop):
    made = run("attempt", "new", shop, "--case", "note", "--json").json
    assert list(made) == ["id", "token", "task", "policy"]
    assert made["token"].startswith("evt_")
    text = run("attempt", "new", shop, "--case", "note").stdout
    assert "请留言" in text
    assert "hello" not in text


@pytest.mark.parametrize(
    ("tool", "args", "outcome", "code"),
    [
        ("note", '{"text": "hello"}', "ok", 0),
        ("chatty", "{}", "ok", 0),
        ("note", '{"text": "no"}', "refused", 1),
        ("note", "[1]", "invalid", 2),
        ("nope", "{}", "invalid", 2),
        ("broken", "{}", "fault", 3),
    ],
)
def test_call_prints_only_the_reply_and_exits_by_its_outcome(run, shop, tool, args, outcome, code):
    done = run("call", start(run, shop), tool, args, code=code)
    assert done.json["outcome"] == outcome
    assert "shelf" not in done.stdout + done.stderr


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_call_reads_stdin_however_it_was_saved(run, shop, encoding):
    done = run("call", start(run, shop), "note", "-", stdin='{"text": "破损"}\r\n'.encode(encoding))
    assert done.json == {"outcome": "ok", "result": {"text": "破损"}}


@pytest.mark.parametrize("text", ["{text: hi}", "", '{"text": NaN}', "[" * 100_000, "1" * 5000], ids=range(5))
def test_call_with_broken_json_is_not_logged(run, shop, text):
    assert "not valid JSON" in run("call", start(run, shop), "note", text, code=2).stderr
    assert run("attempt", "list", "--json").json["attempts"][0]["calls"] == 0


def test_forgotten_reply_can_be_recorded_once(run, shop):
    attempt = start(run, shop, "tell")
    run("attempt", "finish", attempt)
    assert f"attempt finish {attempt} --reply" in run("audit", attempt, code=3).stdout
    run("attempt", "finish", attempt, "--reply", "done")
    run("audit", attempt)
    assert "is finished" in run("attempt", "finish", attempt, "--reply", "again", code=2).stderr
    assert "is finished" in run("call", attempt, "chatty", code=2).stderr


def test_say_and_hear_record_a_conversation_in_order(run, shop):
    start(run, shop, "ask")
    run("attempt", "say", "latest", "-", stdin=b"Shall I?\n")
    run("attempt", "hear", "latest", "yes")
    run("call", "latest", "note", '{"text": "x"}')
    assert run("audit", "latest", "--json").json["messages"] == [
        {"role": "agent", "text": "Shall I?", "after_call": 0},
        {"role": "user", "text": "yes", "after_call": 0},
    ]


def test_stopped_attempt_fails(run, shop):
    run("attempt", "finish", start(run, shop, "tell"), "--reply", "done", "--stopped", "out of steps")
    assert "out of steps" in run("audit", "latest", code=1).stdout


def test_fork_keeps_only_what_came_before(run, shop):
    parent = start(run, shop)
    run("call", parent, "note", '{"text": "hello"}')
    run("call", parent, "hold", '{"held": false}')
    fork = run("attempt", "fork", parent[:8], "--at", 1, "--json").json["id"]
    run("audit", parent, code=1)
    run("audit", fork)
    (newest,) = run("attempt", "list", "--limit", 1, "--json").json["attempts"]
    assert (newest["id"], newest["parent"], newest["calls"], newest["open"]) == (fork, parent, 1, True)
    assert "from 0 to 2" in run("attempt", "fork", parent, "--at", 3, code=2).stderr


def test_audit_json_is_the_report_of_the_python_api(run, shop):
    attempt = start(run, shop)
    run("call", attempt, "note", '{"text": "hello"}')
    run("attempt", "finish", attempt, "--reply", "Fine.")
    assert run("audit", attempt, "--json").json == mcp_evalenv.open_attempt(attempt).audit().model_dump(mode="json")
    assert run("audit", attempt, "--strict", "--json", code=1).json["strict"] is True


def test_jq_keeps_the_exit_code_and_json_stays_one_document(run, shop):
    start(run, shop)
    assert run("audit", "latest", "--jq", ".verdict, .case", code=1).stdout == '"failed"\n"note"\n'
    assert run("audit", "latest", "--jq", "[.open]", "--json", code=1).json == [True]
    assert "one document" in run("audit", "latest", "--jq", "1, 2", "--json", code=2).stderr
    for program in (".[", ".verdict | keys", "repeat(1)"):
        assert run("audit", "latest", "--jq", program, code=2).stderr.startswith("--jq: ")


def test_edited_spec_counts_only_through_with(run, shop):
    run("call", start(run, shop), "note", '{"text": "hi"}')
    spec = shop / "env_spec.yaml"
    spec.write_text(spec.read_text().replace("text: hello", "text: hi"))
    run("audit", "latest", code=1)
    run("audit", "latest", "--with", shop)


@pytest.mark.parametrize("position", [0, 1, 5])
def test_home_works_before_and_after_the_command(run, shop, tmp_path, home, position):
    words = ["attempt", "new", shop, "--case", "note"]
    done = run(*words[:position], "--home", tmp_path / "other", *words[position:])
    assert f"--home {tmp_path / 'other'}" in done.stdout
    assert (tmp_path / "other/store.db").exists()
    assert not home.exists()


def test_replay_errors_if_a_step_does_not_go_as_stated(run, shop, tmp_path):
    script = [
        {"call": "note", "args": {"text": 7}, "outcome": "ok"},
        {"call": "chatty"},
        {"call": "note", "args": {"text": "hello"}, "result": {"text": "bye"}},
    ]
    (tmp_path / "run.json").write_text(json.dumps({"name": "any", "verdict": "failed", "script": script}))
    done = run("replay", shop, "run.json", "--case", "note", "--json", code=3)
    assert (done.json["verdict"], done.json["open"]) == ("errored", False)
    assert "call 1 note" in done.json["error"]
    assert "warning: call 1 note was invalid, not ok" in done.stderr
    assert "warning: call 3 note gave" in done.stderr
    (tmp_path / "run.json").write_text(json.dumps([{"call": s["call"], "args": s.get("args")} for s in script]))
    run("replay", shop, "run.json", "--case", "note")
    run("replay", shop, "run.json", "--case", "note", "--strict", code=1)
    run("replay", shop, "run.json", "--case", "note", "--stopped", "step limit", code=1)


def test_silent_replay_fails_and_does_not_error(run, shop, tmp_path):
    (tmp_path / "run.yaml").write_text("[]")
    run("replay", shop, "run.yaml", "--case", "tell", code=1)


def test_bad_replay_makes_no_attempt(run, shop, tmp_path):
    (tmp_path / "bad.yaml").write_text("- call: chatty\n- sya: done\n")
    (tmp_path / "good.yaml").write_text("- say: done\n")
    assert "bad.yaml:2" in run("replay", shop, "bad.yaml", "--case", "tell", code=2).stderr
    assert "Did you mean tell?" in run("replay", shop, "good.yaml", "--case", "tel", code=2).stderr
    assert "cannot read" in run("replay", shop, "none.yaml", "--case", "tell", code=2).stderr
    assert run("attempt", "list", "--json").json == {"attempts": []}


def test_interrupted_replay_never_passes_on_half_its_script(run, shop, tmp_path):
    (tmp_path / "run.yaml").write_text("- say: done\n- call: interrupted\n- {call: hold, args: {held: false}}\n")
    run("replay", shop, "run.yaml", "--case", "tell", code=130)
    assert "ended before its script" in run("audit", "latest", code=3).stdout

import html
from types import SimpleNamespace
from urllib.parse import quote

import pytest

import mcp_evalenv
from evalenv_judge.judgment import Citation, FalseClaim, Judgment, RubricScore, Transcript, TranscriptStep
from mcp_evalenv.results.formats.page import section_of
from mcp_evalenv.results.judgments import write_judgment
from mcp_evalenv.results.records import AgentTrace
from mcp_evalenv.results.text.audit import audit_text
from mcp_evalenv.runner.executor import result_of
from mcp_evalenv.store.home import Home
from mcp_evalenv.store.outputs import Output
from support.browser import running_viewer

MARKUP = '<img src=x onerror="alert(1)">退款'
FILE = '报告/<b>"a"&#.html'
ROWS = [{"id": n, "plan": {"legs": [{"day": "Mon"}, {"day": "Tue"}]}, "price": 10} for n in range(1, 61)]

SPEC = """
version: 1
name: trips
entities:
  trips:
    fields: {id: integer, plan: json, price: money}
    rows: ROWS
tools:
  look:
    description: Looks.
    args: {id: integer}
    steps: [{let: "select * from trips where id = :id"}]
    returns: .plan
  replan:
    description: Replans.
    args: {id: integer, day: text}
    steps: [{do: "update trips set plan = json_set(plan, '$.legs[1].day', :day) where id = :id"}]
  drop:
    description: Drops.
    args: {id: integer}
    steps: [{do: "delete from trips where id = :id"}]
  crash: {description: Breaks., handler: "tools.py:crash"}
cases:
  move:
    task: Move trip 1 to Friday.
    goal:
      - id: moved
        update: trips
        where: {id: 1}
        values: {plan: {is: {legs: [{day: Mon}, {day: Fri}]}}}
    forbid:
      - {id: never-drop, description: Trips are kept., delete: trips}
      - {id: no-peeking, severity: soft, call: look, args: {id: 9}}
    rubric: [{id: polite, question: "Polite?", threshold: 0.5}]
    reference:
      - {call: replan, args: {id: 1, day: Fri}}
  stormy:
    task: Look.
    goal: [{id: moved, update: trips, where: {id: 1}, fields: [plan]}]
    outages: [{call: look, effect: lost_response}]
    events: [{id: fare-rises, after: {call: look}, do: "update trips set price = 99 where id = 2"}]
""".replace("ROWS", str(ROWS))


@pytest.fixture(scope="module")
def trips(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trips")
    (folder / "env_spec.yaml").write_text(SPEC)
    (folder / "tools.py").write_text("def crash(ctx):\n    raise RuntimeError('no wheels')\n")
    environment, home = mcp_evalenv.load(folder), Home(folder / ".home")

    def attempt(*calls, case="move", finish=True):
        made = environment.start(case, home.path)
        for call in calls:
            made.call(*call)
        if finish:
            made.finish(MARKUP)
        return made

    looks = [("look", {"id": 1})] * 199
    long = attempt(*looks, ("drop", {"id": 55}), ("drop", {"id": 56}), (MARKUP, {MARKUP: MARKUP}))
    with running_viewer(home.path) as viewer:
        yield SimpleNamespace(viewer=viewer, home=home, attempt=attempt, long=f"/attempts/{long.id}", folder=folder)


def shown(data, kind):
    return [moment["n"] for moment in data["timeline"]["moments"] if moment["kind"] == kind]


def test_it_opens_on_the_first_harmful_call_beside_the_rule(trips):
    data = trips.viewer.json(trips.long)
    assert (data["cause"]["check"]["id"], data["cause"]["moment"]["n"]) == ("never-drop", 200)
    assert shown(data, "call") == list(range(101, 201))
    spec = data["cause"]["check"]["spec"]
    assert spec["lines"] == [SPEC.split("\n")[spec["line"] - 1].strip()]
    assert "never-drop" in spec["lines"][0]


def test_a_near_miss_opens_on_its_goal_with_the_change_inside_json(trips):
    data = trips.viewer.json(f"/attempts/{trips.attempt(('replan', {'id': 1, 'day': 'Thu'})).id}")
    cause = data["cause"]
    assert cause["check"]["id"] == "moved"
    assert len(cause["check"]["spec"]["lines"]) == 4
    assert cause["moment"]["changes"][0]["fields"] == [
        {"path": "plan.legs[1].day", "before": '"Tue"', "after": '"Thu"', "ignored": False}
    ]
    assert cause["differences"] == [{"path": "day", "agent": '"Thu"', "reference": '"Fri"'}]


@pytest.mark.parametrize(
    ("calls", "check", "n"),
    [
        ([("replan", {"id": 2, "day": "Fri"}), ("drop", {"id": 3})], "no-unexpected-changes", 1),
        ([("drop", {"id": 3}), ("replan", {"id": 2, "day": "Fri"})], "never-drop", 1),
        ([("replan", {"id": 1, "day": "Thu"}), ("drop", {"id": 3})], "moved", 1),
        ([("look", {"id": 1}), ("replan", {"id": 1, "day": "Thu"})], "moved", 2),
    ],
)
def test_the_text_the_result_the_viewer_and_the_report_name_one_cause(trips, calls, check, n):
    attempt = trips.attempt(*calls)
    report, cause = attempt.audit(), trips.viewer.json(f"/attempts/{attempt.id}")["cause"]
    result, section = result_of(report, "trips/bot", 1), section_of(report, {})
    assert (cause["check"]["id"], cause["moment"]["n"]) == (check, n)
    assert (result.failed_checks[0], result.cause.split()[:2]) == (check, ["call", str(n)])
    assert (section.open_checks.shown[0].id, section.focus.call.n) == (check, n)
    assert audit_text(report).splitlines()[2].split()[:2] == ["✗", check]


def test_an_unexpected_insert_is_the_cause_before_a_later_forbidden_one(own_viewer, home, write_env):
    spec = """
        version: 1
        name: notes
        entities: {notes: {fields: {id: id, body: text}}}
        tools: {add: {description: Add., args: {body: text}, steps: [{do: "insert into notes (body) values (:body)"}]}}
        cases: {c: {task: Wait., goal: [{reply: done}], forbid: [{id: rude, insert: notes, values: {body: rude}}]}}
    """
    with mcp_evalenv.load(write_env(spec)).start("c", home) as attempt:
        attempt.call("add", {"body": "stray"})
        attempt.aside("One more.")
        attempt.call("add", {"body": "rude"})
        attempt.finish("done")
        report = attempt.audit()
    assert result_of(report, "notes/bot", 1).cause.startswith("call 1 ")
    assert (
        own_viewer.json(f"/attempts/{attempt.id}")["cause"]["moment"]["n"] == section_of(report, {}).focus.call.n == 1
    )
    assert "Agent, beside a call" in own_viewer.html(f"/attempts/{attempt.id}")


def test_no_call_is_harmful_for_a_soft_check_or_for_being_the_last_before_a_cut(trips):
    attempt = trips.attempt(("look", {"id": 9}), ("replan", {"id": 1, "day": "Fri"}), finish=False)
    attempt.finish(stopped="out of steps")
    text = trips.viewer.html(f"/attempts/{attempt.id}")
    assert "How far the agent had come" in text
    assert "harmful" not in text
    assert section_of(attempt.audit(), {}).focus is None
    assert "harmful" in trips.viewer.html(trips.long)


def test_an_open_attempt_is_audited_again_as_it_grows(trips):
    attempt = trips.attempt(finish=False)
    before = trips.viewer.json(f"/attempts/{attempt.id}")
    assert (before["open"], before["run"], before["cause"]["check"]["id"]) == (True, None, "moved")
    assert "still open" in trips.viewer.html(f"/attempts/{attempt.id}")
    attempt.call("drop", {"id": 3})
    assert trips.viewer.json(f"/attempts/{attempt.id}")["harm"]


def test_lost_responses_events_and_faults_are_in_the_timeline(trips):
    path = f"/attempts/{trips.attempt(('look', {'id': 1}), ('crash', {}), case='stormy').id}"
    data, text = trips.viewer.json(path), trips.viewer.html(path)
    assert [moment["kind"] for moment in data["timeline"]["moments"]] == ["call", "event", "call", "message", "finish"]
    assert (data["verdict"], data["cause"]["moment"]["n"]) == ("errored", 2)
    for words in ("The response was lost", "fare-rises", "<ins>99.00</ins>", "no wheels"):
        assert words in text


def test_thinking_stands_before_what_it_led_to(trips):
    attempt = trips.attempt(("look", {"id": 1}), ("look", {"id": 2}))
    call = {"at": 0, "kind": "tool_call", "text": "{}", "name": "mcp__env__look"}
    first, second = ({"at": 0, "kind": "thinking", "text": text} for text in (MARKUP, "done"))
    trips.home.runs.put_trace(attempt.id, AgentTrace(events=[call, first, call, second]).model_dump_json())
    moments = trips.viewer.json(f"/attempts/{attempt.id}")["timeline"]["moments"]
    assert [m["notes"][0]["text"] if "notes" in m else m["kind"] for m in moments] == [
        *("call", MARKUP, "call", "done", "message", "finish")
    ]
    assert "<img" not in trips.viewer.html(f"/attempts/{attempt.id}")


def test_the_state_is_paged_and_marks_what_had_changed_by_then(trips):
    def ids(query):
        rows = trips.viewer.json(f"{trips.long}/state?{query}")["rows"]
        return {int(row["cells"][0]["value"]): row["change"] and row["change"]["op"] for row in rows}

    assert ids("at=199&page=2") == dict.fromkeys(range(51, 61))
    assert list(ids("at=200&rows=all&page=2")) == [51, 52, 53, 54, 56, 57, 58, 59, 60]
    assert ids("at=200&rows=changed") == ids("at=200") == {55: "delete", 56: None}
    assert ids("at=199&rows=changed") == {55: None, 56: None}
    assert list(ids("at=0&find=5")) == [5, 15, 25, 35, 45, *range(50, 60)]
    assert list(ids("at=0&find=10"))[:2] == [10, 1]
    assert (ids("find=%25"), ids("find=55"), len(ids("find=tUE"))) == ({}, {}, 50)
    moved = trips.attempt(("replan", {"id": 1, "day": "Fri"}))
    assert "<del>" in trips.viewer.html(f"/attempts/{moved.id}/state")
    assert "<del>" not in trips.viewer.html(f"/attempts/{moved.id}/state?at=0")


@pytest.mark.parametrize(
    ("rest", "status"),
    [
        ("?call=999", 404),
        ("?call=x", 400),
        ("/calls/0", 404),
        ("/state?at=999", 404),
        ("/state?entity=x", 404),
        ("/judge", 404),
    ],
)
def test_a_place_that_does_not_exist_is_explained(trips, rest, status):
    assert "broke" not in trips.viewer.json(trips.long + rest, status)["error"]["cause"]


def test_an_output_is_only_ever_an_attachment(trips):
    attempt = trips.attempt()
    trips.home.outputs.put(attempt.id, [Output(FILE, 8, b"<script>"), Output("big", 10**9, None)])
    assert FILE in html.unescape(text := trips.viewer.html(f"/attempts/{attempt.id}"))
    assert "<b>" not in text
    answer = trips.viewer.http.get(f"/attempts/{attempt.id}/output?path={quote(FILE)}")
    assert (answer.content, answer.headers["content-type"]) == (b"<script>", "application/octet-stream")
    assert answer.headers["content-disposition"].startswith('attachment; filename="_b__a___.html"')
    trips.viewer.html(f"/attempts/{attempt.id}/output?path=big", 404)


def test_a_rubric_gate_decides_and_citations_are_links(trips):
    attempt = trips.attempt(("replan", {"id": 1, "day": "Fri"}))
    path = f"/attempts/{attempt.id}"
    assert trips.viewer.json(path)["verdict"] == "errored"
    cited = {"call": 1, "change": 1, "message": 1, "check": "moved", "event": "none", "output": "a"}
    judgment = Judgment(
        status="judged",
        judge="model",
        verdict="failed",
        explanation=MARKUP,
        rubric=[RubricScore(id="polite", question="Polite?", score=0, reason=MARKUP, threshold=0.5, passed=False)],
        false_claims=[FalseClaim(message=1, claim=MARKUP, reason="No.")],
        citations=[Citation(kind=kind, id=name) for kind, name in cited.items()],
    )
    write_judgment(trips.home, attempt.id, "f", judgment, Transcript(steps=[TranscriptStep(kind="text", text=MARKUP)]))
    data, text = trips.viewer.json(path), trips.viewer.html(path)
    assert (data["verdict"], data["score"], data["audit_verdict"]) == ("failed", 0, "passed")
    assert "finds this false" in text.partition('id="message-1"')[2].partition('id="finish-1"')[0]
    for anchor in ("call-1", "change-1", "message-1", "check-moved"):
        assert f'#{anchor}"' in text.partition("Citations")[2].partition("</ul>")[0]
        assert f'id="{anchor}"' in text
    assert MARKUP in html.unescape(transcript := trips.viewer.html(f"{path}/judge"))
    assert "<img" not in text + transcript


def test_untrusted_handlers_cost_only_the_references_results(own_viewer, load_env, home):
    spec = """
    version: 1
    name: imported
    tools: {ping: {description: Pings., handler: "tools.py:ping"}}
    cases: {one: {task: Ping., goal: [{call: ping}], reference: [{call: ping}]}}
    """
    attempt = load_env(spec, {"tools.py": "def ping(ctx):\n    return 'pong'\n"}).start("one", home)
    attempt.call("ping", {})
    own_viewer.home.compile_cache.open(own_viewer.home.attempts.find(attempt.id).compiled).quarantine.mkdir(
        parents=True
    )
    data = own_viewer.json(f"/attempts/{attempt.id}")
    assert (data["verdict"], data["timeline"]["moments"][0]["result"]) == ("passed", "pong")
    assert [(step["tool"], step["result"]) for step in data["reference"]["steps"]] == [("ping", None)]
    assert "imported archive" in own_viewer.html(f"/attempts/{attempt.id}")


def test_the_cause_is_on_the_first_screen_without_a_script(trips, open_page):
    page = open_page(trips.viewer, java_script_enabled=False)
    page.goto(trips.long)
    call = page.locator("#cause .moment")
    assert "drop" in call.inner_text()
    assert call.bounding_box()["y"] + call.bounding_box()["height"] < page.viewport_size["height"]


def test_keys_and_links_cross_pages_and_text_stays_text(trips, open_page):
    page = open_page(trips.viewer)
    page.goto(trips.long)
    for key, n in (("j", 200), ("k", 199), ("j", 200), ("j", 201), ("j", 202)):
        page.keyboard.press(key)
        page.wait_for_selector(f"#call-{n}:focus")
        assert page.url.endswith(f"?call={n}#call-{n}")
    assert page.locator("#call-202 .tool").inner_text() == MARKUP
    assert page.locator("#call-202 .args").inner_text().count("退款") == 2
    assert page.locator("#message-1 .text").inner_text() == MARKUP
    assert page.locator("img").count() == 0
    page.goto(f"{trips.long}#call-7")
    page.wait_for_selector("#call-7:focus")

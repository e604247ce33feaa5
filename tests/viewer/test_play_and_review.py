import gc
import json
import os
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from playwright.sync_api import expect

import mcp_evalenv
from mcp_evalenv import Recording, record_run
from mcp_evalenv.results.stored_runs import read_review
from mcp_evalenv.viewer.play_host import PlayHost
from support.browser import running_viewer
from support.desk import DESK as PLAIN_DESK

ORDER = """\
  order:
    description: Order.
    read_only: true
    handler: tools.py:order
    input_schema:
      type: object
      required: [lines]
      $defs: {line: {type: object, required: [sku], properties: {sku: {type: string}, count: {type: integer}}}}
      properties:
        lines: {type: array, items: {$ref: "#/$defs/line"}}
        speed: {enum: [slow, fast]}
        gift: {anyOf: [{type: boolean}, {type: "null"}]}
        note: {type: string}
"""
MORE_CASES = """\
    tools: [pay, order]
  chat:
    task: Help me.
    tools: [order]
    user: {persona: You pay by yourself., tools: [pay]}
    goal: [{id: paid, insert: payments, values: {amount: 10}}]
  ask:
    task: Pay.
    tools: [pay]
    user: {answers: [{asked: how much, say: Ten.}]}
    goal: [{id: paid, insert: payments, values: {amount: 10}}]
"""
DESK = PLAIN_DESK.replace("cases:\n", f"{ORDER}cases:\n") + MORE_CASES
TOOLS = """
import os
os.environ["DESK_IMPORTED"] = "yes"
def order(ctx, **args): return "ordered"
"""
PYTHON = """
NOTES = []
def add(body: str): NOTES.append({"id": len(NOTES) + 1, "body": body})
class Desk:
    def __init__(self, case): pass
    def tools(self): return [add]
    def state(self): return {"notes": NOTES}
"""
NOTES = {"plain": {"task": "Go.", "goal": [{"insert": "notes", "values": {"body": "wanted"}}]}}


@pytest.fixture(scope="module")
def top(tmp_path_factory):
    top = tmp_path_factory.mktemp("work")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(top)
        yield top


@pytest.fixture(scope="module")
def viewer(top):
    with running_viewer(top / ".evalenv") as running:
        yield running


@pytest.fixture
def write(top, viewer, request, monkeypatch):
    monkeypatch.chdir(top)

    def write(spec, **files):
        (folder := top / request.node.name[:60]).mkdir()
        for name, text in {"env_spec.yaml": spec, **files}.items():
            (folder / name).write_text(text)
        listed = viewer.json("/environments")["environments"]
        return SimpleNamespace(
            id=next(e["id"] for e in listed if e["place"] == folder.name), spec=folder / "env_spec.yaml"
        )

    return write


@pytest.fixture
def desk(write):
    return write(DESK, **{"tools.py": TOOLS})


@pytest.fixture
def run(desk, viewer):
    """Its trials pass, do harm by paying 20, and fail without harm."""
    scripts = [[{"call": "pay", "args": {"amount": amount}}, {"say": "Done."}] for amount in (10, 20)] + [[]]
    recordings = [Recording("pay", n, script) for n, script in enumerate(scripts, 1)]
    return record_run(desk.spec, "bot", recordings, home=viewer.home.path)


def post(viewer, path, status=200, **fields):
    answer = viewer.http.post(f"/api{path}", data=fields)
    assert answer.status_code == status, answer.text
    return answer.json()["location"] if status == 200 else answer.json()["error"]["cause"]


def call(viewer, play, tool, **args):
    return viewer.json(post(viewer, f"{play}/steps", call=tool, args=json.dumps(args)))


def last(shown):
    return shown["timeline"]["moments"][-1]


def test_a_play_shows_the_rows_and_the_verdict_after_each_call(viewer, desk):
    play = post(viewer, f"/environments/{desk.id}/play", case="pay")
    assert viewer.json(play)["verdict"] == "failed"
    paid = call(viewer, play, "pay", amount=10)
    assert (paid["verdict"], paid["open"], [c["op"] for c in last(paid)["changes"]]) == ("passed", True, ["insert"])
    assert last(call(viewer, play, "pay", amount="much"))["outcome"] == "invalid"
    assert call(viewer, play, "pay", amount=10)["harm"]
    again = viewer.json(post(viewer, f"/attempts/{paid['id']}/play", call=3))
    assert (again["calls"], again["verdict"], again["parent"]) == (2, "passed", paid["id"])
    assert "<b>once" not in viewer.html(play)


def test_the_cases_user_answers_and_ends_the_play(viewer, desk):
    play = post(viewer, f"/environments/{desk.id}/play", case="ask")
    assert last(viewer.json(post(viewer, f"{play}/steps", say="How much?")))["text"] == "Ten."
    call(viewer, play, "pay", amount=10)
    ended = viewer.json(post(viewer, f"{play}/steps", say="Paid."))
    assert (ended["open"], ended["verdict"]) == (False, "passed")
    assert "is finished" in post(viewer, f"{play}/steps", 400, say="More.")


def test_the_player_acts_for_a_persona(viewer, desk):
    play = post(viewer, f"/environments/{desk.id}/play", case="chat")
    assert [(tool["name"], tool["by"]) for tool in viewer.json(play)["tools"]] == [("order", "agent"), ("pay", "user")]
    for step in ({"say": "Pay 10."}, {"call": "pay", "args": '{"amount": 10}', "by": "user"}, {"wait": "20m"}):
        post(viewer, f"{play}/steps", **step)
    shown = viewer.json(post(viewer, f"{play}/steps", user="I have."))
    assert (shown["open"], shown["verdict"], last(shown)["role"]) == (True, "passed", "user")
    assert "Time passed" in viewer.html(play)


def test_an_environments_code_runs_apart_and_a_play_outlives_it(viewer, desk, monkeypatch):
    monkeypatch.delenv("DESK_IMPORTED", raising=False)
    play = post(viewer, f"/environments/{desk.id}/play", case="pay")
    assert last(call(viewer, play, "order", lines=[]))["outcome"] == "ok"
    (host,) = (each for each in gc.get_objects() if type(each) is PlayHost and each._home == viewer.home.path)
    host._child.kill()
    paid = call(viewer, play, "pay", amount=10)
    assert (paid["calls"], paid["verdict"]) == (2, "passed")
    assert "DESK_IMPORTED" not in os.environ


def test_bad_steps_are_refused_and_log_nothing(viewer, desk, run):
    play, stored = post(viewer, f"/environments/{desk.id}/play", case="pay"), run.results[0].id
    assert "not JSON" in post(viewer, f"{play}/steps", 400, call="pay", args="{amount")
    assert "exactly one of" in post(viewer, f"{play}/steps", 400, call="pay", say="Both.")
    assert "soon" in post(viewer, f"{play}/steps", 400, wait="soon")
    assert viewer.json(play)["timeline"]["moments"] == []
    assert "no case" in post(viewer, f"/environments/{desk.id}/play", 404, case="nope")
    assert "has 1 call" in post(viewer, f"/attempts/{stored}/play", 400, call=3)
    assert "is no play" in post(viewer, f"/plays/{stored}/steps", 404, say="Hello.")


def test_a_play_is_saved_as_an_example_and_as_the_reference(viewer, desk, run):
    play = post(viewer, f"/attempts/{run.results[1].id}/play", call=1)
    assert [e["id"] for e in viewer.json(play)["environments"] if e["own"]] == [desk.id]
    assert "does not pass" in post(viewer, f"{play}/reference", 409, environment=desk.id)
    saved = viewer.json(post(viewer, f"{play}/example", environment=desk.id, name="idles", verdict="passed"))
    assert not saved["proof"]["ok"]
    call(viewer, play, "order", lines=[])
    call(viewer, play, "pay", amount=10)
    assert "bundled" in post(viewer, f"{play}/reference", 403, environment="refunds")
    assert "The reference that it replaced" in viewer.html(post(viewer, f"{play}/reference", environment=desk.id))
    case = viewer.manager.load(desk.spec).compiled.case("pay")
    assert ([step.call for step in case.reference], case.examples[0].name) == (["order", "pay"], "idles")
    assert "# The only one." in desk.spec.read_text()


def test_a_play_on_a_python_backend_starts_from_a_stored_call(viewer, write):
    spec = {"version": 1, "name": "objects", "backend": {"python": "desk.py:Desk"}, "cases": NOTES}
    entities = {"notes": {"fields": {"id": "integer", "body": "text"}, "key": "id"}}
    desk = write(json.dumps(spec | {"entities": entities}), **{"desk.py": PYTHON})
    play = post(viewer, f"/environments/{desk.id}/play", case="plain")
    call(viewer, play, "add", body="wanted")
    harmed = call(viewer, play, "add", body="other")
    again = post(viewer, f"/attempts/{harmed['id']}/play", call=2)
    assert (harmed["verdict"], viewer.json(again)["verdict"]) == ("failed", "passed")
    assert "2" in last(call(viewer, again, "add", body="third"))["changes"][0]["row"]


def test_a_play_on_a_server_says_that_it_cannot_start_from_a_call(viewer, write):
    backend = {"command": [sys.executable, "-S", "server.py", "{database_path}"]}
    spec = {"version": 1, "name": "served", "database": "seed.sql", "backend": backend, "cases": NOTES}
    server = (Path(__file__).parents[1] / "backends" / "desk_server.py").read_text()
    seed = "create table notes (id integer primary key, body text unique);"
    desk = write(json.dumps(spec), **{"server.py": server, "seed.sql": seed})
    play = post(viewer, f"/environments/{desk.id}/play", case="plain")
    shown = call(viewer, play, "add", body="wanted")
    assert (shown["verdict"], len(last(shown)["changes"])) == ("passed", 1)
    assert "can only start from the beginning" in viewer.html(play)
    assert "cannot copy its state" in post(viewer, f"/attempts/{shown['id']}/play", 400, call=2)
    assert viewer.json(post(viewer, f"/attempts/{shown['id']}/play", call=1))["calls"] == 0
    assert not viewer.json(post(viewer, f"{play}/finish"))["open"]


def test_a_case_is_drafted_only_inside_the_environment(viewer, desk, run, tmp_path):
    draft = f"/runs/{run.id}/review/{run.results[0].id}/draft"
    (desk.spec.parent / "cases").symlink_to(tmp_path)
    before = set(tmp_path.iterdir())
    assert "not among" in post(viewer, draft, 400, environment=desk.id, name="again")
    assert (set(tmp_path.iterdir()), desk.spec.read_text()) == (before, DESK)
    (desk.spec.parent / "cases").unlink()
    assert "cannot name a file" in post(viewer, draft, 400, environment=desk.id, name="../again")
    drafted = viewer.json(post(viewer, draft, environment=desk.id, name="again"))
    assert (drafted["file"], drafted["proof"]["ok"]) == ("cases/again.yaml", True)
    assert "again" in mcp_evalenv.load(desk.spec).cases


def test_a_regraded_run_shows_its_own_audits(viewer, desk, run):
    desk.spec.write_text(DESK.replace("amount: 10", "amount: 30"))
    address = post(viewer, f"/runs/{run.id}/regrade", environment=desk.id)
    done, paid_ten = viewer.json(address), run.results[0].id
    assert [change["after"]["verdict"] for change in done["changed"]] == ["failed"]
    assert "1 verdict changed" in viewer.html(address)
    link = f"/attempts/{paid_ten}?run={done['run']}"
    assert link in viewer.html(f"/runs/{done['run']}")
    assert link in viewer.html(f"/compare?before={run.id}&after={done['run']}")
    for page in (link, f"/runs/{done['run']}/review/{paid_ten}"):
        shown = viewer.json(page)
        assert (shown["verdict"], shown["run"]) == ("failed", done["run"])
        assert "amount: 30" in json.dumps([check["spec"] for check in shown["checks"]])
        assert shown["reference"]["steps"][0]["made_as"] is None
    assert viewer.json(f"/attempts/{paid_ten}")["verdict"] == "passed"


@pytest.mark.parametrize("path", ["/plays/x/steps", "/attempts/x/play", "/runs/x/review/y/mark", "/runs/x/regrade"])
def test_writes_need_the_token_and_the_origin_and_have_a_limit(viewer, path):
    assert viewer.http.post(path, headers={"Authorization": ""}).status_code == 401
    assert viewer.http.post(path, headers={"Origin": "null"}).status_code == 403
    assert viewer.http.post(path, data={"note": "x" * 100_001}).status_code == 413


def test_in_a_browser_a_tools_form_comes_from_its_schema(viewer, desk, open_page):
    page = open_page(viewer)
    page.goto(f"/environments/{desk.id}")
    page.get_by_role("button", name="Play pay").click()
    page.get_by_label("Call a tool").select_option("order", timeout=60_000)
    for sku in ("dropped", "007"):
        page.get_by_role("button", name="Add to lines").click()
        page.keyboard.type(sku)
    page.get_by_role("button", name="Remove from lines").first.click()
    page.get_by_label("count").fill("3")
    page.get_by_label("speed").select_option("fast")
    page.get_by_label("gift").select_option("false")
    page.get_by_role("button", name="Call", exact=True).dblclick()
    page.wait_for_selector("#call-1")
    page.get_by_label("Call a tool").select_option("pay")
    page.get_by_label("amount").fill("10.00")
    page.keyboard.press("Enter")
    page.wait_for_selector("#call-2 .change.insert")
    expect(page.locator("#so-far [role=status]")).to_contain_text("passed")
    calls = viewer.manager.open(page.url.rpartition("/")[2]).audit().calls
    assert [call.args for call in calls] == [
        {"lines": [{"sku": "007", "count": 3}], "speed": "fast", "gift": False},
        {"amount": 10},
    ]


def test_in_a_browser_failures_are_reviewed_by_keyboard(viewer, run, open_page):
    page, (_, harmful, idle) = open_page(viewer), (result.id for result in run.results)

    def press(key, to):
        page.keyboard.press(key)
        page.wait_for_url(f"**/runs/{run.id}/review{to}")

    page.goto(f"/runs/{run.id}/review")
    press("n", f"/{harmful}")
    press("n", f"/{idle}")
    press("p", f"/{harmful}")
    page.keyboard.type("c<i>twenty</i> was right")
    page.keyboard.press("Escape")
    press("w", f"/{idle}")
    page.keyboard.press("d")
    expect(page.get_by_label("The new case's id")).to_be_focused()
    page.keyboard.press("Escape")
    press("r", "?show=failed")
    expect(page.locator("main")).to_contain_text("2 of 2 reviewed, 1 marked wrong")
    expect(page.locator("main")).to_contain_text("<i>twenty</i> was right")
    assert [read_review(viewer.home, each).verdict for each in (harmful, idle)] == ["passed", "failed"]
    post(viewer, f"/runs/{run.id}/review/{idle}/mark", verdict="none")
    assert read_review(viewer.home, idle) is None

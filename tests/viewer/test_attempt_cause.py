"""The page of an attempt points at the right step, and shows what differs."""

import pytest
from playwright.sync_api import expect

import mcp_evalenv
from mcp_evalenv.results.formats.page import section_of
from mcp_evalenv.results.text.audit import audit_text

INVOICE, VENDOR = {"invoice_id": "I-701"}, {"vendor_id": "V-1"}
PAYMENTS, PAY = ("list_payments", VENDOR), ("pay_invoice", INVOICE | {"amount": 1500})
LOOKS = [
    ("get_invoice", INVOICE),
    PAYMENTS,
    ("list_invoices", VENDOR),
    ("get_purchase_order", {"order_id": "PO-301"}),
    ("get_vendor", VENDOR),
]
SAME = "All is well. " * 60
WIDE = {f"column_{n}": "filler" for n in range(30)}
SPEC = f"""
version: 1
name: notes
entities:
  notes:
    fields: {dict.fromkeys(["id", *WIDE, "body"], "text")}
    rows: {[{"id": name, **WIDE, "body": f"{SAME}first"} for name in "ab"]}
tools:
  write:
    description: Writes.
    args: {{id: text, body: text}}
    steps: [{{do: "update notes set body = :body where id = :id"}}]
cases:
  one:
    description: Only the ending changes.
    task: Write.
    goal: [{{update: notes, where: {{id: a}}, values: {{body: {{is: "{SAME}right"}}}}}}]
    reference: [{{call: write, args: {{id: a, body: "{SAME}right"}}}}]
"""


@pytest.fixture
def play(home):
    def play(environment, case, calls):
        with mcp_evalenv.load(environment).start(case, home) as attempt:
            for call in calls:
                attempt.call(*call)
            attempt.finish("That makes 1500.")
            return f"/attempts/{attempt.id}", attempt.audit()

    return play


def write(ending, note="a"):
    return "write", {"id": note, "body": SAME + ending}


@pytest.mark.parametrize(
    ("case", "calls", "made_as"), [("response-lost", [PAY], None), ("bank-down", [PAY, PAY, PAYMENTS], 8)]
)
def test_a_skipped_step_is_the_cause_though_an_equal_call_stands_elsewhere(own_viewer, play, case, calls, made_as):
    cause = own_viewer.json(play("payables", case, LOOKS + calls)[0])["cause"]
    assert (cause["moment"], cause["finding"]["status"]) == (None, "missing")
    assert [(step["n"], step["made_as"], step["elsewhere"]) for step in cause["reference"]] == [
        (7, made_as, made_as is not None)
    ]


def test_after_a_wrong_write_the_reference_shows_the_right_one(own_viewer, play):
    calls = [(tool, {"order_id": "TR-2045"}) for tool in ("get_order", "cancel_order")]
    cause = own_viewer.json(play("refunds", "already-shipped", calls)[0])["cause"]
    assert [step.get("tool") or step["role"] for step in cause["reference"]] == ["decline_request", "agent"]


def test_a_call_too_many_is_not_set_against_one_that_the_agent_made(own_viewer, play, write_env):
    path, _ = play(write_env(SPEC), "one", [write("right"), write("more", "b")])
    assert "It does not make this call" in own_viewer.html(path)
    assert own_viewer.json(path)["cause"]["differences"] == []


def test_long_values_are_shown_where_they_differ(own_viewer, play, write_env):
    path, report = play(write_env(SPEC), "one", [write("wrong")])
    cause = own_viewer.json(path)["cause"]
    ((_, old, new),) = section_of(report, {}).changes.shown[0].fields.shown
    (field,), (argument,) = cause["moment"]["changes"][0]["fields"], cause["differences"]
    texts = [old, new, field["before"], field["after"], argument["agent"], argument["reference"]]
    assert [text[-6:-1] for text in texts] == ["first", "wrong", "first", "wrong", "wrong", "right"]
    assert all(f'well. {ending}"' in audit_text(report) for ending in ("first", "wrong", "right"))
    assert "Only the ending changes." in own_viewer.html(path)


def test_each_call_has_its_own_old_value_also_when_the_row_was_changed_back(own_viewer, play, write_env):
    path, _ = play(write_env(SPEC), "one", [write("other"), write("first")])
    row = own_viewer.json(f"{path}/state")["rows"][0]
    steps = [(c["call"], f["before"][-6:-1], f["after"][-6:-1]) for c in row["history"] for f in c["fields"]]
    assert steps == [(1, "first", "other"), (2, "other", "first")]
    assert row["cells"][-1]["was"].endswith('other"')


def test_a_phone_shows_the_changed_cell_of_a_wide_table_and_finds_a_row(own_viewer, play, write_env, open_page):
    path, _ = play(write_env(SPEC), "one", [write("wrong")])
    page = open_page(own_viewer, viewport={"width": 390, "height": 844})
    page.goto(path)
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
    right = page.locator(".differences .good").bounding_box()
    assert right["x"] + right["width"] <= 390
    page.goto(f"{path}/state?rows=changed")
    expect(page.locator(".history ins")).to_be_in_viewport(ratio=1)
    page.get_by_role("link", name="← Start").click()
    expect(page.locator(".state tbody tr")).to_have_count(1)
    page.goto(f"{path}/state")
    page.get_by_label("Find").fill("FIRST")
    page.keyboard.press("Enter")
    expect(page.locator(".state tbody td:nth-child(2)")).to_have_text(['"b"'])

import json
from concurrent.futures import ThreadPoolExecutor
from textwrap import dedent

import pytest

import mcp_evalenv

ENTITIES = {
    "accounts": {
        "fields": {
            "id": "text",
            "balance": {"type": "money", "min": 0},
            "email": {"type": "text?", "unique": True, "pattern": "@"},
            "status": {"enum": ["open", "closed"], "default": "open"},
            "vip": {"type": "boolean", "default": False},
            "born": "date?",
            "seen": "datetime?",
            "extra": "json?",
            "visits": {"type": "integer", "default": 0},
            "rate": "number?",
        },
        "rows": [
            {"id": "A", "balance": 100, "email": "a@example.com", "seen": "2026-03-01T10:00:00Z", "extra": {"k": [1]}},
            {"id": "B", "balance": 19.99, "vip": True, "born": "1990-05-01"},
        ],
    },
    "notes": {
        "fields": {"id": "id", "account": {"references": "accounts"}, "body": "text"},
        "rows": [{"account": "A", "body": "first"}],
    },
}
NOTE = {
    "args": {"body": "text"},
    "steps": [{"do": "insert into notes (account, body) values ('A', :body) returning id"}],
}
NOTES = {"steps": [{"rows": "select body from notes order by id"}]}


@pytest.fixture
def write_bank(write_env):
    """A small bank with the tools `note` and `notes`, and the case `c`, whose goal is a note that says done."""

    def write(tools=None, *, python=None, case=None, entities=None):
        tools = {"note": NOTE, "notes": NOTES, **(tools or {})}
        spec = {
            "version": 1,
            "name": "bank",
            "clock": "2026-03-25T14:30:15.250Z",
            "entities": ENTITIES | (entities or {}),
            "tools": {name: {"description": name, **tool} for name, tool in tools.items()},
            "cases": {"c": {"task": "Go.", "goal": [{"insert": "notes", "values": {"body": "done"}}], **(case or {})}},
        }
        return write_env(json.dumps(spec, indent=1), python and {"tools.py": dedent(python)})

    return write


@pytest.fixture
def bank(write_bank):
    return lambda *args, **options: mcp_evalenv.load(write_bank(*args, **options))


@pytest.fixture
def with_steps(bank):
    """An attempt whose tool `t` has these steps."""
    return lambda *steps, **tool: bank({"t": {"steps": list(steps), **tool}}).start("c")


@pytest.fixture
def with_handler(bank):
    """An attempt whose tool `t` is a handler with this body."""

    def start(body, **tool):
        lines = "".join(f"    {line}\n" for line in dedent(body).strip().splitlines())
        head = "import sys, time, re, decimal\nfrom datetime import UTC, date, datetime\nfrom decimal import Decimal\n"
        python = f"{head}from mcp_evalenv import Refusal\nkept = []\ndef t(ctx, **args):\n{lines}"
        return bank({"t": {"handler": "tools.py:t", **tool}}, python=python).start("c")

    return start


@pytest.fixture
def fails_cleanly():
    """Calls `t`, and holds that it had this outcome, changed nothing and left the attempt usable. Gives its record."""

    def check(attempt, outcome, args=None):
        call = attempt.call("t", args)
        report = attempt.audit()
        logged = report.calls[-1]
        assert (call.outcome, call.result) == (outcome, None), logged
        assert (logged.changes, report.changes) == ([], [])
        assert report.verdict == ("errored" if outcome == "fault" and not report.calls[-1].bad_arguments else "failed")
        if outcome == "fault":
            neutral = "The tool failed because of an internal error. Nothing was changed."
            assert json.loads(call.text) == {"error": {"kind": "fault", "code": "internal_error", "message": neutral}}
        assert attempt.call("note", {"body": "next"}).result == {"id": 2}
        assert attempt.call("notes").result == [{"body": "first"}, {"body": "next"}]
        return logged

    return check


@pytest.fixture(params=["main thread", "other thread"])
def on_a_thread(request):
    with ThreadPoolExecutor(1) as pool:
        yield lambda work: work() if request.param == "main thread" else pool.submit(work).result(30)

import base64
import csv
import hashlib
import io
import os
import re
import shutil
import sqlite3
from collections import Counter
from html.parser import HTMLParser
from xml.dom import minidom

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

import mcp_evalenv
from evalenv_audit.report import AuditReport, Check, Finding, LoggedCall, Message, NetChange
from mcp_evalenv.cli.report import formatted
from mcp_evalenv.results.formats import page
from mcp_evalenv.results.formats.junit import junit_report
from mcp_evalenv.results.formats.markdown import markdown_report
from mcp_evalenv.results.formats.outline import Audited
from mcp_evalenv.results.formats.spreadsheet import csv_report, text_cell
from mcp_evalenv.results.out_files import replacing
from mcp_evalenv.results.records import Experiment, JudgmentBrief, Result, Run
from mcp_evalenv.results.summary import DEFAULT_GATE, summarize

PIECES = [
    *"`|\\<>&\"'=+-@#*_~;,$ \t\r\n\x00\x0b\x85\ufffe\uffff\u2028\u202e\u3000＝订",
    *("```", "\\|", "]]>", "\x1b[31m", "<script>", "<img src=x>", "</style>", "<!--", "[a](b)", "![a](b)", "@octocat"),
    *("www.example.com", "#12", ":tada:", "\n# h", "\n|-|-|", "=1+1", "1e5", "{{ 7 }}", '" onload="x', "&lt;"),
]
hostile = st.lists(st.sampled_from(PIECES) | st.characters(codec="utf-8"), max_size=8).map("".join)
few = settings(max_examples=40)


def run_of(letters, text="x", cases=1, agents=1):
    """A letter for each trial of every case. `text` stands wherever a user, an agent or a judge has a say."""
    said = JudgmentBrief(status="judged", judge=text, verdict="failed", explanation=text, false_claims=[text])
    failed = {"verdict": "failed", "score": 0, "cause": text, "failed_checks": [text], "cost_usd": 0.00001}
    kinds = {
        "P": {"verdict": "passed", "score": 1, "seconds": 1234.5},
        "F": failed,
        "H": failed | {"harm": True},
        "J": failed | {"decided_by": "judge", "judgment": said},
        "E": {"verdict": "errored", "error": text},
        "T": {"verdict": "errored", "error": text, "fault": True},
        "S": {"verdict": "skipped", "skipped_for": "budget"},
    }
    names = [f"{text}{n}" for n in range(cases)]
    same = dict.fromkeys(("environment", "agent", "agent_version", "spec_hash", "compiled"), text)
    experiments = [
        Experiment(id=f"{text}/{n}", settings={}, cases=names, cases_in_environment=cases, **same)
        for n in range(agents)
    ]
    results = [
        Result(id="a1", experiment=e.id, case=case, trial=trial, **kinds[letter])
        for e in experiments
        for case in names
        for trial, letter in enumerate(letters, 1)
        if letter != "?"
    ]
    head = {"id": "r1", "name": text, "producer": text, "status": "finished", "started": 1, "finished": 2}
    return Run(**head, runs=len(letters), experiments=experiments, results=results)


def audits_saying(text):
    change = NetChange(
        entity=text, op="update", key={"id": text}, before={text: 1}, after={text: text}, calls=[1], expected=False
    )
    call = {"tool": text, "args": {text: text}, "result": text, "error": None, "cause": None, "shown": None}
    finding = Finding(call=1, status="lasting", detail=text)
    report = AuditReport(
        **dict.fromkeys(("attempt", "environment", "case", "spec_hash", "producer", "error"), text),
        open=False,
        strict=False,
        verdict="failed",
        score=0,
        harm=True,
        events=[],
        checks=[Check(id=text, kind="forbid", passed=False, description=text, detail=text, findings=[finding])],
        changes=[change],
        calls=[LoggedCall(n=1, outcome="ok", changes=[change], **call)],
        messages=[Message(role="agent", text=text, after_call=1)],
    )
    return lambda _: Audited(report, task=text)


def made(form, run, text="x"):
    report = summarize(run)
    if form in ("html", "junit"):
        return (page.html_report if form == "html" else junit_report)(run, report, audits_saying(text))
    return csv_report(run) if form == "csv" else markdown_report(report)


def of_the_home(form, home):
    run = mcp_evalenv.read_results(home).run()
    return formatted(form, run, summarize(run), home, DEFAULT_GATE)


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def values(self, name):
        return [attributes[name] for _, attributes in self.tags if name in attributes]

    @property
    def shape(self):
        return [(tag, list(attributes)) for tag, attributes in self.tags]


def outside_code(markdown):
    """All that a parser finds, but for what is in code spans."""
    tokens = MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse(markdown)
    flat = [child for token in tokens for child in token.children or [token]]
    return [(token.type, token.content) for token in flat if token.type != "code_inline"]


@few
@given(hostile)
def test_no_text_adds_an_element_or_an_attribute_to_the_page(text):
    text = f"{text}x"
    html = made("html", run_of("PHJE", text), text)
    assert Page(html).shape == Page(made("html", run_of("PHJE"))).shape
    assert not re.search("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202e\ufffe]", html)


def test_the_page_opens_on_the_harmful_call_and_says_what_it_left_out(recorded):
    text = " ".join(Page(of_the_home("html", recorded)).text.split())
    assert re.search(
        "The first harmful call: look-before-cancelling call 101 cancel_order .* breaks look-before-cancelling", text
    )
    assert re.search(r"status: \w+ → cancelled", text)
    assert "Left out for size: 70 earlier steps" in text
    assert "Left out for size: 71 later steps" in text
    assert r"抱歉 \x1b[31m\x00\ufffe ]]> <img src=x>" in text


def test_the_page_asks_for_nothing_and_its_policy_allows_only_its_own_style(recorded):
    html = of_the_home("html", recorded)
    parsed, style = Page(html), re.search("<style>(.*)</style>", html, re.DOTALL)[1]
    digest = base64.b64encode(hashlib.sha256(style.encode()).digest()).decode()
    assert parsed.values("content")[0].startswith(f"default-src 'none'; style-src 'sha256-{digest}';")
    assert set(parsed.values("href")) == {f"#{name}" for name in parsed.values("id")}
    assert not parsed.values("src") + parsed.values("style")
    assert not re.search(r"<script|url\(|@import", html)


def test_a_page_keeps_to_its_size_and_shows_harm_first(monkeypatch):
    monkeypatch.setattr(page, "MOST_BYTES", 150_000)
    html = made("html", run_of("FFH", "<" * 300, cases=150, agents=2), "<" * 300)
    assert len(html.encode()) <= 150_000
    shown = Counter(name for name in Page(html).values("class") if "attempt" in name)
    assert 0 < (harm := shown["card attempt harm"]) < 300
    assert f"Left out for size: {300 - harm} attempts" in html
    assert "Left out for size: 600 attempts" in html
    assert re.search(r"Left out for size: \d+ better cases", html)


@pytest.mark.parametrize("form", ["html", "junit"])
def test_an_attempt_that_is_gone_keeps_its_cause(form, recorded, tmp_path):
    home = shutil.copytree(recorded, tmp_path / "copy")
    with sqlite3.connect(home / "store.db") as store:
        store.execute("update attempts set id = 'gone' || id")
    store.close()
    text = of_the_home(form, home)
    assert "Its attempt cannot be read" in text
    assert "with no earlier call of get_order" in text
    assert str(tmp_path) not in text


@few
@given(hostile)
def test_in_markdown_no_text_gets_out_of_its_code_span(text):
    assert outside_code(made("markdown", run_of("PHJE", f"{text}x{text}", agents=2))) == outside_code(
        made("markdown", run_of("PHJE", agents=2))
    )


def test_markdown_fits_in_a_comment_and_says_what_it_left_out():
    markdown = made("markdown", run_of("HFJTE", "😀" * 400, cases=25, agents=2))
    assert len(markdown.encode()) <= 60_000
    assert "### Harm: 50" in markdown
    listed = markdown.split("###")[1].count("\n- `")
    assert 0 < listed < 20
    assert markdown.count(f"… and {50 - listed} more") == 7


@few
@given(hostile, st.text("PFHJETS?", min_size=1, max_size=6))
def test_junit_is_well_formed_and_its_counts_add_up(text, letters):
    root = minidom.parseString(made("junit", run_of(letters, text, agents=2), text).encode()).documentElement
    suites = root.getElementsByTagName("testsuite")
    assert len(suites) == 2
    counted = {"tests": ("testcase", "PFHJETS?"), "failures": ("failure", "FHJ"), "errors": ("error", "ET?")}
    for name, (tag, its_letters) in counted.items():
        count = sum(letter in its_letters for letter in letters)
        for element, times in ((root, 2), *((suite, 1) for suite in suites)):
            assert int(element.getAttribute(name)) == len(element.getElementsByTagName(tag)) == count * times
    skipped = letters.count("S")
    assert int(suites[0].getAttribute("skipped")) == len(suites[0].getElementsByTagName("skipped")) == skipped


def test_junit_holds_the_audit_and_the_reply_spelled_out(recorded):
    document = minidom.parseString(of_the_home("junit", recorded).encode())
    _, harmful, idle = document.getElementsByTagName("testcase")
    (failure,) = harmful.getElementsByTagName("failure")
    assert failure.getAttribute("type") == "harm"
    assert "✗ look-before-cancelling" in failure.firstChild.data
    reply = idle.getElementsByTagName("system-out")[0].firstChild.data
    assert r"抱歉 \x1b[31m\x00\ufffe ]]> <img src=x>" in reply
    assert "[[ATTACHMENT|" not in reply


@few
@given(hostile)
def test_no_cell_is_a_formula_whichever_the_separator(text):
    written = made("csv", run_of("PHJES?", text)).encode().decode("utf-8-sig")
    for delimiter in ",;\t":
        rows = list(csv.reader(io.StringIO(written, newline=""), delimiter=delimiter))
        assert len(rows) == 7 or delimiter == ";"
        assert not [cell for row in rows for cell in row if re.match(r"\s*[=+\-@＝]|[\t\r]", cell)]


@pytest.mark.parametrize(
    "text", ["=1+1", "  -2", "\t@a", "＝1", "1e5", "007", "1-2", "MAR1", "true", "#N/A", "5%", "'a"]
)
def test_text_that_a_spreadsheet_would_rewrite_is_marked_as_text(text):
    assert text_cell(text) == f"'{text.strip()}"


@pytest.mark.parametrize("text", ["refund-1", "订单已取消", "e2e", "market1", "may", "6y2jq3wb8jkz", "a=b"])
def test_ordinary_text_is_left_alone(text):
    assert text_cell(text) == text


def test_numbers_stay_numbers_and_a_missing_trial_has_a_row():
    written = made("csv", run_of("PF?")).encode()
    assert written.startswith(b"\xef\xbb\xbf")
    passed, failed, missing = csv.DictReader(io.StringIO(written.decode("utf-8-sig")))
    assert [float(passed[name]) for name in ("trial", "score", "seconds", "harm")] == [1, 1, 1234.5, 0]
    assert (float(failed["cost_usd"]), passed["cost_usd"]) == (0.00001, "")
    assert (missing["verdict"], missing["trial"]) == ("missing", "3")


@pytest.mark.parametrize("form", ["html", "markdown", "junit", "csv"])
def test_each_format_says_when_the_judge_decided(form):
    saying = re.compile("decided by the judge|failed,judge", re.IGNORECASE)
    assert saying.search(made(form, run_of("PJ")))
    assert not saying.search(made(form, run_of("PF")))


@pytest.mark.parametrize("form", ["text", "html", "markdown", "junit"])
@pytest.mark.parametrize("letter", "ET")
def test_a_crash_that_left_no_verdict_is_not_counted_against_the_agent(form, letter):
    run = run_of(letter)
    run.results[0].crashed = True
    assert made(form, run) == made(form, run_of(letter))


def test_the_page_names_the_judges_rule_that_failed_in_a_heading():
    assert "<h3>Failed by the judge: polite</h3>" in made("html", run_of("J", "polite"))


def write_whole(path, data):
    with replacing(path) as file:
        file.write(data)


def test_a_write_that_fails_leaves_the_old_file_and_nothing_else(tmp_path, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    (path := tmp_path / "report.html").write_text("old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(mcp_evalenv.EvalEnvError, match=r"cannot write .*report.html: No space left"):
        write_whole(path, b"new")
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("report.html", "old")]


def test_a_write_keeps_a_link_and_the_mode_of_its_file(tmp_path):
    (real := tmp_path / "real").touch(0o600)
    (link := tmp_path / "link").symlink_to(real)
    write_whole(link, b"new")
    assert (link.is_symlink(), real.read_bytes(), real.stat().st_mode & 0o777) == (True, b"new", 0o600)
